"""Critics, the trust region, and the pretraining mix."""

import jax
import numpy as np
import pytest
import tiny
from observing import LONG, change, observed, scored

import jaxrl_llm as jr
from jaxrl_llm.models.packing import pack
from jaxrl_llm.models.passes import MinibatchPass, ModelPasses, Trained
from jaxrl_llm.models.token_outputs import ValueHead
from jaxrl_llm.parts import Scope
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow


@pytest.fixture
def inside(monkeypatch):
    """The state and the frozen weights, as the last step left them."""
    seen, step = {}, Learner.step

    def spy(self, state, frozen, *more):
        seen.update(state=state, frozen=frozen)
        return step(self, state, frozen, *more)

    monkeypatch.setattr(Learner, "step", spy)
    return seen


def responses(batch):
    for p, g in np.ndindex(batch.keep.shape):
        yield batch.examples[p].ids.tolist(), batch.tokens[p, g, : batch.lengths[p, g]].tolist()


@pytest.mark.parametrize("reads", ["before", "after", "mean"])
def test_a_probe_reads_the_state_that_it_names(model, folder, reads):
    """With a token's embedding as its weights, a value is that token's logit."""
    prompts, tokens = [[1, 5, 6], [1, 5, 9, 9]], np.array([[[7, 8, 9], [7, 9, 9]], [[5, 5, 5], [6, 7, 8]]])
    packed = pack(prompts, tokens, tokens > 0, model.decoder.mesh, 128)
    trained = Trained(model.params, {"out": model.params["embed"][7], "out_bias": np.float32(0.5)})
    net = MinibatchPass(ModelPasses(model.decoder, ("values",), probe=ValueHead(reads)), trained, None, packed)
    values = net.forward({"values": np.zeros(tokens.shape, np.float32)})["values"]
    for p, g in np.ndindex(2, 2):
        z = tiny.logits(tiny.read(folder), [*prompts[p], *tokens[p, g]])[:, 7] + 0.5
        expected = {"before": z[-4:-1], "after": z[-3:], "mean": (z.cumsum() / np.arange(1, len(z) + 1))[-4:-1]}
        np.testing.assert_allclose(values[p, g], expected[reads], atol=1e-5)


@pytest.mark.parametrize("network", ["own", "shared", "detached"])
def test_a_critics_first_step_is_the_regression_gradient_and_only_a_shared_one_moves_the_policy(
    job, model, folder, inside, network
):
    settings = {"network": network, "targets": jr.kernels.returns, "learning_rate_scale": 0.01}
    idle = jr.methods.actor_critic().replace(critic=settings, adjustments=lambda advantage: 0 * advantage)
    run, (batch,) = observed(job, idle)
    probe, weights = inside["state"].auxiliary["critic"]["params"]["probe"], tiny.read(folder)
    logits = [tiny.logits(weights, prompt + response)[len(prompt) - 1 : -1] for prompt, response in responses(batch)]
    returns = batch.rewards.ravel().repeat(batch.lengths.ravel())
    expected = 0.01 * (returns[:, None] * np.concatenate(logits)).mean(0)  # the head, seen through the embedding
    np.testing.assert_allclose(weights["model.embed_tokens.weight"] @ probe["out"], expected, atol=1e-7)
    assert probe["out_bias"] == pytest.approx(0.01 * returns.mean(), rel=1e-5)
    assert run.metrics[0]["loss/critic"] == pytest.approx(np.square(returns).mean() / 2, rel=1e-5)

    run, _ = observed(job, idle, steps=2)  # the head is no longer zero
    assert change(model, run).any() == (network == "shared")
    own = inside["state"].auxiliary["critic"]["params"].get("network")
    assert (own is not None and (tiny.flat(own) != tiny.flat(model.params)).any()) == (network == "own")


@pytest.mark.parametrize("method", [jr.methods.vapo(warmup=0), jr.methods.flowrl()], ids=["own", "shared"])
def test_one_pass_and_two_give_the_policy_and_the_critic_the_same_updates(job, model, inside, method):
    ends, keys = [], {"optimizer": {"name": "sgd", "learning_rate": 0.05}, "microbatch_tokens": 128, "passes": 2}
    for two_passes in (False, True):
        run, _ = observed(job, method, two_passes, **LONG | keys)
        ends.append((change(model, run), inside["state"].auxiliary["critic"]["params"]["probe"]))
    for pair in zip(*ends, strict=True):
        tiny.assert_close(*pair, 1e-4)


def test_in_its_warmup_only_the_critic_learns(job, model):
    moved, method = [], jr.methods.vc_ppo(warmup=12).replace(minibatches=1)
    job |= {"reward": lambda responses: [2.0] * 8, "optimizer": {"learning_rate": 0.01}, "steps": 13}
    run = jr.train(**job | {"method": method, "callbacks": lambda _, run: moved.append(bool(change(model, run).any()))})
    assert moved == [False] * 12 + [True]
    assert run.metrics[0]["loss/critic"] == pytest.approx(2)
    assert run.metrics[11]["loss/critic"] < 0.5


