"""This module runs many environments at once, on threads, with a timeout for each call.

Each environment lives on one host, and every host receives every result. `environment_spec` is the one place that
reads an environment's optional attributes.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import json
import math
import numbers
import reprlib
import threading
import time
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent import futures
from typing import Any

from jaxrl_llm.data.chat_templates import is_prompt
from jaxrl_llm.data.conversations import IMAGES, images_in
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.transcripts import Call, Environment, Observation, Step, Stop
from jaxrl_llm.errors import ConfigError, Error, summary
from jaxrl_llm.parts import call
from jaxrl_llm.rollouts.batch_storage import Json
from jaxrl_llm.rollouts.observations import read_observation
from jaxrl_llm.rollouts.tool_calls import JsonSchema, awaited, deadline
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.stoppable_thread import StoppableThread


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits of an [episode](tools.md#limits-and-failures).

    Attributes:
        max_turns: The most turns that the policy may take. An episode that reaches this limit or
            `rollout.max_new_tokens` is marked `truncated`, and is still scored.
        max_turn_tokens: The most tokens in one turn. A longer turn is cut off, and the episode continues.
        max_observation_tokens: The most tokens of text in one tool result or message. A longer one loses its middle.
        timeout: The seconds allowed for one `reset` or `step`, counted from when the call starts. For an agent, they
            are the seconds for which it may work without waiting for the policy.
        threads: How many environments step at once on each host. Set 1 for tools that are not thread-safe.
        exact: Whether results are [kept independent of timing](tools.md#scheduling), so that a run repeats bit for bit.
        roles: The model names by which an agent's [roles](agents.md#roles) call the policy.
        images: Whether episodes [show images](tools.md#images) although no row has one. The run then checks its models
            before any weights load, and compiles one set of programs for turns with and without images.
    """

    max_turns: int = 8
    max_turn_tokens: int | None = None
    max_observation_tokens: int = 512
    timeout: float = 60.0
    threads: int = 16
    exact: bool = True
    roles: tuple[str, ...] = ()
    images: bool = False

    def __post_init__(self) -> None:
        if len(set(self.roles)) < len(self.roles):
            raise ConfigError(f"roles is {list(self.roles)}, which names a role twice. List each role once.")
        for name in ("max_turns", "max_turn_tokens", "max_observation_tokens", "timeout", "threads"):
            value = getattr(self, name)
            if value is not None and not 0 < value <= threading.TIMEOUT_MAX:
                raise ConfigError(f"{name} is {value}. It must be above 0, and finite.")

    @property
    def role_count(self) -> int:
        """Return the number of responses in an episode, which is one for each role."""
        return len(self.roles) or 1


class EpisodeFailure(Exception):
    """Users' code raised an exception or timed out, which ends its episode. The message is the cause, in one line."""


@dataclasses.dataclass(frozen=True)
class EnvironmentSpec:
    """The optional attributes of an environment. Each default applies when the environment lacks the attribute.

    Attributes:
        stop: The string, or the strings and pairs of strings, that end a turn.
        tools: The schemas of the tools that the chat template offers to the model.
        rewarded: Whether the environment's steps give rewards.
        columns: The dataset's columns that the environment needs in order to score a turn.
        close: Releases what the environment holds. It may be `async`.
    """

    stop: str | Sequence[Stop] = ()
    tools: Sequence[JsonSchema] = ()
    rewarded: bool = True
    columns: Sequence[str] = ()
    close: Callable[[], object] | None = None

    @property
    def stops(self) -> list[Stop]:
        """Return `stop` as a list."""
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)


def environment_spec(environment: object) -> EnvironmentSpec:
    """Read an environment's optional attributes into one record."""
    fields = dataclasses.fields(EnvironmentSpec)
    attributes: dict[str, Any] = {field.name: getattr(environment, field.name, field.default) for field in fields}
    return EnvironmentSpec(**attributes)


def close_environment(environment: object) -> None:
    """Call the environment's `close`, if it has one, and wait for the call to finish."""
    close = environment_spec(environment).close
    if close is not None:
        awaited(close())


