"""LoRA (Hu et al. 2021, arXiv:2106.09685), in which a frozen matrix W acts as W + alpha / rank * B A.

This file holds the settings of an adapter, the table of its weights, their initial values and its dropout. `peft.py`
reads and writes adapters.
"""

import dataclasses
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.array_ops import contract
from jaxrl_llm.models.weight_table import Table, Weight, role

# A pytree whose "layers" has NAME_a [layers, rank, in] and NAME_b [layers, out, rank]. Experts add a second axis.
Adapter = dict[str, Any]

_PROJECTIONS = (
    *("q", "k", "v", "qkv", "q_down", "q_up", "kv_down", "kv_up", "o"),
    *("gate", "up", "gate_up", "down", "shared_gate", "shared_up", "shared_down", "shared_output_gate"),
    *("delta_qkv", "delta_z", "delta_beta", "delta_decay", "delta_qkvz", "delta_beta_decay", "delta_out"),
    *("input_gate", "input_out"),
)
# These targets adapt routed experts, and each lists the matrices that it covers. As in PEFT, those share one A.
EXPERT_TARGETS = {"expert_gate_up": ("expert_gate", "expert_up"), "expert_down": ("expert_down",)}
_ALL_EXPERT_TARGETS = "experts"
_ALL_DENSE_TARGETS = "all-linear"
_TOWER_SEED_BIT = 2**31  # Flipping it gives a tower's adapter other random numbers than the language model's.


@dataclasses.dataclass(frozen=True)
class Lora:
    """An [adapter](models.md#lora), which is trained in place of the model.

    Attributes:
        rank: A frozen `W` acts as `W + alpha / rank * B A`, where `A` has `rank` rows.
        alpha: The numerator of the adapter's scale. By default it is twice the rank.
        targets: The projections to adapt, from `q`, `k`, `v`, `o`, `gate`, `up` and `down`, or PEFT's names such as
            `q_proj`. Some families have [others](models.md#lora). The default is `all-linear`, which is
            all but the routed experts, whose target is `experts`. Routers cannot be adapted.
        dropout: The probability with which training [drops](models.md#dropout) each feature of the adapter's input.
    """

    rank: int = 16
    alpha: float | None = None
    targets: tuple[str, ...] = ()
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ConfigError(f"rank is {self.rank}. It must be 1 or more.")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ConfigError(f"alpha is {self.alpha}. It must be above 0.")
        if not 0 <= self.dropout < 1:
            raise ConfigError(f"dropout is {self.dropout}. It must be 0 or more, and below 1.")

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
        stored_as = {role(key): weight.stored_as for key, weight in layers.items()}
        dense = [name for name in _PROJECTIONS if name in stored_as]
        routed = [name for name, parts in EXPERT_TARGETS.items() if parts[0] in stored_as]
        chosen = set() if self.targets else set(dense)
        for target in self.targets:
            matches = {name for name in dense if target in (name, stored_as[name].split(".")[-2], _ALL_DENSE_TARGETS)}
            matches |= {name for name in routed if target in (name, _ALL_EXPERT_TARGETS)}
            if not matches:
                options = [*dense, _ALL_DENSE_TARGETS, *([_ALL_EXPERT_TARGETS] if routed else [])]
                raise ConfigError(
                    f"model.lora.targets has {target!r}, which cannot take an adapter in this model. "
                    f"{suggest(target, options)}"
                )
            chosen |= matches
        targets = tuple(name for name in dense + routed if name in chosen)
        return Lora(self.rank, self.scale * self.rank, targets, self.dropout)

    def table(self, base: Table) -> Table:
        """Return the adapter's table, which has `NAME_a` and `NAME_b` for each target, stored under PEFT's names."""
        layers = {}
        for target in self.targets:
            parts = EXPERT_TARGETS.get(target, (target,))
            for key, weight in base["layers"].items():
                if role(key) == parts[0]:
                    name = key.removesuffix(parts[0]) + target
                    layers[f"{name}_a"], layers[f"{name}_b"] = self._factors(target, weight)
        return {"layers": layers}

    def _factors(self, target: str, weight: Weight) -> tuple[Weight, Weight]:
        """Return the A and the B of a target, given the first weight that it covers."""
        *stacked, outputs, inputs = weight.shape
        stacked_axes, out_axis, in_axis = weight.axes.rsplit(" ", 2)
        module = weight.stored_as.removesuffix(".weight")
        if target in EXPERT_TARGETS:
            # PEFT names the module as transformers does in memory, which for Mixtral is not the name in a checkpoint.
            experts = module.rpartition(".")[0].replace("block_sparse_moe", "mlp")
            module = f"{experts}.{target.removeprefix('expert_')}_proj"
            outputs *= len(EXPERT_TARGETS[target])
            out_axis = "_" if len(EXPERT_TARGETS[target]) > 1 else out_axis

        def factor(letter: str, shape: tuple[int, int], axes: str) -> Weight:
            stored_as = f"base_model.model.{module}.lora_{letter}.weight"
            return Weight(
                stored_as, (*stacked, *shape), f"{stacked_axes} {axes}", layers=weight.layers, fusion=weight.fusion
            )

        return factor("A", (self.rank, inputs), f"_ {in_axis}"), factor("B", (outputs, self.rank), f"{out_axis} _")

    def factors_of(self, key: str, adapter: Adapter) -> tuple[Array, Array] | None:
        """Return the stacks A and B that change the base's stack `key`, or None if the adapter leaves it as it is."""
        name = role(key)
        for target in self.targets:
            parts = EXPERT_TARGETS.get(target, (target,))
            if name in parts:
                stem = key.removesuffix(name) + target
                rows = jnp.split(adapter["layers"][f"{stem}_b"], len(parts), -2)
                return adapter["layers"][f"{stem}_a"], rows[parts.index(name)]
        return None

    def kept_inputs(self, keys: Array, target: str, features: int) -> Array:
        """Return which of a target's input features [R, L, features] dropout keeps, given a layer's `keys` [R, L]."""

        def of_token(key: Array) -> Array:
            own_key = jax.random.fold_in(key, zlib.crc32(target.encode()) >> 1)
            return jax.random.bernoulli(own_key, 1 - self.dropout, (features,))

        return jax.vmap(jax.vmap(of_token))(keys)

    def merge(self, weight: Array, a: Array, b: Array) -> Array:
        """Return weight [..., out, in] + scale * b [..., out, rank] @ a [..., rank, in], in float32."""
        return weight + self.scale * contract("...or,...ri->...oi", b, a)


