"""The rollout of a run that has an environment."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.data.insertions import shortened
from jaxrl_llm.environments.protocol import Episode, Observation, Stop, Turn
from jaxrl_llm.environments.stepping import Crowd, Limits
from jaxrl_llm.errors import ConfigError, TrainingError, printable
from jaxrl_llm.parts import parameters, required
from jaxrl_llm.rollouts.declarations import Declaration
from jaxrl_llm.rollouts.dialogues import Dialogues, Place

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch

OFFERED = ("prompt", "seed")  # to `reset`, beside the columns
MOST_FAILED_IN_A_ROW = 3  # batches


class Episodes:
    """Each response is an episode in an environment of its own, from `make`.

    One that fails gets the worst score, or none if it never began.
    """

    declaration = Declaration(("turns",), evaluates=True)

    def __init__(self, make: Callable[[], Any], limits: Limits, one: Any) -> None:
        """`one` is an environment that says what all of them are like."""
        self.make, self.limits = make, limits
        self.stop, self.tools = stops_of(one), list(getattr(one, "tools", ()))
        self.rewarded: bool = getattr(one, "rewarded", True)
        self.takes = [name for name in (*parameters(one.reset), *getattr(one, "columns", ())) if name not in OFFERED]
        self.needs = [name for name in required(one.reset) if name not in OFFERED]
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
