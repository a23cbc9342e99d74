"""`rollout.lag`, `rollout.devices` and `rollout.dtype`; and what else happens beside the devices' work."""

import itertools
import os
import signal
import threading

import jax
import numpy as np
import pytest
import tiny
from observing import SGD, observed, scored
from pairs import PAIRS

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.models.transfers import send_weights
from jaxrl_llm.runs import folder as run_folder
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow

PATIENCE = 60  # seconds, after which an event is taken never to come


def having(job, **rollout):
    return job | {"rollout": job["rollout"] | rollout}


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith(("update", "logs"))]


@pytest.fixture
def trained_on(monkeypatch):
    batches, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: batches.append(given[3]) or step(*given))
    return batches


def keeping_weights(model):
    """The policy after each number of steps, and the callback that fills that in."""
    versions = [model]
    return versions, lambda metrics, run: versions.append(jax.tree.map(lambda x: x + 0, run.model))


@pytest.mark.parametrize(("lag", "expected"), [(0, [0, 1, 2, 3, 4]), (1, [0, 0, 1, 2, 3]), (2, [0, 0, 0, 1, 2])])
def test_each_batch_comes_from_the_weights_that_the_schedule_names(job, model, trained_on, lag, expected):
    def reward(responses, trainer_state):
        steps.append(trainer_state.global_step)
        return tiny.vowels(responses)

    (versions, keep), steps = keeping_weights(model), []
    job |= {"data": {"train": tiny.ROWS, "shuffle": False}, "reward": reward, "steps": 5, "callbacks": keep}
    jr.train(**having(job, lag=lag))
    assert steps == [0, 1, 2, 3, 4]  # a run that is not kept samples nothing in vain
    assert [example.index for batch in trained_on for example in batch.examples] == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3]
    for batch, version in zip(trained_on, expected, strict=True):
        found = (np.asarray(scored(each, batch, 1.0)[0]) for each in versions)
        gaps = [np.abs(logp[..., :8] - batch.sampler_logp)[batch.mask].max() for logp in found]
        assert [gap < 1e-4 for gap in gaps] == [number == version for number in range(6)]
        assert (batch.version == version).all()


@pytest.mark.parametrize("cap", [2.0, 1.1, None])
def test_the_gradient_of_a_stale_batch_is_weighted_by_the_capped_ratio(job, model, trained_on, cap):
    versions, keep = keeping_weights(model)
    method = jr.methods.rloo(beta=0.0).replace(weights=jr.kernels.token_mean)
    chosen = method.replace(corrections=jr.bind(jr.kernels.truncated_is, cap=cap)) if cap == 1.1 else method
    keys = {"method": chosen, "steps": 2, "callbacks": keep}
    jr.train(**having(job, lag=1, correction=cap is not None) | SGD | keys)
    batch, before, after = trained_on[1], *versions[1:]
    advantage = (batch.rewards - batch.rewards.mean(-1, keepdims=True)) * 4 / 3
    ratio = np.exp(np.asarray(scored(before, batch, 1.0)[0])[..., :8] - batch.sampler_logp)
    assert ratio[batch.mask].min() < 0.9 < 1.1 < ratio[batch.mask].max()
    weights = batch.mask * advantage[..., None] * (np.minimum(ratio, cap) if cap else 1) / batch.mask.sum()
    gradient = jax.grad(lambda at: -(weights * scored(at, batch, 1.0)[0][..., :8]).sum())(before)
    tiny.assert_close(tiny.flat(before.params) - tiny.flat(after.params), gradient.params, 1e-4)


