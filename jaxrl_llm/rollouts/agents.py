"""This module holds the rollout of a run that has an agent: a function that calls the policy through OpenAI's API.

Each episode gets its own key to one endpoint on loopback. The tokens that the endpoint samples are the tokens that are
trained on, so the text that passes through the agent never has to be tokenised again.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import math
import numbers
import reprlib
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from jaxrl_llm.data.conversations import BREAK, IMAGES, Message, images_in, texts_around_images
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.transcripts import Episode
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import Part, call, name_of, spec_of
from jaxrl_llm.rewards.calling import event_loop
from jaxrl_llm.rollouts.agent_transcripts import transcript
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.environment_pool import (
    EpisodeFailure,
    Limits,
    describe_failure,
    finishes,
    over_timeout,
    result_of,
)
from jaxrl_llm.rollouts.episode_links import EpisodeContext, Link
from jaxrl_llm.rollouts.episodes import RESET_INPUTS, Episodes, reset_arguments
from jaxrl_llm.rollouts.tool_calls import awaited
from jaxrl_llm.rollouts.trajectories import Group, Outcome
from jaxrl_llm.runtime.process_settings import release_freed_memory
from jaxrl_llm.runtime.stoppable_thread import StoppableThread
from jaxrl_llm.sampler.requests import Draws, OverLimit, Request
from jaxrl_llm.serving.sessions import Session
from jaxrl_llm.storage.disk import causes

if TYPE_CHECKING:
    from jaxrl_llm.serving.server import Server

AGENT_INPUTS = ("base_url", "api_key", "model", *RESET_INPUTS)  # An agent may name these, and the dataset's columns.
MODEL_NAME = "policy"  # This is the `model` of an agent without roles, whose requests may give any name.
# Each episode has a new thread and a new client, whose freed memory would otherwise pile up in glibc's heaps.
_BATCHES_PER_RELEASE = 20


class Agents(Episodes):
    """The rollout in which each response is one call of an agent. An agent with roles has a response for each role."""

    writes_prompts = False

    def __init__(self, function: Part, limits: Limits) -> None:
        spec = spec_of(function)
        if "base_url" not in spec.parameters and not spec.takes_anything:
            raise ConfigError(
                f"The agent {name_of(function)} has no parameter base_url, so it could not reach the policy. Give it "
                "the parameters base_url and api_key, and pass them to its client."
            )
        self.make = function
        self.limits = limits
        self.takes = [name for name in spec.parameters if name not in AGENT_INPUTS]
        self.needs = [name for name in spec.required if name not in AGENT_INPUTS]
        self._batches = itertools.count(1)

    async def play_one(self, link: Link, context: EpisodeContext, example: Example, seed: int) -> list[Outcome]:
        """Call the agent once, with a key that lasts until it returns."""
        roles = self.limits.roles
        policy = _LimitedPolicy(link, self.limits)
        template_args = {
            name: value for name, value in context.record(example).template_args.items() if name != "tools"
        }
        longest = len(example.ids) + context.max_tokens
        session = Session(policy, context.render, roles, longest, template_args, record=True)
        arguments = reset_arguments(example, seed)
        if images_in(example.prompt):
            arguments["prompt"] = await asyncio.to_thread(lambda: list(map(_as_sent, arguments["prompt"])))
        server = await asyncio.shield(_endpoint())
        key = server.open(session)
        connection = {"base_url": server.base_url, "api_key": key, "model": roles[0] if roles else MODEL_NAME}
        rewards: list[float | None] = [None] * self.limits.role_count
        failure = ""
        try:
            rewards = self._rewards(await self._run(link, arguments | connection), context)
        except EpisodeFailure as error:
            # A client raises when a limit refuses its request. The episode is then truncated, and has not failed.
            was_cut_off = policy.truncated and _is_refusal(error) and any(reply.tokens for reply in link.replies)
            failure = "" if was_cut_off else str(error)
        finally:
            server.close(key)
            link.abandon_all()

        outcomes = []
        for role, reward in zip(roles or [""], rewards, strict=True):
            turns, messages = transcript(link.replies, session.exchanges, role, context.render.tokenizer)
            if turns:
                turns[-1] = turns[-1]._replace(reward=reward)
            unused = "" if turns else f"no call to the policy{role and ' as '}{role}"
            episode = Episode(turns, messages, failure or unused)
            outcomes.append(Outcome(turns[-1].text if turns else "", role in policy.truncated, episode))
        return outcomes

    def reported(self, batch: Batch, roles: int) -> Batch:
        """Report a scored batch, and now and then release the memory that the agents have freed."""
        if next(self._batches) % _BATCHES_PER_RELEASE == 0:
            release_freed_memory()
        return super().reported(batch, roles)

    def finish_group(self, group: Group) -> None:
        """If a limit stopped an agent before it returned, give it the group's lowest reward, which is at most 0."""
        for outcomes in zip(*(trajectory.outcomes or [] for trajectory in group.trajectories), strict=True):
            all_turns = [outcome.episode.turns for outcome in outcomes if outcome.episode and outcome.episode.turns]
            lowest = min([0.0, *(turns[-1].reward or 0.0 for turns in all_turns)])
            for outcome in outcomes:
                turns = outcome.episode.turns if outcome.episode else []
                if outcome.truncated and turns and turns[-1].reward is None:
                    assert isinstance(turns, list)
                    turns[-1] = turns[-1]._replace(reward=lowest)

    async def _run(self, link: Link, arguments: Row) -> object:
        """Return the agent's result. It is stopped if it goes `timeout` seconds without waiting for the policy."""
        future: Future[object]
        stop: Callable[[], object]
        if spec_of(self.make).is_async:
            future = asyncio.run_coroutine_threadsafe(_call_async(self.make, arguments), event_loop())
            stop = future.cancel
        else:
            thread = StoppableThread(lambda: awaited(call(self.make, arguments)), "agent")
            future = thread.future
            stop = thread.stop
        link.idle_since = time.monotonic()
        try:
            while not future.done():
                idle = 0 if link.idle_since is None else time.monotonic() - link.idle_since
                if idle >= self.limits.timeout:
                    raise EpisodeFailure(describe_failure(over_timeout(self.limits)))
                await finishes(future, self.limits.timeout - idle)
            if future.cancelled():
                raise EpisodeFailure("CancelledError: the agent was cancelled")
            return result_of(future)
        finally:
            stop()

    def _rewards(self, returned: object, context: EpisodeContext) -> list[float | None]:
        """Return each role's reward, from what the agent returned. Raise `ConfigError` if that is no reward."""
        roles = self.limits.roles
        rewards: list[Any] = [returned] * self.limits.role_count
        if roles and isinstance(returned, Mapping) and set(returned) == set(roles):
            rewards = [returned[role] for role in roles]
        name = name_of(self.make)
        if not all(
            reward is None or (isinstance(reward, numbers.Real) and math.isfinite(reward)) for reward in rewards
        ):
            mapping = f"a mapping with the keys {', '.join(roles)}" if roles else "with episode.roles, a reward by role"
            raise ConfigError(
                f"The agent {name} returned {reprlib.repr(returned)}. It must return a finite number, None to leave "
                f"the reward to the run's rewards, or {mapping}."
            )
        if None in rewards and not context.has_other_rewards:
            raise ConfigError(
                f"The agent {name} returned None, and the run has no reward. Return a number, or set reward."
            )
        return [None if reward is None else float(reward) for reward in rewards]


