"""Applying a gradient with any Optax optimizer, in place, with the optimizer's state sharded like the weights."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypedDict, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from optax import OptState

from jaxrl_llm.models import transfers
from jaxrl_llm.models.freezing import Masks, restore_frozen
from jaxrl_llm.models.heads import TARGET
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.sharding import sharding, shardings_of
from jaxrl_llm.runs.schedule_free import schedule_free_state

# These scale each tensor's update by that tensor's norm. Layers are stored stacked, so they need `per_layer`.
NEED_LAYERS_APART = (optax.lamb, optax.lars, optax.fromage)


class TrainedState(TypedDict):
    """The weights and the optimizer state of a model that is trained beside the policy, as a checkpoint has them."""

    params: Params
    optimizer: OptState


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax transformation, with the gradient clipping and the other settings that surround it.

    Attributes:
        transformation: Turns a gradient into an update.
        max_grad_norm: The global norm to which the gradient is clipped.
        learning_rate: The schedule, by the update's number. It is only logged: `transformation` already applies it.
        scale: Multiplies every update.
        target_rate: The rate at which the target copies of Q heads follow those heads. No gradient moves the copies.
        offloaded: Whether the state is in host memory, except inside `apply`.
        frozen: The weights that stay as they are. They have no gradient, but weight decay or noise would move them.
    """

    transformation: optax.GradientTransformation
    max_grad_norm: float | None = None
    learning_rate: Callable[[int], ArrayLike] | None = None
    scale: float = 1.0
    target_rate: float | None = None
    offloaded: bool = False
    frozen: Masks = dataclasses.field(default_factory=dict, compare=False)

    def abstract_state(self, params: Params, mesh: Mesh) -> OptState:
        """Return the state's shapes. An array that mirrors a weight is sharded like it, and any other is replicated."""
        weights = dict(jax.tree.leaves_with_path(params))

        def placed(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            for start in range(len(path)):
                weight = weights.get(path[start:])
                if weight is not None and weight.shape == leaf.shape:
                    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=weight.sharding)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(mesh))

        state = jax.tree.map_with_path(placed, jax.eval_shape(self.init, params))
        return transfers.to_host(state) if self.offloaded else state

    def init(self, params: Params) -> OptState:
        """Return the first state."""
        return _strongly_typed(self.transformation.init(self._without_targets(params)))

    def apply(
        self, params: Params, state: OptState, grads: Params, norm: Array, loss: Array
    ) -> tuple[Params, OptState]:
        """Return the weights and the state after one update. `norm` is the gradient's global norm."""
        trained = self._without_targets(params)
        grads = self._without_targets(grads)
        before = transfers.to_device(state)
        if self.max_grad_norm is not None:
            clipping = self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm)
            grads = jax.tree.map(lambda grad: grad * clipping, grads)
        updates, after = optax.with_extra_args_support(self.transformation).update(grads, before, trained, value=loss)
        if self.scale != 1:
            updates, after = _scaled(self.scale, updates, before, after)

        moved = cast(Params, optax.apply_updates(trained, updates))
        if self.frozen:
            moved = restore_frozen(moved, trained, self.frozen)
            after = self._with_frozen_iterate(after, trained)
        for name in params.keys() - trained.keys():
            head = moved[name.removeprefix(TARGET)]
            moved[name] = optax.incremental_update(head, params[name], self.target_rate or 0)
        return moved, _strongly_typed(after)

    def reset(self, params: Params, state: OptState) -> OptState:
        """Return a new state, in which only the schedules keep their place."""

        def is_schedule(node: object) -> bool:
            return type(node).__name__.endswith("ScheduleState")  # Optax has two such classes, and exports only one.

        fresh = self.init(params)
        return jax.tree.map(lambda old, new: old if is_schedule(old) else new, state, fresh, is_leaf=is_schedule)

    def _with_frozen_iterate(self, state: OptState, params: Params) -> OptState:
        """Return the state with the frozen weights put back in a schedule-free optimizer's iterate, if it has one."""
        old = schedule_free_state(state)
        if old is None:
            return state
        new = old._replace(z=restore_frozen(cast(Params, old.z), params, self.frozen))
        return jax.tree.map(lambda node: new if node is old else node, state, is_leaf=lambda node: node is old)

    def _without_targets(self, params: Params) -> Params:
        return {name: value for name, value in params.items() if not (self.target_rate and name.startswith(TARGET))}


