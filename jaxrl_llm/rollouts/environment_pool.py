"""Many environments at once. Each lives on one host, and every host learns what each said."""

import collections
import dataclasses
import functools
import json
import math
import numbers
import queue
import reprlib
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from jaxrl_llm.data.chat_templates import is_prompt
from jaxrl_llm.data.transcripts import Call, Step
from jaxrl_llm.errors import ConfigError, Error, summary
from jaxrl_llm.parts import call
from jaxrl_llm.rollouts.tool_calls import awaited, deadline
from jaxrl_llm.runtime import hosts


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits of an [episode](tools.md#limits-and-failures).

    Attributes:
        max_turns: Of the policy's. An episode that this or `rollout.max_new_tokens` ends is `truncated`, and still
            scored.
        max_turn_tokens: A longer turn is cut, and the episode goes on.
        max_observation_tokens: A longer result or message loses its middle.
        timeout: Seconds for one `reset` or `step`, from when it starts.
        threads: Environments that step at once on each host. Set 1 for tools that are not thread-safe.
    """

    max_turns: int = 8
    max_turn_tokens: int | None = None
    max_observation_tokens: int = 512
    timeout: float = 60.0
    threads: int = 16

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value <= threading.TIMEOUT_MAX:
                raise ConfigError(f"{name} is {value}. It must be above 0, and finite.")


class Crowd:
    """An environment for each of `places`. One that raises or is too slow drops out, with the cause in `failures`."""

    def __init__(self, make: Callable[[], Any], places: Sequence[Any], limits: Limits) -> None:
        self.make, self.places, self.limits = make, places, limits
        self.environments: dict[Any, Any] = {}
        self.failures: dict[Any, str] = {}

    def reset(self, offers: Mapping[Any, dict[str, Any]]) -> dict[Any, Any]:
        def reset(place: Any) -> Any:
            environment = self.environments[place] = self.make()
            prompt = awaited(call(environment.reset, offers[place]))
            if prompt is not None and not is_prompt(prompt):
                raise ConfigError(
                    f"The environment's reset returned {reprlib.repr(prompt)}. It must return a prompt, as text or "
                    "messages, or None for the data's."
                )
            return prompt

        return self._each(reset, offers)

    def step(self, actions: Mapping[Any, str]) -> dict[Any, Step]:
        found = self._each(lambda place: _checked(awaited(self.environments[place].step(actions[place]))), actions)
        return {place: Step(*step)._replace(calls=[Call(*each) for each in step[-1]]) for place, step in found.items()}

    def close(self) -> None:
        """On this host alone, since it also follows a failure."""
        closers = {place: each.close for place, each in self.environments.items() if hasattr(each, "close")}
        together(lambda place: awaited(closers[place]()), list(closers), self.limits)

    def _each(self, work: Callable[[Any], Any], wanted: Mapping[Any, Any]) -> dict[Any, Any]:
        def share(own: list[int]) -> list[Any]:
            own = [number for number in own if self.places[number] in wanted]
            found = together(lambda number: _plain(work(self.places[number])), own, self.limits)
            for error in (result for result in found.values() if isinstance(result, Error)):
                raise error
            return [[n, None, _cause(x)] if isinstance(x, BaseException) else [n, x, ""] for n, x in found.items()]

        results = hosts.divided(share, range(len(self.places)))  # of all, so that each stays on its host
        self.failures |= {self.places[number]: cause for number, _, cause in results if cause}
        return {self.places[number]: result for number, result, cause in results if not cause}


def together(work: Callable[[Any], Any], items: Sequence[Hashable], limits: Limits) -> dict[Any, Any]:
    """Each item's result or exception, in their order. A thread that runs over is left behind, and holds up nothing."""
    waiting, deadlines, results = collections.deque(items), dict[Any, float](), dict[Any, Any]()
    finished: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()

    def run(item: Any) -> None:
        deadline.set(time.monotonic() + limits.timeout + 0.1)  # after it has been given up, and is no tool's error
        try:
            finished.put((item, work(item)))
        except BaseException as error:  # such as a tool's sys.exit
            finished.put((item, error))

    while waiting or deadlines:
        while waiting and len(deadlines) < limits.threads:
            deadlines[item := waiting.popleft()] = time.monotonic() + limits.timeout
            threading.Thread(target=functools.partial(run, item), name="environment", daemon=True).start()
        oldest = next(iter(deadlines))
        try:
            item, result = finished.get(timeout=max(deadlines[oldest] - time.monotonic(), 0))
        except queue.Empty:
            item, result = oldest, TimeoutError(f"over episode.timeout, of {limits.timeout:g} s")
        if deadlines.pop(item, None) is not None:
            results[item] = result
    return {item: results[item] for item in items}


def _checked(step: Any) -> Step:
    if isinstance(step, Step):
        seen, reward, inline, calls = step
        said = isinstance(seen, list) and is_prompt(seen) and all(isinstance(m.get("content"), str) for m in seen)
        if (
            (seen is None or isinstance(seen, str) or said)
            and (reward is None or (isinstance(reward, numbers.Real) and math.isfinite(reward)))
            and all(isinstance(each, Call) for each in calls)
        ):
            return Step(seen, None if reward is None else float(reward), bool(inline), list(calls))
    raise ConfigError(
        f"The environment's step returned {reprlib.repr(step)}. It must return jr.environments.Step(observation, "
        "reward): text, messages or None to end the episode; and a finite number or None."
    )


def _plain(value: Any) -> Any:
    """As other hosts will get it, and with no half of a surrogate pair, which a tokenizer refuses."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def _cause(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return summary(error) + "".join(f" ({frame.filename}, line {frame.lineno})" for frame in frames[-1:])
