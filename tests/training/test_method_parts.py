"""The parts of a method that act outside its loss: refills, resets, rollouts, prompt sources and state."""

import itertools

import jax
import numpy as np
import pytest
import tiny
from observing import SGD, change, observed, scored

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow

IN_ORDER = {"data": {"train": tiny.ROWS, "shuffle": False}}


@pytest.fixture
def trained_on(monkeypatch):
    batches, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: batches.append(given[3]) or step(*given))
    return batches


def mixed_for(*answers):
    return lambda answer: [float(a in answers and n % 4 == 0) for n, a in enumerate(answer)]


def indices(batch):
    return [example.index for example in batch.examples]


def test_a_refill_samples_new_prompts_until_the_batch_is_full_and_logs_all_that_it_sampled(job, model, trained_on):
    job |= IN_ORDER | {"reward": mixed_for("1", "4", "5")}
    method = jr.methods.dapo()
    run, sampled = observed(job, method)
    (batch,), metrics = trained_on, run.metrics[0]
    assert (list(map(indices, sampled)), indices(batch)) == ([[0, 1], [2, 3], [4, 5]], [1, 4])
    assert (batch.tokens[1] == sampled[2].tokens[0]).all()
    assert (batch.responses[1], batch.group_ids[:, 0].tolist()) == (sampled[2].responses[0], [1, 4])
    assert (metrics["rounds"], metrics["kept"], metrics["reward"], metrics["zero_spread"]) == (3, 1, 3 / 24, 0.5)

    def loss(model):
        logp, mask = scored(model, batch, 1.0)
        return method.loss(logp, mask=mask, rewards=batch.rewards - np.clip((batch.lengths - 6.4) / 1.6, 0, 1))[0]

    tiny.assert_close(change(model, run), jax.grad(loss)(model))


def test_a_refill_that_runs_out_trains_on_what_it_has_and_warns_once(job, trained_on, caplog):
    job |= IN_ORDER | {"reward": mixed_for("3"), "method": {"name": "dapo", "refill": {"rounds": 2}}}
    first, second = jr.train(**job).metrics
    assert [(m["rounds"], m["kept"], m["grad_norm"] > 0) for m in (first, second)] == [(2, 0.5, True), (2, 0, False)]
    assert list(map(indices, trained_on)) == [[0, 3], [4, 5]]
    assert caplog.text.count("only 1 of 4 groups gave a signal") == caplog.text.count("gave a signal") == 1


def test_gpg_stops_at_its_share_and_keeps_the_silent_groups(job, trained_on):
    run = jr.train(**job | IN_ORDER | {"reward": mixed_for("2"), "method": "gpg", "steps": 1})
    assert (run.metrics[0]["rounds"], indices(trained_on[0]), trained_on[0].keep.all()) == (2, [0, 2], True)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_reset_makes_the_policy_the_reference(job, lora):
    method = jr.methods.grpo().replace(resets={"every": 2})
    run = jr.train(**job | {"model": {"name": job["model"], "lora": lora}, "method": method, "steps": 4})
    assert [(m["kl"] > 1e-6, m["resets"]) for m in run.metrics] == [(False, 0), (True, 1), (False, 1), (True, 2)]


def test_a_reset_clears_the_moments_and_not_the_schedule(job, model):
    weights, rate = [tiny.flat(model.params)], {"name": "linear_schedule", "init_value": 3e-3, "end_value": 0.0}
    job |= {"optimizer": {"name": "adam", "learning_rate": rate}, "method": "mdpo", "minibatches": 1, "steps": 3}
    jr.train(**job, callbacks=lambda _, run: weights.append(tiny.flat(run.params)))
    sizes = [np.quantile(np.abs(b - a), [0.1, 0.9]) for a, b in itertools.pairwise(weights)]
    np.testing.assert_allclose(sizes, [[3e-3] * 2, [2e-3] * 2, [1e-3] * 2], rtol=0.01)  # Adam's first step is a sign


