"""Showing an optimizer each layer's weights as tensors of their own, though they are stored stacked.

LAMB, LARS and Fromage scale each tensor's update by that tensor's norm, which must not span the layers.

Applying a gradient: any Optax transformation, in place, with its state sharded like the weights.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models import transfers
from jaxrl_llm.models.heads import TARGET
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.sharding import sharding, shardings_of
from jaxrl_llm.runs.schedule_free import schedule_free_state

NEED_LAYERS_APART = (optax.lamb, optax.lars, optax.fromage)


def per_layer(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Return the transformation as applied to unstacked layers. Its state stays stacked, like the weights."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        stacked = _is_stacked(params)
        apart = optax.tree.map_params(inner, _unstacked, state, stacked)
        updates, apart = inner.update(
            jax.tree.map(_unstacked, grads, stacked), apart, jax.tree.map(_unstacked, params, stacked)
        )
        return _restacked(grads, updates), _restacked(state, apart)

    return optax.GradientTransformation(inner.init, update)


def _is_stacked(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: jax.tree_util.DictKey("layers") in path, params)


def _unstacked(array: jax.Array, is_stacked: bool) -> jax.Array | list[jax.Array]:
    return list(array) if is_stacked else array


def _restacked(like: Any, apart: Any) -> Any:
    return jax.tree.map(lambda _, parts: jnp.stack(parts) if isinstance(parts, list) else parts, like, apart)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    transformation: optax.GradientTransformation
    max_grad_norm: float | None = None
    learning_rate: Callable[[int], Any] | None = None  # by update, for the log
    scale: float = 1.0  # of every update
    target_rate: float | None = None  # at which the heads' slow copies follow them; no gradient moves those
    offloaded: bool = False  # whether the state is in host memory, except inside `apply`

    def abstract_state(self, params: Params, mesh: Mesh) -> Any:
        """The state's shapes and shardings. An array that mirrors a parameter is placed like it; others are whole."""
        by_path = dict(jax.tree.leaves_with_path(params))

        def place(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            twins = (by_path.get(path[start:]) for start in range(len(path)))
            where = next((t.sharding for t in twins if t is not None and t.shape == leaf.shape), sharding(mesh))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

        state = jax.tree.map_with_path(place, jax.eval_shape(self.init, params))
        return transfers.to_host(state) if self.offloaded else state

    def init(self, params: Params) -> Any:
        return _strongly_typed(self.transformation.init(self._trained(params)))

    def _trained(self, params: Params) -> Params:
        return {name: x for name, x in params.items() if not (self.target_rate and name.startswith(TARGET))}

    def apply(self, params: Params, state: Any, grads: Params, norm: Array, loss: Array) -> tuple[Params, Any]:
        copies, params, grads = params, self._trained(params), self._trained(grads)
        state = transfers.to_device(state)
        if self.max_grad_norm is not None:
            scale = self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm)
            grads = jax.tree.map(lambda grad: grad * scale, grads)
        before = state
        updates, state = optax.with_extra_args_support(self.transformation).update(grads, state, params, value=loss)
        if self.scale != 1:
            updates, state = _scaled(self.scale, updates, before, state)
        moved: Any = optax.apply_updates(params, updates)
        for name in copies.keys() - params.keys():
            moved[name] = optax.incremental_update(
                moved[name.removeprefix(TARGET)], copies[name], self.target_rate or 0
            )
        return moved, _strongly_typed(state)

    def reset(self, params: Params, state: Any) -> Any:
        """As new, but for where its schedules have got to."""

        def is_clock(node: Any) -> bool:
            return type(node).__name__.endswith("ScheduleState")  # Optax exports only one of the two

        return jax.tree.map(lambda old, new: old if is_clock(old) else new, state, self.init(params), is_leaf=is_clock)


class Optimizers(NamedTuple):
    policy: Optimizer
    critic: Optimizer | None = None


class Trainee:
    """An optimizer's programs for one tree of parameters."""

    def __init__(self, optimizer: Optimizer, params: Params, mesh: Mesh) -> None:
        self.optimizer, self.abstract = optimizer, (params, optimizer.abstract_state(params, mesh))
        placed = shardings_of(self.abstract)
        self.init = jax.jit(optimizer.init, out_shardings=placed[1])
        self.apply = jax.jit(optimizer.apply, donate_argnums=(0, 1), out_shardings=placed)
        self.reset = jax.jit(optimizer.reset, donate_argnums=1, keep_unused=True, out_shardings=placed[1])


def _scaled(scale: float, updates: Any, before: Any, after: Any) -> tuple[Any, Any]:
    """Return the updates and the state `after` them, as a learning rate `scale` times as high would give them.

    A schedule-free optimizer's update is partly a drift towards its average, which no learning rate multiplies. So
    its iterate moves further, and the weights follow by the share that the iterate has in them.
    """
    old, new = schedule_free_state(before), schedule_free_state(after)
    if old is None or new is None:
        return optax.tree.scale(scale, updates), after
    further = optax.tree.scale(scale - 1, optax.tree.sub(new.z, old.z))
    share_of_average = jnp.where(new.weight_sum > 0, 1 - old.weight_sum / new.weight_sum, 0.0)
    share = new.b1 * share_of_average + 1 - new.b1
    moved = new._replace(z=optax.tree.add(new.z, further))
    state = jax.tree.map(lambda node: moved if node is new else node, after, is_leaf=lambda node: node is new)
    return optax.tree.add_scale(updates, share, further), state


def _strongly_typed(state: Any) -> Any:
    """A weakly typed scalar would not come back from a checkpoint as such, and would need a second compilation."""
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.asarray(x).dtype), state)
