import errno
import json
import os
import shutil

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.runs import checkpoint, commits
from jaxrl_llm.runs.folder import rewind, saved_steps
from jaxrl_llm.storage import checksums

pytestmark = pytest.mark.slow

KEYS = {"steps": 3, "checkpoint": {"every": 1, "keep": 2}}
_MADE = []


@pytest.fixture
def whole(job, tmp_path_factory):
    """A run with checkpoints 2 and 3, which is made once."""
    if not _MADE:
        jr.train(**job | KEYS, output=(output := tmp_path_factory.mktemp("whole")))
        _MADE.append(output)
    return _MADE[0]


@pytest.fixture
def run(job, whole, tmp_path):
    job |= KEYS | {"output": shutil.copytree(whole, tmp_path / "run")}
    return job["output"]


def flip(path):
    content = bytearray(path.read_bytes() or b"\0")
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1] or b"?")


def largest(folder):
    return max(filter(lambda path: path.is_file(), folder.rglob("*")), key=lambda path: path.stat().st_size)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path != folder / "config.yaml"}


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def reseal(step):
    (step / "checksums.json").unlink()
    (step / "checksums.json").write_text(json.dumps(checksums.checksums(step)))


def test_the_checksum_is_crc32c(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK", 4)
    (tmp_path / "digits").write_bytes(b"123456789")
    assert checksums.checksums(tmp_path) == {"digits": (9, 0xE3069283)}  # the standard's check value


@pytest.mark.parametrize("spoil", [flip, truncate, lambda path: path.unlink()])
def test_harm_to_any_file_of_a_checkpoint_is_found(run, spoil):
    files = contents(run / "checkpoints/3")
    assert len(files) > 10
    for path, content in files.items():
        assert commits.damage(run, 3) is None
        spoil(path)
        assert commits.damage(run, 3), path
        path.write_bytes(content)


def test_a_damaged_newest_checkpoint_is_set_aside_each_time_and_the_run_ends_the_same(job, run, whole, caplog):
    for aside, part in (("3.damaged", "optimizer"), ("3.damaged-2", "params")):
        flip(victim := largest(run / "checkpoints/3" / part))
        name, harmed = victim.relative_to(run / "checkpoints/3"), victim.read_bytes()
        shutil.rmtree(run / "model")
        jr.train(**job)
        assert f"{name} does not match its checksum. It is now {aside}, and the run goes back to step 2" in caplog.text
        assert (run / "checkpoints" / aside / name).read_bytes() == harmed
        for name in ("model/model.safetensors", "samples.jsonl"):
            assert (run / name).read_bytes() == (whole / name).read_bytes()
        assert tiny.untimed(tiny.lines(run / "metrics.jsonl")) == tiny.untimed(tiny.lines(whole / "metrics.jsonl"))
    flip(run / "checkpoints/2/_CHECKPOINT_METADATA")  # an older one's harm does not matter
    jr.train(**job | {"steps": 4})
    assert names(run) == ["3", "3.damaged", "3.damaged-2", "4"]


def test_an_edit_to_a_checkpoints_spare_config_is_no_damage(run):
    (run / "checkpoints/3/config.yaml").write_text("# edited")
    assert commits.damage(run, 3) is None


def test_a_write_that_is_lost_at_the_sync_commits_nothing_and_removes_nothing(job, run, monkeypatch):
    def sync(handle):
        if "ocdbt" in os.readlink(f"/proc/self/fd/{handle}"):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(jr.TrainingError, match="quota"):
        jr.train(**job | {"steps": 4})
    assert names(run) == ["2", "3"]


def test_steps_need_not_reach_a_damaged_checkpoint(job, run):
    (run / "checkpoints/3/host.json").unlink()
    assert jr.train(**job | {"steps": 2}).step == 2
    assert names(run) == ["2", "3.damaged"]


def test_if_all_are_damaged_nothing_is_touched(job, run, capsys):
    truncate(run / "checkpoints/3/host.json")
    shutil.rmtree(run / "checkpoints/2/params")
    before, message = contents(run), r"Every checkpoint .*\n  step 3: host.json has .*\n  step 2: params/.* is missing"
    with pytest.raises(jr.Error, match=message):
        jr.train(**job)
    with pytest.raises(jr.Error, match=message):
        jr.load(run)
    assert contents(run) == before


def test_reading_falls_back_with_a_warning_and_renames_nothing(run, whole, tmp_path, caplog, capsys):
    shutil.rmtree(run / "checkpoints/3/optimizer")  # which it does not need
    np.testing.assert_array_equal(tiny.flat(jr.load(run).params), tiny.flat(jr.load(whole / "model").params))
    assert not caplog.text
    flip(largest(run / "checkpoints/3/params"))
    before = contents(run)
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    assert "Step 2 is used instead" in capsys.readouterr().err
    expected = jr.load(whole, checkpoint=2).params
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path / "export").params), tiny.flat(expected))
    with pytest.raises(jr.Error, match=r"checkpoints/3 is damaged: params/.*Choose from: 2"):
        jr.load(run, checkpoint=3)
    assert contents(run) == before


