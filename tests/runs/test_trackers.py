import importlib.metadata
import json
import shutil
import struct

import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.runs import logs

pytestmark = pytest.mark.slow


def records(path):
    """What `wandb sync` would send. The file is a LevelDB log: fragments of records, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, []
    while at + 7 <= len(content):
        size, kind = struct.unpack_from("<HB", content, at + 4)
        whole += [b""] * (kind in (1, 2))
        whole[-1] += content[at + 7 : (at := at + 7 + size)]
        at += left if (left := -at % 2**15) < 7 else 0
    return list(map(Record.FromString, whole))


def items(entries):
    return {entry.key or entry.nested_key[0]: json.loads(entry.value_json) for entry in entries}


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    import wandb

    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    settings |= {f"{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield wandb
    wandb.teardown()


def test_tensorboard_has_each_step_once_after_a_resume_that_repeats_some(job, tmp_path):
    job |= {"output": str(tmp_path), "checkpoint": {"every": 2}, "log": {"quiet": True, "tensorboard": True}}
    jr.train(**job | {"steps": 3})
    shutil.rmtree(tmp_path / "checkpoints/3")
    (anothers := tmp_path / "tensorboard/events.out.tfevents.1.host").touch()
    run = jr.train(**job | {"steps": 4}, callbacks=[lambda metrics: metrics.update(note="not a number")])
    assert anothers.exists()
    found = tiny.events(tmp_path / "tensorboard")
    assert found.keys() == run.metrics[-1].keys() - {"step", "note"}
    assert found["reward"] == [(line["step"], pytest.approx(line["reward"])) for line in run.metrics]


def test_tensorboard_can_be_turned_on_for_a_run_that_has_ended(job, tmp_path):
    jr.train(**job, output=str(tmp_path))
    jr.train(**job | {"log": {"quiet": True, "tensorboard": True}}, output=str(tmp_path))
    assert [step for step, _ in tiny.events(tmp_path / "tensorboard")["loss"]] == [1, 2]


def test_a_tracker_that_fails_costs_no_step(job, tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("a file, where a folder is needed")
    jr.train(**job | {"log": {"quiet": True, "tensorboard": True}}, output=str(tmp_path))
    assert caplog.text.count("Logging to TensorBoard failed") == 1
    assert [line["step"] for line in tiny.lines(tmp_path / "metrics.jsonl")] == [1, 2]


def test_wandb_gets_the_config_and_every_step_and_a_resume_keeps_its_id(job, tmp_path, wandb):
    job |= {"output": str(tmp_path / "mine"), "log": {"quiet": True, "wandb": "team/project"}}
    jr.train(**job)
    run = jr.train(**job | {"steps": 3})
    first, second = map(records, sorted(tmp_path.glob("mine/wandb/offline-run-*/*.wandb")))
    (old,), (new,) = ([record.run for record in each if record.HasField("run")][:1] for each in (first, second))
    assert (new.run_id, new.entity, new.project, new.display_name) == (old.run_id, "team", "project", "mine")
    config = {k: v for record in second for k, v in items(record.config.update).items()}
    assert (config["steps"], config["rollout"]["group_size"]) == (3, 4)
    history = [items(record.history.item) for record in second if record.HasField("history")]
    assert [(line["_step"], line["reward"]) for line in history] == [(x["step"], x["reward"]) for x in run.metrics]
    assert wandb.run is None


def test_steps_that_wandb_has_already_are_not_sent_again(job, tmp_path, wandb):
    jr.train(**job, output=str(tmp_path / "run"))
    tracker = logs.WeightsAndBiases(tmp_path / "run", "project")
    tracker.first_new_step = 2  # as its server says of a run that had reached step 1
    tracker.write([{"step": 1, "loss": 1.0}, {"step": 2, "loss": 0.5}])
    tracker.close(failed=False)
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert [items(r.history.item)["loss"] for r in records(path) if r.HasField("history")] == [0.5]


def test_wandb_failing_to_start_stops_the_run_before_weights_load(job, tmp_path, wandb, monkeypatch, no_weights):
    def refuse(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", refuse)
    with pytest.raises(jr.ConfigError, match=r"No API key.*wandb login"):
        jr.train(**job | {"log": {"wandb": "project"}}, output=str(tmp_path / "run"))


@pytest.mark.parametrize(
    ("log", "kept", "message"),
    [
        ({"tensorboard": True}, False, "log.tensorboard is set.*Set output"),
        ({"wandb": "a/b/c"}, True, "log.wandb is 'a/b/c'. Write PROJECT"),
        ({"wandb": "project"}, True, "wandb is not installed"),
    ],
)
def test_trackers_are_checked_first(job, tmp_path, monkeypatch, no_weights, log, kept, message):
    real = importlib.metadata.distributions
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **k: () if k == {"name": "wandb"} else real(**k))
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"log": log}, output=str(tmp_path) if kept else None)
