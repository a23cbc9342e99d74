"""LoRA (Hu et al. 2021, arXiv:2106.09685): a frozen W acts as W + alpha / rank * B A."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.architecture import Table, Weight
from jaxrl_llm.models.array_ops import contract

_PRODUCTS = ("q", "k", "v", "qkv", "o", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class Lora:
    """An [adapter](models.md#lora), which is trained in place of the model.

    Attributes:
        rank: A frozen `W` acts as `W + alpha / rank * B A`, where `A` has so many rows.
        alpha: By default twice the rank.
        targets: Of `q`, `k`, `v`, `o`, `gate`, `up`, `down`, or PEFT's spellings such as `q_proj`. GPT-2 has `qkv`.
            By default all. Experts and routers take none.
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
        return 2.0 if self.alpha is None else self.alpha / self.rank

    def resolved(self, table: Table) -> "Lora":
        """With its defaults filled in for a model. A target may also be spelled as PEFT does, such as q_proj."""
        layers = table.get("layers")
        if not isinstance(layers, dict):
            raise ConfigError("model.lora is set, but the model is a Flax NNX module. Leave it out.")
        known = [name for name in _PRODUCTS if name in layers]
        chosen = set() if self.targets else set(known)
        for target in self.targets:
            found = {name for name in known if target in (name, layers[name].stored_as.split(".")[-2])}
            if not found:
                raise ConfigError(f"model.lora.targets has {target!r}, which cannot take one. {suggest(target, known)}")
            chosen |= found
        return Lora(self.rank, self.scale * self.rank, tuple(name for name in known if name in chosen))

    def table(self, base: Table) -> Table:
        """`NAME_a` and `NAME_b` for each target, under the names that PEFT stores."""
        layers = {}
        for name in self.targets:
            weight = base["layers"][name]
            (count, outputs, inputs), (_, out_axis, in_axis) = weight.shape, weight.axes.split()
            stem = f"base_model.model.{weight.stored_as.removesuffix('.weight')}"
            layers[f"{name}_a"] = Weight(f"{stem}.lora_A.weight", (count, self.rank, inputs), f"_ _ {in_axis}")
            layers[f"{name}_b"] = Weight(f"{stem}.lora_B.weight", (count, outputs, self.rank), f"_ {out_axis} _")
        return {"layers": layers}

    def merge(self, weight: Array, a: Array, b: Array) -> Array:
        """In float32."""
        return weight + self.scale * contract("...or,...ri->...oi", b, a)


def initial_adapter(abstract: dict[str, Any], seed: int) -> dict[str, Any]:
    """As in PEFT: A uniform within 1 / sqrt(inputs), and B zero, so that training starts from the base."""

    def make() -> dict[str, Any]:
        layers = {}
        for number, (name, leaf) in enumerate(sorted(abstract["layers"].items())):
            key, bound = jax.random.fold_in(jax.random.key(seed), 2**31 + number), leaf.shape[-1] ** -0.5
            drawn = name.endswith("_a")
            layers[name] = (
                jax.random.uniform(key, leaf.shape, leaf.dtype, -bound, bound) if drawn else jnp.zeros(leaf.shape)
            )
        return {"layers": layers}

    return jax.jit(make, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, {"layers": abstract["layers"]}))()


def change_size(adapter: dict[str, Any], lora: Any) -> Array:
    """The sum of the magnitudes of all that the adapter adds to the weights. It holds one matrix at a time."""

    @jax.checkpoint
    def size(halves: tuple[Array, Array]) -> Array:
        change = lora.merge(jnp.zeros(()), *halves)
        return (change * jnp.sign(change)).sum()  # with no slope at 0, where an adapter starts

    layers = adapter["layers"]
    return jnp.stack([jax.lax.map(size, (layers[f"{n}_a"], layers[f"{n}_b"])).sum() for n in lora.targets]).sum()
