"""All that a run must remember. Random keys are not here: they derive from the seed and the step."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Params


@dataclasses.dataclass
class HostState:
    """Saved as JSON, in the same commit as the arrays."""

    prompts: Any = None  # the prompt source's own
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)  # the rollout's own
    surplus: Any = None  # the groups that a refill carries into the next step
    queue: list[str] = dataclasses.field(default_factory=list)  # the batches that are sampled ahead, as of a save
    kernels: dict[str, Any] = dataclasses.field(default_factory=dict)  # the stateful kernels', by name
    step: int = 0  # steps finished
    drawn: int = 0  # prompts, those of refills too
    updates: int = 0  # applied
    skipped: int = 0  # for a gradient that was not finite
    skipped_in_a_row: int = 0  # steps
    reference: int | None = None  # its fingerprint: the weights themselves are loaded again
    base: int | None = None  # likewise, of the weights that LoRA freezes
    best: dict[str, Any] | None = None  # metric, value and step
    resets: int = 0
    last_reset: int = 0  # the step
    peak: float | None = None  # the best held-out reward since then
    stalled: int = 0  # evaluations since that peak

    def state(self) -> dict[str, Any]:
        """As kernels read it."""
        return jax.tree.map(lambda x: np.asarray(x, np.float32), self.kernels, is_leaf=lambda x: isinstance(x, list))

    def keep(self, state: dict[str, Any]) -> None:
        self.kernels = jax.tree.map(lambda x: np.asarray(x, np.float32).tolist(), state)


@dataclasses.dataclass
class State:
    params: Params
    optimizer: Any
    host: HostState
    # "critic" and "rater", each with params and optimizer; and "reference", the policy's params at the last reset.
    auxiliary: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Frozen:
    """Weights that a run reads and does not train."""

    base: Params | None = None  # under the policy's adapter
    critic_base: Params | None = None
    reference: Model | None = None