class Optimizers(NamedTuple):
    """The optimizers of a run."""

    policy: Optimizer
    critic: Optimizer | None = None


class Trainee:
    """An optimizer's compiled programs, `init`, `apply` and `reset`, for one tree of weights.

    Attributes:
        abstract: The shapes and shardings of the weights and of the optimizer's state.
    """

    def __init__(self, optimizer: Optimizer, params: Params, mesh: Mesh, frozen: Masks) -> None:
        optimizer = dataclasses.replace(optimizer, frozen=frozen)
        self.optimizer = optimizer
        self.abstract = (params, optimizer.abstract_state(params, mesh))
        params_sharding, state_sharding = shardings_of(self.abstract)
        self.init = jax.jit(optimizer.init, out_shardings=state_sharding)
        self.apply = jax.jit(optimizer.apply, donate_argnums=(0, 1), out_shardings=(params_sharding, state_sharding))
        self.reset = jax.jit(optimizer.reset, donate_argnums=1, keep_unused=True, out_shardings=state_sharding)

    def abstract_state(self) -> TrainedState:
        """Return `abstract` in the form that a checkpoint has for a model other than the policy."""
        params, optimizer = self.abstract
        return {"params": params, "optimizer": optimizer}


def per_layer(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Return the transformation as applied to unstacked layers. Its state stays stacked, like the weights."""

    def update(
        updates: optax.Updates, state: OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, OptState]:
        is_stacked = jax.tree.map_with_path(lambda path, _: jax.tree_util.DictKey("layers") in path, params)
        new_updates, new_state = inner.update(
            jax.tree.map(_unstacked, updates, is_stacked),
            optax.tree.map_params(inner, _unstacked, state, is_stacked),
            jax.tree.map(_unstacked, params, is_stacked),
        )
        return jax.tree.map(_restacked, updates, new_updates), jax.tree.map(_restacked, state, new_state)

    return optax.GradientTransformation(inner.init, update)


def _unstacked(array: Array, is_stacked: bool) -> Array | list[Array]:
    return list(array) if is_stacked else array


def _restacked(_: Array, layers: Array | list[Array]) -> Array:
    return jnp.stack(layers) if isinstance(layers, list) else layers


def _scaled(scale: float, updates: optax.Updates, before: OptState, after: OptState) -> tuple[optax.Updates, OptState]:
    """Return the updates and the state `after` them, as a learning rate `scale` times as high would give them.

    A schedule-free optimizer's update is partly a drift towards its average, which no learning rate multiplies. So
    its iterate moves further, and the weights follow by the share that the iterate has in them.
    """
    old = schedule_free_state(before)
    new = schedule_free_state(after)
    if old is None or new is None:
        return optax.tree.scale(scale, updates), after
    further = optax.tree.scale(scale - 1, optax.tree.sub(new.z, old.z))
    share_of_average = jnp.where(new.weight_sum > 0, 1 - old.weight_sum / new.weight_sum, 0.0)
    share = new.b1 * share_of_average + 1 - new.b1
    moved = new._replace(z=optax.tree.add(new.z, further))
    state = jax.tree.map(lambda node: moved if node is new else node, after, is_leaf=lambda node: node is new)
    return optax.tree.add_scale(updates, share, further), state


def _strongly_typed(state: OptState) -> OptState:
    """Return the state without weak types, which a checkpoint would lose at the cost of a second compilation."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.asarray(leaf).dtype), state)
