"""LoRA (Hu et al. 2021, arXiv:2106.09685), in which a frozen matrix W acts as W + alpha / rank * B A.

This file holds the settings of an adapter, the table of its weights and their initial values. `peft.py` reads and
writes adapters.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.architecture import Table, Weight
from jaxrl_llm.models.array_ops import contract

Adapter = dict[str, Any]  # A pytree whose "layers" has NAME_a [layers, rank, in] and NAME_b [layers, out, rank].

_PROJECTIONS = (
    *("q", "k", "v", "qkv", "q_down", "q_up", "kv_down", "kv_up", "o"),
    *("gate", "up", "gate_up", "down", "shared_gate", "shared_up", "shared_down"),
)


@dataclasses.dataclass(frozen=True)
class Lora:
    """An [adapter](models.md#lora), which is trained in place of the model.

    Attributes:
        rank: A frozen `W` acts as `W + alpha / rank * B A`, where `A` has `rank` rows.
        alpha: The numerator of the adapter's scale. By default it is twice the rank.
        targets: The projections to adapt, from `q`, `k`, `v`, `o`, `gate`, `up` and `down`, or PEFT's names such as
            `q_proj`. Some families have [others](models.md#lora). By default all are adapted. Routed experts and
            routers cannot be adapted.
    """

    rank: int = 16
    alpha: float | None = None
    targets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ConfigError(f"rank is {self.rank}. It must be 1 or more.")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ConfigError(f"alpha is {self.alpha}. It must be above 0.")

    @property
    def scale(self) -> float:
        """Return alpha / rank, the factor on B A."""
        return 2.0 if self.alpha is None else self.alpha / self.rank

    def resolved(self, table: Table) -> "Lora":
        """Return a copy with the defaults filled in for a model, and PEFT's target names translated."""
        layers = table.get("layers")
        if not isinstance(layers, dict):
            raise ConfigError(
                "model.lora is set, but the model is a Flax NNX module, which cannot take an adapter. "
                "Leave model.lora out."
            )
        available = [name for name in _PROJECTIONS if name in layers]
        chosen = set() if self.targets else set(available)
        for target in self.targets:
            matches = {name for name in available if target in (name, layers[name].stored_as.split(".")[-2])}
            if not matches:
                raise ConfigError(
                    f"model.lora.targets has {target!r}, which cannot take an adapter in this model. "
                    f"{suggest(target, available)}"
                )
            chosen |= matches
        return Lora(self.rank, self.scale * self.rank, tuple(name for name in available if name in chosen))

    def table(self, base: Table) -> Table:
        """Return the adapter's table, which has `NAME_a` and `NAME_b` for each target, stored under PEFT's names."""
        layers = {}
        for name in self.targets:
            weight = base["layers"][name]
            count, outputs, inputs = weight.shape
            _, out_axis, in_axis = weight.axes.split()
            stem = f"base_model.model.{weight.stored_as.removesuffix('.weight')}"
            factor = functools.partial(Weight, first_layer=weight.first_layer)
            layers[f"{name}_a"] = factor(f"{stem}.lora_A.weight", (count, self.rank, inputs), f"_ _ {in_axis}")
            layers[f"{name}_b"] = factor(f"{stem}.lora_B.weight", (count, outputs, self.rank), f"_ {out_axis} _")
        return {"layers": layers}

    def merge(self, weight: Array, a: Array, b: Array) -> Array:
        """Return weight [..., out, in] + scale * b [..., out, rank] @ a [..., rank, in], in float32."""
        return weight + self.scale * contract("...or,...ri->...oi", b, a)


def initial_adapter(abstract: Adapter, seed: int) -> Adapter:
    """Return a new adapter with the shapes and shardings of `abstract`.

    As in PEFT, A is uniform within 1 / sqrt(inputs) and B is zero, so training starts from the base model.
    """

    def make() -> Adapter:
        layers = {}
        for number, (name, leaf) in enumerate(sorted(abstract["layers"].items())):
            if name.endswith("_a"):
                key = jax.random.fold_in(jax.random.key(seed), 2**31 + number)
                bound = leaf.shape[-1] ** -0.5
                layers[name] = jax.random.uniform(key, leaf.shape, leaf.dtype, -bound, bound)
            else:
                layers[name] = jnp.zeros(leaf.shape)
        return {"layers": layers}

    shardings = jax.tree.map(lambda leaf: leaf.sharding, {"layers": abstract["layers"]})
    return jax.jit(make, out_shardings=shardings)()


def adapter_l1_norm(adapter: Adapter, lora: Any) -> Array:
    """Return the L1 norm, a scalar, of all that the adapter adds to the weights. It holds one matrix at a time."""

    @jax.checkpoint
    def l1_norm(factors: tuple[Array, Array]) -> Array:
        change = lora.merge(jnp.zeros(()), *factors)
        return (change * jnp.sign(change)).sum()  # This form of |x| has no gradient at 0, where an adapter starts.

    layers = adapter["layers"]
    norms = [jax.lax.map(l1_norm, (layers[f"{name}_a"], layers[f"{name}_b"])).sum() for name in lora.targets]
    return jnp.stack(norms).sum()
