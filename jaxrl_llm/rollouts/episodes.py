"""Responses of several turns, in one KV cache: each token goes through the model once, and keeps its id.

The rollout of a run that has an environment.
"""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.data.assistant_turns import inline_ids, reply_ids, shortened
from jaxrl_llm.data.chat_templates import Renderer
from jaxrl_llm.data.transcripts import Episode, Observation, Stop, Turn
from jaxrl_llm.errors import ConfigError, TrainingError, printable
from jaxrl_llm.kernels import Origin
from jaxrl_llm.parts import spec_of, traits
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.environment_pool import Crowd, Limits
from jaxrl_llm.sampler.generate import Sampler

if TYPE_CHECKING:
    from jax import Array

    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.data.transcripts import Observation, Stop
    from jaxrl_llm.rollouts.actor import Actor

Place = tuple[int, int]  # (p, g)


class Dialogues:
    """[P, G] responses that `sample` and `tell` add to in turn. Every host must make the same calls.

    `rollout.max_new_tokens` bounds each whole, inserted tokens included. One that outgrows it is `truncated`, and is
    passed over from then on. Each starts with a turn of the policy's, so what comes before that belongs in the prompt.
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
        self.actor, self.examples, self.stop = actor, examples, stop
        self.keys = actor.keys(len(examples), group_size) if keys is None else keys
        strings = [each if isinstance(each, str) else each[1] for each in stop]
        self.sampler = sampler = functools.reduce(Sampler.pausing, strings, sampler or actor.sampler)
        self.render = Renderer(sampler.model.tokenizer, actor.chat, sampler.model.files.stop_ids)
        self.cache = sampler.cache([example.ids for example in examples])
        shape = (*self.keys.shape, sampler.sampling.max_new_tokens)
        self.tokens, self.turns = np.zeros((2, *shape), np.int32)
        self.logp, self.entropy = np.zeros((2, *shape), np.float32)
        self.origin, self.truncated = np.zeros(shape, np.int8), np.zeros(shape[:2], bool)
        self.lengths, self.taken = np.zeros((2, *shape[:2]), np.int32)  # of tokens, and of the policy's turns
        self.messages: dict[Place, list[dict[str, Any]]] = {place: [] for place in np.ndindex(shape[:2])}
        self._written = dict.fromkeys(self.messages, "")  # by the policy, of its latest message

    def sample(self, active: Any = True, budget: int | None = None) -> dict[Place, str]:
        """The text of one more turn of each that is `active` [P, G]. A turn may be cut at `budget` tokens."""
        going, starts, room = active & ~self.truncated, self.lengths.copy(), self.tokens.shape[-1]
        limits, texts = np.minimum(starts + (budget or room), room), dict[Place, str]()
        while going.any():
            budgets = np.where(going, limits - self.lengths, 0)
            drawn = self.sampler.extend(self.cache, self.tokens, self.lengths, self.keys, budgets)
            for place in _places(going):
                span = self._append(place, drawn.tokens[place][: drawn.lengths[place]], Origin.SAMPLED)
                self.logp[span], self.entropy[span] = (
                    x[place][: drawn.lengths[place]] for x in (drawn.logp, drawn.entropy)
                )
                texts[place], self.turns[span] = self._text(place, starts[place]), self.taken[place]
                over = drawn.stopped[place] and (self.ended(place) or self._stopped(texts[place]))
                going[place] = not over and self.lengths[place] < limits[place]
                self.truncated[place] = not over and self.lengths[place] == room
        for place, text in texts.items():
            if not self.messages[place] or self.messages[place][-1]["role"] != "assistant":
                self.messages[place].append({"role": "assistant", "content": ""})
                self._written[place] = ""
            self.messages[place][-1]["content"] += text
            self._written[place] += self._text(place, starts[place], plain=True)
            self.taken[place] += 1
        return {place: self._opened(place, starts[place], text) for place, text in texts.items()}

    def _opened(self, place: Place, start: int, text: str) -> str:
        """With the template's `<think>`, if that was never closed, so that the thinking cannot pass for an answer."""
        before = [*self.examples[place[0]].ids[-8:], *self.tokens[place][:start][-8:]]
        thinking = "</think>" not in text and self.render.tokenizer.decode(before).rstrip().endswith("<think>")
        return "<think>" * thinking + text

    def tell(self, observations: dict[Place, Observation], inline: Sequence[Place] = ()) -> None:
        """Append each as the chat template writes it, with the opening of the policy's next turn. Text is a user's.

        At the places in `inline`, text continues the policy's own message instead, unless the policy has ended that.
        """
        for place, seen in observations.items():
            closed = self.ended(place) and self.tokens[place][self.lengths[place] - 1] in self.render.stop_ids
            within = place in inline and isinstance(seen, str) and not closed
            replies = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
            if within:
                ids = inline_ids(self.render.tokenizer, str(seen))
            else:
                arguments = self.actor.scorer.record(self.examples[place[0]]).template_args
                ids = reply_ids(self.render, replies, closed, arguments)
            self.truncated[place] |= self.lengths[place] + len(ids) >= self.tokens.shape[-1]
            if self.truncated[place]:
                continue
            self.turns[self._append(place, ids, Origin.INSERTED)] = self.taken[place] - 1
            if within:
                self.messages[place][-1]["content"] += seen
            else:
                self.messages[place] += replies

    def ended(self, place: Place) -> bool:
        """Whether its last token is an end token of the policy's."""
        last = (*place, self.lengths[place] - 1)
        return bool(self.origin[last] == Origin.SAMPLED and self.tokens[last] in self.sampler.stop_ids)

    def batch(self) -> Batch:
        """Not yet scored. A response's text is what the policy itself wrote of its last message."""
        groups, size = self.lengths.shape
        return Batch.sampled(
            self.examples,
            self.tokens,
            self.actor.version,
            origin=self.origin,
            sampler_logp=self.logp,
            sampler_entropy=self.entropy,
            truncated=self.truncated,
            responses=[[self._written[p, g] for g in range(size)] for p in range(groups)],
            extras={"turns": self.turns},
        )

    def _append(self, place: Place, ids: Any, origin: Origin) -> tuple[int, int, slice]:
        span = (*place, slice(self.lengths[place], self.lengths[place] + len(ids)))
        self.tokens[span], self.origin[span] = ids, origin
        self.lengths[place] += len(ids)
        return span

    def _text(self, place: Place, start: int, plain: bool = False) -> str:
        """Without its end token. Unless `plain` it has other special ones, since they may mark a call."""
        ids = self.tokens[place][start : self.lengths[place] - self.ended(place)].tolist()
        return self.render.tokenizer.decode(ids, skip_special_tokens=plain, clean_up_tokenization_spaces=False)

    def _stopped(self, text: str) -> bool:
        """The device also stops at the second string of a pair that was never opened."""
        stops = (*self.stop, *(each for each in self.actor.sampler.sampling.stop if isinstance(each, str)))
        return any(each in text if isinstance(each, str) else each[1] in text.partition(each[0])[2] for each in stops)