class EnvironmentPool[Key: Hashable, Env: Environment]:
    """One environment for each of `keys`, made by `make`. Every host must make the same calls.

    An environment that raises or times out is left out of the call's results, and `failures` records the cause.
    """

    def __init__(self, make: Callable[[], Env], keys: Sequence[Key], limits: Limits) -> None:
        self.make = make
        self.keys = keys
        self.limits = limits
        self.environments: dict[Key, Env] = {}  # This holds only the environments that live on this host.
        self.failures: dict[Key, str] = {}

    def reset(self, arguments: Mapping[Key, Row]) -> dict[Key, Observation | None]:
        """Make and reset the environments, and return their prompts. Each `reset` gets the arguments that it names."""

        def reset_one(key: Key) -> Observation | None:
            self.environments[key] = self.make()
            return _only_text(reset_environment(self.environments[key], arguments[key]))

        return self.run(reset_one, arguments)

    def step(self, actions: Mapping[Key, str]) -> dict[Key, Step]:
        """Step each environment that has an action, and return the replies."""

        def step_one(key: Key) -> Step:
            step = step_environment(self.environments[key], actions[key])
            return step._replace(observation=_only_text(step.observation))

        steps = {}
        for key, (observation, reward, inline, calls) in self.run(step_one, actions).items():
            steps[key] = Step(observation, reward, inline, [Call(*fields) for fields in calls])
        return steps

    def close(self) -> None:
        """Close this host's environments. No other host is involved, because this also runs after a failure."""
        closable = [key for key, environment in self.environments.items() if environment_spec(environment).close]
        run_in_threads(lambda key: close_environment(self.environments[key]), closable, self.limits)

    def run(self, work: Callable[[Key], object], keys: Collection[Key]) -> dict[Key, Json]:
        """Run `work` for each of `keys` on its environment's host, and return the successful results as JSON."""

        def run_on_this_host(indices: list[int]) -> list[Json]:
            indices = [index for index in indices if self.keys[index] in keys]
            results = run_in_threads(lambda index: as_json(work(self.keys[index])), indices, self.limits)
            outcomes: list[Json] = []
            for index, result in results.items():
                if isinstance(result, Error):  # The package's own errors are the user's to fix, so they end the run.
                    raise result
                if isinstance(result, BaseException):
                    outcomes.append([index, None, describe_failure(result)])
                else:
                    outcomes.append([index, result, ""])
            return outcomes

        # All the indices are divided, and not only those of `keys`, so that each environment stays on its host.
        outcomes = hosts.divided(run_on_this_host, range(len(self.keys)))
        self.failures |= {self.keys[index]: cause for index, _, cause in outcomes if cause}
        return {self.keys[index]: result for index, result, cause in outcomes if not cause}


def _only_text(observation: Observation | None) -> Observation | None:
    """Return the observation of a pool's environment, or raise `ConfigError` if it has an image."""
    if images_in(observation or ""):
        raise ConfigError("The game gave an image, but the players of a game read only text. Have it give text.")
    return observation


def run_in_threads[Item: Hashable, Result](
    work: Callable[[Item], Result], items: Sequence[Item], limits: Limits
) -> dict[Item, Result | BaseException]:
    """Run `work` on each item in a thread, and return each item's result or exception, in the order of `items`.

    A thread that exceeds the timeout is stopped, and delays neither the other items nor the exit of the process.
    `ThreadPoolExecutor` cannot do this, because a stuck worker keeps its slot and is joined at exit.
    """
    waiting = collections.deque(items)
    running: dict[Item, tuple[StoppableThread[Result], float]] = {}  # Each has its deadline, and the oldest is first.
    results: dict[Item, Result | BaseException] = {}
    while waiting or running:
        while waiting and len(running) < limits.threads:
            item = waiting.popleft()
            running[item] = (_start(functools.partial(work, item), limits), time.monotonic() + limits.timeout)
        _, first_deadline = next(iter(running.values()))
        pending = [thread.future for thread, _ in running.values()]
        futures.wait(pending, max(first_deadline - time.monotonic(), 0), futures.FIRST_COMPLETED)
        for item, (thread, due) in list(running.items()):
            if thread.future.done():
                results[item] = thread.future.exception() or thread.future.result()
                del running[item]
            elif time.monotonic() >= due:
                thread.stop()
                results[item] = over_timeout(limits)
                del running[item]
    return {item: results[item] for item in items}


