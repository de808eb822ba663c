"""The examples run, and so does each page's Python, as one script."""

import re

import pytest

from tests.helpers import ROOT, python_of, run_python, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
APART = ("clusters.md", "recipes.md")
RUNNABLE = [page for page in PAGES if python_of(page) and page.name not in APART]


@pytest.mark.learning
@pytest.mark.parametrize("example", ["sb3_ppo.py", "pool_ppo.py"])
def test_ppo_learns_cartpole(example):
    result = run_python(ROOT / "docs/examples" / example, env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > 475


@pytest.mark.learning
def test_ppo_learns_the_key_and_the_door():
    result = run_python(ROOT / "docs/examples/key_door.py", env={"OMP_NUM_THREADS": "1"})
    assert float(result.stdout.split()[-1]) > 0.8, result.stderr


def test_each_coroutine_gets_its_own_envs_results():
    result = run_python(ROOT / "docs/examples/coroutines.py")
    assert result.stdout == "[8, 8, 8, 8]\n", result.stderr


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    result = run_python(
        script(tmp_path, python_of(page)), cwd=tmp_path, env={"OMP_NUM_THREADS": "1"}
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
