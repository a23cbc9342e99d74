"""Which parts of a run gain from being held in host memory."""

import jax

from jaxrl_llm.config.schema import Config
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods import Method, demands
from jaxrl_llm.models.network import Network
from jaxrl_llm.train.optimizer import Optimizer


def check_offload(config: Config, method: Method, policy: Network, optimizer: Optimizer) -> None:
    """Refuse to offload a part where that would free no memory."""
    for part in config.offload:
        if reason := why_useless(part, config, method, policy, optimizer):
            raise ConfigError(f"offload has {part}, but {reason}. Leave it out.")


def why_useless(part: str, config: Config, method: Method, policy: Network, optimizer: Optimizer) -> str | None:
    """Return why offloading `part` would free no memory, or None if it would free some."""
    if part == "optimizer":
        if method.step:
            return f"{method.name} takes its own steps and uses no optimizer for the policy"
        state = jax.eval_shape(optimizer.init, policy.abstract_params())
        return None if any(x.size > 1 for x in jax.tree.leaves(state)) else "this optimizer keeps no arrays"
    if not demands.needs_reference(method):
        return f"{method.name} reads no reference with these settings"
    if policy.lora and config.reference is None:
        return "with LoRA the reference shares the policy's frozen weights, which must stay on the devices"
    if "divergence" in demands.named(method.kernels):
        return f"{method.name} runs the reference inside the gradient, so it must be beside the activations"
    if demands.samples_reference(method):
        return f"{method.name} samples from the reference, so it must be beside the KV cache"
    return None