async def run_in_thread[Result](work: Callable[[], Result], limits: Limits) -> Result:
    """Return the result of users' code, which is stopped if it exceeds the timeout or if this call is cancelled.

    If the code fails, this raises `EpisodeFailure`, unless the error is one of this package's, which ends the run.
    """
    thread = _start(work, limits)
    try:
        if not await finishes(thread.future, limits.timeout):
            raise EpisodeFailure(describe_failure(over_timeout(limits)))
        return result_of(thread.future)
    finally:
        thread.stop()


async def finishes(future: futures.Future[Any], seconds: float) -> bool:
    """Wait for up to so many seconds, and return whether the future is done. Its exception is left for the caller."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(done.wait(), seconds)
    return future.done()


def result_of[Result](future: futures.Future[Result]) -> Result:
    """Return the result of users' code that has ended. Raise `EpisodeFailure` for any error but this package's."""
    error = future.exception()
    if error is None or isinstance(error, Error):
        return future.result()
    raise EpisodeFailure(describe_failure(error)) from error


def over_timeout(limits: Limits) -> TimeoutError:
    """Return the error of a call that exceeded the timeout."""
    return TimeoutError(f"over episode.timeout, of {limits.timeout:g} s")


def _start[Result](work: Callable[[], Result], limits: Limits) -> StoppableThread[Result]:
    def run() -> Result:
        # A coroutine is cancelled just after its call has timed out, so that the model never sees that as a tool error.
        deadline.set(time.monotonic() + limits.timeout + 0.1)
        return work()

    return StoppableThread(run, "environment")


def reset_environment(environment: Environment, arguments: Row) -> Observation | None:
    """Call the environment's `reset` with the arguments that it names, and return its prompt, with its images read."""
    prompt = read_observation(awaited(call(environment.reset, arguments)))
    if prompt is not None and not is_prompt(prompt):
        raise ConfigError(
            f"The environment's reset returned {reprlib.repr(prompt)}. It must return a prompt, as text, an image, "
            "content parts or messages, or None to use the dataset's prompt."
        )
    return _plain(prompt)


def step_environment(environment: Environment, action: str) -> Step:
    """Call the environment's `step`, and return its reply, in which all but the images are JSON values."""
    step = _validated_step(awaited(environment.step(action)))
    return step._replace(observation=_plain(step.observation), calls=[Call(*each) for each in as_json(step.calls)])


def _plain(observation: Observation | None) -> Observation | None:
    """Return an observation as other hosts will receive it, but with its images themselves."""
    if not isinstance(observation, list):
        return as_json(observation)
    return [as_json(turn) | ({IMAGES: turn[IMAGES]} if IMAGES in turn else {}) for turn in observation]


def _validated_step(step: object) -> Step:
    """Return what an environment's `step` returned, with plain types. Raise `ConfigError` if it is malformed."""
    if isinstance(step, Step):
        returned, reward, inline, calls = step
        observation = read_observation(returned)
        valid_reward = reward is None or (isinstance(reward, numbers.Real) and math.isfinite(reward))
        if _is_observation(observation) and valid_reward and all(isinstance(made, Call) for made in calls):
            return Step(observation, None if reward is None else float(reward), bool(inline), list(calls))
    raise ConfigError(
        f"The environment's step returned {reprlib.repr(step)}. It must return jr.environments.Step(observation, "
        "reward). The observation is text, an image, content parts, messages, or None to end the episode. The reward "
        "is a finite number or None."
    )


def _is_observation(value: object) -> bool:
    """Return whether a value is None, text, or a list of messages whose contents are text."""
    if isinstance(value, list):
        return is_prompt(value) and all(isinstance(message.get("content"), str) for message in value)
    return value is None or isinstance(value, str)


def as_json(value: object) -> Json:
    """Return a value as other hosts will receive it. Lone surrogates are replaced, because tokenizers refuse them."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def describe_failure(error: BaseException) -> str:
    """Return an exception in one line, with the file and line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return summary(error)
    return f"{summary(error)} ({frames[-1].filename}, line {frames[-1].lineno})"
