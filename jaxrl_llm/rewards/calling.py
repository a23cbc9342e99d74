"""One call of a reward function, and the check of what it returned."""

import asyncio
import functools
import inspect
import reprlib
import threading
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import RewardError, summary
from jaxrl_llm.rewards.entries import LOGGERS, Reward
from jaxrl_llm.rewards.logbook import Logbook
from jaxrl_llm.waiting import Abandoned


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
