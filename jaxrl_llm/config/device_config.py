"""The keys that say where and in what precision the work runs.

`rollout.lag`, `rollout.staleness`, `rollout.devices` and `rollout.dtype` make the sampler differ from the learner, and
`rollout.correction` corrects for that. `offload` keeps the optimizer's state or the reference model in host memory.
"""

import os
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jaxrl_llm import kernels
from jaxrl_llm.config.schema import Config
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.methods import Method
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.parts import name_of
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.training.optimizer import Optimizer


def check_rollout(config: Config, method: Method) -> None:
    """Raise `ConfigError` if the method cannot use `rollout.lag`, `rollout.staleness` or `rollout.dtype`."""
    rollout = config.rollout
    key = next((key for key in ("lag", "staleness", "dtype") if getattr(rollout, key)), None)
    if key and not method.needs.rollout.samples:
        raise ConfigError(f"rollout.{key} is set, but {method.name} takes its responses from the data. Leave it out.")
    if rollout.lag and (method.rater or method.needs.samples_reference):
        why = "trains its reward model between steps" if method.rater else "samples from the reference"
        raise ConfigError(f"rollout.lag is set, but {method.name} {why}, which cannot lag. Leave it out.")
    if rollout.staleness and not (method.needs.rollout.plain_sampling or isinstance(method.rollout, Episodes)):
        raise ConfigError(
            f"rollout.staleness is set, but {method.name} samples in a way of its own, {name_of(method.rollout)}, "
            "which cannot be paused. Leave it out, or choose a method whose rollout is independent, such as grpo."
        )


def split_devices(config: Config) -> tuple[Mesh, Mesh | None]:
    """Return the learner's mesh, and the mesh of the devices that only sample, if there are any."""
    count = config.rollout.devices
    if count is None:
        return config.mesh.build(), None
    if jax.process_count() > 1 and count < jax.device_count():
        _check_split_of_hosts(config, count)
    devices = jax.devices()
    return split_meshes(config.mesh, count, len(devices), lambda shape, span: shape.build(devices[span]))


def split_meshes(
    shape: MeshShape, count: int, total: int, build: Callable[[MeshShape, slice], Mesh]
) -> tuple[Mesh, Mesh]:
    """Return a mesh of `shape` to train on, and a mesh of the last `count` of `total` devices to sample on.

    `build` makes a mesh over a span of the devices.
    """
    if count >= total:
        raise ConfigError(
            f"rollout.devices is {count}, which leaves none of the {total} device(s) to train on. Lower it, or "
            "leave it out."
        )
    try:
        return build(shape, slice(0, total - count)), build(MeshShape(), slice(total - count, total))
    except ConfigError as error:
        raise ConfigError(f"rollout.devices takes {count} of the {total} devices. {error}") from None
    except (AssertionError, NotImplementedError, ValueError) as error:  # A TPU's mesh must be a block of its torus.
        raise ConfigError(
            f"rollout.devices is {count}, but JAX cannot split the devices into two such meshes ({summary(error)}). "
            "Try half of the devices."
        ) from error


def _check_split_of_hosts(config: Config, count: int) -> None:
    """Raise `ConfigError` unless the last `count` devices can sample as processes of their own."""
    each = jax.local_device_count()
    if count % each:
        raise ConfigError(
            f"rollout.devices is {count}, but with several processes, a process either samples or trains, and each "
            f"has {each} devices. Set it to a multiple of {each}, or start one process for each device."
        )
    if not isinstance(config.model.name, str | os.PathLike):
        raise ConfigError(
            "model is already loaded, but with rollout.devices on several processes, only some of them hold the "
            "weights that train. Save the model, and name its folder."
        )


def scoring_mesh(learner_mesh: Mesh, sampler_mesh: Mesh | None) -> Mesh:
    """Return the mesh of this process's reward models and judges.

    They belong with the sampler. If that is on other hosts, the training hosts load their own, to evaluate.
    """
    return sampler_mesh if sampler_mesh and sampler_mesh.local_devices else learner_mesh


def corrected(config: Config, method: Method, policy: Network) -> Method:
    """Return the method with truncated importance sampling added, if the run needs it.

    The run needs it if the sampler differs from the learner, and the loss is a policy gradient that ignores that.
    """
    rollout = config.rollout
    if (rollout.dtype, policy.dtype) == ("float32", "bfloat16"):
        raise ConfigError("rollout.dtype is float32, but the model computes in bfloat16. Set model.dtype instead.")
    differs = rollout.lag or rollout.staleness or rollout.cache_dtype or rollout.dtype not in (None, policy.dtype)
    if not (rollout.correction and differs and method.advantage) or method.needs.corrects_for_sampler:
        return method
    if method.needs.rollout.on_policy:
        return method.replace(corrections=(*method.corrections, kernels.truncated_is))
    if method.needs.samples_reference:
        return method
    key = next(key for key in ("lag", "cache_dtype", "dtype") if getattr(rollout, key))
    raise ConfigError(
        f"rollout.{key} is set, but {method.name} samples from other prompts than it "
        "trains on, so the sampler's mismatch cannot be measured. Leave it out, or set rollout.correction to false."
    )


def check_offload(config: Config, method: Method, policy: Network, optimizer: Optimizer) -> None:
    """Raise `ConfigError` if `offload` lists something whose offloading would free no memory."""
    for part in config.offload:
        if reason := why_useless(part, config, method, policy, optimizer):
            raise ConfigError(f"offload has {part}, but {reason}. Leave it out.")


def why_useless(part: str, config: Config, method: Method, policy: Network, optimizer: Optimizer) -> str | None:
    """Return why offloading `part` would free no memory, or None if it would free some."""
    if part == "optimizer":
        if method.step:
            return f"{method.name} takes its own steps and uses no optimizer for the policy"
        state = jax.eval_shape(optimizer.init, policy.abstract_params())
        return None if any(leaf.size > 1 for leaf in jax.tree.leaves(state)) else "this optimizer keeps no arrays"
    if not method.needs.reference:
        return f"{method.name} reads no reference with these settings"
    if policy.lora and config.reference is None:
        return "with LoRA the reference shares the policy's frozen weights, which must stay on the devices"
    if "divergence" in method.needs.arrays:
        return f"{method.name} runs the reference inside the gradient, so it must be beside the activations"
    if method.needs.samples_reference:
        return f"{method.name} samples from the reference, so it must be beside the KV cache"
    return None
