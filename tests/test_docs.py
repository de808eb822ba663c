"""The examples run, and so does each page's Python, as one script."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python_of, run_python, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
APART = ("clusters.md", "recipes.md")
RUNNABLE = [page for page in PAGES if python_of(page) and page.name not in APART]
RECIPES = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]


@pytest.mark.parametrize("example", ["sb3_ppo.py", "pool_ppo.py"])
def test_ppo_learns_cartpole(example):
    result = run_python(ROOT / "docs/examples" / example, env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > 475


def test_each_coroutine_gets_its_own_envs_results():
    result = run_python(ROOT / "docs/examples/coroutines.py")
    assert result.stdout == "[8, 8, 8, 8]\n", result.stderr


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    result = run_python(
        script(tmp_path, python_of(page)), cwd=tmp_path, env={"OMP_NUM_THREADS": "1"}
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda text: text.partition("\n")[0])
def test_a_recipe_runs(recipe, tmp_path):
    language, code = re.search(r"(?s)```(\w+)\n(.*?)```", recipe).groups()
    if language == "python":
        result = run_python(script(tmp_path, code), cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
        assert result.returncode == 0, result.stderr
        return
    # In place of SLURM: srun runs its command, and the job is sent its warning.
    shutil.copy(ROOT / "docs/examples/preemptible.py", tmp_path)
    stand_ins = f'srun() {{ shift; "{sys.executable}" "$@" & echo $!; wait $!; }}; '
    stand_ins += 'scontrol() { echo "$@"; }'
    command = ["bash", "-c", f"{stand_ins}; SLURM_JOB_ID=7\n{code}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        pid, _ = job.stdout.readline(), job.stdout.readline()
        os.kill(int(pid), signal.SIGTERM)
        assert job.stdout.read().endswith("requeue 7\n") and (tmp_path / "7.pkl").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
