"""Calling reward functions with what they name, and checking what they return."""

import asyncio
import dataclasses
import inspect
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, RewardError, suggest, summary
from jaxrl_llm.parts import Part, parameters, required, takes_anything, unbind

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "responses", "truncated")


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """Training progress, under the names that TRL's reward functions read."""

    global_step: int  # steps finished
    max_steps: int
    epoch: float


@dataclasses.dataclass(frozen=True)
class Reward:
    name: str
    function: Part
    weight: float = 1.0

    def receives(self, names: Sequence[str]) -> list[str]:
        wanted, bound = parameters(self.function), unbind(self.function)[1]
        return [name for name in names if name in wanted or (takes_anything(self.function) and name not in bound)]


class Scorer:
    """Scores responses to the given datasets. What a reward could not be called with is refused here."""

    def __init__(self, rewards: Sequence[Reward], datasets: Sequence[list[Example]], prompt_column: str) -> None:
        self.rewards = rewards
        columns = list(dict.fromkeys(name for examples in datasets for example in examples for name in example.row))
        self.columns = [name for name in columns if name not in SUPPLIED]
        for reward in rewards:
            for name in reward.receives(columns):
                if name in SUPPLIED and not name == prompt_column == "prompts":
                    raise ConfigError(
                        f"The data has a column {name!r}, but reward {reward.name} receives the run's own {name} "
                        f"under that name. Rename the column, as with data.rename: {{{name}: data_{name}}}."
                    )
            for name in required(reward.function):
                if name not in (*SUPPLIED, *columns):
                    raise ConfigError(
                        f"Reward {reward.name} takes {name!r}, which is neither a column nor supplied by the run. "
                        f"{suggest(name, [*columns, *SUPPLIED])} data.rename gives a column another name."
                    )
        for examples in filter(None, datasets):  # a column may be missing from a set that another reward serves
            present = {*SUPPLIED, *(name for example in examples for name in example.row)}
            lacking = [[name for name in required(reward.function) if name not in present] for reward in rewards]
            if all(lacking):
                raise ConfigError(
                    f"Reward {rewards[0].name} takes {lacking[0][0]!r}, which {examples[0].where} and the rows "
                    f"after it lack. {suggest(lacking[0][0], examples[0].row)}"
                )

    def __call__(
        self,
        examples: list[Example],
        responses: list[str],
        completion_ids: list[list[int]],
        truncated: list[bool],
        trainer_state: TrainerState,
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The weighted sum, NaN where every reward gave None, and each reward's own scores."""
        offered = {name: [example.row.get(name) for example in examples] for name in self.columns} | {
            "prompts": [example.prompt for example in examples],
            "completions": [
                response if isinstance(example.prompt, str) else [{"role": "assistant", "content": response}]
                for example, response in zip(examples, responses, strict=True)
            ],
            "completion_ids": completion_ids,
            "trainer_state": trainer_state,
            "responses": responses,
            "truncated": truncated,
        }
        scores = {reward.name: _checked(reward, _run(reward, offered), len(responses)) for reward in self.rewards}
        weighted = np.stack([reward.weight * scores[reward.name] for reward in self.rewards])
        return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0)).astype(np.float32), scores


def _run(reward: Reward, offered: Mapping[str, Any]) -> Any:
    # Copies, so that a reward which edits its arguments cannot change the dataset or the next reward's view.
    arguments = {name: _copy(offered[name]) for name in reward.receives(list(offered))}
    try:
        result = reward.function(**arguments)
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs a loop
                return thread.submit(asyncio.run, result).result()
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise RewardError(
            f"Reward {reward.name} raised {summary(error)} ({frame.filename}, line {frame.lineno}). "
            "Fix it, or have it return None for a completion that it cannot score."
        ) from error


def _copy(value: Any) -> Any:
    """Containers only: a column may hold objects that cannot be copied."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value


def _checked(reward: Reward, result: Any, count: int) -> np.ndarray:
    try:
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, list | tuple) and not any(isinstance(value, str | bytes) for value in values):
            scores = np.array([np.nan if value is None else float(value) for value in values])
            if len(scores) == count and not (np.abs(scores) > np.finfo(np.float32).max).any():
                return scores
    except (TypeError, ValueError, OverflowError):
        pass
    size = f" ({len(values)} items)" if isinstance(values, list | tuple) else ""
    raise RewardError(
        f"Reward {reward.name} returned {reprlib.repr(result)}{size} for {count} completions. "
        f"It must return a list of {count} items, each a finite number or None."
    )
