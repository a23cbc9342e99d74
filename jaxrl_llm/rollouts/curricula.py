"""Sources whose difficulty follows the policy's.

Sources that draw a prompt more or less often by how it has gone. Within a step's draw none repeats needlessly.

A rollout that makes a new problem for each row, from the environment that the row names.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import json
import logging
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.chat_templates import is_prompt
from jaxrl_llm.data.tasks import gym_problem
from jaxrl_llm.errors import ConfigError, Error, TrainingError, summary
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.parts import traits
from jaxrl_llm.rollouts.groups import independent
from jaxrl_llm.rollouts.prompt_sources import check_shares, difficulties, labels, outcomes
from jaxrl_llm.runtime import hosts

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example, Order
    from jaxrl_llm.rollouts.batch import Batch

DifficultyState = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearTarget:
    """The prompts nearest a target difficulty, which starts at 0 (Shi et al. 2025, arXiv:2504.05520).

        target = clip(target + rate * tanh(alpha * (mean reward - goal)), 0, 100)

    `column` is scaled to run from 0 to 100, and ties are broken at random. Each set of a weighted mix fills its own
    share of the batch.
    """

    column: str = "difficulty"
    goal: float = 0.5
    rate: float = 50.0
    alpha: float = 2.0

    def __post_init__(self) -> None:
        check_settings("NearTarget", vars(self), ConfigError)

    def check(self, examples: list[Example]) -> None:
        difficulties(examples, self.column)

    def init(self, size: int) -> DifficultyState:
        return {"position": 0, "target": 0.0}

    def draw(self, state: DifficultyState, order: Order, count: int) -> tuple[DifficultyState, list[Example]]:
        at, gaps = state["position"], np.abs(order.column(difficulties, self.column) - state["target"])
        random, chosen = np.random.default_rng([order.seed, at]), list[int]()
        for rows, wanted in collections.Counter(order.set_at(place) for place in range(at, at + count)).items():
            own, last = gaps[rows.start : rows.stop], min(wanted, len(rows)) - 1
            near = random.permutation(np.flatnonzero(own <= np.partition(own, last)[last]))
            chosen.extend(rows.start + np.resize(near[np.argsort(own[near], kind="stable")], wanted))
        return state | {"position": at + count}, [order.examples[index] for index in random.permutation(chosen)]

    def observe(self, state: DifficultyState, batch: Batch) -> DifficultyState:
        if np.isnan(batch.rewards).all():
            return state
        move = self.rate * math.tanh(self.alpha * (np.nanmean(batch.rewards, dtype=np.float64) - self.goal))
        return state | {"target": float(np.clip(state["target"] + move, 0, 100))}


@traits(needs_generated_problems=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Levels:
    """Gives each row a `level` for the rollout `generated` (Zeng et al. 2025, arXiv:2511.07317).

    Each environment that `column` names has a top level, from 0, and a level is drawn evenly from the highest `window`.
    Once `samples` prompts of the top level have been scored, it rises by 1, as far as `most`, if a share `solved` of
    their responses was correct. Either way the count starts again.
    """

    column: str = "environment"
    window: int = 4
    samples: int = 8
    solved: float = 0.9
    most: int | None = None

    def __post_init__(self) -> None:
        check_settings("Levels", vars(self), ConfigError)
        check_shares(self, "solved")
        if self.most is not None and self.most < 0:
            raise ConfigError(f"Levels' most is {self.most}. It must be 0 or more.")

    def check(self, examples: list[Example]) -> None:
        labels(examples, self.column)

    def init(self, size: int) -> DifficultyState:
        return {"position": 0, "counts": {}}

    def draw(self, state: DifficultyState, order: Order, count: int) -> tuple[DifficultyState, list[Example]]:
        at, examples = state["position"], []
        random, state = np.random.default_rng([order.seed, at]), state | {"position": at + count}
        for example in (order[place] for place in range(at, at + count)):
            top = int(state.setdefault(f"level/{example.row[self.column]}", 0.0))
            level = int(random.integers(max(top - self.window + 1, 0), top + 1))
            examples.append(dataclasses.replace(example, row=example.row | {"level": level}))
        return state, examples

    def observe(self, state: DifficultyState, batch: Batch) -> DifficultyState:
        """An environment's counts are of prompts, correct responses and all responses."""
        counts, tops = dict(state["counts"]), {}
        for example, correct in outcomes(batch):
            if example.row["level"] == state[f"level/{(name := str(example.row[self.column]))}"]:
                counts[name] = np.add(counts.get(name, 0), [1, correct.sum(), len(correct)]).tolist()
        for name in [name for name, (prompts, _, _) in counts.items() if prompts >= self.samples]:
            (_, right, total), top = counts.pop(name), state[f"level/{name}"]
            tops[f"level/{name}"] = top + (right / total >= self.solved and top != self.most)
        return state | tops | {"counts": counts}


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example, Order
    from jaxrl_llm.rollouts.batch import Batch

PriorityState = dict[str, Any]


