"""`Task`: a model, its held-out prompts and how its responses are scored. A training job contains a task."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax.sharding import Mesh

from jaxrl_llm.data.chat_templates import Chat
from jaxrl_llm.data.examples import Example
from jaxrl_llm.rewards.judges.judge import JudgeProvider
from jaxrl_llm.rewards.scoring import Scorer
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.runs.settings import Settings
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

MAX_ROWS_COUNTED = 100_000  # The most rows beyond `eval.limit` that are counted, because a source may have no end.


class RowCounts(NamedTuple):
    """Which rows of a held-out set were used, dropped or left out. Rows are numbered from 1."""

    rows: list[int]  # The row number of each example.
    dropped: dict[int, str]  # For each dropped row's number, where the row is in the data.
    beyond_limit: int  # The number of rows after `eval.limit`.


class BaselineModel(NamedTuple):
    """The baseline model of `eval.against`, with the held-out prompts as they are rendered for that model."""

    model: ModelSource
    chat: Chat
    sampling: Sampling
    eval_sets: dict[str, list[Example]]


@dataclasses.dataclass(frozen=True)
class Task:
    """Everything that is needed to evaluate a model: its prompts and how its responses are scored."""

    settings: Settings
    model: ModelSource
    chat: Chat
    sampling: Sampling
    scorer: Scorer  # The scorer of evaluation.
    training: Scorer  # The scorer of training. It is `scorer`, unless the method has a reward of its own.
    judge: JudgeProvider | None  # The judge of a method that asks a judge directly.
    rollout: Callable[..., Batch]  # The rollout of evaluation.
    eval_sets: dict[str, list[Example]]
    decoding: Mesh | None  # The mesh for decoding. None lets each sampler choose its own.
    max_prompt_tokens: int | None
    census: dict[str, RowCounts]  # The row counts of each held-out set.
    rival: BaselineModel | None = None  # The baseline model.
    demands: tuple[Demand, ...] = ()  # What each of a run's samplers decodes at once, with training's first.
    reserved: int = 0  # The bytes that a run's other models take on each device.

    @property
    def inference(self) -> Sampling:
        """Return the sampling settings for using the model. They stop before any text that only a reward reads."""
        stops = {stop for reward in self.training.rewards for stop in reward.spec.traits.inference_stops}
        return dataclasses.replace(self.sampling, stop=(*self.sampling.stop, *sorted(stops)))

    @property
    def episodes(self) -> Episodes | None:
        """Return the rollout that plays the run's environment, or None if responses have one turn."""
        return self.rollout if isinstance(self.rollout, Episodes) else None
