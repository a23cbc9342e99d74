"""A head that gives one number a token, such as a critic's value. One that reads "logp" stands for the model's own."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.network import Params
from jaxrl_llm.models.packing import Rows
from jaxrl_llm.models.products import contract
from jaxrl_llm.models.scatter import add_rows, take_rows


@dataclasses.dataclass(frozen=True)
class Probe:
    reads: str = "before"  # the token's parent's state; "after" for its own; "mean" for that of all its ancestors
    layers: int = 1
    detached: bool = False  # whether its gradient stops at the hidden states

    def init(self, width: int, key: Array) -> Params:
        """The last layer is zero, so that the first values are."""
        if self.reads == "logp":
            return {}
        params, bound = {"out": jnp.zeros(width), "out_bias": jnp.zeros(())}, width**-0.5
        for number in range(self.layers - 1):
            drawn = jax.random.uniform(jax.random.fold_in(key, number), (width, width), minval=-bound, maxval=bound)
            params |= {f"hidden_{number}": drawn, f"hidden_{number}_bias": jnp.zeros(width)}
        return params

    def __call__(self, params: Params, hidden: Array, rows: Rows) -> Array:
        """From hidden states [R, L, width] to a float32 number at each target, [R, M]."""
        x = (jax.lax.stop_gradient(hidden) if self.detached else hidden).astype(jnp.float32)
        if self.reads == "mean":  # a token joins the running sum where it stands, and leaves where its subtree ends
            leaving = jax.vmap(add_rows)(jnp.zeros_like(x), rows.end, x)
            x = (x - leaving).cumsum(1) / (rows.positions[..., None] + 1)
        x = jax.vmap(take_rows)(x, rows.places if self.reads == "after" else rows.sources)
        for number in range(self.layers - 1):
            weight = params[f"hidden_{number}"].astype(hidden.dtype)
            x = contract("rmi,oi->rmo", x, weight) + params[f"hidden_{number}_bias"]
            x = jax.nn.standardize(jax.nn.gelu(x, approximate=False))
        return (x * params["out"]).sum(-1) + params["out_bias"]  # one column is no work for a matrix unit
