"""A checked job: everything that the loop needs, with no weights loaded yet."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.data.examples import Example, Share
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.methods.method import Method
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.training.minibatches import Updates
from jaxrl_llm.training.optimizer import Optimizers

if TYPE_CHECKING:
    from jaxrl_llm.training.reward_model_training import RaterJob


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """When, where and how narrowly training's responses are sampled."""

    lag: int
    dtype: str | None
    apart: Mesh | None  # devices that the learner does not use
    decoding: Mesh  # the layout of those, or else of the learner's
    demand: Demand


@dataclasses.dataclass(frozen=True)
class Job:
    task: Task
    examples: list[Example]
    shares: tuple[Share, ...]  # of a mix with weights
    shuffle: bool
    method: Method
    group_size: int
    optimizers: Optimizers
    updates: Updates
    reference: ModelSource | None  # None if no part reads it
    critic: ModelSource | None  # of a critic that has its own network
    corpus: np.ndarray | None  # [N, length + 1] pieces of text to mix in
    callbacks: tuple[Callable[..., Any], ...]
    horizon: int  # the steps that schedules span
    rater: "RaterJob | None"
    rollouts: Rollouts
    view: tuple[int, int, int]  # [P, G, T] of a minibatch
    components: int  # the rewards that training sees
