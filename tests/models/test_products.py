"""Gradients in bfloat16, against arithmetic and against float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.models.array_ops import contract
from jaxrl_llm.models.packing import Microbatch, Rows
from jaxrl_llm.models.token_outputs import token_outputs

pytestmark = pytest.mark.slow


def test_the_backward_products_round_the_gradient_and_sum_in_float32():
    """1 + 2**-10 rounds to 1 in bfloat16, and a running sum of ones in bfloat16 would stop at 256."""
    x, weight = jnp.ones((2, 512, 3), jnp.bfloat16), jnp.array([[1, 2, 3], [-1, -2, -3]], jnp.bfloat16)
    result, pull = jax.vjp(lambda x, weight: contract("...i,oi->...o", x, weight), x, weight)
    d_x, d_weight = pull(jnp.broadcast_to(jnp.array([1 + 2**-10, 1]), result.shape))
    assert (result.dtype, d_x.dtype, d_weight.dtype) == (jnp.float32, jnp.bfloat16, jnp.bfloat16)
    np.testing.assert_array_equal(d_x, 0)
    np.testing.assert_array_equal(d_weight, 1024)


@pytest.mark.parametrize(("family", "mesh"), [("llama", {"fsdp": 1}), ("qwen3_moe", {"fsdp": 1, "expert": 2})], ids=str)
def test_the_gradient_and_its_forward_derivative_are_near_those_of_float32(tmp_path, family, mesh):
    """The rows are long enough for the head's loop, and for experts in tiles. Routes are replayed, as ties may flip."""
    model = jr.load(tiny.write_family(tmp_path, family, **tiny.EXPERTS if "moe" in family else {}), mesh=mesh)
    random, shape = np.random.default_rng(0), (model.decoder.mesh.size, 256)
    tokens, places = random.integers(0, len(tiny.VOCAB), shape), np.broadcast_to(np.arange(256), shape)
    routes = (random.integers(0, 4, (*shape, 2, 1)) + np.array([0, 4])).astype(np.int8) if "moe" in family else None
    rows = Rows(tokens, places, np.full(shape, 256), places, places, tokens[:, ::-1], np.full(shape[0], 256), routes)

    def derivatives(dtype):
        decoder = dataclasses.replace(model.decoder, dtype=dtype)

        def loss(params, rows):
            return jnp.square(token_outputs(decoder, params, Microbatch(rows, None), ("logp",), 1.0)["logp"]).mean()

        def both(params, rows):
            return jax.jvp(lambda params: jax.grad(loss)(params, rows), (params,), (params,))

        return jax.jit(both)(model.params, rows)

    for in_bfloat16, in_float32 in zip(derivatives("bfloat16"), derivatives("float32"), strict=True):
        tiny.assert_close(in_bfloat16, in_float32, 0.1)