def layer_keys(dropout_keys: Array, layer: Array) -> Array:
    """Return one layer's random keys [R, L], given the rows' `dropout_keys` [R, L, 2] and the layer's number."""
    keys = jax.random.wrap_key_data(dropout_keys, impl="threefry2x32")
    return jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, layer)))(keys)


def initial_adapter(abstract: Adapter, seed: int) -> Adapter:
    """Return a new adapter with the shapes and shardings of `abstract`.

    As in PEFT, A is uniform within 1 / sqrt(inputs) and B is zero, so training starts from the base model.
    """

    def make(seed: Array) -> Adapter:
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
    # The seed is an argument, so that runs with different seeds share the program.
    return jax.jit(make, out_shardings=shardings)(np.uint32(seed))


def initial_tower_adapter(abstract: Adapter, seed: int) -> Adapter:
    """Return a new adapter for a vision tower, whose factors are named NAME_a and NAME_b at any depth of `abstract`."""
    leaves, structure = jax.tree.flatten_with_path(abstract)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    factors = initial_adapter({"layers": named}, seed ^ _TOWER_SEED_BIT)["layers"]
    return jax.tree.unflatten(structure, [factors[name] for name in named])


def adapter_l1_norm(adapter: Adapter, lora: Any) -> Array:
    """Return the L1 norm, a scalar, of what the adapter adds to the language model. It holds one layer at a time."""

    @jax.checkpoint
    def l1_norm(factors: tuple[Array, Array]) -> Array:
        change = lora.merge(jnp.zeros(()), *factors)
        return (change * jnp.sign(change)).sum()  # This form of |x| has no gradient at 0, where an adapter starts.

    layers = adapter["layers"]
    stems = [key.removesuffix("_a") for target in lora.targets for key in layers if role(key) == f"{target}_a"]
    norms = [jax.lax.map(l1_norm, (layers[f"{stem}_a"], layers[f"{stem}_b"])).sum() for stem in stems]
    return jnp.stack(norms).sum()