def test_a_reset_follows_stalled_evaluations_wherever_the_run_was_stopped(job, tmp_path):
    def reward(responses, trainer_state):
        return [{2: 0.5, 4: 0.7, 6: 0.7, 8: 0.6}.get(trainer_state.global_step, 0.0)] * len(responses)

    job |= {"data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}, "reward": reward, "eval": {"every": 2}}
    job |= {"method": {"name": "prorl", "refill": None}, "output": tmp_path, "checkpoint": {"export": False}}
    jr.train(**job | {"steps": 7})
    assert [metrics["resets"] for metrics in jr.train(**job | {"steps": 9}).metrics[1:]] == [0] * 7 + [1, 1]


def test_remax_compares_with_the_greedy_decode_and_does_not_train_on_it(job, model):
    _, (batch,) = observed(job, jr.methods.remax(beta=0))
    greedy = jr.generate(model, [example.ids for example in batch.examples], max_new_tokens=8)
    np.testing.assert_allclose(batch.baseline, np.array(tiny.vowels(greedy))[:, None].repeat(4, 1), rtol=1e-6)
    assert batch.tokens.shape[1] == 4


def test_rft_trains_on_the_same_distinct_samples_of_the_starting_model_in_every_epoch(job, model):
    job |= {"data": {"train": tiny.ROWS[:2], "shuffle": False}, "reward": lambda responses: [1] * 8}
    run, (first, second) = observed(job, jr.methods.rft(), steps=2, rollout=job["rollout"] | {"temperature": 0.05})
    assert change(model, run).any()
    assert (first.tokens == second.tokens).all()
    np.testing.assert_allclose(second.sampler_logp * second.mask, scored(model, second, 0.05)[0], atol=1e-3)
    assert first.keep.sum(-1).tolist() == [len(set(texts)) for texts in first.responses]
    assert not first.keep.all()


def test_aapo_scores_a_group_from_the_reference_as_its_baseline(job, tmp_path):
    calls, mute = [], tiny.write_model(tmp_path / "mute", generation={"eos_token_id": list(range(48))})
    job |= {"reward": lambda completion_ids: calls.append(list(map(len, completion_ids))) or calls[-1]}
    _, (batch,) = observed(job, jr.methods.aapo(), reference=str(mute))
    assert (batch.baseline == 1).all()
    assert batch.rewards.ravel().tolist() == calls[0] != calls[1]


def test_mixer_imitates_less_of_the_answer_as_epochs_pass(job, model, folder):
    rows = [{"prompt": "x", "answer": "cdefg"}, {"prompt": "y", "answer": "c"}]
    run, batches = observed(job, jr.methods.mixer(every=1), data={"train": rows, "shuffle": False}, steps=3)
    assert [(batch.origin == 3).sum(-1)[:, 0].tolist() for batch in batches] == [[5, 2], [2, 2], [0, 0]]
    first = batches[0]
    assert all(text.startswith("cdefg") for text in first.responses[0])
    assert (first.responses[1], first.lengths[1].tolist(), first.truncated[1].any()) == (["c"] * 4, [2] * 4, False)
    logp, sampled = np.asarray(scored(model, first, 1.0)[0]), first.origin == 1
    np.testing.assert_allclose(first.sampler_logp[sampled], logp[sampled], atol=1e-5)
    advantage = np.where(sampled, first.rewards[..., None], 1)  # the baseline starts at 0
    assert run.metrics[0]["loss/surrogate"] == pytest.approx(-(advantage * logp).sum() / 8, rel=1e-5)


@pytest.mark.parametrize(("rate", "half_life", "kept"), [(0.0, 0.06, 0.96), (1.0, 0.06, 0.875), (1.0, 1e6, 0.96)])
def test_spos_value_starts_from_samples_and_forgets_faster_when_the_policy_moves(job, rate, half_life, kept):
    given = iter([1, 1, 1, 0] * 2 + [1, 0] + [0] * 4)  # four to start each prompt's value, then one a step

    def reward(responses):
        return [next(given) for _ in responses]

    job |= {"data": {"train": tiny.ROWS[:2]}, "reward": reward, "rollout": {"group_size": 1, "max_new_tokens": 8}}
    tracked = jr.bind(jr.rollouts.against_tracked, samples=4, half_life=half_life)
    method = jr.methods.spo().replace(prompts=jr.prompts.Epochs(), rollout=tracked)
    keys = {"steps": 3, "optimizer": SGD["optimizer"] | {"learning_rate": rate}}
    _, batches = observed(job | {"data": {"train": tiny.ROWS[:2], "shuffle": False}}, method, **keys)
    wins, count = 0.96 * 8 * 0.7 + 1, 0.96 * 8 + 1
    expected = [3.5 / 5, wins / count, kept * wins / (kept * count + 1)]
    np.testing.assert_allclose([batch.baseline[0, 0] for batch in batches], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "weights"), [(jr.prompts.Failing(), [0.9, 0.5, 0.1]), (jr.prompts.Uncertain(), [0.35, 0.55, 0.35])]
)
def test_prioritised_sources_draw_in_proportion_to_what_they_have_seen(source, weights):
    order = Order([Example(index, "", [], {}, "") for index in range(3)], True, 0)
    seen = {"examples": order.examples, "rewards": np.zeros((3, 4)), "estimates": None}
    state = source.observe(source.init(3), type("Batch", (), seen | {"correct": np.arange(4) < [[0], [2], [4]]}))
    counts = np.zeros(3)
    for _ in range(2000):
        state, (example,) = source.draw(state, order, 1)
        counts[example.index] += 1
    np.testing.assert_allclose(counts / 2000, np.array(weights) / sum(weights), atol=0.035)
    assert len({example.index for example in source.draw(state, order, 3)[1]}) == 3