class _Prioritised(abc.ABC):
    """Keeps each prompt's rate of success, from a prior of one half that weighs as one response."""

    @abc.abstractmethod
    def _priorities(self, rates: np.ndarray) -> np.ndarray:
        """Each above 0."""

    def init(self, size: int) -> PriorityState:
        return {"draws": 0, "rates": [0.5] * size, "counts": [1] * size}

    def draw(self, state: PriorityState, order: Order, count: int) -> tuple[PriorityState, list[Example]]:
        weights, random = (
            self._priorities(np.array(state["rates"])),
            np.random.default_rng([order.seed, state["draws"]]),
        )
        chosen = random.choice(len(weights), count, replace=count > len(weights), p=weights / weights.sum())
        return state | {"draws": state["draws"] + 1}, [order.examples[index] for index in chosen]

    def observe(self, state: PriorityState, batch: Batch) -> PriorityState:
        """The rollout's own estimate replaces the rate, if it has one."""
        rates, counts = list(state["rates"]), list(state["counts"])
        for p, example in enumerate(batch.examples):
            index, outcomes = example.index, batch.correct[p][~np.isnan(batch.rewards[p])]
            wins = rates[index] * counts[index] + int(outcomes.sum())
            counts[index] += len(outcomes)
            rates[index] = wins / counts[index] if batch.estimates is None else float(np.clip(batch.estimates[p], 0, 1))
        return state | {"rates": rates, "counts": counts}


@traits(has_own_weights=True)
@dataclasses.dataclass(frozen=True)
class Failing(_Prioritised):
    """In proportion to 1 - the rate of success (Kimi Team 2025, arXiv:2501.12599)."""

    def _priorities(self, rates: np.ndarray) -> np.ndarray:
        return np.maximum(1 - rates, 1e-9)


@traits(has_own_weights=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Uncertain(_Prioritised):
    """In proportion to sqrt(rate * (1 - rate)) + `floor` (Xu and Ding 2025, arXiv:2509.13232)."""

    floor: float = 0.05

    def __post_init__(self) -> None:
        check_settings("Uncertain", vars(self), ConfigError)

    def _priorities(self, rates: np.ndarray) -> np.ndarray:
        return np.sqrt(rates * (1 - rates)) + self.floor


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch

Generate = Callable[[str, int, int], Mapping[str, Any] | None]
_TRIES = 8  # seeds at level 0


def _check(examples: list[Example], generate: Generate, column: str) -> None:
    if not callable(generate):
        raise ConfigError(
            f"method.rollout's generate is {generate!r}, which is not a function. In a file of yours, write "
            "rollout = jr.bind(jr.rollouts.generated, generate=...), and name that as method.rollout."
        )
    for example in examples:
        _level(example)
    for name, example in dict(zip(labels(examples, column), examples, strict=True)).items():
        if not (row := next(filter(None, (_problem(generate, name, 0, n, ConfigError) for n in range(_TRIES))), None)):
            raise ConfigError(f"The environment {name} makes no problem at level 0. Return a row there.")
        if lacking := {key for key, x in example.row.items() if not is_blank(x)} - {*row, column, "level"}:
            logging.getLogger(__name__).warning(
                "The problems of %s lack the column %r, which its row has. A reward that reads it will get None.",
                *(name, min(lacking)),
            )


@traits(standard_ranges=True, gives=("routes",), check=_check)
def generated(
    actor: Actor, examples: list[Example], *, generate: Generate = gym_problem, column: str = "environment"
) -> Batch:
    """`independent`, on a new problem in place of each row's, at the row's `level` or else 0.

    `generate(environment, level, seed)` returns a row of JSON with a "prompt", and the columns that rewards read. If it
    returns None, or a prompt too long for the model, the level below is tried. By default the environments are
    reasoning-gym's tasks.
    """
    seeds, room = actor.seeds(actor.keys(len(examples), 1)), actor.prompt_room

    def row_for(p: int) -> dict[str, Any]:
        name = str(examples[p].row[column])
        for attempt, level in enumerate([*range(_level(examples[p]), 0, -1), *[0] * _TRIES]):
            row = _problem(generate, name, level, (seeds[p] + attempt) % 2**31, TrainingError)
            if row and len(actor.example(row).ids) <= room:
                return row | {column: name, "level": level}
        raise TrainingError(
            f"The environment {name} made no prompt of at most {room} tokens, even at level 0. Shorten its prompts, or "
            "lower rollout.max_new_tokens."
        )

    pairs = list(zip(hosts.divided(lambda own: map(row_for, own), range(len(examples))), examples, strict=True))
    made = [dataclasses.replace(actor.example(row, e.index), where=f"a problem of {row[column]}") for row, e in pairs]
    return independent(actor, made).replace(metrics={"level": np.array([row["level"] for row, _ in pairs])})


def _level(example: Example) -> int:
    text = "0" if is_blank(level := example.row.get("level")) else str(level).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ConfigError(f"{example.where} has the level {reprlib.repr(level)}. It must be a whole number, from 0.")
    return int(text)


def _problem(generate: Generate, name: str, level: int, seed: int, kind: type[Error]) -> dict[str, Any] | None:
    """As JSON gives it back, so that one host sees what several would."""
    try:
        row = json.loads(json.dumps(generate(name, level, seed), default=lambda value: value.tolist()))
    except Error:
        raise
    except Exception as error:  # the user's code
        raise kind(
            f"The environment {name} failed at level {level}, with seed {seed} ({summary(error)}). It must return a "
            "row of JSON, or None."
        ) from error
    if row is not None and not (isinstance(row, dict) and is_prompt(row.get("prompt"))):
        raise kind(f"The environment {name} returned {reprlib.repr(row)}. Return a dict with a 'prompt', or None.")
    return row
