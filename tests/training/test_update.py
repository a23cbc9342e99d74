"""The update, through `jr.train`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from observing import LONG, SGD, change, observed, scored

import jaxrl_llm as jr
from jaxrl_llm.models import passes
from jaxrl_llm.training import learner, minibatches
from jaxrl_llm.training.optimizer import Optimizer

pytestmark = pytest.mark.slow


def squared_gap(logp, advantage, mask):
    """Couples a group's responses, as GVPO does, and promises nothing."""
    total = logp.sum(-1, keepdims=True) / 50
    return jnp.square(total - total.mean(1, keepdims=True) - advantage)


METHODS = {
    "grpo": jr.methods.grpo(beta=0.5),
    "dr_grpo": jr.methods.dr_grpo(),
    "rloo": jr.methods.rloo(beta=0.5),
    "token_mean": jr.methods.grpo(beta=0).replace(weights=jr.kernels.token_mean),
    "coupled": jr.methods.grpo(beta=0).replace(surrogate=squared_gap),
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return jr.load(tiny.write_model(tmp_path_factory.mktemp("other"), seed=1), mesh={"fsdp": 1})


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("microbatch_tokens", [128, 2048])
def test_the_loop_follows_the_gradient_of_method_loss_for_any_microbatch(
    job, model, other, one_pass, name, microbatch_tokens
):
    method, reference = METHODS[name], other if name in ("grpo", "rloo") else None
    run, (batch,) = observed(job, method, **LONG, microbatch_tokens=microbatch_tokens, reference=reference)
    assert len(set(batch.lengths.ravel())) > 3
    assert batch.lengths.sum() > 2 * 128

    def loss(model):
        logp, mask = scored(model, batch, 0.8)
        arrays = {"rewards": batch.rewards, "ref_logp": scored(other, batch, 0.8)[0], "max_length": 48}
        return method.loss(logp, mask=mask, **method.only_read(arrays))[0]

    value, expected = jax.value_and_grad(loss)(model)
    tiny.assert_close(change(model, run), expected, 2e-5)
    assert run.metrics[0]["loss"] == pytest.approx(float(value), rel=1e-4, abs=1e-6)
    assert run.metrics[0]["grad_norm"] == pytest.approx(np.linalg.norm(tiny.flat(expected)), rel=1e-4)
    assert run.metrics[0]["sampler_gap"] < 1e-5


def test_optimizer_state_is_sharded_like_the_weights(folder):
    model = jr.load(folder)
    state = learner.Learner(
        model.decoder, METHODS["grpo"], learner.Optimizers(Optimizer(optax.adam(1))), learner.Updates()
    )
    moments = state.policy.init(model.params)[0].nu
    assert moments["embed"].addressable_shards[0].data.shape == (48, 4)


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_passes_and_minibatches_keep_advantages_and_old_log_probs_fixed(job, model, other, one_pass, name):
    method, optimizer = METHODS[name], {"name": "sgd", "learning_rate": 0.02, "max_grad_norm": None}
    run, (batch,) = observed(job, method, batch_size=4, passes=2, minibatches=2, reference=other, optimizer=optimizer)
    policy = model
    for span in [slice(0, 2), slice(2, 4)] * 2:
        (old, mask), (ref, _) = scored(model, batch, 1.0, span), scored(other, batch, 1.0, span)
        arrays = {"mask": mask, "rewards": batch.rewards[span], "old_logp": old, "ref_logp": ref}
        grads = jax.grad(lambda m, s=span, a=arrays: method.loss(scored(m, batch, 1.0, s)[0], **a)[0])(policy)
        policy = jax.tree.map(lambda w, g: w - 0.02 * g, policy, grads)
    tiny.assert_close(change(model, run), change(model, policy), 1e-4)


def test_the_ratio_starts_at_one_under_top_k_and_the_kl_at_zero(job):
    method = jr.methods.grpo().replace(surrogate=lambda log_ratio: jnp.exp(log_ratio))
    rollout = job["rollout"] | {"top_k": 2, "temperature": 0.5}
    metrics = jr.train(**job | {"method": method, "rollout": rollout, "passes": 2, "optimizer": optax.sgd(0.0)}).metrics
    assert (metrics[0]["loss"], metrics[0]["kl"]) == pytest.approx((1, 0), abs=1e-6)
    assert metrics[0]["sampler_gap"] < 1e-5


def test_work_that_cannot_matter_is_not_done(job, model, one_pass, monkeypatch):
    packed, forwards, lay_out = [], [], minibatches.lay_out
    monkeypatch.setattr(minibatches, "lay_out", lambda *a: packed.append(a[2].any(-1)) or lay_out(*a))
    monkeypatch.setattr(passes.MinibatchPass, "forward", lambda *a: forwards.append(a))
    job |= {"reward": lambda responses: [0.35] * 4 + [1, 0, 0.5, 0.5]}
    lazy, _ = observed(job, METHODS["dr_grpo"])
    eager, _ = observed(
        job, METHODS["dr_grpo"].replace(surrogate=lambda log_ratio, advantage: -advantage * jnp.exp(log_ratio))
    )
    assert packed[0].tolist() == [[False] * 4, [True, True, False, False]]
    assert packed[1].all()
    assert not forwards  # no reference, and no pass for old log-probs
    tiny.assert_close(change(model, lazy), change(model, eager))
    idle = jr.train(**job | SGD | {"reward": lambda responses: [0.35] * 8})
    assert not change(model, idle).any()
    assert (idle.metrics[0]["grad_norm"], idle.metrics[0]["zero_spread"]) == (0, 1)


def test_selection_judges_raw_rewards_and_shaping_then_changes_them(job, model):
    method = jr.methods.rloo(beta=0).replace(
        select=lambda rewards: rewards < 3, shaping=lambda rewards, mask: rewards + 10 * mask.sum(-1)
    )
    run, (batch,) = observed(job | {"reward": lambda responses: [0, 1, 2, 3] * 2}, method)

    def loss(model):
        logp, mask = scored(model, batch, 1.0)
        return method.loss(logp, mask=mask, rewards=batch.rewards + 10 * batch.lengths, keep=batch.rewards < 3)[0]

    tiny.assert_close(change(model, run), jax.grad(loss)(model))


def with_logp(rewards, logp):
    return rewards[..., None] + logp


@pytest.mark.parametrize("case", ["by response", "inside the loss", "ahead", "none"])
def test_the_learner_tells_the_advantages_that_it_used(job, folder, monkeypatch, case):
    told, step = [], learner.Learner.step
    monkeypatch.setattr(learner.Learner, "step", lambda own, *a: (step(own, *a), told.append(own.advantages))[0])
    method = jr.methods.dr_grpo().replace(select=lambda rewards: rewards != 5)
    if case != "by response":
        method = jr.methods.online_dpo() if case == "none" else method.replace(advantage=with_logp)
    job |= {"reward": lambda responses: [0, 1, 2, 5, 3, 3, None, 3]}
    _, (batch,) = observed(job, method, passes=1 + (case == "ahead"))
    if case == "none":
        assert told == [None]
        return
    expected = np.array([[-2, -1, 0, np.nan], [0, 0, np.nan, 0]])
    for p, g in np.ndindex(2, 4) if case != "by response" else ():
        logp = tiny.logp(tiny.read(folder), batch.examples[p].ids, batch.tokens[p, g, : batch.lengths[p, g]])
        expected[p, g] += [2, 3][p] + logp.mean()
    np.testing.assert_allclose(told[0], expected, atol=1e-5)


def test_the_sampled_ids_are_the_trained_ids_and_inserted_ones_are_not_trained(job, folder):
    def rollout(actor, examples):
        batch = actor.generate(examples)
        batch.tokens[:], batch.origin[:] = 0, 0
        batch.tokens[..., :4], batch.origin[..., :4] = [5, 6, 9, 10], [1, 1, 2, 1]  # "a", "b" would re-encode as "ab"
        return actor.score(batch)

    method = jr.Method(
        rollout=rollout,
        advantage=lambda rewards: 0 * rewards + 1,
        surrogate=jr.kernels.plain,
        weights=jr.kernels.response_sum,
    )
    run = jr.train(**job | {"method": method, "data": {"train": [{"prompt": "c"}], "chat": False}, "steps": 1})
    expected = -tiny.logp(tiny.read(folder), [1, 7], [5, 6, 9, 10])[[0, 1, 3]].sum()
    assert run.metrics[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_prompt_outside_the_loop_is_read_as_in_training(folder, model):
    prompts = ["ab", "\n\nHuman: ab\n\nAssistant:", [{"role": "User", "content": [{"type": "text", "text": "ab"}]}]]
    logp, _ = jr.logprobs(model, prompts, ["c"] * 3)
    expected = tiny.logp(tiny.read(folder), model.tokenizer.encode("<user>ab\n<bot>"), [7])
    np.testing.assert_allclose(logp.ravel(), expected.repeat(3), atol=1e-5)
    with pytest.raises(jr.ConfigError, match=r"Prompt 1 has .* not valid JSON"):
        jr.logprobs(model, ["ab", '[{"role": "user", "content": }]'], ["c"] * 2)


def test_clipping_bounds_the_update(job, model):
    run = jr.train(**job | SGD | {"optimizer": SGD["optimizer"] | {"max_grad_norm": 0.01}})
    assert run.metrics[0]["grad_norm"] > 0.1
    assert np.linalg.norm(change(model, run)) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adafactor", optax.lion(1e-3)], ids=["adafactor", "object"])
def test_any_optax_optimizer_trains_and_resumes(job, model, optimizer, tmp_path):
    job |= {"optimizer": {"name": optimizer, "learning_rate": 1e-3} if isinstance(optimizer, str) else optimizer}
    whole = jr.train(**job)
    jr.train(**job | {"steps": 1, "output": tmp_path})
    assert change(model, whole).any()
    assert not change(whole, jr.train(**job | {"output": tmp_path})).any()


def test_a_tiny_learning_rate_still_moves_weights_under_bfloat16(job, model):
    job |= {"model": {"name": job["model"], "dtype": "bfloat16"}, "optimizer": {"learning_rate": 1e-6}, "steps": 1}
    assert np.median(np.abs(change(model, jr.train(**job)))) == pytest.approx(1e-6, rel=0.05)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted_and_three_in_a_row_stop_the_run(job):
    def poisoned(steps):
        def surrogate(logp, advantage, version):
            return -advantage * logp * jnp.where(jnp.isin(version + 1, jnp.array(steps)), jnp.nan, 1.0)

        return jr.methods.grpo(beta=0).replace(surrogate=surrogate)

    weights = []
    watch = {"steps": 6, "callbacks": lambda metrics, run: weights.append(tiny.flat(run.params))}
    run = jr.train(**job | watch | {"method": poisoned([2, 3, 5])})
    assert [metrics["skipped_updates"] for metrics in run.metrics] == [0, 1, 2, 2, 3, 3]
    assert [bool((a != b).any()) for a, b in itertools.pairwise(weights)] == [
        False,
        False,
        True,
        False,
        True,
    ]
    assert np.isfinite(weights[-1]).all()
    with pytest.raises(jr.TrainingError, match="3 steps in a row, up to step 4"):
        jr.train(**job | watch | {"method": poisoned([2, 3, 4])})
    assert jr.train(**job | {"method": poisoned([1]), "passes": 3}).metrics[-1]["skipped_updates"] == 3


def test_diverged_weights_stop_the_run_though_their_samples_all_tie(job, model):
    with pytest.raises(jr.TrainingError, match="not finite in step 1"):
        jr.train(**job | {"model": jax.tree.map(lambda weight: weight * np.nan, model)})


def test_muon_orthogonalises_each_layers_matrices(job, model):
    run = jr.train(**job | {"optimizer": {"name": "muon", "learning_rate": 0.01}, "steps": 1})
    for update in np.asarray(run.params["layers"]["o"] - model.params["layers"]["o"]):
        assert np.linalg.svd(update / 0.01, compute_uv=False)[:10] == pytest.approx(0.95, abs=0.3)
