"""This module holds the prompt sources that adapt to how well the policy does, and the rollout `generated`.

`NearTarget` and `Levels` adjust the difficulty. `Failing` and `Uncertain` weight each prompt by its success rate.
`generated` makes a new problem for each row, at the level that `Levels` chose. Checkpoints store a source's state, so
its keys must not change. In shapes, `N` is the number of examples in the dataset.
"""

import abc
import collections
import dataclasses
import json
import logging
import math
import reprlib
from collections.abc import Callable, Mapping

import numpy as np

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.chat_templates import is_prompt
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.tasks import gym_problem
from jaxrl_llm.errors import ConfigError, Error, TrainingError, summary
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.parts import traits
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.groups import independent
from jaxrl_llm.rollouts.prompt_sources import SourceState, check_fractions, difficulties, labels, scored_outcomes
from jaxrl_llm.runtime import hosts

Generate = Callable[[str, int, int], Mapping[str, object] | None]  # This maps (environment, level, seed) to a row.
_TRIES_AT_LEVEL_0 = 8  # `generated` tries this many seeds at level 0 before it gives up.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearTarget:
    """A source that draws the prompts nearest to a target difficulty (Shi et al. 2025, arXiv:2504.05520).

        target = clip(target + rate * tanh(alpha * (mean reward - goal)), 0, 100)

    The target starts at 0. `column` is scaled to run from 0 to 100, and ties are broken at random. In a weighted mix,
    each dataset fills its own share of the batch.
    """

    column: str = "difficulty"
    goal: float = 0.5
    rate: float = 50.0
    alpha: float = 2.0

    def __post_init__(self) -> None:
        check_settings("NearTarget", vars(self), ConfigError)

    def check(self, examples: list[Example]) -> None:
        """Raise `ConfigError` unless `column` holds a number in every row, and the numbers differ."""
        difficulties(examples, self.column)

    def init(self, size: int) -> SourceState:
        """Return the initial state, with the lowest target."""
        return {"position": 0, "target": 0.0}

    def draw(self, state: SourceState, order: Order, count: int) -> tuple[SourceState, list[Example]]:
        """Return the next state, and the `count` examples nearest to the target in random order."""
        start = state["position"]
        distances = np.abs(order.column(difficulties, self.column) - state["target"])
        random = np.random.default_rng([order.seed, start])
        quotas = collections.Counter(order.set_at(position) for position in range(start, start + count))
        chosen: list[int] = []
        for rows, quota in quotas.items():
            row_distances = distances[rows.start : rows.stop]
            last = min(quota, len(rows)) - 1
            nearest = random.permutation(np.flatnonzero(row_distances <= np.partition(row_distances, last)[last]))
            nearest = nearest[np.argsort(row_distances[nearest], kind="stable")]
            chosen.extend(rows.start + np.resize(nearest, quota))  # A dataset with too few rows repeats some.
        return state | {"position": start + count}, [order.examples[index] for index in random.permutation(chosen)]

    def observe(self, state: SourceState, batch: Batch) -> SourceState:
        """Return the state with the target raised if the mean reward is above `goal`, and lowered if it is below."""
        if np.isnan(batch.rewards).all():
            return state
        move = self.rate * math.tanh(self.alpha * (np.nanmean(batch.rewards, dtype=np.float64) - self.goal))
        return state | {"target": float(np.clip(state["target"] + move, 0, 100))}