def test_stateful_kernels_are_renewed_once_a_step_and_logged(job):
    method = jr.methods.magic(target=9.0, rate=0.25, limit=0.6).replace(shaping=jr.kernels.RunningZscore())
    run, batches = observed(job, method, steps=3, passes=2, optimizer={"name": "sgd", "learning_rate": 0.0})
    assert [m["state/AdaptiveEntropy/weight"] for m in run.metrics] == pytest.approx([0.25, 0.5, 0.6])
    assert [-m["loss/penalties"] / m["entropy"] for m in run.metrics] == pytest.approx([0, 0.25, 0.5], rel=1e-4)
    assert run.metrics[-1]["state/RunningZscore/variance"] == pytest.approx(np.var([b.rewards for b in batches]), 1e-5)


def test_magistral_standardises_within_each_minibatch(job, model):
    job |= {"reward": lambda responses: [0, 0, 0, 1, 0, 0, 0, 100], "minibatches": 2}
    job |= {"optimizer": {"name": "sgd", "learning_rate": 0.01, "max_grad_norm": None}, "steps": 1}
    by_group = jr.methods.magistral().replace(advantage=jr.kernels.zscore, adjustments=())
    ours, same = (change(model, jr.train(**job | {"method": m})) for m in (jr.methods.magistral(), by_group))
    tiny.assert_close(ours, same, 1e-4)


def test_reward_functions_reach_the_method_apart_with_their_weights_and_can_decide_what_is_correct(job, model):
    job |= {"reward": [{"name": lambda responses: [0, 0, 9, 9] * 2, "weight": 3}, lambda responses: [0, 1] * 4]}
    correct = jr.bind(jr.kernels.component_above, index=1)
    method = jr.methods.gdpo().replace(correct=correct, terms=jr.kernels.correct_nll)
    run, (batch,) = observed(job, method)

    def loss(model):
        logp, mask = scored(model, batch, 1.0)
        advantage = np.array([[-4, -2, 2, 4]] * 2) / np.sqrt(80 / 7)
        return method.loss(logp, mask=mask, advantage=advantage, correct=np.array([[0, 1, 0, 1]] * 2))[0]

    tiny.assert_close(change(model, run), jax.grad(loss)(model))


