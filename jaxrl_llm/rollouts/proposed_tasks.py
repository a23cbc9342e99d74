"""What Absolute Zero's tasks are written in: the prompts, how responses are read, and how programs run.

Absolute Zero's rollout: the policy proposes tasks, and solves them. docs/how-to/self-play.md is its reference.
"""

from __future__ import annotations

import abc
import ast
import dataclasses
import functools
import json
import logging
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges.questions import as_text
from jaxrl_llm.rewards.response_text import conclusion
from jaxrl_llm.rewards.sandbox.box import Limits, checked_limits, run_all
from jaxrl_llm.rollouts.batch import Batch, join
from jaxrl_llm.runtime import hosts

Texts = Sequence[str]


class Puzzle(NamedTuple):
    """A program, with its output for each input. Only those for induction have several inputs, and a hint."""

    program: str
    inputs: Texts
    outputs: Texts = ()
    hint: str = ""


class TaskLanguage(abc.ABC):
    """`kind` is "deduction", "abduction" or "induction". A subclass that is a dataclass has its fields as settings."""

    @abc.abstractmethod
    def seed(self) -> Puzzle:
        """The first of every buffer, with two inputs or more, and their outputs."""

    @abc.abstractmethod
    def proposing(self, kind: str, topic: str, references: list[Puzzle]) -> str:
        """The proposer's prompt. For induction there is one reference, whose program needs inputs."""

    @abc.abstractmethod
    def proposal(self, kind: str, response: str) -> Puzzle | None:
        """With no outputs, and for induction no program. None if it is malformed."""

    @abc.abstractmethod
    def solving(self, kind: str, puzzle: Puzzle) -> str:
        """The solver's prompt. What the solver must not see has been taken out of the puzzle."""

    @abc.abstractmethod
    def answer(self, kind: str, response: str) -> str | None:
        """An output, an input or a program. None if it is malformed."""

    @abc.abstractmethod
    def run(self, puzzles: list[Puzzle]) -> list[Texts | None]:
        """Each program's outputs for its inputs. None if it fails on any, or does not repeat itself."""

    def same(self, output: str, other: str) -> bool:
        return output == other

    def check(self) -> None:  # noqa: B027
        """Raises `ConfigError` if programs cannot run here. It is called before weights load."""


_BANNED = "calendar datetime hashlib hmac logging multiprocessing os random secrets subprocess sys threading time uuid"
_LONGEST_VALUE, _FILE = 2000, "<a response's value>"
warnings.filterwarnings("ignore", module=_FILE)