@traits(needs_generated_problems=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Levels:
    """A source that gives each row a `level` for the rollout `generated` (Zeng et al. 2025, arXiv:2511.07317).

    Each environment that `column` names has a top level, which starts at 0. A row's level is drawn uniformly from the
    `window` highest levels. Once `samples` prompts of the top level have been scored, the top level rises by 1, up to
    `most`, if the fraction `solved` of their responses was correct. In either case the count then starts again.
    """

    column: str = "environment"
    window: int = 4
    samples: int = 8
    solved: float = 0.9
    most: int | None = None

    def __post_init__(self) -> None:
        check_settings("Levels", vars(self), ConfigError)
        check_fractions(self, solved=self.solved)
        if self.most is not None and self.most < 0:
            raise ConfigError(f"Levels' most is {self.most}. It must be 0 or more.")

    def check(self, examples: list[Example]) -> None:
        """Raise `ConfigError` if a row names no environment."""
        labels(examples, self.column)

    def init(self, size: int) -> SourceState:
        """Return the initial state. An environment's top level is added as "level/NAME" when it is first drawn."""
        return {"position": 0, "counts": {}}

    def draw(self, state: SourceState, order: Order, count: int) -> tuple[SourceState, list[Example]]:
        """Return the next state, and the next `count` examples with a column `level`."""
        start = state["position"]
        random = np.random.default_rng([order.seed, start])
        state = state | {"position": start + count}
        examples = []
        for position in range(start, start + count):
            example = order[position]
            top = int(state.setdefault(f"level/{example.row[self.column]}", 0.0))
            level = int(random.integers(max(top - self.window + 1, 0), top + 1))
            examples.append(dataclasses.replace(example, row=example.row | {"level": level}))
        return state, examples

    def observe(self, state: SourceState, batch: Batch) -> SourceState:
        """Count the results at each environment's top level, and raise the levels that are solved."""
        counts = dict(state["counts"])  # Each environment has [prompts, correct responses, all responses].
        for example, correct in scored_outcomes(batch):
            name = str(example.row[self.column])
            if example.row["level"] == state[f"level/{name}"]:
                counts[name] = np.add(counts.get(name, 0), [1, correct.sum(), len(correct)]).tolist()
        state = state | {"counts": counts}
        for name, (prompts, right, total) in list(counts.items()):
            if prompts >= self.samples:
                del counts[name]
                if right / total >= self.solved and state[f"level/{name}"] != self.most:
                    state[f"level/{name}"] += 1
        return state


class _Prioritised(abc.ABC):
    """A source that draws prompts by their success rates. Each rate has a prior of 1/2, which counts as one response.

    A draw repeats a prompt only if it asks for more prompts than the dataset has.
    """

    @abc.abstractmethod
    def _priorities(self, rates: np.ndarray) -> np.ndarray:
        """Return [N] positive sampling weights for the [N] success rates."""

    def init(self, size: int) -> SourceState:
        """Return the initial state, in which every prompt has the prior."""
        return {"draws": 0, "rates": [0.5] * size, "counts": [1] * size}

    def draw(self, state: SourceState, order: Order, count: int) -> tuple[SourceState, list[Example]]:
        """Return the next state, and `count` examples drawn in proportion to their priorities."""
        weights = self._priorities(np.array(state["rates"]))
        random = np.random.default_rng([order.seed, state["draws"]])
        chosen = random.choice(len(weights), count, replace=count > len(weights), p=weights / weights.sum())
        return state | {"draws": state["draws"] + 1}, [order.examples[index] for index in chosen]

    def observe(self, state: SourceState, batch: Batch) -> SourceState:
        """Update the success rates. If the rollout gave `estimates`, they replace the rates."""
        rates = list(state["rates"])
        counts = list(state["counts"])
        for p, example in enumerate(batch.examples):
            index = example.index
            correct = batch.correct[p][~np.isnan(batch.rewards[p])]
            wins = rates[index] * counts[index] + int(correct.sum())
            counts[index] += len(correct)
            rates[index] = wins / counts[index] if batch.estimates is None else float(np.clip(batch.estimates[p], 0, 1))
        return state | {"rates": rates, "counts": counts}


@traits(has_own_weights=True)
@dataclasses.dataclass(frozen=True)
class Failing(_Prioritised):
    """A source that draws prompts in proportion to 1 - their success rate (Kimi Team 2025, arXiv:2501.12599)."""

    def _priorities(self, rates: np.ndarray) -> np.ndarray:
        return np.maximum(1 - rates, 1e-9)


@traits(has_own_weights=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Uncertain(_Prioritised):
    """A source that favours prompts whose outcome is uncertain (Xu and Ding 2025, arXiv:2509.13232).

    A prompt with the success rate r is drawn in proportion to sqrt(r * (1 - r)) + `floor`.
    """

    floor: float = 0.05

    def __post_init__(self) -> None:
        check_settings("Uncertain", vars(self), ConfigError)

    def _priorities(self, rates: np.ndarray) -> np.ndarray:
        return np.sqrt(rates * (1 - rates)) + self.floor


def _check_generated(examples: list[Example], generate: Generate, column: str) -> None:
    if not callable(generate):
        raise ConfigError(
            f"method.rollout's generate is {generate!r}, which is not a function. In a file of yours, write "
            "rollout = jr.bind(jr.rollouts.generated, generate=...), and name that as method.rollout."
        )
    for example in examples:
        _level(example)  # This raises if the level is invalid.
    for name, example in dict(zip(labels(examples, column), examples, strict=True)).items():
        attempts = (_make_problem(generate, name, 0, seed, ConfigError) for seed in range(_TRIES_AT_LEVEL_0))
        problem = next((row for row in attempts if row), None)
        if problem is None:
            raise ConfigError(
                f"The environment {name} makes no problem at level 0, where training starts. Have generate return a "
                "row at that level."
            )
        missing = {key for key, cell in example.row.items() if not is_blank(cell)} - {*problem, column, "level"}
        if missing:
            logging.getLogger(__name__).warning(
                "The problems of %s lack the column %r, which its row has. A reward that reads it will get None.",
                name,
                min(missing),
            )


@traits(standard_ranges=True, gives=("routes",), check=_check_generated)
def generated(
    actor: Actor, examples: list[Example], *, generate: Generate = gym_problem, column: str = "environment"
) -> Batch:
    """Replace each row with a newly generated problem, and sample as `independent` does.

    The problem has the row's `level`, or else level 0. `generate(environment, level, seed)` returns a row of JSON with
    a "prompt" and the columns that rewards read. If it returns None, or a prompt that is too long for the model, the
    next level down is tried. By default the environments are the tasks of reasoning-gym.
    """
    seeds = actor.seeds(actor.keys(len(examples), 1))
    room = actor.prompt_room

    def row_for(p: int) -> Row:
        name = str(examples[p].row[column])
        levels = list(range(_level(examples[p]), 0, -1)) + [0] * _TRIES_AT_LEVEL_0
        for attempt, level in enumerate(levels):
            row = _make_problem(generate, name, level, (seeds[p] + attempt) % 2**31, TrainingError)
            if row and len(actor.example(row).ids) <= room:
                return row | {column: name, "level": level}
        raise TrainingError(
            f"The environment {name} made no prompt of at most {room} tokens, even at level 0. Shorten its prompts, or "
            "lower rollout.max_new_tokens."
        )

    rows = hosts.divided(lambda indices: map(row_for, indices), range(len(examples)))
    problems = [
        dataclasses.replace(actor.example(row, example.index), where=f"a problem of {row[column]}")
        for row, example in zip(rows, examples, strict=True)
    ]
    return independent(actor, problems).replace(metrics={"level": np.array([row["level"] for row in rows])})


def _level(example: Example) -> int:
    """Return the row's `level`, or 0 if it has none."""
    level = example.row.get("level")
    text = "0" if is_blank(level) else str(level).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ConfigError(f"{example.where} has the level {reprlib.repr(level)}. It must be a whole number, from 0.")
    return int(text)


def _make_problem(generate: Generate, name: str, level: int, seed: int, error_type: type[Error]) -> Row | None:
    """Return a generated row after a round trip through JSON, so that one host sees what several hosts would."""
    try:
        row = json.loads(json.dumps(generate(name, level, seed), default=lambda value: value.tolist()))
    except Error:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise error_type(
            f"The environment {name} failed at level {level}, with seed {seed} ({summary(error)}). It must return a "
            "row of JSON, or None."
        ) from error
    if row is not None and not (isinstance(row, dict) and is_prompt(row.get("prompt"))):
        raise error_type(
            f"The environment {name} returned {reprlib.repr(row)}. Return a dict with a 'prompt', or None."
        )
    return row