@pytest.mark.parametrize(
    ("correction", "factor"), [("truncated_is", 2), ("masked_is", 0), ({"name": "masked_is", "cap": 5}, 3)]
)
def test_a_correction_scales_the_update_by_the_samplers_mismatch(job, model, correction, factor):
    def unlike(actor, examples):
        batch = jr.rollouts.independent(actor, examples)
        return batch.replace(sampler_logp=batch.sampler_logp - np.float32(np.log(3)))

    plain = change(model, jr.train(**job | SGD))
    run = jr.train(**job | SGD | {"method": job["method"] | {"rollout": unlike, "corrections": correction}})
    np.testing.assert_allclose(change(model, run), factor * plain, atol=1e-4)


def test_a_list_of_kernels_can_add_to_the_presets_and_warns_if_it_drops_them(caplog):
    method, description = build_method({"name": "clip_cov", "fraction": 0.1, "corrections": ["preset", "truncated_is"]})
    assert method.corrections == (*jr.methods.clip_cov(fraction=0.1).corrections, jr.kernels.truncated_is)
    assert build_method(description)[0] == method
    assert build_method({"name": "trpo", "step": False})[0].step is None
    assert not caplog.text
    assert build_method({"name": "clip_cov", "corrections": "truncated_is"})[0].corrections == method.corrections[1:]
    assert "replaces clip_cov's own covariance_drop" in caplog.text


def test_a_correction_leaves_demonstrations_alone(job, model):
    job |= SGD | {"data": [{"prompt": "x", "answer": "cdefg"}]}
    ends = [
        change(model, jr.train(**job | {"method": {"name": "mixer", "corrections": c}})) for c in (None, "masked_is")
    ]
    tiny.assert_close(*ends, 1e-4)


def test_the_epoch_counts_the_prompts_of_refills(job):
    epochs = []
    job |= {"reward": lambda responses, trainer_state: epochs.append(trainer_state.epoch) or [0] * 8}
    jr.train(**job | {"method": {"name": "dapo", "refill": {"rounds": 3}}})
    assert epochs == [0] * 3 + [1] * 3


def test_a_rollout_without_routes_turns_replay_off_and_refuses_a_balance_loss(job, no_weights, tmp_path):
    job |= {"model": tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS), "method": "rft"}
    config = parse(job)
    assert not build_job(config, RunStart.of(config))[0].updates.replay
    with pytest.raises(jr.ConfigError, match="rft's rollout does not keep"):
        jr.train(**job, moe={"balance": 0.1})


