"""One call of a reward function: running it, checking what it returned, and reading that as a result per response.

`scoring` prepares the arguments and calls `call_reward`. This file also adapts reward functions that were written for
verl, whose parameters differ from ours.
"""

import asyncio
import functools
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Awaitable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.errors import ConfigError, RewardError, summary
from jaxrl_llm.parts import Part, call, name_of, spec_of, traits
from jaxrl_llm.rewards.reporting import Logged, RewardLog, as_builtin
from jaxrl_llm.rewards.specification import LOGGERS, Reward
from jaxrl_llm.runtime.waiting import Abandoned

# The arguments that verl passes for one response, and the names under which its batch manager passes lists of them.
_VERL_BATCH_NAMES = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
_EVENT_LOOP_LOCK = threading.Lock()


class RewardResult(NamedTuple):
    """One reward's result for one response. Its fields are JSON values, so that hosts can exchange it.

    Attributes:
        score: The score, or NaN if there is none.
        note: A short label for what happened, such as "timeout". A run counts each note.
        steps: A process reward's score for each step. `score` is their sum.
        logged: Whatever else the reward reported about the response.
    """

    score: float
    note: str = ""
    steps: list[float] | None = None
    logged: Logged | None = None

    @property
    def has_score(self) -> bool:
        """Return whether the response got a score."""
        return not math.isnan(self.score)

    @property
    def failed(self) -> bool:
        """Return whether the reward should have scored the response and could not."""
        return not self.has_score and bool(self.note)

    @property
    def not_applicable(self) -> bool:
        """Return whether the reward gave a bare None, which means that it does not apply to the response."""
        return not self.has_score and not self.note


def call_reward(
    reward: Reward, arguments: Mapping[str, object], count: int, step_counts: Sequence[int]
) -> list[RewardResult]:
    """Call a reward on `count` responses, and return a result for each.

    `step_counts` holds the number of steps in each response. Only a process reward needs it.
    """
    log = RewardLog(reward.name, count)
    loggers = {name: getattr(log, name) for name in reward.receives(LOGGERS)}
    returned = _run(reward, {**arguments, **loggers})
    notes = getattr(returned, "notes", None) or [""] * count
    scores = log.extract_scores(returned)
    if reward.stepwise:
        results = _step_results(reward, scores, notes, step_counts)
    else:
        results = list(map(RewardResult, _checked_scores(reward, scores, count, "completions"), notes))
    return [result._replace(logged=row or None) for result, row in zip(results, log.by_completion(), strict=True)]


def event_loop() -> asyncio.AbstractEventLoop:
    """Return the background event loop on which async rewards and tools run.

    All steps share one loop, because a client's connections and locks belong to the loop that first used them.
    """
    with _EVENT_LOOP_LOCK:
        return _start_event_loop()


def adapt_verl_reward(function: Part) -> Part:
    """Return a verl reward function wrapped as a reward of ours. Any other function is returned unchanged.

    A function is in verl's form if it takes `solution_str` (one response) or `solution_strs` (a batch).
    """
    spec = spec_of(function)
    batched = "solution_strs" in spec.parameters
    if not batched and "solution_str" not in spec.parameters:
        return function
    passed = list(_VERL_BATCH_NAMES.values() if batched else _VERL_BATCH_NAMES)
    for name in spec.required:
        if name not in passed:
            raise ConfigError(
                f"Reward {spec.name} takes {name!r}, but a function in verl's form is passed only "
                f"{', '.join(passed)}. Correct the name, or set it in the reward's entry."
            )

    def reward(
        responses: list[str],
        data_source: list[object] | None = None,
        reward_model: list[object] | None = None,
        ground_truth: list[object] | None = None,
        extra_info: list[Mapping[str, object] | None] | None = None,
    ) -> object:
        missing = [None] * len(responses)
        columns: dict[str, Sequence[object]] = {
            "data_source": data_source or missing,
            "solution_str": responses,
            "ground_truth": list(map(_ground_truth, reward_model or missing, ground_truth or missing)),
            "extra_info": [{"num_turns": None, **dict(info or {})} for info in extra_info or missing],
        }
        if batched:
            return call(function, {_VERL_BATCH_NAMES[name]: values for name, values in columns.items()})
        rows = zip(*columns.values(), strict=True)
        results = [call(function, dict(zip(columns, row, strict=True))) for row in rows]
        return _await_all(results) if any(map(inspect.iscoroutine, results)) else results

    def check(reward_model: list[object] | None, ground_truth: list[object] | None) -> None:
        needs_truth = {"ground_truth", "ground_truths"} & set(spec.required)
        has_nested_truth = any(isinstance(cell, Mapping) and "ground_truth" in cell for cell in reward_model or ())
        if needs_truth and not has_nested_truth and ground_truth is None:
            raise ConfigError(
                f"Reward {spec.name} takes verl's ground_truth, but the data has no column 'reward_model' "
                "with that key, and no column 'ground_truth'. Use data.rename to give a column that name."
            )

    reward.__name__ = name_of(function)
    return traits(check=check)(reward)


