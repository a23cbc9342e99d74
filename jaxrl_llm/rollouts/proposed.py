"""Absolute Zero's rollout: the policy proposes tasks, and solves them. docs/how-to/self-play.md is its reference."""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges.questions import as_text
from jaxrl_llm.rollouts.batch import Batch, join
from jaxrl_llm.rollouts.declarations import declare
from jaxrl_llm.rollouts.task_language import Puzzle, PythonTasks, TaskLanguage, Texts

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor

KINDS = ("deduction", "abduction", "induction")
_RIGHT, _WRONG, _MALFORMED = 1.0, -0.5, -1.0
_TRIES = 4  # rounds of seeding, for each that would do if every proposal were valid


def _language(given: Any) -> TaskLanguage:
    language = PythonTasks() if given is None else given() if callable(given) else given
    if not isinstance(language, TaskLanguage):
        raise ConfigError(f"language is {given!r}. Give a subclass of jr.rollouts.TaskLanguage, or leave it out.")
    return language


def _check(language: Any, **settings: Any) -> None:
    for name, least in {"samples": 2, "references": 0, "fill": 0, "capacity": 1, "max_prompt_tokens": 1}.items():
        if settings[name] < least:
            raise ConfigError(f"propose_and_solve's {name} is {settings[name]}. It must be {least} or more.")
    _language(language).check()


@declare("roles", scores=False, rewards=("self_play",), check=_check)
def propose_and_solve(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Any],
    *,
    language: Any = None,
    samples: int = 8,
    references: int = 6,
    fill: int = 4,
    capacity: int = 16384,
    max_prompt_tokens: int = 6144,
) -> Batch:
    """Six groups for each example, whose prompt is the proposer's topic: a proposer's and a solver's, of each kind.

    Their `roles` are 0 to 5. A solver gets 1 if right, -0.5 if wrong and -1 if malformed. A proposer gets 1 - s, where
    s is the share of `samples` attempts that solve its task; -0.5 if s is 0 or 1; and -1 if the task is not valid.

    Args:
        language: A `TaskLanguage`. By default `PythonTasks`.
        samples: Attempts at each valid proposal, which are not trained on.
        references: Earlier tasks that the proposer sees, as far as they fit.
        fill: Before the first step, each buffer is filled to this many times `batch_size`.
        capacity: Of each buffer. The oldest tasks go first.
        max_prompt_tokens: A task that makes a longer prompt, or one that the context cannot hold, is not valid.
    """
    room, random = min(actor.prompt_room, max_prompt_tokens), actor.random()
    play = _Play(actor, examples, memory, _language(language), random, references, capacity, room)
    if KINDS[0] not in memory:
        play.seed(fill)
    batches, metrics = [], dict[str, np.ndarray]()
    for kind in KINDS:
        proposed, puzzles = play.propose(kind)
        valid, rates = [puzzle for puzzle in puzzles if puzzle], np.full(proposed.keep.shape, np.nan)
        rates[np.reshape(list(map(bool, puzzles)), rates.shape)] = play.solve_rates(kind, valid, samples)
        rewards = np.select([np.isnan(rates), (rates == 0) | (rates == 1)], [_MALFORMED, _WRONG], 1 - rates)
        play.store(kind, valid)
        posed = play.some(valid, len(examples))
        posed += play.some(memory[kind], len(examples) - len(posed), repeat=True)
        solved, scores = play.solve(kind, posed, actor.group_size)
        batches += [proposed.with_scores(self_play=rewards), solved.with_scores(self_play=scores)]
        found = {"valid": ~np.isnan(rates), "solve_rate": rates, "solved": scores == _RIGHT}
        found["buffer"] = np.full(rates.shape, len(memory[kind]))
        metrics |= {f"{kind}/{name}": np.repeat(x, 6, 0) for name, x in found.items()}
    batch = join(batches).take(np.arange(6 * len(examples)).reshape(6, -1).T.ravel())  # each minibatch gets all six
    roles = np.indices(batch.keep.shape, np.int32)[0] % 6
    return batch.replace(group_ids=roles, extras={"roles": roles}, metrics=metrics)