def test_clip_fraction_counts_the_tokens_that_a_clip_silences(job):
    fractions = [
        jr.train(**job | SGD | {"method": {"name": name, "beta": 0, **clips}, "passes": 2}).metrics[0]["clip_fraction"]
        for name, clips in (("grpo", {"clip_low": 0, "clip_high": 0}), ("cispo", {}))
    ]
    assert 0.25 < fractions[0] <= 0.5  # none in the first pass, and most in the second
    assert fractions[1] == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": {"name": "ppo", "critic": {"network": "sahred"}}}, "Did you mean 'shared'"),
        ({"method": {"name": "ppo", "critic": {"warmpu": 1}}}, "method.critic.warmpu is not a setting.*'warmup'"),
        ({"method": {"name": "ppo", "critic": "shared"}}, "must be null, or a mapping"),
        ({"method": {"name": "ppo", "critic": None}}, "needs 'values'. Set method.critic"),
        ({"method": {"name": "ppo", "critic": {"model": "./nowhere"}}}, "does not exist"),
        ({"method": {"name": "ppo", "lam": 1.5}}, "ppo's lam is 1.5. It must be from 0 to 1"),
        ({"method": {"name": "grpo", "critic": True}}, "method.critic is set, but.*reads its values"),
        ({"method": {"name": "topr", "costs": "kl_cost"}}, "method.costs is set, but.*reads its rewards"),
        ({"method": {"name": "grpo", "advantage": "minus_baseline"}}, "needs 'baseline'. Set method.rollout"),
        ({"method": {"name": "dapo", "refill": {"rounds": 0}}}, "refill's rounds is 0"),
        ({"method": {"name": "grpo", "resets": {}}}, "resets would do nothing"),
        ({"method": {"name": "grpo", "corrections": {"name": "truncated_is", "level": "word"}}}, "one of: token"),
        ({"method": {"name": "grpo", "costs": {"name": "AdaptiveKL", "target": -1}}}, "target is -1"),
        ({"method": {"name": "grpo", "correct": {"name": "component_above", "index": 1}}}, "there are 1 rewards"),
        ({"method": {"name": "trpo", "step": {"name": "trust_region", "tries": 0}}}, "tries is 0"),
        ({"method": {"name": "grpo", "beta": 0.1, "penalties": "entropy_bonus"}}, r"beta would do nothing.*\[preset"),
        ({"method": {"name": "dapo", "clip_high": 0.5, "surrogate": "clipped"}}, "clip_high would do nothing"),
        ({"method": {"name": "gdpo", "shaping": "soft_overlong"}}, "method.shaping is set, but"),
        ({"method": {"name": "reinforce", "ratio": "sequence_ratio"}}, "neither plain nor.*reads its log_ratio"),
        ({"method": {"name": "ppo", "critic": {"loss": None}}}, "would not learn"),
        ({"method": {"name": "dr_grpo", "resets": {"patience": 2}}}, "patience counts evaluations"),
        ({"method": {"name": "dr_grpo", "resets": {"every": 2, "optimizer": False}}}, "nothing that it would reset"),
        ({"method": {"name": "rft", "advantage": "minus_baseline"}}, "needs 'baseline'"),
        ({"method": {"name": "spo", "prompts": {"name": "Uncertain", "floor": 0}}}, "floor is 0"),
        ({"method": {"name": "dr_grpo", "surrogate": lambda **arrays: arrays["entropy"]}}, "KeyError: 'entropy'"),
        ({"method": "ppo", "optimizer": {"mask": dict.fromkeys(("embed", "layers", "norm"), True)}}, "For the critic"),
        ({"method": "aapo", "checkpoint": {"best": "-kl"}}, "does not log"),
        ({"method": {"name": "pkpo", "k": 8}}, "k is 8, but a group has 4"),
        ({"method": {"name": "gvpo", "beta": 0}}, "beta is 0.*above 0"),
        ({"method": {"name": "mixer", "column": "anwser"}}, "row 1 has no column 'anwser'.*'answer'"),
        ({"method": {"name": "spo", "rollout": {"name": "against_tracked", "least": 1}}}, "must rise from 0"),
        ({"data": {"train": tiny.ROWS, "pretraining": [{"text": "a"}]}}, "grpo would not read it"),
        (
            {"method": "rlhf", "data": {"train": tiny.ROWS, "pretraining": [{"txt": "a"}]}},
            "row 1 has no column 'text'",
        ),
        ({"method": "rlhf", "data": {"train": tiny.ROWS, "pretraining": [{"text": "a"}]}}, "3 tokens, too few"),
    ],
)
def test_a_wrong_part_is_explained_before_weights_load(job, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


def test_a_rollout_cannot_declare_an_array_that_does_not_exist():
    with pytest.raises(jr.ConfigError, match="Did you mean 'baseline'"):
        jr.rollouts.declare("baselin")


@pytest.mark.parametrize("ids", [[[0, 0, 1, 1], [2, 2, 3, 3]], [[0] * 4] * 2], ids=["split", "joined"])
def test_a_rollouts_own_groups_are_refused_unless_a_kernel_reads_them(job, ids):
    def regrouped(actor, examples):
        return jr.rollouts.independent(actor, examples).replace(group_ids=np.array(ids, np.int32))

    with pytest.raises(jr.TrainingError, match="group_ids are not the rows of its batch, but zscore does not read"):
        jr.train(**job | {"method": job["method"] | {"rollout": regrouped}})