def test_a_best_checkpoint_that_is_lost_gives_way_to_the_next_best(job, tmp_path, caplog):
    def reward(trainer_state):
        return [scores[trainer_state.global_step] + tie / 100 for tie in range(8)]

    job |= {"reward": reward, "steps": 3, "checkpoint": {"every": 1, "best": "reward"}, "output": tmp_path}
    scores = [5, 1, 9]
    jr.train(**job)
    flip(tmp_path / "checkpoints/3/host.json")
    with pytest.raises(jr.ConfigError, match="has no checkpoint 'best'"):
        jr.load(tmp_path, checkpoint="best")
    scores = [5, 1, 2]
    run = jr.train(**job)
    assert "best checkpoint, of step 1, is gone" in caplog.text
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path, checkpoint="best").params), tiny.flat(run.params))


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ((checksums, "_computed"), PermissionError(13, "Permission denied"), "cannot be read .*Permission denied"),
        ((checkpoint.ocp, "load_checkpointables"), ConnectionResetError("reset"), "is not damaged, but .*reset"),
        ((checkpoint.ocp, "load_checkpointables"), MemoryError(), "out of memory while weights were loaded"),
    ],
)
def test_no_other_failure_costs_a_checkpoint(job, run, monkeypatch, where, error, message):
    def fail(*_):
        raise error

    before = contents(run)
    monkeypatch.setattr(*where, fail)
    with pytest.raises(jr.Error, match=message):
        jr.train(**job)
    assert contents(run) == before


@pytest.mark.parametrize("change", [{"format": 99}, {"from_the_future": 1}])
def test_a_newer_versions_checkpoint_is_refused_and_left(job, run, change):
    host = run / "checkpoints/3/host.json"
    host.write_text(json.dumps(json.loads(host.read_text()) | change))
    reseal(host.parent)
    with pytest.raises(jr.ConfigError, match="Upgrade jaxrl-llm"):
        jr.train(**job)
    assert saved_steps(run) == [2, 3]


def test_a_checkpoint_that_does_not_fit_the_model_is_left(run):
    config = run / "tokenizer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 128}))
    with pytest.raises(jr.Error, match="checkpoints/3 is not damaged, but cannot be loaded"):
        jr.load(run)
    assert names(run) == ["2", "3"]


def test_a_damaged_config_is_mended_from_a_checkpoints_copy(job, run):
    config = run / "config.yaml"
    text = config.read_bytes()
    for harmed in (text[: len(text) // 2], text[: text.index(b"  horizon")], b"\0\xff" + text, b""):
        config.write_bytes(harmed)
        for use in (lambda: jr.train(**job), lambda: jr.load(run)):
            with pytest.raises(jr.ConfigError, match=r"config.yaml is damaged.*Copy .*checkpoints/3/config.yaml over"):
                use()
    shutil.copy(run / "checkpoints/3/config.yaml", config)
    assert jr.train(**job).step == 3


ONE, TWO, THREE = (b'{"step": %d}\n' % step for step in (1, 2, 3))


@pytest.mark.parametrize("tail", [THREE, b'{"step": 3', b"\0\0\0\n" + THREE, THREE + b"?\n"])
def test_lines_after_the_checkpoint_are_cut_in_any_state(tmp_path, tail):
    (tmp_path / "metrics.jsonl").write_bytes(ONE + TWO + tail)
    assert rewind(tmp_path, 2) == [{"step": 1}, {"step": 2}]
    assert (tmp_path / "metrics.jsonl").read_bytes() == ONE + TWO


@pytest.mark.parametrize(
    ("log", "line"), [(b"\xff\n" + TWO, 1), (b'{"step": 9}\n' + TWO, 1), (ONE + b"{\n" + THREE, 2)]
)
def test_a_damaged_line_before_it_is_named_and_no_log_is_cut(tmp_path, log, line):
    (tmp_path / "metrics.jsonl").write_bytes(ONE + TWO + THREE)
    (tmp_path / "samples.jsonl").write_bytes(log)
    before = contents(tmp_path)
    with pytest.raises(jr.ConfigError, match=f"Line {line} of .*samples.jsonl is damaged"):
        rewind(tmp_path, 2)
    assert contents(tmp_path) == before


def test_a_log_that_lacks_steps_is_warned_of(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").write_bytes(ONE + TWO[:5])
    assert rewind(tmp_path, 3) == [{"step": 1}]
    assert "lacks 2 of its steps, the first being 2" in caplog.text
