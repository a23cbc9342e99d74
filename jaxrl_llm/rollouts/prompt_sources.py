"""Reading the column by which a source orders the data.

The prompt-source protocol, and the source that walks through the data.

A source with a buffer of failing cases.

Sources that walk through the data as `Epochs` does, and pass over prompts that are solved or not yet due.
"""

from __future__ import annotations

import base64
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from jaxrl_llm.data.cells import as_number, is_blank
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import check_settings

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example


def labels(examples: list[Example], column: str) -> np.ndarray:
    """Each row's cell, as text."""
    for example in examples:
        if is_blank(example.row.get(column)):
            fix = "Fill it in." if column in example.row else f"{suggest(column, example.row)} data.map can add one."
            raise ConfigError(f"{example.where} has nothing in column {column!r}, which the method reads. {fix}")
    return np.array([str(example.row[column]) for example in examples], object)


def difficulties(examples: list[Example], column: str) -> np.ndarray:
    """Each row's number, on a scale from 0 for the least to 100 for the greatest."""
    numbers = np.zeros(len(examples))
    for place, (example, text) in enumerate(zip(examples, labels(examples, column), strict=True)):
        try:
            numbers[place] = as_number(text, column)
        except ConfigError as error:
            raise ConfigError(f"{example.where} {error}") from None
    if not np.ptp(numbers):
        raise ConfigError(f"Every row's {column!r} is {numbers[0]:g}, so none is harder than another. Name another.")
    return (numbers - numbers.min()) / np.ptp(numbers) * 100


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example, Order
    from jaxrl_llm.rollouts.batch import Batch


@runtime_checkable
class PromptSource(Protocol):
    """What chooses each step's prompts. Its state is JSON, and is saved with every checkpoint."""

    def init(self, size: int) -> Any:
        """The first state, for a dataset of `size` examples."""

    def draw(self, state: Any, order: Order, count: int) -> tuple[Any, list[Example]]:
        """The next state and `count` examples. A refill draws again within the step.

        If it names `progress`, it also gets the share of the run that is done.
        """

    def observe(self, state: Any, batch: Batch) -> Any:
        """The next state, having seen every scored group, dropped ones too."""


@dataclasses.dataclass(frozen=True)
class Epochs:
    """Every example once per epoch. A batch may straddle two epochs, so none is left out."""

    def init(self, size: int) -> int:
        return 0

    def draw(self, state: int, order: Order, count: int) -> tuple[int, list[Any]]:
        return state + count, [order[index] for index in range(state, state + count)]

    def observe(self, state: int, batch: Batch) -> int:
        return state


def outcomes(batch: Batch) -> Iterator[tuple[Example, np.ndarray]]:
    """Each example that got any reward, and which of its responses that got one are correct."""
    for example, correct, scored in zip(batch.examples, batch.correct, ~np.isnan(batch.rewards), strict=True):
        if scored.any():
            yield example, correct[scored]


def check_shares(source: Any, *names: str) -> None:
    for name in names:
        if (share := getattr(source, name)) is not None and not 0 < share <= 1:
            raise ConfigError(f"{type(source).__name__} has {name} {share}. It must be above 0 and at most 1.")


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example, Order
    from jaxrl_llm.rollouts.batch import Batch

RetryState = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrying:
    """`Epochs`, with up to `share` of each batch given to the prompts that failed, longest waiting first.

    A prompt fails if at most a share `failed` of its group is correct. It leaves the buffer when it passes, after
    `tries` more failures, or when it is the oldest of more than `capacity`.
    """

    share: float = 0.25
    failed: float = 0.0
    tries: int = 3
    capacity: int = 1024

    def __post_init__(self) -> None:
        check_settings("Retrying", vars(self), ConfigError)
        if not 0 <= self.failed < 1 or self.capacity < 1:
            raise ConfigError(
                f"Retrying's failed is {self.failed} and capacity {self.capacity}. Set the first from 0 to below 1, "
                "and the second to 1 or more."
            )

    def init(self, size: int) -> RetryState:
        return {"position": 0, "buffer": []}  # pairs of an index and its failures

    def draw(self, state: RetryState, order: Order, count: int) -> tuple[RetryState, list[Example]]:
        again = [order.examples[index] for index, _ in state["buffer"][: max(round(self.share * count), 1)]]
        position, new = Epochs().draw(state["position"], order, count - len(again))
        return state | {"position": position}, again + new

    def observe(self, state: RetryState, batch: Batch) -> RetryState:
        """A prompt that got no reward leaves too, or it could hold its place for ever."""
        before, seen = dict(state["buffer"]), {example.index for example in batch.examples}
        buffer = {index: failures for index, failures in before.items() if index not in seen}
        for example, correct in outcomes(batch):
            if correct.mean() <= self.failed and (failures := before.get(example.index, 0)) < self.tries:
                buffer[example.index] = failures + 1
        pairs = list(map(list, buffer.items()))[-self.capacity :]
        return state | {"buffer": pairs, "waiting": float(len(pairs))}


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example, Order
    from jaxrl_llm.rollouts.batch import Batch