def test_the_policys_schedule_spans_what_the_warmup_leaves(job):
    job |= {"optimizer": {"learning_rate": {"name": "linear_schedule", "init_value": 0.04, "end_value": 0.0}}}
    job |= {"method": jr.methods.vc_ppo(warmup=2), "minibatches": 1, "steps": 4, "checkpoint": {"best": "-loss/critic"}}
    metrics = jr.train(**job).metrics
    assert [line["learning_rate"] for line in metrics[2:]] == pytest.approx([0.04, 0.02])
    assert ["sampler_gap" in line for line in metrics] == [False, False, True, True]


def test_a_surrogate_that_reads_an_own_critic_waits_for_its_values():
    baselined = jr.kernels.per_response(lambda logp, rewards, old_values: (old_values - rewards[..., None]) * logp)
    method = jr.methods.actor_critic().replace(surrogate=baselined)
    assert method.needs.scope is not Scope.RESPONSE
    assert method.replace(critic={"network": "shared"}).needs.scope is Scope.RESPONSE


def test_with_lora_policy_critic_and_reference_share_one_base(job, inside, tmp_path):
    job |= {"model": {"name": job["model"], "lora": {"rank": 2}}, "method": {"name": "ppo", "beta": 0.1}, "steps": 3}
    whole = jr.train(**job)
    frozen, critic = inside["frozen"], inside["state"].auxiliary["critic"]["params"]["network"]
    assert frozen.critic_base is frozen.base is frozen.reference.params
    assert jax.tree.structure(critic) == jax.tree.structure(whole.params)
    assert critic["layers"]["q_b"].any()
    assert (critic["layers"]["q_b"] != whole.params["layers"]["q_b"]).any()
    jr.train(**job | {"steps": 2, "output": tmp_path})
    assert not change(whole, jr.train(**job | {"output": tmp_path})).any()


def test_a_critic_may_start_from_another_model_and_holds_no_output_embedding(job, inside, tmp_path):
    other = tiny.write_family(tmp_path / "other", "llama", num_hidden_layers=1, tie_word_embeddings=False)
    run = jr.train(**job | {"method": {"name": "ppo", "critic": {"model": str(other)}}})
    network = inside["state"].auxiliary["critic"]["params"]["network"]
    assert (len(network["layers"]["q"]), "head" in network) == (1, False)
    assert run.metrics[-1]["critic/grad_norm"] > 0


def exact_kl(before, after, batch, temperature):
    """In float64, per token."""
    pairs = [[tiny.distributions(w, *pair, temperature) for pair in responses(batch)] for w in (before, after)]
    old, new = map(np.concatenate, pairs)
    return (np.exp(old) * (old - new)).sum(-1).mean()


def test_the_curvature_is_the_exact_kls_and_the_step_stays_in_its_trust_region(job, model, folder, tmp_path):
    seen = {}

    def step(problem):
        seen.update(along=problem.grads, product=problem.curvature(problem.grads), before=problem.loss)
        params, metrics = jr.methods.trust_region(problem, max_kl=0.02)
        seen["after"] = problem.measure(params)[0]
        return params, metrics

    run, (batch,) = observed(job, jr.methods.trpo().replace(step=step), **LONG, microbatch_tokens=256)
    run.save(tmp_path / "moved")
    kl, start = exact_kl(tiny.read(folder), tiny.read(tmp_path / "moved"), batch, 0.8), tiny.read(folder)
    assert 0.01 < kl <= 0.02
    assert run.metrics[0]["step/kl"] == pytest.approx(kl, rel=1e-3)
    assert seen["after"] < seen["before"] - 0.01

    model.replace(params=seen["along"]).save(tmp_path / "along")
    along = tiny.read(tmp_path / "along")
    near = exact_kl(start, {name: w + 1e-5 * along[name] for name, w in start.items()}, batch, 0.8)
    assert tiny.flat(seen["along"]) @ tiny.flat(seen["product"]) == pytest.approx(2 * near / 1e-10, rel=2e-3)


def test_the_trust_region_works_through_experts(job, tmp_path):
    job |= {"model": tiny.write_family(tmp_path / "moe", "qwen3_moe", **tiny.EXPERTS), "steps": 1}
    run = jr.train(**job | {"method": jr.methods.grpo(beta=0).replace(step=jr.methods.trust_region)})
    assert 0.005 < run.metrics[0]["step/kl"] <= 0.01


def test_the_pretraining_mix_adds_the_weighted_gradient_of_its_text(job, model):
    ids = [*model.tokenizer.encode("cde fgh ijk lmnop"), tiny.EOS][:19]
    pieces = [ids[:10], ids[9:]]
    job |= {"data": {"train": tiny.ROWS, "pretraining": [{"text": "cde fgh ijk lmnop"}]}}
    method = jr.methods.grpo(beta=0).replace(pretraining={"weight": 3.0, "ratio": 2, "length": 9})
    run, (batch,) = observed(job, method, rollout=job["rollout"] | {"temperature": 0.5})

    def text_loss(model):
        return -3 * jr.logprobs(model, [piece[:1] for piece in pieces], [piece[1:] for piece in pieces])[0].mean()

    def loss(model):
        logp, mask = scored(model, batch, 0.5)
        return method.loss(logp, mask=mask, rewards=batch.rewards)[0] + text_loss(model)

    tiny.assert_close(change(model, run), jax.grad(loss)(model), 2e-5)
    assert run.metrics[0]["loss/pretraining"] == pytest.approx(float(text_loss(model)), rel=1e-5)