@pytest.mark.parametrize(
    ("method", "rollout", "corrections"),
    [
        ("dr_grpo", {"dtype": "float32"}, []),
        ("dr_grpo", {"dtype": "bfloat16"}, ["truncated_is"]),
        ("olmorl", {"lag": 1}, ["truncated_is"]),
        ("dppo", {"lag": 1}, []),  # its ratio is against the sampler
        ("gvpo", {"lag": 1}, []),
        ("dr_grpo", {"cache_dtype": "float8"}, ["truncated_is"]),
        ("online_dpo", {"lag": 1}, []),
        ("rft", {"dtype": "bfloat16"}, []),  # the reference's samples
        ({"name": "dr_grpo", "corrections": "masked_is"}, {"lag": 1}, ["masked_is"]),
        ({"name": "dr_grpo", "corrections": "fresh_negatives"}, {"lag": 1}, ["fresh_negatives", "truncated_is"]),
    ],
)
def test_a_correction_is_added_once_where_it_has_a_meaning(job, method, rollout, corrections):
    config = parse(having(job, **rollout) | {"method": method})
    built = build_job(config, RunStart.of(config))[0].method
    assert list(map(jr.parts.name_of, built.corrections)) == corrections


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout": {"lag": -1}}, "rollout.lag is -1"),
        ({"rollout": {"dtype": "int8"}}, "rollout.dtype is 'int8'"),
        ({"rollout": {"devices": 1}}, "Set rollout.lag"),
        ({"rollout": {"lag": 1, "devices": 8}}, "leaves none of the 8"),
        ({"rollout": {"lag": 1, "devices": 2}, "mesh": {"fsdp": 8}}, "takes 2 of the 8 devices. mesh is"),
        ({"rollout": {"lag": 1}, "method": "sppo"}, "samples from the reference"),
        ({"rollout": {"lag": 1}, "method": "co_optimized"}, "trains its reward model"),
        ({"rollout": {"lag": 1}, "method": "dpo", "data": PAIRS, "reward": None}, "responses from the data"),
        ({"rollout": {"lag": 1}, "method": {"name": "grpo", "rollout": "with_criteria"}}, "cannot be measured"),
        ({"profile": True}, "Set output"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(job, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


def test_a_stopped_and_extended_run_has_the_bits_of_a_longer_one(job, tmp_path):
    """Its refill generates again after the update has used up the weights, and carries groups on."""

    def reward(responses, answer):
        return [score * (a != "1") for score, a in zip(tiny.vowels(responses), answer, strict=True)]

    def stop(metrics):
        if metrics["step"] == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    method = jr.methods.grpo(beta=0.0).replace(refill=jr.methods.Refill(carry=True))
    job = having(job, lag=2) | {"method": method, "reward": reward, "steps": 3, "checkpoint": {"export": False}}
    with pytest.raises(SystemExit):
        jr.train(**job, output=tmp_path, callbacks=stop)
    assert not our_threads()
    jr.train(**job, output=tmp_path)
    extended, whole = jr.train(**job | {"steps": 6}, output=tmp_path), jr.train(**job | {"steps": 6})
    np.testing.assert_array_equal(tiny.flat(extended.params), tiny.flat(whole.params))
    assert tiny.untimed(tiny.lines(tmp_path / "metrics.jsonl")) == tiny.untimed(whole.metrics)
    assert any(line["rollout/carried"] for line in whole.metrics)
    with pytest.raises(jr.ConfigError, match=r"rollout\.lag: was 2, now 1"):
        jr.train(**having(job, lag=1), output=tmp_path)


@pytest.mark.parametrize("kind", ["plain", "beside a model"])
def test_scoring_and_the_update_each_see_the_other_under_way(job, monkeypatch, tmp_path, kind):
    def reward(responses, trainer_state):
        threads.add(threading.current_thread())
        if trainer_state.global_step:
            meeting.wait(PATIENCE)
        return tiny.vowels(responses)

    def update(self, state, *given):
        if state.host.step < 2:
            meeting.wait(PATIENCE)
        return step(self, state, *given)

    meeting, step, threads = threading.Barrier(2), Learner.step, set()
    monkeypatch.setattr(Learner, "step", update)
    rewards = reward if kind == "plain" else [tiny.write_reward_model(tmp_path), {"name": reward, "threads": 1}]
    assert jr.train(**having(job, lag=1) | {"reward": rewards, "steps": 3}).step == 3
    assert (threads == {threading.main_thread()}) == (kind == "plain")  # where a reward can use signals


@pytest.mark.parametrize(("where", "error"), [("reward", KeyError), ("reward", KeyboardInterrupt), ("update", OSError)])
def test_no_thread_outlives_a_failure(job, monkeypatch, where, error):
    def reward(responses, trainer_state):
        if trainer_state.global_step and where == "reward":
            failing.set()
            raise error
        return tiny.vowels(responses)

    def update(*given):
        if where == "update":
            raise error
        assert failing.wait(PATIENCE)
        ended.append(step(*given))

    failing, step, ended = threading.Event(), Learner.step, []
    monkeypatch.setattr(Learner, "step", update)
    with pytest.raises(jr.RewardError if error is KeyError else error):
        jr.train(**having(job, lag=1) | {"reward": reward})
    assert len(ended) == (where == "reward")
    assert not our_threads()


def test_a_thread_that_comes_to_the_devices_waits_for_the_work_that_has_them(model):
    def work():
        assert placed_elsewhere.wait(PATIENCE)
        model.decoder.moved(model.params, model.decoder.mesh)  # which must not wait for itself
        return hosts.place(np.ones(1), here)

    here, elsewhere = (jax.sharding.SingleDeviceSharding(device) for device in jax.devices()[:2])
    placed_elsewhere = threading.Event()
    with hosts.BackgroundTask(work, model.decoder.mesh) as aside:
        aside.start()
        hosts.place(np.ones(1), elsewhere)
        assert aside.waited == 0
        placed_elsewhere.set()
        hosts.place(np.ones(1), here)
        assert aside.waited > 0


@pytest.mark.parametrize(("ours", "theirs"), [(4, 2), (3, 2), (1, 2)])
def test_weights_reach_other_devices_without_the_host(folder, model, monkeypatch, ours, theirs):
    source, mesh = jr.load(folder, mesh={"fsdp": ours}), MeshShape().build(jax.devices()[-theirs:])
    weights = {"embed": source.params["embed"], "layers": {"attention_norm": source.params["layers"]["attention_norm"]}}
    with monkeypatch.context() as patch:
        patch.setattr(type(weights["embed"]), "_value", property(lambda _: pytest.fail("it went through the host")))
        arrived = send_weights(weights, source.decoder, mesh)
    assert arrived["embed"].sharding == source.decoder.on(mesh).abstract_params()["embed"].sharding
    np.testing.assert_array_equal(tiny.flat(arrived), tiny.flat(weights))


@pytest.mark.presets
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_devices_of_their_own_sample_during_the_update_and_give_the_same_run(job, monkeypatch, lora):
    def rollout(actor, examples):
        devices.update(*(leaf.devices() for leaf in jax.tree.leaves(actor.model)))
        batch = actor.generate(examples)
        if actor.lag:
            meeting.wait(PATIENCE)
        return actor.score(actor.generate(examples, keys=jax.random.split(actor.key, batch.keep.shape)))

    def update(self, state, *given):
        if state.host.step < 2 and meeting.parties > 1:
            meeting.wait(PATIENCE)
        return step(self, state, *given)

    meeting, step, devices = threading.Barrier(1), Learner.step, set()
    monkeypatch.setattr(Learner, "step", update)
    job |= SGD | {"steps": 3, "method": jr.methods.grpo(beta=0.0).replace(rollout=rollout), "mesh": {"fsdp": 2}}
    job["model"] = {"name": job["model"], "lora": lora}
    shared = jr.train(**having(job, lag=1))
    meeting, devices = threading.Barrier(2), set()
    apart = jr.train(**having(job, lag=1, devices=2))
    assert (devices, apart.params["layers"]["q_a" if lora else "q"].devices()) == (
        set(jax.devices()[-2:]),
        set(jax.devices()[:2]),
    )
    tiny.assert_close(apart.params, shared.params, 1e-4)
    assert [line["reward"] for line in apart.metrics] == [line["reward"] for line in shared.metrics]


def test_narrow_decoding_leaves_the_policys_own_log_probs_exact(job, folder):
    def rollout(actor, examples):
        batch = actor.generate(examples)
        found.update(
            logp=actor.logp(examples, batch.tokens, batch.mask), judge=actor.scoring_context().policy.decoder.dtype
        )
        return actor.score(batch)

    found, weights = {}, tiny.read(folder)
    run, (batch,) = observed(having(job, dtype="bfloat16"), jr.methods.grpo(beta=0.0).replace(rollout=rollout))
    gaps = []
    for p, g in itertools.product(range(2), range(4)):
        exact = tiny.logp(weights, batch.examples[p].ids, batch.tokens[p, g, : batch.lengths[p, g]])
        np.testing.assert_allclose(found["logp"][p, g, : len(exact)], exact, atol=1e-5)
        gaps.extend(np.abs(batch.sampler_logp[p, g, : len(exact)] - exact))
    assert 1e-4 < np.mean(gaps) < 0.05
    assert run.metrics[0]["sampler_gap"] == pytest.approx(np.mean(gaps), rel=0.01)
    assert found["judge"] == "float32"


def test_logs_are_written_during_the_next_step_and_before_their_checkpoint_commits(job, tmp_path, monkeypatch):
    def slow_append(path, records):
        if path.name == "metrics.jsonl" and records[0]["step"] == 1:
            assert updated.wait(PATIENCE)
            threading.Event().wait(0.3)  # in which a save that did not wait would commit
            committed.append(run_folder.saved_steps(tmp_path))
        append(path, records)

    def update(self, state, *given):
        if state.host.step:
            updated.set()
        return step(self, state, *given)

    updated, append, step, committed = threading.Event(), run_folder.append, Learner.step, []
    monkeypatch.setattr(run_folder, "append", slow_append)
    monkeypatch.setattr(Learner, "step", update)
    jr.train(**job, checkpoint={"every": 1, "export": False}, output=tmp_path)
    assert (committed, run_folder.saved_steps(tmp_path)) == ([[]], [1, 2])
    assert [line["step"] for line in tiny.lines(tmp_path / "metrics.jsonl")] == [1, 2]


def test_a_log_that_cannot_be_written_stops_the_run_with_a_checkpoint(job, tmp_path, monkeypatch):
    def full(path, records):
        raise OSError("No space left")

    monkeypatch.setattr(run_folder, "append", full)
    with pytest.raises((OSError, jr.TrainingError), match="No space left"):
        jr.train(**job, checkpoint={"every": 1}, output=tmp_path)
    assert (run_folder.saved_steps(tmp_path)[-1], our_threads()) == (2, [])


def test_a_batch_past_the_last_step_may_fail_and_is_drawn_again_by_a_longer_run(job, tmp_path, caplog, trained_on):
    def reward(responses, trainer_state):
        return [score / (trainer_state.global_step < trainer_state.max_steps) for score in tiny.vowels(responses)]

    job |= {"data": {"train": tiny.ROWS, "shuffle": False}, "reward": reward, "output": tmp_path}
    assert jr.train(**having(job, lag=2)).step == 2
    assert caplog.text.count("The batch after the last step failed") == 1
    jr.train(**having(job, lag=2) | {"steps": 3})
    assert [example.index for batch in trained_on for example in batch.examples] == [0, 1, 2, 3, 4, 5]


def test_work_aside_keeps_the_callers_precision(model):
    with jax.default_matmul_precision("highest"):
        aside = hosts.BackgroundTask(lambda: jax.config.jax_default_matmul_precision, model.decoder.mesh)
    with aside:
        assert aside.result() == "highest"
