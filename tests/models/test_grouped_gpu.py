"""The GPU's grouped matmul, in Mosaic GPU's interpreter, against a loop over the experts."""

import jax
import jax.numpy as jnp
import lowered
import numpy as np
import pytest
import tiny
from jax.experimental.pallas import mosaic_gpu

from jaxrl_llm.models.experts import Linear, grouped_mlp
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware

pytestmark = pytest.mark.slow


def test_values_and_gradients_match_with_an_empty_expert_and_rows_in_no_group():
    random, sizes = np.random.default_rng(0), np.array([70, 0, 29], np.int32)
    rows, d_out = random.normal(size=(2, 120, 128))
    weights = tuple(random.normal(0, 0.1, shape) for shape in ((3, 128, 192), (3, 128, 192), (3, 192, 128)))

    def by_loop(rows, weights):
        parts = jnp.split(rows, sizes.cumsum())
        results = [
            (jax.nn.silu(x @ gate) * (x @ up)) @ down for x, gate, up, down in zip(parts, *weights, strict=False)
        ]
        return jnp.concatenate([*results, 0 * parts[-1]])

    def by_kernel(rows, weights):
        return grouped_mlp(rows, tuple(map(Linear, weights)), jnp.asarray(sizes), tiny.swiglu, 0, gpu_kernel=True)

    def with_gradients(mlp, dtype):
        def run(rows, weights, d_out):
            out, pull = jax.vjp(mlp, rows, weights)
            return [x.astype(jnp.float32) for x in jax.tree.leaves((out, pull(d_out)))]

        return jax.device_get(jax.jit(run)(*jax.tree.map(lambda x: x.astype(dtype), (rows, weights, d_out))))

    with lowered.described(Hardware.named("h100").abstract_mesh(MeshShape())), mosaic_gpu.force_gpu_interpret_mode():
        found = with_gradients(by_kernel, jnp.bfloat16)
    for actual, expected in zip(found, with_gradients(by_loop, jnp.float32), strict=True):
        tiny.assert_close(actual, expected, 0.02)
