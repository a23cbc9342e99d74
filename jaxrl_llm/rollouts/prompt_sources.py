"""This module holds the `PromptSource` protocol, and the sources that walk through the dataset in order.

`Epochs` is the default. `Retrying` repeats prompts that failed. `Unsolved`, `Curriculum` and `Stages` skip prompts that
are solved or not yet due. The sources that adapt their draws to the policy are in `curricula.py`. Checkpoints store a
source's state, so its keys must not change. In shapes, `N` is the number of examples in the dataset.
"""

import base64
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from jaxrl_llm.data.cells import as_number, is_blank
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.data.streaming import START, Place, Stream
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.parts import name_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.batch_storage import Json

type SourceState = dict[str, Json]


@runtime_checkable
class PromptSource(Protocol):
    """The protocol for choosing each step's prompts. The state is JSON, and every checkpoint saves it."""

    def init(self, size: int) -> Json:
        """Return the initial state for a dataset of `size` examples."""

    def draw(self, state: Json, order: Order, count: int) -> tuple[Json, list[Example]]:
        """Return the next state and `count` examples. Dynamic sampling may draw several times in one step.

        If the method has a parameter `progress`, it also receives the fraction of the run that is done.
        """

    def observe(self, state: Json, batch: Batch) -> Json:
        """Return the next state after seeing every scored group, including the groups that were dropped."""


@dataclasses.dataclass(frozen=True)
class Epochs:
    """A source that draws every example once per epoch. A batch may span two epochs, so no example is left out."""

    def init(self, size: int) -> int:
        """Return the initial position in the data's order."""
        return 0

    def draw(self, state: int, order: Order, count: int) -> tuple[int, list[Example]]:
        """Return the next position and the next `count` examples."""
        return state + count, [order[index] for index in range(state, state + count)]

    def observe(self, state: int, batch: Batch) -> int:
        """Return the state unchanged."""
        return state


