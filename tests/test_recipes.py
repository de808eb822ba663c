"""Each recipe runs. `make test-recipes` installs the libraries that they are for."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python, script

RECIPES = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]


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
