"""This module holds the rollout of a run that has tools or an environment.

`Episodes` plays one episode for each response. `Dialogues` holds the multi-turn responses in one KV cache, so that each
token passes through the model once and is never tokenised again. In shapes, `P` is prompts, `G` is responses per
prompt and `T` is tokens.
"""

import copy
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from jaxrl_llm.data.assistant_turns import inline_ids, reply_ids, truncate_middle
from jaxrl_llm.data.chat_templates import Renderer
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row, Tokenizer
from jaxrl_llm.data.thinking_formats import closes_thinking, decode_with_think_tags, ends_in_opening
from jaxrl_llm.data.transcripts import Environment, Episode, Observation, Step, Stop, Turn
from jaxrl_llm.errors import ConfigError, TrainingError, printable
from jaxrl_llm.kernels import Origin
from jaxrl_llm.models.experts import UNROUTED
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.parts import spec_of, traits
from jaxrl_llm.rollouts.actor import PROMPT_TAIL_TOKENS, Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.environment_pool import EnvironmentPool, Limits, environment_spec
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.programs import Samples

ResponseIndex = tuple[int, int]  # This is (p, g).

RESET_INPUTS = ("prompt", "seed")  # An environment's `reset` may name these in addition to the dataset's columns.
MAX_FAILED_BATCHES = 3  # A run stops when every episode fails in this many consecutive batches.
_EPISODE_METRICS: dict[str, Callable[[Episode], int]] = {
    "turns": lambda episode: len(episode.turns),
    "calls": lambda episode: len(episode.calls),
    "failed_calls": lambda episode: sum(call.failed for call in episode.calls),
    "failed": lambda episode: bool(episode.failure),
}


@traits(gives=("turns", "routes"), evaluates=True)
class Episodes:
    """The rollout in which each response is an episode in its own environment, which `make` creates.

    An episode that fails gets the worst score, or no score if it never began.

    Attributes:
        stop: The strings that end a turn.
        tools: The schemas of the tools that the chat template offers.
        rewarded: Whether the environment gives rewards.
        takes: The columns that the environment can read.
        needs: The columns that the environment's `reset` requires.
        scored_by: The columns that the environment needs in order to score a turn.
    """

    def __init__(self, make: Callable[[], Environment], limits: Limits, prototype: Environment) -> None:
        """Read what all the environments offer and need from `prototype`, which is one result of `make`."""
        spec = environment_spec(prototype)
        reset = spec_of(prototype.reset)
        self.make = make
        self.limits = limits
        self.stop = spec.stops
        self.tools = list(spec.tools)
        self.rewarded = spec.rewarded
        self.takes = [name for name in (*reset.parameters, *spec.columns) if name not in RESET_INPUTS]
        self.needs = [name for name in reset.required if name not in RESET_INPUTS]
        self.scored_by = list(spec.columns)
        self._failed_batches = 0
        self._warned_of: set[str] = set()

    def __call__(self, actor: Actor, examples: list[Example]) -> Batch:
        """Play and score a group of episodes for each example."""
        batch = actor.score(self.play(actor, examples))
        self._report_failures([episode.failure for group in batch.episodes or () for episode in group])
        return batch

    def play(self, actor: Actor, examples: list[Example]) -> Batch:
        """Play a group of episodes for each example, and return them as an unscored batch."""
        keys = actor.keys(len(examples))
        groups, group_size = keys.shape
        pool = EnvironmentPool(self.make, [(p, g) for p in range(groups) for g in range(group_size)], self.limits)
        try:
            examples = _reset_environments(pool, actor, examples, actor.seeds(keys))
            dialogues = Dialogues(actor, examples, stop=self.stop, keys=keys)
            turns = self._take_turns(pool, dialogues)
        finally:
            pool.close()
        episodes = [
            [Episode(turns[p, g], dialogues.messages[p, g], pool.failures.get((p, g), "")) for g in range(group_size)]
            for p in range(groups)
        ]
        metrics = {}
        for name, measure in _EPISODE_METRICS.items():
            metrics[name] = np.array([[measure(episode) for episode in group] for group in episodes])
        return dialogues.batch().replace(episodes=episodes, metrics=metrics, routes=dialogues.routes)

    def _take_turns(
        self, pool: EnvironmentPool[ResponseIndex, Environment], dialogues: "Dialogues"
    ) -> dict[ResponseIndex, list[Turn]]:
        """Alternate between the policy and the environments until every episode ends, and return the turns."""
        limits = self.limits
        tokenizer = dialogues.sampler.model.tokenizer
        turns: dict[ResponseIndex, list[Turn]] = {index: [] for index in pool.keys}
        running = set(turns) - pool.failures.keys()
        for turn_number in range(1, limits.max_turns + 1):
            if not running:
                break
            active = np.reshape([index in running for index in turns], dialogues.keys.shape)
            texts = dialogues.sample(active, limits.max_turn_tokens)
            steps = pool.step(texts)
            observations = {
                index: _truncate_observation(tokenizer, step.observation, limits.max_observation_tokens)
                for index, step in steps.items()
                if step.observation is not None
            }
            if turn_number == limits.max_turns:
                for index in observations:
                    dialogues.truncated[index] = True
            dialogues.tell(observations, [index for index in observations if steps[index].inline])
            running = {index for index in observations if not dialogues.truncated[index]}
            for index, text in texts.items():
                step = steps.get(index, Step(calls=[]))  # An environment that failed returned no step.
                observation = observations[index] if index in running else None
                turns[index].append(Turn(text, observation, step.reward, step.calls))
        return turns

    def _report_failures(self, causes: list[str]) -> None:
        """Warn once of each kind of failure, and raise if all episodes keep failing. A success has an empty cause."""
        self._failed_batches = self._failed_batches + 1 if all(causes) else 0
        if self._failed_batches >= MAX_FAILED_BATCHES:
            raise TrainingError(
                f"Every episode of {self._failed_batches} batches in a row failed, the last with "
                f"{printable(causes[-1])}. Fix the environment, or raise episode.timeout."
            )
        for cause in causes:
            kind = cause.partition(":")[0]
            if cause and kind not in self._warned_of:
                message = "An episode failed with %s. The metric rollout/failed counts failed episodes."
                logging.getLogger(__name__).warning(message, printable(cause))
                self._warned_of.add(kind)