# The ban keeps tasks repeatable. It is the sandbox that keeps them harmless.
_RUNNER = """
def main(program, inputs, banned):
    import ast, builtins, json, os, sys
    results, sys.stdout = sys.stdout, open(os.devnull, "w")
    def load(name, *rest, **keywords):
        if name.partition(".")[0] in banned:
            raise ImportError(name)
        return __import__(name, *rest, **keywords)
    names = dict(__name__="__main__", __builtins__=vars(builtins) | dict(__import__=load))
    exec(program, names)
    first, again = ([repr(names["f"](*ast.literal_eval(text))) for text in inputs] for _ in range(2))
    print(json.dumps(first if first == again else None), file=results, flush=True)
main({!r}, {!r}, {!r})
"""
_LITERALS = "Python literals, parted by commas"
_ASKS = {
    "deduction": "Someone will be shown the function and the arguments, and must work out the result by hand.",
    "abduction": "Someone will be shown the function and its result, and must find arguments that give it.",
}
_BLOCKS = {"deduction": "output", "abduction": "input", "induction": "python"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PythonTasks(TaskLanguage):
    """A program defines a function `f`, and runs in the sandbox. Inputs and outputs must be literals.

    Args:
        inputs: How many the proposer of an induction task writes.
        timeout: Seconds of processor time for a program, over all of its inputs, twice.
        memory: MB of address space.
        packages: Installed packages that programs may import, beside the standard library.
        sandbox: `unsafe` runs them without isolation.
    """

    inputs: int = 10
    timeout: float = 4.0
    memory: int = 1024
    packages: tuple[str, ...] = ()
    sandbox: str = "bubblewrap"

    def check(self) -> None:
        if self.inputs < 2:
            raise ConfigError(f"The language's inputs is {self.inputs}. Half are hidden, so set it to 2 or more.")
        self._limits()

    def seed(self) -> Puzzle:
        values = ("'Hello'", "1", "[2, 3]", "{'a': 4.5}")
        return Puzzle("def f(x):\n    return x", values, values, "It changes nothing.")

    def proposing(self, kind: str, topic: str, references: list[Puzzle]) -> str:
        if kind == "induction":
            return (
                f"Make a puzzle from this function.\n\n{_block('python', references[0].program)}\n\n"
                f"Someone will be shown its results for some arguments, with your hint, and must rewrite it. Choose "
                f"{self.inputs} sets of arguments that show all that it does. Think first. Then give each set in an "
                f"```input block of its own, as {_LITERALS}, and a hint with no code in a ```hint block."
            )
        earlier = "".join(f"\n\n{_block('python', each.program)}\n{_pairs(each)}" for each in references)
        return (
            f"Invent a puzzle: a Python function named f, and arguments for it. {_ASKS[kind]} That should be hard but "
            f"possible. Its topic: {topic}\n\nThe function must take arguments, be quick, and always return the "
            f"same value, which must be a literal. It may not import {', '.join(_BANNED.split())}."
            + f"\n\nMake it unlike these:{earlier}"
            * bool(earlier)
            + f"\n\nThink first. Then give the code in a ```python block, and the arguments in an ```input block, as "
            f"{_LITERALS}."
        )

    def proposal(self, kind: str, response: str) -> Puzzle | None:
        inputs, programs, hints = (_blocks(response, mark) for mark in ("input", "python", "hint"))
        count, needed = (self.inputs, hints) if kind == "induction" else (1, programs)
        if len(inputs) < count or not needed or not all(_is_literal(_arguments(text)) for text in inputs[-count:]):
            return None
        return Puzzle("", inputs[-count:], (), hints[-1]) if kind == "induction" else Puzzle(programs[-1], inputs[-1:])

    def solving(self, kind: str, puzzle: Puzzle) -> str:
        if kind == "induction":
            return (
                f"Write a Python function named f that gives these results. It will be tried on other arguments.\n\n"
                f"{_pairs(puzzle)}\n\nHint: {puzzle.hint}\n\nThink first. Then give the code in a ```python block."
            )
        program = _block("python", puzzle.program)
        if kind == "deduction":
            return (
                f"What does f return for these arguments?\n\n{program}\n{_block('input', puzzle.inputs[0])}\n\n"
                "Think first. Then give the result in an ```output block, as a Python literal."
            )
        return (
            f"Find arguments for which f returns this result.\n\n{program}\n{_block('output', puzzle.outputs[0])}\n\n"
            f"Think first. Then give them in an ```input block, as {_LITERALS}."
        )

    def answer(self, kind: str, response: str) -> str | None:
        if not (found := _blocks(response, _BLOCKS[kind])):
            return None
        readable = kind == "induction" or _is_literal(_arguments(found[-1]) if kind == "abduction" else found[-1])
        return found[-1] if readable else None

    def run(self, puzzles: list[Puzzle]) -> list[Texts | None]:
        """No wanted output enters the sandbox, so a program cannot look one up."""

        def outputs(puzzle: Puzzle, printed: bytes) -> Texts | None:
            try:
                found = json.loads(printed)
            except (ValueError, RecursionError):
                return None
            whole = isinstance(found, list) and len(found) == len(puzzle.inputs)
            return found if whole and all(isinstance(text, str) and _is_literal(text) for text in found) else None

        sources = [_RUNNER.format(p.program, list(map(_arguments, p.inputs)), _BANNED.split()) for p in puzzles]
        results = zip(puzzles, run_all(self._limits(), sources), strict=True)
        return [None if result.ending else outputs(puzzle, result.stdout) for puzzle, result in results]

    def same(self, output: str, other: str) -> bool:
        return bool(_literal(output) == _literal(other))

    def _limits(self) -> Limits:
        return checked_limits("the language", self.timeout, self.memory, self.packages, self.sandbox)


def _block(mark: str, text: str) -> str:
    return f"```{mark}\n{text}\n```"


def _pairs(puzzle: Puzzle) -> str:
    pairs = zip(puzzle.inputs, puzzle.outputs, strict=True)
    return "\n".join(f"{_block('input', given)}\n{_block('output', result)}" for given, result in pairs)


def _blocks(response: str, mark: str) -> list[str]:
    """The closed ones that are not empty, after any thinking."""
    found = re.findall(rf"```{mark}[ \t\r]*+\n((?:[^`]|`(?!``))*+)```", conclusion(response))
    return [text.strip() for text in found if text.strip()]


def _arguments(text: str) -> str:
    return f"({text.removesuffix(',')}\n,)"


def _literal(text: str) -> Any:
    """Nothing is run: this only reads numbers, texts and containers."""
    if len(text) > _LONGEST_VALUE:
        raise ValueError
    return ast.literal_eval(ast.parse(text, _FILE, "eval"))


def _is_literal(text: str) -> bool:
    try:
        _literal(text)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return False
    return True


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


@traits(standard_ranges=True, gives=("roles",), scores=False, own_rewards=("self_play",), check=_check)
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