def _places(flags: np.ndarray) -> list[Place]:
    return [(p, g) for p, g in np.argwhere(flags).tolist()]


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch

OFFERED = ("prompt", "seed")  # to `reset`, beside the columns
MOST_FAILED_IN_A_ROW = 3  # batches


@traits(gives=("turns",), evaluates=True)
class Episodes:
    """Each response is an episode in an environment of its own, from `make`.

    One that fails gets the worst score, or none if it never began.
    """

    def __init__(self, make: Callable[[], Any], limits: Limits, one: Any) -> None:
        """`one` is an environment that says what all of them are like."""
        self.make, self.limits = make, limits
        self.stop, self.tools = stops_of(one), list(getattr(one, "tools", ()))
        self.rewarded: bool = getattr(one, "rewarded", True)
        self.takes = [
            name for name in (*spec_of(one.reset).parameters, *getattr(one, "columns", ())) if name not in OFFERED
        ]
        self.needs = [name for name in spec_of(one.reset).required if name not in OFFERED]
        self.scored_by = list(getattr(one, "columns", ()))
        self._failed, self._warned = 0, set[str]()

    def __call__(self, actor: Actor, examples: list[Example]) -> Batch:
        batch = actor.score(self.play(actor, examples))
        self._report([episode.failure for group in batch.episodes or () for episode in group])
        return batch

    def play(self, actor: Actor, examples: list[Example]) -> Batch:
        """Not yet scored."""
        keys, limits, tokenizer = actor.keys(len(examples)), self.limits, actor.sampler.model.tokenizer
        turns: dict[Place, list[Turn]] = {(p, g): [] for p, g in np.ndindex(keys.shape)}
        crowd = Crowd(self.make, list(turns), limits)
        try:
            examples = _begun(crowd, actor, examples, actor.seeds(keys))
            dialogues = Dialogues(actor, examples, stop=self.stop, keys=keys)
            going = set(turns) - crowd.failures.keys()
            for number in range(1, limits.max_turns + 1):
                if not going:
                    break
                active = np.reshape([place in going for place in turns], keys.shape)
                texts = dialogues.sample(active, limits.max_turn_tokens)
                steps = crowd.step(texts)
                told = {
                    place: _within(tokenizer, step.observation, limits.max_observation_tokens)
                    for place, step in steps.items()
                    if step.observation is not None
                }
                for place in told if number == limits.max_turns else ():
                    dialogues.truncated[place] = True
                dialogues.tell(told, [place for place in told if steps[place].inline])
                going = {place for place in told if not dialogues.truncated[place]}
                for place, text in texts.items():
                    outcome = (steps[place].reward, steps[place].calls) if place in steps else (None, [])
                    turns[place].append(Turn(text, told[place] if place in going else None, *outcome))
        finally:
            crowd.close()
        episodes = [
            [Episode(turns[p, g], dialogues.messages[p, g], crowd.failures.get((p, g), "")) for g in range(len(group))]
            for p, group in enumerate(dialogues.lengths)
        ]
        metrics = {name: np.array([list(map(count, group)) for group in episodes]) for name, count in _COUNTS.items()}
        return dialogues.batch().replace(episodes=episodes, metrics=metrics)

    def _report(self, causes: list[str]) -> None:
        self._failed = self._failed + 1 if all(causes) else 0
        if self._failed >= MOST_FAILED_IN_A_ROW:
            raise TrainingError(
                f"Every episode of {self._failed} batches in a row failed, the last with {printable(causes[-1])}. "
                "Fix the environment, or raise episode.timeout."
            )
        for cause in filter(None, causes):
            if (kind := cause.partition(":")[0]) not in self._warned:
                message = "An episode failed with %s. rollout/failed counts these."
                logging.getLogger(__name__).warning(message, printable(cause))
                self._warned.add(kind)