class Dialogues:
    """[P, G] multi-turn responses, which `sample` and `tell` extend in turn. Every host must make the same calls.

    `rollout.max_new_tokens` limits each whole response, inserted tokens included. A response that reaches the limit is
    marked `truncated`, and is skipped from then on. Every response starts with a turn of the policy, so anything that
    comes before that turn belongs in the prompt.
    """

    def __init__(
        self,
        actor: Actor,
        examples: list[Example],
        *,
        group_size: int | None = None,
        stop: Sequence[Stop] = (),
        keys: Array | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        self.actor = actor
        self.examples = examples
        self.stop = stop
        self.keys = actor.keys(len(examples), group_size) if keys is None else keys
        closing_strings = [entry if isinstance(entry, str) else entry[1] for entry in stop]
        self.sampler = functools.reduce(Sampler.pausing, closing_strings, sampler or actor.sampler)
        self.render = Renderer(self.sampler.model.tokenizer, actor.chat, self.sampler.model.files.stop_ids)
        self.cache = self.sampler.cache([example.ids for example in examples])

        shape = (*self.keys.shape, self.sampler.sampling.max_new_tokens)  # [P, G, T]
        self.tokens = np.zeros(shape, np.int32)
        self.turns = np.zeros(shape, np.int32)  # This is the number of the turn that each token belongs to.
        self.logp = np.zeros(shape, np.float32)
        self.entropy = np.zeros(shape, np.float32)
        self.origin = np.zeros(shape, np.int8)
        self.truncated = np.zeros(shape[:2], bool)
        self.lengths = np.zeros(shape[:2], np.int32)
        self.turns_taken = np.zeros(shape[:2], np.int32)
        self.routes = None  # These are the experts that the sampler chose, for sampled and inserted tokens alike.
        blank_route = self.sampler.blank_route()
        if blank_route is not None:
            prompt_routes = [np.tile(blank_route, (len(example.ids) - 1, 1, 1)) for example in examples]
            self.routes = Routes(prompt_routes, np.tile(blank_route, (*shape, 1, 1)))
        self.messages: dict[ResponseIndex, list[Message]] = {index: [] for index in np.ndindex(shape[:2])}
        self._policy_text = dict.fromkeys(self.messages, "")  # This is the policy's own part of its latest message.

    def sample(self, active: np.ndarray | bool = True, budget: int | None = None) -> dict[ResponseIndex, str]:
        """Sample a turn of at most `budget` tokens for each response that is `active` [P, G], and return the texts."""
        unfinished = active & ~self.truncated
        starts = self.lengths.copy()
        capacity = self.tokens.shape[-1]
        limits = np.minimum(starts + (budget or capacity), capacity)
        texts: dict[ResponseIndex, str] = {}
        while unfinished.any():
            budgets = np.where(unfinished, limits - self.lengths, 0)
            samples = self.sampler.extend(self.cache, self.tokens, self.lengths, self.keys, budgets)
            for p, g in np.argwhere(unfinished).tolist():
                index = (p, g)
                count = samples.lengths[index]
                span = self._append(index, samples.tokens[index][:count], Origin.SAMPLED)
                self.logp[span] = samples.logp[index][:count]
                self.entropy[span] = samples.entropy[index][:count]
                self.turns[span] = self.turns_taken[index]
                self._keep_routes(index, samples)
                texts[index] = self._decode(index, starts[index])
                turn_is_over = samples.stopped[index] and (self.ended(index) or self._has_stop_string(texts[index]))
                unfinished[index] = not turn_is_over and self.lengths[index] < limits[index]
                self.truncated[index] = not turn_is_over and self.lengths[index] == capacity
        for index, text in texts.items():
            messages = self.messages[index]
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
                self._policy_text[index] = ""
            messages[-1]["content"] += text
            self._policy_text[index] += decode_with_think_tags(self.render.tokenizer, self._ids(index, starts[index]))
            self.turns_taken[index] += 1
        return {index: self._with_open_think_tag(index, starts[index], text) for index, text in texts.items()}

    def tell(self, observations: dict[ResponseIndex, Observation], inline: Sequence[ResponseIndex] = ()) -> None:
        """Append each observation as the chat template writes it, followed by the opening of the policy's next turn.

        Text becomes a user turn. For the responses in `inline`, text continues the policy's own message instead, unless
        the policy has ended that message.
        """
        for index, observation in observations.items():
            last_token = int(self.tokens[index][self.lengths[index] - 1])
            closed = self.ended(index) and last_token in self.render.stop_ids
            is_inline = index in inline and isinstance(observation, str) and not closed
            replies = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
            if is_inline:
                ids = inline_ids(self.render.tokenizer, str(observation))
            else:
                template_args = self.actor.scorer.record(self.examples[index[0]]).template_args
                ids = reply_ids(self.render, replies, closed, template_args, last_token)
            self.truncated[index] |= self.lengths[index] + len(ids) >= self.tokens.shape[-1]
            if self.truncated[index]:
                continue
            span = self._append(index, ids, Origin.INSERTED)
            self.turns[span] = self.turns_taken[index] - 1
            if is_inline:
                self.messages[index][-1]["content"] += observation
            else:
                self.messages[index] += replies

    def ended(self, index: ResponseIndex) -> bool:
        """Return whether a response's last token is an end token that the policy sampled."""
        last = (*index, self.lengths[index] - 1)
        return bool(self.origin[last] == Origin.SAMPLED and self.tokens[last] in self.sampler.stop_ids)

    def batch(self) -> Batch:
        """Return an unscored batch, in which a response's text is the policy's own part of its last message."""
        groups, group_size = self.lengths.shape
        return Batch.sampled(
            self.examples,
            self.tokens,
            self.actor.version,
            origin=self.origin,
            sampler_logp=self.logp,
            sampler_entropy=self.entropy,
            truncated=self.truncated,
            responses=[[self._policy_text[p, g] for g in range(group_size)] for p in range(groups)],
            extras={"turns": self.turns},
        )

    def _keep_routes(self, index: ResponseIndex, samples: Samples) -> None:
        """Record the routes of a response's new tokens, and of the earlier tokens that the sampler has now read."""
        if self.routes is None:
            return
        prompt = self.routes.prompts[index[0]]
        prompt[:] = samples.prompt_routes[index[0], : len(prompt)]
        response = self.routes.responses[index][: self.lengths[index]]
        start = len(response) - samples.lengths[index]
        np.copyto(response[:start], samples.given_routes[index][:start], where=response[:start] == UNROUTED)
        response[start:] = samples.routes[index][: samples.lengths[index]]

    def _append(self, index: ResponseIndex, ids: Sequence[int] | np.ndarray, origin: Origin) -> tuple[int, int, slice]:
        """Append tokens to a response, and return their index in the [P, G, T] arrays."""
        span = (*index, slice(self.lengths[index], self.lengths[index] + len(ids)))
        self.tokens[span] = ids
        self.origin[span] = origin
        self.lengths[index] += len(ids)
        return span

    def _ids(self, index: ResponseIndex, start: int) -> list[int]:
        """Return a response's ids from `start`, without its end token."""
        return self.tokens[index][start : self.lengths[index] - self.ended(index)].tolist()

    def _decode(self, index: ResponseIndex, start: int) -> str:
        """Return a response's text from `start`, without its end token. Other special tokens may mark a tool call."""
        ids = self._ids(index, start)
        return self.render.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _with_open_think_tag(self, index: ResponseIndex, start: int, text: str) -> str:
        """Prepend the template's `<think>` to a turn that never closed it, so thinking cannot pass for an answer."""
        preceding = [*self.examples[index[0]].ids[-PROMPT_TAIL_TOKENS:], *self.tokens[index][:start]]
        if not closes_thinking(text) and ends_in_opening(self.render.tokenizer.decode(preceding[-PROMPT_TAIL_TOKENS:])):
            return "<think>" + text
        return text

    def _has_stop_string(self, text: str) -> bool:
        """Return whether a turn is over. The device also pauses at a pair's second string when the first is absent."""
        sampling_stops = [stop for stop in self.actor.sampler.sampling.stop if isinstance(stop, str)]
        for stop in (*self.stop, *sampling_stops):
            if isinstance(stop, str):
                if stop in text:
                    return True
            elif stop[1] in text.partition(stop[0])[2]:
                return True
        return False


def reset_arguments(example: Example, seed: int) -> Row:
    """Return the values that `reset` may name, as copies that it may change. A column `seed` overrides `seed`."""
    row = {name: copy.deepcopy(cell) if isinstance(cell, list | dict) else cell for name, cell in example.row.items()}
    return {"seed": seed} | row | {"prompt": copy.deepcopy(example.prompt)}


def _reset_environments(
    pool: EnvironmentPool[ResponseIndex, Environment], actor: Actor, examples: list[Example], seeds: list[int]
) -> list[Example]:
    """Reset the environments, and return the examples with their prompts. A prompt that is too long fails its group."""
    prompts = pool.reset({(p, g): reset_arguments(examples[p], seeds[p]) for p, g in pool.keys})
    group_prompts = {p: prompt for (p, _), prompt in prompts.items()}
    if any(prompt != group_prompts[p] for (p, _), prompt in prompts.items()):
        raise ConfigError(
            "The environment's reset gave a group's episodes different prompts, so their rewards cannot be compared. "
            "Give reset a parameter `seed`, and draw all of its randomness from that seed."
        )
    prompted = list(examples)
    for p, prompt in group_prompts.items():
        if prompt is not None:
            prompted[p] = actor.with_prompt(examples[p], prompt)
    limit = actor.prompt_room
    pool.failures |= {(p, g): f"a prompt of over {limit} tokens" for p, g in prompts if len(prompted[p].ids) > limit}
    return [new if len(new.ids) <= limit else old for new, old in zip(prompted, examples, strict=True)]


def _truncate_observation(tokenizer: Tokenizer, observation: Observation, max_tokens: int) -> Observation:
    if isinstance(observation, str):
        return truncate_middle(tokenizer, observation, max_tokens)
    return [
        message | {"content": truncate_middle(tokenizer, message["content"], max_tokens)} for message in observation
    ]