@dataclasses.dataclass
class _Play:
    """One step's. Each buffer is a list in `memory`, of puzzles as lists."""

    actor: Actor
    topics: list[Example]
    memory: dict[str, Any]
    language: TaskLanguage
    random: np.random.Generator
    references: int
    capacity: int
    room: int

    def seed(self, fill: int) -> None:
        """Deduction and abduction start from the same puzzles, and induction from their programs."""
        seed, wanted = self.language.seed(), min(fill * len(self.topics), self.capacity)
        for kind in KINDS:
            self.store(kind, [seed if kind == "induction" else Puzzle(seed.program, seed.inputs[:1], seed.outputs[:1])])
        for kinds in (KINDS[:2], KINDS[2:]):
            for number in range(_TRIES * fill):
                if len(self.memory[kinds[0]]) >= wanted:
                    break
                valid = list(filter(None, self.propose(kinds[number % len(kinds)])[1]))
                for kind in kinds:
                    self.store(kind, [puzzle for puzzle in valid if self._usable(kind, puzzle)])
        if short := [kind for kind in KINDS if len(self.memory[kind]) < wanted]:
            logging.getLogger(__name__).warning(
                "Few proposals are valid, so the buffer for %s starts with %d of %d tasks. Raise "
                "rollout.max_new_tokens, or start from a model that follows the prompts' format.",
                *(short[0], len(self.memory[short[0]]), wanted),
            )

    def store(self, kind: str, puzzles: list[Puzzle]) -> None:
        buffer = self.memory.setdefault(kind, [])
        buffer += [[program, list(inputs), list(outputs), hint] for program, inputs, outputs, hint in puzzles]
        del buffer[: -self.capacity]

    def some(self, puzzles: list[Any], count: int, repeat: bool = False) -> list[Puzzle]:
        """At random. If there are too few, each once or, with `repeat`, some again."""
        size = count if repeat else min(count, len(puzzles))
        return [Puzzle(*puzzles[n]) for n in self.random.choice(len(puzzles), size, size > len(puzzles))]

    def propose(self, kind: str) -> tuple[Batch, list[Puzzle | None]]:
        """With each response's puzzle, if that is valid."""
        prompts, shown = zip(*(self._proposing(kind, topic) for topic in self.topics), strict=True)
        batch = self.actor.generate(list(prompts)).replace(routes=None)
        drafts = []
        for (p, g), cut in np.ndenumerate(batch.truncated):
            draft = None if cut else self.language.proposal(kind, batch.responses[p][g])
            drafts.append(draft._replace(program=shown[p][0].program) if draft and kind == "induction" else draft)
        found = [
            d._replace(outputs=out) if d and out else None for d, out in zip(drafts, self._run(drafts), strict=True)
        ]
        return batch, [puzzle if puzzle and self._usable(kind, puzzle) else None for puzzle in found]

    def solve_rates(self, kind: str, puzzles: list[Puzzle], samples: int) -> list[float]:
        size = len(self.topics)
        chunks = (puzzles[start : start + size] for start in range(0, len(puzzles), size))
        return [rate for chunk in chunks for rate in (self.solve(kind, chunk, samples)[1] == _RIGHT).mean(-1)]

    def solve(self, kind: str, puzzles: list[Puzzle], count: int) -> tuple[Batch, np.ndarray]:
        """`count` attempts at each, and their rewards. Idle groups keep the shape steady."""
        prompts, size = [self._solving(kind, puzzle) for puzzle in puzzles], len(self.topics)
        budgets = (np.arange(size)[:, None] < len(puzzles)) * self.actor.sampler.sampling.max_new_tokens
        batch = self.actor.generate(prompts + prompts[:1] * (size - len(prompts)), budgets, group_size=count)
        trials = []
        for (p, g), cut in np.ndenumerate(batch.truncated[: len(puzzles)]):
            answer = None if cut else self.language.answer(kind, batch.responses[p][g])
            trials.append((puzzles[p], answer))
        rewards = np.array(self._rewards(kind, trials), np.float32).reshape(len(puzzles), count)
        return batch.replace(routes=None), rewards

    def _rewards(self, kind: str, trials: list[tuple[Puzzle, str | None]]) -> list[float]:
        def to_run(puzzle: Puzzle, answer: str | None) -> Puzzle | None:
            if answer is None or kind == "deduction":
                return None
            hidden = puzzle.inputs[len(puzzle.inputs) // 2 :]
            return Puzzle(puzzle.program, [answer]) if kind == "abduction" else Puzzle(answer, hidden)

        def reward(puzzle: Puzzle, answer: str | None, outputs: Texts | None) -> float:
            if answer is None:
                return _MALFORMED
            got = [answer] if kind == "deduction" else outputs
            return _RIGHT if got and all(map(self.language.same, got, puzzle.outputs[-len(got) :])) else _WRONG

        results = self._run([to_run(*trial) for trial in trials])
        return [reward(*trial, outputs) for trial, outputs in zip(trials, results, strict=True)]

    def _run(self, puzzles: list[Puzzle | None]) -> list[Texts | None]:
        """Equal ones run once. Each host runs its share, since a time-out may differ between them."""
        calls = [puzzle and Puzzle(puzzle.program, tuple(puzzle.inputs)) for puzzle in puzzles]
        distinct = list(dict.fromkeys(filter(None, calls)))
        if not distinct:
            return [None] * len(calls)
        found = dict(zip(distinct, hosts.divided(self.language.run, distinct), strict=True))
        return [found[call] if call else None for call in calls]

    def _proposing(self, kind: str, topic: Example) -> tuple[Example, list[Puzzle]]:
        """With fewer references if need be or, for induction, with the seed's program."""
        if kind == "induction":
            pool = [puzzle for each in KINDS[:2] for puzzle in self.memory[each]]
            options = [self.some(pool, 1), [self.language.seed()]]
        else:
            drawn = self.some(self.memory[kind], self.references)
            options = [drawn[:count] for count in range(len(drawn), -1, -1)]
        for shown in options:
            prompt = self.language.proposing(kind, as_text(topic.prompt), shown)
            if len((example := self.actor.example({"prompt": prompt}, topic.index)).ids) <= self.room:
                return example, shown
        raise ConfigError(
            f"The proposer's prompt for {topic.where} has {len(example.ids)} tokens, with room for {self.room}. "
            "Shorten the topic, lower rollout.max_new_tokens, or raise max_prompt_tokens in the rollout and data."
        )

    def _solving(self, kind: str, puzzle: Puzzle) -> Example:
        program, inputs, outputs, hint = puzzle
        half = len(inputs) // 2
        shown = {
            "deduction": Puzzle(program, inputs),
            "abduction": Puzzle(program, (), outputs),
            "induction": Puzzle("", inputs[:half], outputs[:half], hint),
        }
        return self.actor.example({"prompt": self.language.solving(kind, shown[kind])})

    def _usable(self, kind: str, puzzle: Puzzle) -> bool:
        """Whether it fits, and spells no special token, which would become that token in a prompt."""
        text = " ".join([puzzle.program, *puzzle.inputs, *puzzle.outputs, puzzle.hint])
        if any(token in text for token in self._special):
            return False
        return len(self._solving(kind, puzzle).ids) <= self.room

    @functools.cached_property
    def _special(self) -> list[str]:
        added = self.actor.sampler.model.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special]
