import json

import pytest

from tests.helpers import ROOT, run_python


def bench(*arguments):
    return run_python(
        "-m", "shmvec.bench", "--num-envs", 2, "--rounds", 2, "--slice", 0.01, *arguments
    )


@pytest.mark.long
def test_it_prints_a_table_and_writes_json_and_a_chart(tmp_path):
    result = bench("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    document = json.loads((tmp_path / "out.json").read_text())
    results = document["runs"][0]["results"]
    assert document["version"] == 1 and len(results) == 8 and "round 2 of 2" in result.stderr
    assert all(name in result.stdout and len(x["rounds"]) == 2 for name, x in results.items())
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    stored = json.loads((ROOT / "tests/data/bench-v1/cartpole.json").read_text())
    assert (
        stored.keys() <= document.keys() and stored["runs"][0].keys() <= document["runs"][0].keys()
    )
    assert stored["runs"][0]["results"]["ShmVecEnv"].keys() == results["ShmVecEnv"].keys()


@pytest.mark.long
def test_a_policy_and_the_envs_keywords_reach_every_contender():
    result = bench("Pendulum-v1", "--policy", "--env-kwargs", '{"g": 3}', "--workers", 0)
    assert "under a policy" in result.stdout and result.stdout.count("as fast") == 6, result


@pytest.mark.long
@pytest.mark.parametrize(
    ("env", "verdict"),
    [
        ("Counter", "Packs    yes"),
        ("SharesAGlobal", "Packs    no"),
        ("Unseedable", "Packs    unknown"),
    ],
)
def test_tune_checks_packing_and_prints_a_call(env, verdict):
    output = bench(f"tests.envs:{env}", "--tune").stdout
    assert (
        verdict in output
        and "waiting for the slowest" in output
        and "    ShmVecEnv(env_fns" in output
    )
    assert ("workers=1" in output) == (env == "Counter")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["CartPoel-v1"], "CartPole"),
        (["nowhere:Env"], "nowhere"),
        (["--num-envs", "0"], "positive int"),
        (["--env-kwargs", "{g: 1}"], "not JSON"),
        (["--env-kwargs", '{"gravty": 1}'], "gravty"),
        (["--fast"], "--fast"),
        (["--json", "/no/such/folder/x"], "can't write"),
    ],
)
def test_a_mistake_gets_one_line(arguments, text):
    result = bench(*arguments)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and text in result.stderr