@dataclasses.dataclass(frozen=True)
class Streamed:
    """What takes the place of `Epochs` when the data is streamed. Its state is a place in the stream."""

    def init(self, size: int) -> Place:
        """Return the start of the stream."""
        return START

    def draw(self, state: Place, order: Stream, count: int) -> tuple[Place, list[Example]]:
        """Return the next place and the next `count` examples."""
        return order.take(state, count)

    def observe(self, state: Place, batch: Batch) -> Place:
        """Return the state unchanged."""
        return state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrying:
    """A source like `Epochs` that gives up to `share` of each batch to failed prompts, longest waiting first.

    A prompt fails if at most the fraction `failed` of its group is correct. It leaves the retry buffer when it passes,
    after `tries` more failures, or when it is the oldest of more than `capacity` prompts.
    """

    share: float = 0.25
    failed: float = 0.0
    tries: int = 3
    capacity: int = 1024

    def __post_init__(self) -> None:
        check_settings("Retrying", vars(self), ConfigError)
        if not 0 <= self.failed < 1 or self.capacity < 1:
            raise ConfigError(
                f"Retrying's failed is {self.failed} and capacity {self.capacity}. Set failed, a fraction of a group, "
                "from 0 to below 1, and capacity to 1 or more."
            )

    def init(self, size: int) -> SourceState:
        """Return the initial state. The buffer holds pairs of an example's index and its number of failures."""
        return {"position": 0, "buffer": []}

    def draw(self, state: SourceState, order: Order, count: int) -> tuple[SourceState, list[Example]]:
        """Return the next state, and the prompts to retry followed by new prompts."""
        max_retries = max(round(self.share * count), 1)
        retries = [order.examples[index] for index, _ in state["buffer"][:max_retries]]
        position, new = Epochs().draw(state["position"], order, count - len(retries))
        return state | {"position": position}, retries + new

    def observe(self, state: SourceState, batch: Batch) -> SourceState:
        """Update the buffer. A prompt that got no reward leaves it too, or that prompt could be retried for ever."""
        previous = dict(state["buffer"])
        drawn = {example.index for example in batch.examples}
        buffer = {index: failures for index, failures in previous.items() if index not in drawn}
        for example, correct in scored_outcomes(batch):
            failures = previous.get(example.index, 0)
            if correct.mean() <= self.failed and failures < self.tries:
                buffer[example.index] = failures + 1
        pairs = [[index, failures] for index, failures in buffer.items()][-self.capacity :]
        return state | {"buffer": pairs, "waiting": float(len(pairs))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unsolved:
    """A source like `Epochs` that skips the prompts that have been solved (Khatri et al. 2025, arXiv:2510.13786).

    A prompt is retired once the fraction `solved` of a group is correct. When too few prompts are left to fill a batch,
    the retired prompts return. The state holds one bit for each prompt.
    """

    solved: float | None = 0.9

    def __post_init__(self) -> None:
        check_fractions(self, solved=self.solved)

    def _due(self, order: Order, count: int, progress: float) -> np.ndarray:
        """Return an [N] mask of the examples that may be drawn, solved or not. At least one is due."""
        return np.ones(len(order.examples), bool)

    def init(self, size: int) -> SourceState:
        """Return the initial state, in which no prompt is retired."""
        return {"position": 0, "size": size, "returns": 0} | _pack_retired(np.zeros(size, bool))

    def draw(
        self, state: SourceState, order: Order, count: int, progress: float = 0.0
    ) -> tuple[SourceState, list[Example]]:
        """Return the next state, and the next `count` examples that are due and not retired."""
        due = self._due(order, count, progress)
        retired = _unpack_retired(state)
        if (due & ~retired).sum() < count and (due & retired).any():
            if not state["returns"]:
                logging.getLogger(__name__).warning(
                    "Too few unsolved prompts are left for a batch, so the %d retired ones return. Add harder data, or "
                    "check that method.correct suits the rewards. state/prompts/retired is logged each step.",
                    (due & retired).sum(),
                )
            retired &= ~due
            state = state | {"returns": state["returns"] + 1} | _pack_retired(retired)
        allowed = due & ~retired
        candidates = (position for position in itertools.count(state["position"]) if allowed[order[position].index])
        positions = list(itertools.islice(candidates, count))
        state = state | {"position": positions[-1] + 1, "open": float(allowed.mean())}
        return state, [order[position] for position in positions]

    def observe(self, state: SourceState, batch: Batch) -> SourceState:
        """Return the state with the batch's solved prompts retired."""
        if self.solved is None:
            return state
        retired = _unpack_retired(state)
        for example, correct in scored_outcomes(batch):
            retired[example.index] |= correct.mean() >= self.solved
        return state | _pack_retired(retired)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curriculum(Unsolved):
    """A source that starts with the easiest prompts by `column`, and admits harder prompts as the run goes on.

    The fraction of the prompts that is due grows linearly from `first` to 1, which it reaches at the fraction `until`
    of the run. Prompts of equal difficulty become due together, and enough prompts for a batch are always due.
    """

    column: str = "difficulty"
    first: float = 0.2
    until: float = 0.5
    solved: float | None = None

    def __post_init__(self) -> None:
        check_fractions(self, first=self.first, until=self.until, solved=self.solved)

    def check(self, examples: list[Example]) -> None:
        """Raise `ConfigError` unless `column` holds a number in every row, and the numbers differ."""
        difficulties(examples, self.column)

    def _due(self, order: Order, count: int, progress: float) -> np.ndarray:
        difficulty = order.column(difficulties, self.column)
        share = self.first + (1 - self.first) * progress / self.until
        last = min(max(math.ceil(round(share * len(difficulty), 6)), count), len(difficulty)) - 1
        return difficulty <= np.partition(difficulty, last)[last]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stages(Unsolved):
    """A source that introduces the dataset's domains one after another.

    Attributes:
        domains: Every value of `column`, in the order in which training starts on them.
        starts: The fraction of the run at which each domain starts, beginning with 0. The default is even spacing.
        keep: Whether earlier domains are still drawn after a later domain starts.
    """

    column: str = "domain"
    domains: tuple[str, ...] = ()
    starts: tuple[float, ...] = ()
    keep: bool = True
    solved: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "domains", tuple(map(str, self.domains)))
        object.__setattr__(self, "starts", tuple(self.starts))
        if not self.domains or len(set(self.domains)) < len(self.domains):
            raise ConfigError(
                f"Stages' domains are {list(self.domains)}, but each domain needs exactly one stage. "
                f"List each value of {self.column!r} once."
            )
        if self.starts:
            is_rising = self.starts == tuple(sorted(self.starts)) and 0 == self.starts[0] <= self.starts[-1] < 1
            if len(self.starts) != len(self.domains) or not is_rising:
                raise ConfigError(
                    f"Stages' starts are {list(self.starts)}. Give one fraction of the run for each domain, "
                    "rising from 0 to below 1."
                )

    def check(self, examples: list[Example]) -> None:
        """Raise `ConfigError` unless `domains` lists exactly the values of `column`."""
        row_domains = labels(examples, self.column)
        present = set(row_domains)
        for domain in self.domains:
            if domain not in present:
                raise ConfigError(
                    f"No row's {self.column!r} is {domain!r}, so that stage would be empty. {suggest(domain, present)}"
                )
        for example, domain in zip(examples, row_domains, strict=True):
            if domain not in self.domains:
                raise ConfigError(f"{example.where} is of {domain!r}, which has no stage. Add that to Stages' domains.")

    def _due(self, order: Order, count: int, progress: float) -> np.ndarray:
        starts = self.starts or [stage / len(self.domains) for stage in range(len(self.domains))]
        latest = max(start for start in starts if start <= progress)
        stages = zip(self.domains, starts, strict=True)
        active = [domain for domain, start in stages if start == latest or (self.keep and start < latest)]
        row_domains = order.column(labels, self.column)
        return np.any([row_domains == domain for domain in active], 0)


