"""A model, its prompts and how its responses are scored."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxrl_llm.data.chat_templates import Chat
from jaxrl_llm.data.examples import Example
from jaxrl_llm.rewards.scoring import Scorer
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.runs.settings import Settings
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

MOST_COUNTED = 100_000  # rows beyond `eval.limit`, since a source may have no end


class Census(NamedTuple):
    """What became of a held-out set's rows, which are numbered from 1."""

    rows: list[int]  # of each example
    dropped: dict[int, str]  # where each stands
    beyond_limit: int


class Rival(NamedTuple):
    """The model of `eval.against`, and the held-out prompts as it sees them."""

    model: ModelSource
    chat: Chat
    sampling: Sampling
    eval_sets: dict[str, list[Example]]


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, the prompts that it is given and how its responses are scored: enough to evaluate."""

    settings: Settings
    model: ModelSource
    chat: Chat
    sampling: Sampling
    scorer: Scorer  # of evaluation
    training: Scorer  # the same, unless the method has a reward of its own
    judge: Any  # for a method that asks one itself
    rollout: Callable[..., Any]  # of evaluation
    eval_sets: dict[str, list[Example]]
    decoding: Mesh | None  # None leaves the layout to each sampler
    max_prompt_tokens: int | None
    census: dict[str, Census]  # of each held-out set
    rival: Rival | None = None
    demands: tuple[Demand, ...] = ()  # of a run's samplers, training's first
    reserved: int = 0  # bytes of a device that a run's other models take

    @property
    def inference(self) -> Sampling:
        """For using the model, when it need not write what only a reward reads."""
        stops = {stop for reward in self.training.rewards for stop in reward.spec.traits.inference_stops}
        return dataclasses.replace(self.sampling, stop=(*self.sampling.stop, *sorted(stops)))

    @property
    def episodes(self) -> Episodes | None:
        """Return the rollout that plays the run's environment, or None if responses have one turn."""
        return self.rollout if isinstance(self.rollout, Episodes) else None
