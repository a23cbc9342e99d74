"""Training, sampling and resuming a user's Flax NNX module, and refusing modules that packing would break."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from observing import change, observed

import jaxrl_llm as jr
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/nnx_model.py"))
ONE = {"mesh": {"fsdp": 1}}


class Windowed(EXAMPLE["Transformer"]):
    """The example's transformer with a sliding window, and with dropout, which the wrapper must turn off."""

    def __init__(self, seed=0):
        super().__init__(len(tiny.VOCAB), nnx.Rngs(seed))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, tokens, positions, attend):
        return self.dropout(super().__call__(tokens, positions, lambda *qkv: attend(*qkv, window=5)))


def causal(q, k, v, window):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(window - 1, 0))


def test_the_example_learns():
    rewards = [metrics["reward"] for metrics in EXAMPLE["main"]().metrics]
    assert rewards[0] < 0.4 < 0.85 < rewards[-1]


@pytest.mark.quick
@pytest.mark.parametrize("mesh", [{"fsdp": 1}, {"fsdp": 2, "sequence": 2, "tensor": 2}], ids=str)
def test_the_loop_follows_the_modules_own_gradient(job, one_pass, folder, mesh):
    module, method = Windowed(), jr.methods.grpo(beta=0)
    start = jr.from_nnx(module, folder, context=128, **ONE)
    run, (batch,) = observed(job | {"model": start}, method, mesh=mesh)
    assert run.metrics[0]["sampler_gap"] < 1e-5

    def loss(module):
        def group(prompt, responses):
            ids = np.concatenate([np.tile(prompt, (4, 1)), responses], 1)
            logits = module.logits(module(ids, np.indices(ids.shape)[1], causal))[:, len(prompt) - 1 : -1]
            return jnp.take_along_axis(jax.nn.log_softmax(logits), responses[..., None], -1)[..., 0]

        logp = jnp.stack([group(e.ids, tokens) for e, tokens in zip(batch.examples, batch.tokens, strict=True)])
        return method.loss(logp, mask=batch.mask, rewards=batch.rewards)[0]

    module.eval()
    found = tiny.flat(nnx.state(module, nnx.Param)) - tiny.flat(nnx.state(jr.to_nnx(run), nnx.Param))
    tiny.assert_close(found, nnx.jit(nnx.grad(loss))(module), 2e-5)


def test_its_run_resumes_and_its_folders_open_beside_a_new_module(job, folder, tmp_path):
    job |= {"model": jr.from_nnx(Windowed(), folder, context=128, **ONE), "method": "grpo"}
    jr.train(**job | {"steps": 1}, output=tmp_path)
    whole = jr.train(**job)
    assert not change(whole, jr.train(**job, output=tmp_path)).any()
    fresh = jr.from_nnx(Windowed(seed=1), folder, context=128, **ONE)
    for saved in (tmp_path, tmp_path / "model"):
        assert not change(whole, jr.load(saved, like=fresh, **ONE)).any()
        with pytest.raises(jr.ConfigError, match="as `like`"):
            jr.load(saved)


@pytest.mark.parametrize(
    "call",
    [
        lambda inner, tokens, positions, attend: inner(tokens, positions, attend).cumsum(1),
        lambda inner, tokens, positions, attend: inner(tokens, jnp.arange(tokens.shape[1]), attend),
        lambda inner, tokens, positions, attend: inner(tokens, positions, lambda q, k, v, window: v),
    ],
    ids=["recurrent", "own positions", "own attention"],
)
def test_a_module_that_packing_would_break_is_refused(folder, call):
    class Broken(Windowed):
        def __call__(self, *inputs):
            return call(super().__call__, *inputs)

    with pytest.raises(jr.ConfigError, match="only through `attend`"):
        jr.from_nnx(Broken(), folder, context=128)


def test_attention_inside_a_transformation_is_refused(folder):
    class Rematerialised(Windowed):
        def __call__(self, tokens, positions, attend):
            return jax.checkpoint(lambda t: Windowed.__call__(self, t, positions, attend))(tokens)

    with pytest.raises(jr.ConfigError, match="inside a transformation"):
        jr.from_nnx(Rematerialised(), folder, context=128)


def test_a_head_that_returns_bfloat16_still_samples(folder):
    class LowPrecision(Windowed):
        def logits(self, hidden):
            return super().logits(hidden).astype(jnp.bfloat16)

    assert jr.generate(jr.from_nnx(LowPrecision(), folder, context=128, **ONE), "hi", max_new_tokens=4, temperature=1.0)


def test_a_slot_that_idles_past_the_context_spoils_no_other(folder):
    sampler = Sampler(jr.from_nnx(Windowed(), folder, context=128, **ONE), Sampling(100))
    sampler.stops, keys = np.zeros_like(sampler.stops), sample_keys(jax.random.key(0), np.arange(2), 1)
    samples = sampler.generate([[3] * 88, [4] * 5], keys, np.array([[40], [100]]))
    assert (samples.logp[1] < 0).all()
