"""The check of the experts' grouped products.

Axes: R rows, T tokens, A experts chosen per token, E experts, W the model's width, M an expert's width.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.doctor.comparison import TOLERANCES, Comparison, normal, with_gradients
from jaxrl_llm.models.experts import mix
from jaxrl_llm.models.grouped import GPU_KERNEL, TILES, experts_choice
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.tuning import tuning

_VARIED = ("x", "gates", "gate_weight", "up_weight", "down_weight")


def with_experts(config: dict[str, Any]) -> dict[str, Any]:
    """Return a Qwen3 config with experts in place of its MLP."""
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": config["intermediate_size"] // 4}
    return config | sizes | {"model_type": "qwen3_moe"}


def experts_comparison(network: Network, tokens: int) -> Comparison:
    """Compare a mixture of experts in value and gradient. Loads are uneven, and one expert gets no token."""
    a, dtype = network.architecture, network.dtype
    name, reason = experts_choice(network)
    if name == TILES and tokens * a.active_experts <= tuning(network.mesh).ragged_rows:
        name = "ragged_dot (XLA)"
    random = np.random.default_rng(0)
    preferences = random.gumbel(size=(1, tokens, a.experts)) - np.linspace(0, 3, a.experts)
    preferences[..., 1] = -np.inf
    chosen = np.argsort(-preferences)[..., : a.active_experts].astype(np.int32)
    gates = random.dirichlet(np.ones(a.active_experts), (1, tokens)).astype(np.float32)
    cotangent, x = normal(random, (2, 1, tokens, a.width), dtype)
    gate, up = normal(random, (2, a.experts, a.width, a.mlp), dtype, a.width**-0.5)
    down = normal(random, (a.experts, a.mlp, a.width), dtype, a.mlp**-0.5)

    def kernel(x: Array, gates: Array, gate: Array, up: Array, down: Array, chosen: Array) -> Array:
        return mix(x, chosen, gates, (gate, up, down), jax.nn.silu, network.mesh, name == GPU_KERNEL)

    inputs = (cotangent, x, gates, gate, up, down, chosen)
    functions = with_gradients(kernel, *_VARIED), with_gradients(_dense_experts, *_VARIED)
    return Comparison(*functions, inputs, TOLERANCES[dtype], name, reason)


def _dense_experts(x: Array, gates: Array, gate: Array, up: Array, down: Array, chosen: Array) -> Array:
    """Apply every expert to every token, and weight the experts that a token did not choose by 0."""
    shares = jnp.einsum("rta,rtae->rte", gates, jax.nn.one_hot(chosen, len(gate)))
    hidden = jax.nn.silu(jnp.einsum("rtw,ewm->rtem", x, gate)) * jnp.einsum("rtw,ewm->rtem", x, up)
    return jnp.einsum("rtem,emw->rtw", shares[..., None] * hidden, down)