def _run(reward: Reward, arguments: Mapping[str, object]) -> object:
    """Return what the reward function returns, awaited if it is async. Its errors become `RewardError`."""
    try:
        # The reward gets copies, so that editing its arguments changes neither the dataset nor the next reward's.
        returned = reward.function(**{name: _copy_containers(value) for name, value in arguments.items()})
        if inspect.iscoroutine(returned):
            returned = asyncio.run_coroutine_threadsafe(returned, event_loop()).result()
        is_lazy = inspect.isgenerator(returned) or isinstance(returned, map)
        return list(returned) if is_lazy else returned
    except (RewardError, Abandoned):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise RewardError(
            f"Reward {reward.name} raised {summary(error)} ({frame.filename}, line {frame.lineno}). "
            "Fix the reward, or have it return its lowest score for a completion that it cannot read."
        ) from error


def _step_results(reward: Reward, returned: object, notes: list[str], step_counts: Sequence[int]) -> list[RewardResult]:
    """Return the results of a process reward, which returns a list of step scores or None for each response."""
    if not isinstance(returned, list | tuple) or len(returned) != len(step_counts):
        raise RewardError(
            f"Reward {reward.name} takes response_steps and returned {reprlib.repr(returned)} for {len(step_counts)} "
            "completions. For each completion, it must return None or a list with a number for each step."
        )
    results = []
    for step_scores, step_count, note in zip(returned, step_counts, notes, strict=True):
        if step_scores is None:
            results.append(RewardResult(np.nan, note))
        else:
            scores = _checked_scores(reward, step_scores, step_count, "steps")
            results.append(RewardResult(sum(scores), note, scores))
    return results


def _checked_scores(reward: Reward, returned: object, count: int, unit: str) -> list[float]:
    """Return `count` floats, with NaN for None. Raise `RewardError` unless they are numbers that fit in float32."""
    try:
        values = as_builtin(returned)
        if isinstance(values, list | tuple) and not any(isinstance(value, str | bytes) for value in values):
            scores = [np.nan if value is None else float(value) for value in values]
            if len(scores) == count and not (np.abs(scores) > np.finfo(np.float32).max).any():
                return scores
    except (TypeError, ValueError, OverflowError):
        pass
    size = f" ({len(values)} items)" if isinstance(values, list | tuple) else ""
    raise RewardError(
        f"Reward {reward.name} returned {reprlib.repr(returned)}{size} for {count} {unit}. "
        f"It must return a list of {count} items, each a finite number or None."
    )


@functools.cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _copy_containers(value: object) -> object:
    """Copy nested dicts and lists. `copy.deepcopy` would not do: a column may hold objects that cannot be copied."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    return value


def _ground_truth(reward_model_cell: object, ground_truth_cell: object) -> object:
    """Return a row's ground truth from verl's `reward_model` column, or else from its `ground_truth` column."""
    if isinstance(reward_model_cell, Mapping):
        return reward_model_cell.get("ground_truth", ground_truth_cell)
    return ground_truth_cell


async def _await_all(coroutines: list[Awaitable[object]]) -> list[object]:
    return list(await asyncio.gather(*coroutines))