SkipState = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unsolved:
    """A prompt is retired once a share `solved` of a group is correct (Khatri et al. 2025, arXiv:2510.13786).

    When too few are left to fill a batch, the retired ones return. The state holds a bit for each prompt.
    """

    solved: float | None = 0.9

    def __post_init__(self) -> None:
        check_shares(self, "solved")

    def _due(self, order: Order, count: int, progress: float) -> np.ndarray:
        """Which examples may be drawn, solved or not: at least one."""
        return np.ones(len(order.examples), bool)

    def init(self, size: int) -> SkipState:
        return {"position": 0, "size": size, "returns": 0} | _stored(np.zeros(size, bool))

    def draw(
        self, state: SkipState, order: Order, count: int, progress: float = 0.0
    ) -> tuple[SkipState, list[Example]]:
        due, retired = self._due(order, count, progress), _retired(state)
        if (due & ~retired).sum() < count and (due & retired).any():
            if not state["returns"]:
                logging.getLogger(__name__).warning(
                    "Too few unsolved prompts are left for a batch, so the %d retired ones return. Add harder data, or "
                    "check that method.correct suits the rewards. state/prompts/retired is logged each step.",
                    (due & retired).sum(),
                )
            retired &= ~due
            state = state | {"returns": state["returns"] + 1} | _stored(retired)
        allowed = due & ~retired
        places = list(
            itertools.islice((at for at in itertools.count(state["position"]) if allowed[order[at].index]), count)
        )
        return state | {"position": places[-1] + 1, "open": float(allowed.mean())}, [order[at] for at in places]

    def observe(self, state: SkipState, batch: Batch) -> SkipState:
        if self.solved is None:
            return state
        retired = _retired(state)
        for example, correct in outcomes(batch):
            retired[example.index] |= correct.mean() >= self.solved
        return state | _stored(retired)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curriculum(Unsolved):
    """Easy prompts first: the easiest share `first` by `column`, growing evenly to all at a share `until` of the run.

    Prompts of equal difficulty come due together, and there are always enough for a batch.
    """

    column: str = "difficulty"
    first: float = 0.2
    until: float = 0.5
    solved: float | None = None

    def __post_init__(self) -> None:
        check_shares(self, "first", "until", "solved")

    def check(self, examples: list[Example]) -> None:
        difficulties(examples, self.column)

    def _due(self, order: Order, count: int, progress: float) -> np.ndarray:
        hardness = order.column(difficulties, self.column)
        share = self.first + (1 - self.first) * progress / self.until
        last = min(max(math.ceil(round(share * len(hardness), 6)), count), len(hardness)) - 1
        return hardness <= np.partition(hardness, last)[last]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stages(Unsolved):
    """Domains in turn.

    Attributes:
        domains: Every value of `column`, in the order in which training takes them up.
        starts: The share of the run at which each does, from 0. By default they are evenly spaced.
        keep: Whether earlier domains stay when a later one starts.
    """

    column: str = "domain"
    domains: tuple[str, ...] = ()
    starts: tuple[float, ...] = ()
    keep: bool = True
    solved: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(domains=tuple(map(str, self.domains)), starts=tuple(self.starts))
        if not self.domains or len(set(self.domains)) < len(self.domains):
            raise ConfigError(f"Stages' domains are {list(self.domains)}. List each value of {self.column!r} once.")
        if (at := self.starts) and not (
            len(at) == len(self.domains) and at == tuple(sorted(at)) and 0 == at[0] <= at[-1] < 1
        ):
            raise ConfigError(f"Stages' starts are {list(at)}. Give one for each domain, rising from 0 to below 1.")

    def check(self, examples: list[Example]) -> None:
        found = labels(examples, self.column)
        if absent := [domain for domain in self.domains if domain not in set(found)]:
            raise ConfigError(f"No row's {self.column!r} is {absent[0]!r}. {suggest(absent[0], set(found))}")
        for example, domain in zip(examples, found, strict=True):
            if domain not in self.domains:
                raise ConfigError(f"{example.where} is of {domain!r}, which has no stage. Add that to Stages' domains.")

    def _due(self, order: Order, count: int, progress: float) -> np.ndarray:
        starts = self.starts or [place / len(self.domains) for place in range(len(self.domains))]
        latest, found = max(start for start in starts if start <= progress), order.column(labels, self.column)
        begun = (d for d, at in zip(self.domains, starts, strict=True) if at == latest or (self.keep and at < latest))
        return np.any([found == domain for domain in begun], 0)


def _stored(retired: np.ndarray) -> SkipState:
    return {"bits": base64.b64encode(np.packbits(retired).tobytes()).decode(), "retired": float(retired.mean())}


def _retired(state: SkipState) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(state["bits"]), np.uint8), count=state["size"]).astype(bool)