def labels(examples: list[Example], column: str) -> np.ndarray:
    """Return the [N] values of a column as text. Raise `ConfigError` if a row has no value."""
    for example in examples:
        if is_blank(example.row.get(column)):
            fix = "Fill it in." if column in example.row else f"{suggest(column, example.row)} data.map can add one."
            raise ConfigError(f"{example.where} has nothing in column {column!r}, which the method reads. {fix}")
    return np.array([str(example.row[column]) for example in examples], object)


def difficulties(examples: list[Example], column: str) -> np.ndarray:
    """Return the [N] numbers of a column, scaled so that the smallest is 0 and the largest is 100."""
    numbers = np.zeros(len(examples))
    for index, (example, text) in enumerate(zip(examples, labels(examples, column), strict=True)):
        try:
            numbers[index] = as_number(text, column)
        except ConfigError as error:
            raise ConfigError(f"{example.where} {error}") from None
    if not np.ptp(numbers):
        raise ConfigError(
            f"Every row's {column!r} is {numbers[0]:g}, so none is harder than another. "
            "Name a column whose values differ."
        )
    return (numbers - numbers.min()) / np.ptp(numbers) * 100


def scored_outcomes(batch: Batch) -> Iterator[tuple[Example, np.ndarray]]:
    """Yield each example that got any reward, with whether each of its scored responses is correct."""
    for example, correct, scored in zip(batch.examples, batch.correct, ~np.isnan(batch.rewards), strict=True):
        if scored.any():
            yield example, correct[scored]


def check_fractions(source: object, **settings: float | None) -> None:
    """Raise `ConfigError` if a source's setting is neither None nor in (0, 1]."""
    for name, fraction in settings.items():
        if fraction is not None and not 0 < fraction <= 1:
            raise ConfigError(f"{name_of(source)} has {name} {fraction}. It must be above 0 and at most 1.")


def _pack_retired(retired: np.ndarray) -> SourceState:
    """Return the state's entries for an [N] mask of retired prompts: the mask as bits, and the fraction retired."""
    return {"bits": base64.b64encode(np.packbits(retired).tobytes()).decode(), "retired": float(retired.mean())}


def _unpack_retired(state: SourceState) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(state["bits"]), np.uint8), count=state["size"]).astype(bool)
