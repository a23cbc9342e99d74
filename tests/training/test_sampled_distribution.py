"""The learner's log-probs are those of the distribution that the sampler drew from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxrl_llm as jr
from jaxrl_llm.models.packing import pack
from jaxrl_llm.models.passes import MinibatchPass, ModelPasses, Trained
from jaxrl_llm.models.truncation import Truncation, kept_tokens

pytestmark = pytest.mark.slow

PROMPT = [1, 9, 10]


@pytest.mark.quick
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (1, 1.0), (40, 1.0), (900, 0.5), (0, 0.95), (30, 0.7)])
def test_the_kept_tokens_are_those_that_sorting_finds(top_k, top_p):
    log_probs = jax.nn.log_softmax(np.random.default_rng(top_k).normal(0, 3, (16, 500)))
    expected = np.isfinite(tiny.truncated(np.float64(log_probs), top_k or None, top_p))
    assert (kept_tokens(log_probs, top_k, top_p) == expected).all()


@pytest.mark.parametrize("truncation", [Truncation(top_k=3), Truncation(top_p=0.3)])
def test_a_constant_reward_has_no_expected_gradient_under_truncation(model, folder, truncation):
    """With the whole distribution's log-probs it would pull mass onto the kept tokens."""
    full = tiny.distributions(tiny.read(folder), PROMPT, [0])
    chances = np.exp(tiny.truncated(full, truncation.top_k or None, truncation.top_p))[0]
    tokens = np.flatnonzero(chances)[None, :, None]
    packed = pack([PROMPT], tokens, np.ones(tokens.shape, bool), model.decoder.mesh, 64)
    net = MinibatchPass(
        ModelPasses(model.decoder, ("logp",), truncation=truncation), Trained(model.params), None, packed
    )
    view = {"logp": np.zeros(tokens.shape)}
    expected, found = net.pull(view, {"logp": np.float32(chances[tokens])})
    of_one, _ = net.pull(view, {"logp": np.float32(tokens == tokens.max())})
    assert_allclose(np.exp(found["logp"]), chances[tokens], atol=1e-5)
    assert np.linalg.norm(tiny.flat(expected)) < 1e-5 * np.linalg.norm(tiny.flat(of_one))


def test_sampler_policy_and_reference_agree_in_a_run_with_top_k_and_top_p(job):
    rollout = job["rollout"] | {"top_k": 5, "top_p": 0.8}
    keys = {"rollout": rollout, "method": {"name": "grpo", "beta": 0.1}, "steps": 1, "minibatches": 1}
    (metrics,) = jr.train(**job | keys).metrics
    assert metrics["sampler_gap"] < 1e-4
    assert abs(metrics["kl"]) < 1e-6


def test_ids_that_the_tokenizer_lacks_are_neither_drawn_nor_counted(tmp_path, folder):
    """The added rows are large, so that they would take nearly all the probability."""
    padded = tiny.write_model(tmp_path / "padded", vocab_size=64)
    weights = load_file(padded / "model.safetensors")
    added = np.random.default_rng(0).normal(0, 2, (64 - len(tiny.VOCAB), 32)).astype(np.float32)
    weights["model.embed_tokens.weight"] = np.concatenate([weights["model.embed_tokens.weight"], added])
    save_file(weights, padded / "model.safetensors")
    model, plain = jr.load(padded), jr.load(folder)
    settings = {"temperature": 1.0, "max_new_tokens": 12}
    assert jr.generate(model, ["a", "b"], **settings) == jr.generate(plain, ["a", "b"], **settings)
    assert_allclose(
        jr.logprobs(model, [PROMPT], [[7, 8]])[0][0, 0], tiny.logp(tiny.read(folder), PROMPT, [7, 8]), atol=1e-5
    )
    gradient = jax.grad(lambda model: jr.logprobs(model, [PROMPT], [[7, 8]])[0].sum())(model).params["embed"]
    assert not jnp.any(gradient[len(tiny.VOCAB) :])
    assert jnp.isfinite(gradient).all()
