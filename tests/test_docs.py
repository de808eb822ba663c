"""The examples run, and so does each page's Python, as one script."""

import json
import os
import re
import signal
import zipfile

import pytest

from tests.helpers import ROOT, python_of, run_python, script, start_python, wait_until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
APART = ("systems.md", "recipes.md")
RUNNABLE = [page for page in PAGES if python_of(page) and page.name not in APART]


@pytest.mark.long
@pytest.mark.parametrize("example", ["sb3_ppo.py", "pool_ppo.py"])
def test_ppo_learns_cartpole(example):
    result = run_python(ROOT / "docs/examples" / example, env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > 475


@pytest.mark.long
def test_ppo_learns_the_key_and_the_door():
    result = run_python(ROOT / "docs/examples/key_door.py", env={"OMP_NUM_THREADS": "1"})
    assert float(result.stdout.split()[-1]) > 0.8, result.stderr


@pytest.mark.long
def test_the_guides_job_ends_with_the_same_weights_if_it_is_killed_twice(tmp_path):
    def weights_in(folder):
        with zipfile.ZipFile(folder / "run.zip") as archive:
            return json.loads(archive.read("header.json"))["stages"][0]["fingerprint"]

    def saved_at():
        return (cut / "run.zip").exists() and (cut / "run.zip").stat().st_mtime_ns

    job, settings = ROOT / "docs/examples/job.py", {"env": {"OMP_NUM_THREADS": "1"}}
    assert job.read_text().split('"""\n\n')[1] in (ROOT / "docs/guide.md").read_text()
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    for folder in (whole, cut):
        folder.mkdir()
    expected = run_python(job, cwd=whole, **settings).stdout.splitlines()[-4:]
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 75)):
        before = saved_at()
        with start_python(job, cwd=cut, start_new_session=True, **settings) as process:
            assert wait_until(lambda before=before: saved_at() != before, 120)
            os.killpg(process.pid, number)
            assert process.wait() == code
    assert run_python(job, cwd=cut, **settings).stdout.splitlines()[-4:] == expected
    assert all(float(line.split()[-1]) > 500 for line in expected)
    assert weights_in(cut) == weights_in(whole) != ""


@pytest.mark.long
def test_the_search_plays_better_than_its_policy():
    result = run_python(ROOT / "docs/examples/search.py")
    policy, search = (float(line.split()[-1]) for line in result.stdout.splitlines())
    assert search > 3 * policy, result.stderr
    example = (ROOT / "docs/examples/search.py").read_text().split('"""\n\n')[1]
    assert example in (ROOT / "docs/resuming.md").read_text()


def test_each_coroutine_gets_its_own_envs_results():
    result = run_python(ROOT / "docs/examples/coroutines.py")
    assert result.stdout == "[8, 8, 8, 8]\n", result.stderr


@pytest.mark.long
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


def test_the_design_page_names_only_tests_and_files_that_exist():
    page = (ROOT / "docs/design.md").read_text()
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [x for x in re.findall(r"`(test_\w+)`", page) if f"def {x}(" not in tests] == []
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert [x for x in files if not ((ROOT / x).exists() or (ROOT / "shmvec" / x).exists())] == []