_COUNTS: dict[str, Callable[[Episode], int]] = {
    "turns": lambda episode: len(episode.turns),
    "calls": lambda episode: len(episode.calls),
    "failed_calls": lambda episode: sum(call.failed for call in episode.calls),
    "failed": lambda episode: bool(episode.failure),
}


def stops_of(environment: Any) -> list[Stop]:
    stop = getattr(environment, "stop", ())
    return [stop] if isinstance(stop, str) else list(stop)


def offer(example: Example, seed: int) -> dict[str, Any]:
    """For `reset`, which may change its copy. A column `seed` stands in for the run's."""
    row = {name: copy.deepcopy(x) if isinstance(x, list | dict) else x for name, x in example.row.items()}
    return {"seed": seed} | row | {"prompt": copy.deepcopy(example.prompt)}


def _begun(crowd: Crowd, actor: Actor, examples: list[Example], seeds: list[int]) -> list[Example]:
    """With the prompts that the environments gave."""
    given = crowd.reset({(p, g): offer(examples[p], seeds[p]) for p, g in crowd.places})
    prompts = {p: prompt for (p, _), prompt in given.items()}
    if any(prompt != prompts[p] for (p, _), prompt in given.items()):
        raise ConfigError(
            "The environment's reset gave a group's episodes different prompts, so they cannot be compared. Have it "
            "take `seed`, and draw from that alone."
        )
    begun = [e if prompts.get(p) is None else actor.with_prompt(e, prompts[p]) for p, e in enumerate(examples)]
    room = actor.prompt_room
    crowd.failures |= {(p, g): f"a prompt of over {room} tokens" for p, g in given if len(begun[p].ids) > room}
    return [new if len(new.ids) <= room else old for new, old in zip(begun, examples, strict=True)]


def _within(tokenizer: Any, observation: Observation, tokens: int) -> Observation:
    if isinstance(observation, str):
        return shortened(tokenizer, observation, tokens)
    return [message | {"content": shortened(tokenizer, message["content"], tokens)} for message in observation]
