import jax
import pytest
import tiny
import yaml

from jaxrl_llm.cli.main import main
from jaxrl_llm.experiments.sweep import grid
from jaxrl_llm.runs.folder import saved_config, saved_steps
from jaxrl_llm.storage.checksums import checksums

pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(keys, tmp_path):
    config = keys | {"steps": 1, "output": str(tmp_path / "runs")}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return lambda *overrides: main(["sweep", str(tmp_path / "config.yaml"), *overrides])


def test_a_sweep_trains_each_point_once_and_takes_more_values_and_keys_later(sweep, plain, keys, tmp_path, capsys):
    runs = tmp_path / "runs"
    held_out = (f"data.eval={keys['data']['train']}", "eval.limit=2")
    assert sweep("seed=0,1", *held_out) == 0
    first_step = tiny.untimed(tiny.lines(plain / "metrics.jsonl"))[0]
    assert first_step.items() <= tiny.lines(runs / "seed=0/metrics.jsonl")[1].items()
    before = checksums(runs)
    capsys.readouterr()

    assert sweep("optimizer.learning_rate=0.01,0.02", "seed=0,1", *held_out) == 0
    assert before.items() <= checksums(runs).items()
    settings = {run.name: saved_config(run) for run in runs.iterdir()}
    assert {name: (config["optimizer"]["learning_rate"], config["seed"]) for name, config in settings.items()} == {
        "seed=0": (0.01, 0),
        "seed=1": (0.01, 1),
        "optimizer.learning_rate=0.02,seed=0": (0.02, 0),
        "optimizer.learning_rate=0.02,seed=1": (0.02, 1),
    }
    assert " against " in capsys.readouterr().out


def test_a_second_seed_compiles_nothing(elaborate, tmp_path):
    """The adapter and the critic start from the seed. No other test has this rate, so the first run must compile."""
    compiled = []

    def listen(event, **_):
        compiled.extend([event] * event.endswith("cache_misses"))

    command = [
        "sweep",
        str(elaborate / "config.yaml"),
        f"output={tmp_path}",
        "steps=1",
        "optimizer.learning_rate=0.0123",
    ]
    jax.monitoring.register_event_listener(listen)
    try:
        assert main([*command, "seed=10"]) == 0
        first = len(compiled)
        assert main([*command, "seed=10,11"]) == 0
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert first > 0
    assert len(compiled) == first


def test_each_run_starts_with_a_fresh_copy_of_the_users_file(sweep, plain, tmp_path):
    source = "seen = []\ndef numbered(row):\n  seen.append(row)\n  return None if len(seen) > {} else row"
    (tmp_path / "own.py").write_text(source.format(len(tiny.ROWS)))
    assert sweep("seed=0,1", f"data.map={tmp_path}/own.py:numbered") == 0
    digests = [saved_config(run)["record"]["data"] for run in (tmp_path / "runs").iterdir()]
    assert digests == [saved_config(plain)["record"]["data"]] * 2


FAILING = [True]


def fragile(responses):
    if FAILING:
        raise ValueError("down")
    return tiny.vowels(responses)


def test_a_run_that_fails_does_not_stop_the_others_and_is_resumed(sweep, tmp_path, capsys):
    rewards = f"reward={__name__}:fragile,tiny:vowels"
    assert sweep(rewards) == 1
    assert "failed, and the same command resumes it" in capsys.readouterr().err
    assert [saved_steps(run) for run in sorted((tmp_path / "runs").iterdir())] == [[], [1]]
    FAILING.clear()
    assert sweep(rewards) == 0
    assert [saved_steps(run) for run in (tmp_path / "runs").iterdir()] == [[1], [1]]
    assert sweep(rewards, "seed=5") == 1  # The folders hold other settings.
    assert "seed: was 0, now 5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method.name=grpo,dapoo"], "the run method.name=dapoo cannot be trained"),
        (["seed=0,1", "output=null"], "output is not set"),
        (["seed=0,1,0"], "has a value twice"),
        (["seed=0,1,"], "has an empty value"),
        (["seed=0", "seed=1"], "is given twice"),
        (["output=a,b"], "all the runs of a sweep share it"),
        (["seed"], "is not an override"),
    ],
)
def test_every_point_is_checked_before_any_trains(sweep, overrides, message, tmp_path, capsys, no_weights):
    assert sweep(*overrides) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_folder_names_are_distinct_stay_inside_the_output_and_hold_no_secret():
    points = grid(["model=../a/b,../a_b,[x, y]", "judge.api_key=correct-horse,battery-staple"])
    names = {point.name for point in points}
    assert len(names) == 6
    assert not any(part in name for name in names for part in ("/", " ", "horse", "staple"))
