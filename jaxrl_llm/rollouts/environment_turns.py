"""This module plays the turns of one episode between the policy and an environment.

Each request continues the tokens of the one before it, so nothing that the policy wrote is tokenised again.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from jaxrl_llm.data.assistant_turns import inline_ids, reply_ids
from jaxrl_llm.data.conversations import Message, images_in
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.thinking_formats import closes_thinking, decode_with_think_tags, ends_in_opening
from jaxrl_llm.data.transcripts import Environment, Episode, Observation, Step, Stop, Turn
from jaxrl_llm.errors import summary
from jaxrl_llm.rollouts.actor import PROMPT_TAIL_TOKENS
from jaxrl_llm.rollouts.environment_pool import EpisodeFailure, Limits, run_in_thread, step_environment
from jaxrl_llm.rollouts.episode_links import EpisodeContext, Link
from jaxrl_llm.rollouts.observations import as_seen, truncated
from jaxrl_llm.rollouts.trajectories import Outcome
from jaxrl_llm.sampler.requests import Request


class EnvironmentTurns:
    """The conversation of one episode. `stop` has the strings that end a turn. `threads` limits concurrent steps."""

    def __init__(
        self, link: Link, context: EpisodeContext, limits: Limits, stop: Sequence[Stop], threads: asyncio.Semaphore
    ) -> None:
        self.link = link
        self.threads = threads
        self.context = context
        self.limits = limits
        self.stop = [*stop, *context.stop_strings]
        self.tokenizer = context.render.tokenizer
        self.ids: list[int] = []  # These are the prompt and all that has followed it.
        self.capacity = 0  # This is the most tokens that `ids` may have.
        self.turns: list[Turn] = []
        self.messages: list[Message] = []
        self.truncated = False
        self._response = ""  # This is the policy's own part of its latest message.

    async def play(self, environment: Environment, prompt: list[int], template_args: Mapping[str, object]) -> None:
        """Alternate between the policy and the environment until the episode ends, or `EpisodeFailure` is raised."""
        self.ids = list(prompt)
        self.capacity = len(prompt) + self.context.max_tokens
        while True:
            text = await self._sample_turn()
            self.turns.append(Turn(text, calls=[]))  # The turn stays like this if the environment fails.
            step = await self._step(environment, text)
            self.turns[-1] = Turn(text, None, step.reward, step.calls)
            if step.observation is None:
                return
            observation = truncated(self.tokenizer, self.seen(step.observation), self.limits.max_observation_tokens)
            self.truncated |= len(self.turns) == self.limits.max_turns
            if not self.truncated:
                self._tell(observation, step.inline, template_args)
            if self.truncated:
                return
            self.turns[-1] = Turn(text, observation, step.reward, step.calls)

    def seen(self, observation: Observation) -> Observation:
        """Return a prompt or an observation as the policy gets it.

        The episode fails if the image processor refuses an image's size, which the policy's own action may have chosen.
        """
        vision = self.context.render.vision
        observation = as_seen(observation, vision)
        for image in images_in(observation):
            assert vision is not None, "Only a model that sees is left any image."
            model = vision.model
            try:
                model.layout(*image.size)
            except ValueError as error:
                raise EpisodeFailure(f"an image that the image processor refuses: {summary(error)}") from None
        return observation

    def outcome(self, failure: str) -> Outcome:
        """Return how the episode ended."""
        return Outcome(self._response, self.truncated, Episode(self.turns, self.messages, failure))

    async def _step(self, environment: Environment, text: str) -> Step:
        async with self.threads:
            return await run_in_thread(lambda: step_environment(environment, text), self.limits)

    async def _sample_turn(self) -> str:
        """Sample a turn, and return its text as an environment reads it. Special tokens may mark a tool call."""
        start = len(self.ids)
        limit = min(start + (self.limits.max_turn_tokens or self.capacity), self.capacity)
        is_over = False
        while not is_over and len(self.ids) < limit:
            request = Request(list(self.ids), limit - len(self.ids))
            async for draws in self.link.generate(request, same_turn=len(self.ids) > start):
                self.ids += draws.tokens
            written = self.ids[start : len(self.ids) - self._has_ended]
            text = self.tokenizer.decode(written, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            # The device also pauses at a pair's second string when the first is absent.
            is_over = draws.finish == "stop" and (self._has_ended or has_stop(text, self.stop))
        self.truncated = not is_over and len(self.ids) == self.capacity

        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
            self._response = ""
        self.messages[-1]["content"] += text
        self._response += decode_with_think_tags(self.tokenizer, written)
        return with_open_think_tag(self.tokenizer, self.ids[:start], text)

    @property
    def _has_ended(self) -> bool:
        """Return whether the policy's latest token is an end token."""
        return self.ids[-1] in self.context.stop_ids

    def _tell(self, observation: Observation, inline: bool, template_args: Mapping[str, object]) -> None:
        """Append an observation as the chat template writes it, followed by the opening of the policy's next turn.

        Text becomes a user turn. If it is `inline`, it continues the policy's message, unless that has ended.
        An observation that does not fit is left out whole, so no image is ever cut.
        """
        render = self.context.render
        closed = self.ids[-1] in render.stop_ids
        is_inline = inline and isinstance(observation, str) and not closed
        replies = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        if is_inline:
            ids = inline_ids(self.tokenizer, str(observation))
        else:
            ids = reply_ids(render, replies, closed, template_args, self.ids[-1])
        self.truncated = len(self.ids) + len(ids) >= self.capacity
        if self.truncated:
            return
        self.link.share(images_in(replies))
        self.ids += ids
        if is_inline:
            self.messages[-1]["content"] += observation
        else:
            self.messages += replies


def has_stop(text: str, stops: Iterable[Stop]) -> bool:
    """Return whether a turn's text has a stop string, or a pair's second string after its first."""
    return any(stop in text if isinstance(stop, str) else stop[1] in text.partition(stop[0])[2] for stop in stops)


def with_open_think_tag(tokenizer: Tokenizer, preceding: Sequence[int], text: str) -> str:
    """Prepend the template's `<think>` to a turn that never closed it, so that thinking cannot pass for an answer."""
    if not closes_thinking(text) and ends_in_opening(readable(tokenizer, preceding[-PROMPT_TAIL_TOKENS:])):
        return "<think>" + text
    return text
