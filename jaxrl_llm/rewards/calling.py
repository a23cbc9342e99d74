"""One call of a reward function, and the check of what it returned.

Running a reward function that was written for verl, which takes other arguments than ours.
"""

import asyncio
import functools
import inspect
import reprlib
import threading
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import ConfigError, RewardError, summary
from jaxrl_llm.parts import Part, call, name_of, spec_of, traits
from jaxrl_llm.rewards.reporting import Logbook
from jaxrl_llm.rewards.specification import LOGGERS, Reward
from jaxrl_llm.runtime.waiting import Abandoned


class Verdict(NamedTuple):
    """What one reward made of one response. It is JSON, so that hosts can share it."""

    score: float  # NaN for none
    note: str = ""
    steps: list[float] | None = None  # whose sum the score is
    logged: dict[str, Any] | None = None  # what else the reward reported of it


def verdicts(reward: Reward, arguments: Mapping[str, Any], count: int) -> list[Verdict]:
    logbook = Logbook(reward.name, count)
    loggers = {name: getattr(logbook, name) for name in reward.receives(LOGGERS)}
    result = _run(reward, {**arguments, **loggers})
    notes = getattr(result, "notes", None) or [""] * count
    found = _read(reward, logbook.scores_of(result), notes, arguments, count)
    return [verdict._replace(logged=row or None) for verdict, row in zip(found, logbook.by_completion(), strict=True)]


def _read(reward: Reward, result: Any, notes: list[str], arguments: Mapping[str, Any], count: int) -> list[Verdict]:
    if not reward.stepwise:
        return list(map(Verdict, _numbers(reward, result, count, "completions"), notes))
    steps = arguments["response_steps"]
    if not isinstance(result, list | tuple) or len(result) != count:
        raise RewardError(
            f"Reward {reward.name} takes response_steps and returned {reprlib.repr(result)} for {count} completions. "
            "For each, it must return None or a list with a number for each step."
        )
    each = [None if x is None else _numbers(reward, x, len(own), "steps") for x, own in zip(result, steps, strict=True)]
    return [Verdict(np.nan if x is None else sum(x), note, x) for x, note in zip(each, notes, strict=True)]


def _run(reward: Reward, arguments: Mapping[str, Any]) -> Any:
    try:
        # Copies, so that a reward which edits its arguments cannot change the dataset or the next reward's view.
        result = reward.function(**_copy(dict(arguments)))
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, event_loop()).result()
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result
    except (RewardError, Abandoned):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise RewardError(
            f"Reward {reward.name} raised {summary(error)} ({frame.filename}, line {frame.lineno}). "
            "Fix it, or have it return its lowest score for a completion that it cannot read."
        ) from error


_STARTING = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a client's connections and locks belong to the loop that first used them."""
    with _STARTING:
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _copy(value: Any) -> Any:
    """Containers only: a column may hold objects that cannot be copied."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value


def _numbers(reward: Reward, result: Any, count: int, of: str) -> list[float]:
    try:
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, list | tuple) and not any(isinstance(value, str | bytes) for value in values):
            scores = [np.nan if value is None else float(value) for value in values]
            if len(scores) == count and not (np.abs(scores) > np.finfo(np.float32).max).any():
                return scores
    except (TypeError, ValueError, OverflowError):
        pass
    size = f" ({len(values)} items)" if isinstance(values, list | tuple) else ""
    raise RewardError(
        f"Reward {reward.name} returned {reprlib.repr(result)}{size} for {count} {of}. "
        f"It must return a list of {count} items, each a finite number or None."
    )


# What verl passes for one response, and what its batch manager calls the lists of these.
_PLURALS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
Column = list[Any] | None


def adapted(function: Part) -> Part:
    """Return a function that names `solution_str` or `solution_strs` as a reward of ours, and any other unchanged."""
    names = spec_of(function).parameters
    if "solution_str" not in names and "solution_strs" not in names:
        return function
    batched = "solution_strs" in names
    passed = list(_PLURALS.values() if batched else _PLURALS)
    if unknown := [name for name in spec_of(function).required if name not in passed]:
        raise ConfigError(
            f"Reward {name_of(function)} takes {unknown[0]!r}, but a function in verl's form is passed only "
            f"{', '.join(passed)}. Correct the name, or set it in the reward's entry."
        )

    def reward(
        responses: list[str],
        data_source: Column = None,
        reward_model: Column = None,
        ground_truth: Column = None,
        extra_info: Column = None,
    ) -> Any:
        nothing = [None] * len(responses)
        lists = {
            "data_source": data_source or nothing,
            "solution_str": responses,
            "ground_truth": list(map(_ground_truth, reward_model or nothing, ground_truth or nothing)),
            "extra_info": [{"num_turns": None} | dict(info or {}) for info in extra_info or nothing],
        }
        if batched:
            return call(function, {_PLURALS[name]: values for name, values in lists.items()})
        results = [call(function, dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]
        return _gathered(results) if any(map(inspect.iscoroutine, results)) else results

    def check(reward_model: Column, ground_truth: Column) -> None:
        reads_truth = {"ground_truth", "ground_truths"} & set(spec_of(function).required)
        in_rules = any(isinstance(rule, Mapping) and "ground_truth" in rule for rule in reward_model or ())
        if reads_truth and not in_rules and ground_truth is None:
            raise ConfigError(
                f"Reward {name_of(function)} takes verl's ground_truth, but the data has no column 'reward_model' "
                "with that key, and no column 'ground_truth'. data.rename gives a column another name."
            )

    reward.__name__ = name_of(function)
    return traits(check=check)(reward)


def _ground_truth(rule: Any, own_column: Any) -> Any:
    return rule.get("ground_truth", own_column) if isinstance(rule, Mapping) else own_column


async def _gathered(coroutines: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*coroutines))
