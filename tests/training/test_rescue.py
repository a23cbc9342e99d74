"""However a run ends, its last step is saved, and a resume equals an unbroken run."""

import collections
import contextlib
import io
import logging
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.cli.main import _Warnings
from jaxrl_llm.runs import checkpoint, commits
from jaxrl_llm.runs import checkpoint as soundness
from jaxrl_llm.runs import folder as run_folder
from jaxrl_llm.runs.folder import saved_steps
from jaxrl_llm.runs.settings import Logging
from jaxrl_llm.runtime import waiting
from jaxrl_llm.training.display import Display
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.rescue import snapshot

pytestmark = pytest.mark.slow

faults = {}  # what the reward does, by the steps that are finished and the number of responses
TRAINING, EVALUATION = 8, 2  # responses


@pytest.fixture(autouse=True)
def usual_signals():
    """A run leaves a signal alone if its process ignores that, as one under nohup or in the background does."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def reward(responses, trainer_state):
    faults.pop((trainer_state.global_step, len(responses)), lambda: None)()
    return tiny.vowels(responses)


def crash():
    raise KeyError("down")


def hang():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def interrupt_twice():
    for _ in range(2):
        signal.raise_signal(signal.SIGINT)


def hang_up_twice():
    for _ in range(2):
        signal.raise_signal(signal.SIGHUP)


@pytest.fixture
def job(job):
    faults.clear()
    data = {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}
    return job | {"reward": reward, "steps": 4, "data": data, "eval": {"every": 2}, "checkpoint": {"export": False}}


def assert_resumes_exactly(job, folder):
    resumed, whole = jr.train(**job, output=folder / "run"), jr.train(**job, output=folder / "whole")
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    for log in ("metrics.jsonl", "samples.jsonl", "evaluations.jsonl"):
        assert tiny.untimed(tiny.lines(folder / "run" / log)) == tiny.untimed(tiny.lines(folder / "whole" / log))
    assert tiny.untimed(jr.train(**job, output=folder / "run").metrics) == tiny.untimed(whole.metrics)


@pytest.mark.parametrize(
    ("when", "fault", "lag", "error", "saved"),
    [
        ((3, TRAINING), crash, 0, jr.RewardError, 3),
        ((4, EVALUATION), crash, 0, jr.RewardError, 4),
        ((2, TRAINING), crash, 1, jr.RewardError, 2),  # The update of step 2 is under way.
        ((1, TRAINING), hang, 0, SystemExit, 1),
        ((1, TRAINING), interrupt_twice, 0, KeyboardInterrupt, 1),
        ((1, TRAINING), hang_up_twice, 0, SystemExit, 2),
    ],
)
def test_a_failed_or_stopped_run_saves_its_last_step(job, tmp_path, monkeypatch, when, fault, lag, error, saved):
    monkeypatch.setattr(waiting, "GRACE", 0.2)
    job["rollout"] |= {"lag": lag}
    faults[when] = fault
    with pytest.raises(error):
        jr.train(**job, output=tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [saved]
    assert tiny.lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == saved
    assert_resumes_exactly(job, tmp_path)


@pytest.mark.parametrize(("where", "lag"), [("update", 0), ("update", 1), ("save", 0)])
def test_a_second_signal_cuts_no_update_and_no_save_short(job, tmp_path, monkeypatch, where, lag):
    def interrupted(*given):
        result = original(*given)
        calls.append(where)
        if len(calls) == (2 if where == "update" else 1):
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.2)  # for the main thread to handle it
        return result

    owner, name = (Learner, "step") if where == "update" else (checkpoint.ocp, "save_checkpointables_async")
    calls, original = [], getattr(owner, name)
    job["rollout"] |= {"lag": lag}
    job["checkpoint"] |= {"every": 2 if where == "save" else 50}
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            jr.train(**job, output=tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [2]
    assert_resumes_exactly(job, tmp_path)


def test_a_step_that_is_saved_again_counts_throughout(tmp_path):
    def save(content):
        commits.draft(tmp_path, 2).mkdir(parents=True)
        commits.commit(tmp_path, 2, {commits.HOST: content})

    save(b"unfinished")
    for _ in range(2):  # as after a kill
        commits.make_room(tmp_path, 2)
        assert (saved_steps(tmp_path), commits.damage(tmp_path, 2)) == ([2], None)
    save(b"finished")
    assert os.listdir(tmp_path / "checkpoints") == ["2"]
    assert (commits.checkpoint_folder(tmp_path, 2) / commits.HOST).read_bytes() == b"finished"


@pytest.mark.parametrize("counts", [{"a": [1]}, collections.defaultdict(lambda: [0], a=[1])])
def test_a_snapshot_keeps_the_value_as_it_was(counts):
    then = snapshot(counts)
    counts["a"].append(2)
    assert then() == {"a": [1]}


def test_an_arrays_sum_is_that_of_its_bits_wherever_it_is():
    mesh = jax.sharding.Mesh(jax.devices(), ["x"])
    ones = np.ones(9 * mesh.size, np.float32)
    split = jax.NamedSharding(mesh, jax.P("x"))
    places = {"split": split, "whole": jax.NamedSharding(mesh, jax.P()), "host": split.with_memory_kind("pinned_host")}
    arrays = {name: jax.device_put(ones, place) for name, place in places.items()}
    arrays |= {"half": jnp.ones(3, jnp.bfloat16), "flag": jnp.array(True), "count": jnp.array(-1)}
    expected = {name: ["float32", ones.size * 0x3F800000 % 2**32] for name in places}
    expected |= {"half": ["bfloat16", 3 * 0x3F80], "flag": ["bool", 1], "count": ["int32", 2**32 - 1]}
    assert soundness.array_sums(arrays) == expected


def test_a_checkpoint_carries_the_lines_that_could_not_be_logged(job, tmp_path, monkeypatch):
    def failing(path, records):
        if path.name == "samples.jsonl" and records and records[0]["step"] == 2:
            raise jr.TrainingError("The upload failed.")
        append(path, records)

    append = run_folder.append
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "append", failing)
        with pytest.raises(jr.TrainingError, match="upload failed"):
            jr.train(**job, output=tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [3]
    assert_resumes_exactly(job, tmp_path)


@pytest.mark.parametrize(("factor", "message"), [(np.nan, "not finite"), (1e8, "has grown")])
def test_diverged_weights_are_not_saved(job, tmp_path, monkeypatch, factor, message):
    def diverging(self, state, *given):
        metrics = step(self, state, *given)
        if state.host.step == 2:
            state.params = jax.tree.map(lambda x: x * factor, state.params)
        return metrics

    step = Learner.step
    monkeypatch.setattr(Learner, "step", diverging)
    with pytest.raises(jr.TrainingError, match=f"diverged by step 3.*{message}"):
        jr.train(**job | {"checkpoint": {"every": 1, "keep": 1}}, output=tmp_path)
    assert saved_steps(tmp_path) == [2]


def test_weights_without_a_finite_gradient_push_out_no_checkpoint(job, tmp_path, monkeypatch):
    def skipping(self, state, *given):
        metrics = step(self, state, *given)
        state.host.skipped_in_a_row = max(state.host.step - 1, 0)  # from step 3, which starts from checkpoint 2
        return metrics

    step = Learner.step
    monkeypatch.setattr(Learner, "step", skipping)
    jr.train(**job | {"checkpoint": {"every": 1, "keep": 1, "export": False}}, output=tmp_path)
    assert saved_steps(tmp_path)[0] == 1


def test_a_checkpoints_write_is_tried_before_weights_load(job, tmp_path, no_weights):
    (tmp_path / "config.yaml").write_text("record: {format: 2}")
    (tmp_path / "checkpoints").write_text("a file, so that nothing can be written under it")
    with pytest.raises(jr.TrainingError, match="checkpoint could not be written"):
        jr.train(**job, output=tmp_path)


def test_the_lines_that_a_resume_cuts_are_kept(tmp_path):
    for name in ("metrics-after-1.jsonl", "metrics-after-1-2.jsonl"):
        (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n')
        run_folder.rewind(tmp_path, 1)
        assert tiny.lines(tmp_path / "discarded" / name) == [{"step": 2}, {"step": 3}]


@pytest.mark.parametrize("error", [BrokenPipeError(), OSError(5, "Input/output error")])
def test_a_closed_terminal_raises_nothing(error):
    class Closed(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            attempts.append(text)
            raise error

    attempts = []
    with contextlib.redirect_stdout(Closed()), contextlib.redirect_stderr(Closed()):
        with Display(Logging(), 3) as display:
            display.say("a step")
        _Warnings().emit(logging.makeLogRecord({"msg": "a warning"}))
    assert "warning: a warning" in attempts