class _LimitedPolicy:
    """An episode's link, under the limits on its turns.

    Attributes:
        truncated: The roles that have reached a limit.
    """

    def __init__(self, link: Link, limits: Limits) -> None:
        self.link = link
        self.limits = limits
        self.truncated: set[str] = set()
        self._turns: collections.Counter[str] = collections.Counter()

    async def generate(self, request: Request) -> AsyncGenerator[Draws]:
        """Yield a completion's tokens, or raise `OverLimit`."""
        role = request.role if self.limits.roles else ""
        max_tokens = min(filter(None, (request.max_tokens, self.limits.max_turn_tokens)), default=None)
        self._turns[role] += 1
        count = 0
        has_finished = False
        try:
            if self._turns[role] > self.limits.max_turns:
                raise OverLimit(
                    "This model's maximum context length is reached: the episode has had all the "
                    f"{self.limits.max_turns} calls that episode.max_turns allows."
                )
            limited = request._replace(role=role, max_tokens=max_tokens)
            async with contextlib.aclosing(self.link.generate(limited)) as completion:
                async for draws in completion:
                    count += len(draws.tokens)
                    has_finished = draws.finish is not None
                    if draws.finish == "length" and count != max_tokens:
                        self.truncated.add(role)
                    yield draws
        except OverLimit:
            self.truncated.update(self.limits.roles or [role])
            raise
        except (asyncio.CancelledError, GeneratorExit):
            if not (count and request.streamed) and not has_finished:  # The client got nothing, and may ask again.
                self._turns[role] -= 1
            raise


def _as_sent(message: Message) -> Message:
    """Return a message as a client of chat completions sends it, with each image as a content part."""
    if IMAGES not in message:
        return message
    first, *following = (text.replace(BREAK, "") for text in texts_around_images(message))
    parts: list[Message] = [{"type": "text", "text": first}] if first else []
    for image, text in zip(message[IMAGES], following, strict=True):
        parts.append({"type": "image_url", "image_url": {"url": image.as_data_url()}})
        if text:
            parts.append({"type": "text", "text": text})
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def _is_refusal(error: BaseException) -> bool:
    """Return whether an error, or one that led to it, is the endpoint's refusal of a request that is past a limit."""
    return any("maximum context length" in str(cause) for cause in causes(error))


async def _call_async(agent: Part, arguments: Row) -> object:
    try:
        return await call(agent, arguments)
    except (SystemExit, KeyboardInterrupt) as error:  # Either would end the loop that all agents and rewards share.
        raise RuntimeError(f"the agent raised {error!r}") from error


@functools.cache
def _endpoint() -> "asyncio.Task[Server]":
    """Start the process's endpoint on the running loop. Between episodes it has no key, and so answers nobody."""
    from jaxrl_llm.serving.server import Server

    async def start() -> Server:
        server = Server()
        await server.start()
        return server

    return asyncio.create_task(start())
