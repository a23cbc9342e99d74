"""This module holds the rollout of Absolute Zero, in which the policy proposes tasks and solves them.

A `TaskLanguage` writes the prompts, parses the responses and runs the programs. `propose_and_solve` is the rollout.
docs/how-to/self-play.md is the reference. In shapes, `P` is prompts and `G` is responses per prompt.
"""

import abc
import ast
import dataclasses
import functools
import itertools
import json
import logging
import re
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges.questions import as_text
from jaxrl_llm.rewards.response_text import conclusion
from jaxrl_llm.rewards.sandbox.box import Limits, checked_limits, run_all
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch, interleave_roles
from jaxrl_llm.rollouts.batch_storage import Json
from jaxrl_llm.runtime import hosts

Texts = Sequence[str]

KINDS = ("deduction", "abduction", "induction")
_ROLES = 2 * len(KINDS)  # Each kind of task has a proposer and a solver.
_RIGHT = 1.0
_WRONG = -0.5
_MALFORMED = -1.0
_SEEDING_FACTOR = 4  # Seeding may take this many times the rounds that it would need if every proposal were valid.

_BANNED = "calendar datetime hashlib hmac logging multiprocessing os random secrets subprocess sys threading time uuid"
_MAX_LITERAL_CHARS = 2000
_FILE = "<a response's value>"  # Literals are parsed under this file name, so that their warnings can be silenced.
warnings.filterwarnings("ignore", module=_FILE)

# Banning modules only keeps tasks deterministic. The sandbox is what keeps them harmless.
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
_CHALLENGES = {
    "deduction": "Someone will be shown the function and the arguments, and must work out the result by hand.",
    "abduction": "Someone will be shown the function and its result, and must find arguments that give it.",
}
_ANSWER_BLOCKS = {"deduction": "output", "abduction": "input", "induction": "python"}


class Puzzle(NamedTuple):
    """A program with its output for each input. Only an induction puzzle has several inputs and a hint."""

    program: str
    inputs: Texts
    outputs: Texts = ()
    hint: str = ""


class TaskLanguage(abc.ABC):
    """The language in which tasks are written. It writes prompts, parses responses and runs programs.

    In each method, `kind` is "deduction" (predict the output), "abduction" (find an input) or "induction" (write the
    program). If a subclass is a dataclass, its fields are its settings.
    """

    @abc.abstractmethod
    def seed(self) -> Puzzle:
        """Return the puzzle that starts every buffer. It must have two or more inputs, and their outputs."""

    @abc.abstractmethod
    def proposing(self, kind: str, topic: str, references: list[Puzzle]) -> str:
        """Return the proposer's prompt. For induction there is one reference, whose program needs inputs."""

    @abc.abstractmethod
    def proposal(self, kind: str, response: str) -> Puzzle | None:
        """Parse a proposal into a puzzle with no outputs, and for induction no program. Return None if malformed."""

    @abc.abstractmethod
    def solving(self, kind: str, puzzle: Puzzle) -> str:
        """Return the solver's prompt. The parts that the solver must not see have been removed from `puzzle`."""

    @abc.abstractmethod
    def answer(self, kind: str, response: str) -> str | None:
        """Parse a solver's response into an output, an input or a program. Return None if it is malformed."""

    @abc.abstractmethod
    def run(self, puzzles: list[Puzzle]) -> list[Texts | None]:
        """Return each program's outputs for its inputs, or None if it fails on any input or is not deterministic."""

    def same(self, output: str, other: str) -> bool:
        """Return whether two outputs are equal."""
        return output == other

    def check(self) -> None:  # noqa: B027
        """Raise `ConfigError` if programs cannot run on this machine. This is called before any weights load."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PythonTasks(TaskLanguage):
    """Tasks in Python. A program defines a function `f` and runs in the sandbox. Inputs and outputs must be literals.

    Args:
        inputs: How many inputs the proposer of an induction task writes.
        timeout: The seconds of processor time in which a program must run all of its inputs twice.
        memory: A program's address space, in MB.
        packages: The installed packages that programs may import in addition to the standard library.
        sandbox: The kind of sandbox. `unsafe` runs programs without isolation.
    """

    inputs: int = 10
    timeout: float = 4.0
    memory: int = 1024
    packages: tuple[str, ...] = ()
    sandbox: str = "bubblewrap"

    def check(self) -> None:
        """Raise `ConfigError` if a setting is invalid or the sandbox cannot be used."""
        if self.inputs < 2:
            raise ConfigError(f"The language's inputs is {self.inputs}. Half are hidden, so set it to 2 or more.")
        self._limits()

    def seed(self) -> Puzzle:
        """Return the identity function, with four inputs."""
        values = ("'Hello'", "1", "[2, 3]", "{'a': 4.5}")
        return Puzzle("def f(x):\n    return x", values, values, "It changes nothing.")

    def proposing(self, kind: str, topic: str, references: list[Puzzle]) -> str:
        """Return the proposer's prompt."""
        if kind == "induction":
            return (
                f"Make a puzzle from this function.\n\n{_block('python', references[0].program)}\n\n"
                f"Someone will be shown its results for some arguments, with your hint, and must rewrite it. Choose "
                f"{self.inputs} sets of arguments that show all that it does. Think first. Then give each set in an "
                f"```input block of its own, as {_LITERALS}, and a hint with no code in a ```hint block."
            )
        earlier = "".join(f"\n\n{_block('python', task.program)}\n{_pairs(task)}" for task in references)
        unlike = f"\n\nMake it unlike these:{earlier}" if earlier else ""
        return (
            f"Invent a puzzle: a Python function named f, and arguments for it. {_CHALLENGES[kind]} "
            f"That should be hard but possible. Its topic: {topic}\n\n"
            "The function must take arguments, be quick, and always return the "
            f"same value, which must be a literal. It may not import {', '.join(_BANNED.split())}."
            f"{unlike}"
            f"\n\nThink first. Then give the code in a ```python block, and the arguments in an ```input block, as "
            f"{_LITERALS}."
        )

    def proposal(self, kind: str, response: str) -> Puzzle | None:
        """Parse the last code blocks of a proposal."""
        is_induction = kind == "induction"
        count = self.inputs if is_induction else 1
        inputs = _blocks(response, "input")[-count:]
        hints_or_programs = _blocks(response, "hint" if is_induction else "python")
        if len(inputs) < count or not hints_or_programs or not all(_is_literal(_arguments(text)) for text in inputs):
            return None
        if is_induction:
            return Puzzle("", inputs, hint=hints_or_programs[-1])
        return Puzzle(hints_or_programs[-1], inputs)

    def solving(self, kind: str, puzzle: Puzzle) -> str:
        """Return the solver's prompt."""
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
        """Return the last code block of the kind that the task asks for, if it is well formed."""
        blocks = _blocks(response, _ANSWER_BLOCKS[kind])
        if not blocks:
            return None
        answer = blocks[-1]
        if kind == "induction":
            return answer
        return answer if _is_literal(_arguments(answer) if kind == "abduction" else answer) else None

    def run(self, puzzles: list[Puzzle]) -> list[Texts | None]:
        """Run the programs. The expected outputs never enter the sandbox, so a program cannot look them up."""

        def outputs(puzzle: Puzzle, printed: bytes) -> Texts | None:
            try:
                values = json.loads(printed)
            except (ValueError, RecursionError):
                return None
            if not isinstance(values, list) or len(values) != len(puzzle.inputs):
                return None
            return values if all(isinstance(text, str) and _is_literal(text) for text in values) else None

        sources = [_RUNNER.format(p.program, list(map(_arguments, p.inputs)), _BANNED.split()) for p in puzzles]
        results = zip(puzzles, run_all(self._limits(), sources), strict=True)
        return [None if result.ending else outputs(puzzle, result.stdout) for puzzle, result in results]

    def same(self, output: str, other: str) -> bool:
        """Return whether two literals have equal values."""
        return bool(_literal(output) == _literal(other))

    def _limits(self) -> Limits:
        return checked_limits("the language", self.timeout, self.memory, self.packages, self.sandbox)


def _block(mark: str, text: str) -> str:
    return f"```{mark}\n{text}\n```"


def _pairs(puzzle: Puzzle) -> str:
    pairs = zip(puzzle.inputs, puzzle.outputs, strict=True)
    return "\n".join(f"{_block('input', given)}\n{_block('output', result)}" for given, result in pairs)


def _blocks(response: str, mark: str) -> list[str]:
    """Return the contents of the closed, non-empty code blocks of the language `mark` that follow any thinking."""
    blocks = re.findall(rf"```{mark}[ \t\r]*+\n((?:[^`]|`(?!``))*+)```", conclusion(response))
    return [text.strip() for text in blocks if text.strip()]


def _arguments(text: str) -> str:
    """Return comma-separated arguments as the source of a tuple."""
    return f"({text.removesuffix(',')}\n,)"


def _literal(text: str) -> object:
    """Parse a Python literal without running any code."""
    if len(text) > _MAX_LITERAL_CHARS:
        raise ValueError
    return ast.literal_eval(ast.parse(text, _FILE, "eval"))


def _is_literal(text: str) -> bool:
    try:
        _literal(text)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return False
    return True


def _resolve_language(setting: object) -> TaskLanguage:
    """Return the language for the setting `language`, which is None, an instance, or a callable that makes one."""
    if setting is None:
        return PythonTasks()
    language = setting() if callable(setting) else setting
    if not isinstance(language, TaskLanguage):
        raise ConfigError(
            f"language is {setting!r}, which is not a task language. "
            "Give a subclass of jr.rollouts.TaskLanguage, or leave it out."
        )
    return language


def _check_settings(language: object, **settings: int) -> None:
    for name, least in {"samples": 2, "references": 0, "fill": 0, "capacity": 1, "max_prompt_tokens": 1}.items():
        if settings[name] < least:
            raise ConfigError(f"propose_and_solve's {name} is {settings[name]}. It must be {least} or more.")
    _resolve_language(language).check()


@traits(standard_ranges=True, gives=("roles",), scores=False, own_rewards=("self_play",), check=_check_settings)
def propose_and_solve(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Json],
    *,
    language: TaskLanguage | Callable[[], TaskLanguage] | None = None,
    samples: int = 8,
    references: int = 6,
    fill: int = 4,
    capacity: int = 16384,
    max_prompt_tokens: int = 6144,
) -> Batch:
    """Return six groups for each example: a proposer's and a solver's for each of the three kinds of task.

    The example's prompt is the proposer's topic, and the groups have the `roles` 0 to 5. A solver gets 1 for a right
    answer, -0.5 for a wrong answer and -1 for a malformed one. A proposer gets 1 - s, where s is the fraction of
    `samples` attempts that solve its task. It gets -0.5 if s is 0 or 1, and -1 if the task is invalid.

    Args:
        language: A `TaskLanguage`. The default is `PythonTasks`.
        samples: How many attempts are made at each valid proposal. They are not trained on.
        references: How many earlier tasks the proposer sees, if they fit in the prompt.
        fill: Before the first step, each buffer of tasks is filled to this many times `batch_size`.
        capacity: How many tasks each buffer holds. The oldest tasks are dropped first.
        max_prompt_tokens: A task is invalid if its prompt is longer than this, or does not fit in the context.
    """
    room = min(actor.prompt_room, max_prompt_tokens)
    random = actor.random()
    play = _SelfPlayStep(actor, examples, memory, _resolve_language(language), random, references, capacity, room)
    if KINDS[0] not in memory:
        play.seed(fill)
    batches = []
    metrics: dict[str, np.ndarray] = {}
    for kind in KINDS:
        proposals, puzzles = play.propose(kind)
        valid = [puzzle for puzzle in puzzles if puzzle]
        is_valid = np.reshape([puzzle is not None for puzzle in puzzles], proposals.keep.shape)  # [P, G]
        rates = np.full(is_valid.shape, np.nan)
        rates[is_valid] = play.solve_rates(kind, valid, samples)
        proposer_rewards = np.select([~is_valid, (rates == 0) | (rates == 1)], [_MALFORMED, _WRONG], 1 - rates)
        play.store(kind, valid)

        to_solve = play.choose(valid, len(examples))
        to_solve += play.choose(memory[kind], len(examples) - len(to_solve), repeat=True)
        solutions, solver_rewards = play.solve(kind, to_solve, actor.group_size)
        batches += [proposals.with_scores(self_play=proposer_rewards), solutions.with_scores(self_play=solver_rewards)]
        kind_metrics = {
            "valid": is_valid,
            "solve_rate": rates,
            "solved": solver_rewards == _RIGHT,
            "buffer": np.full(rates.shape, len(memory[kind])),
        }
        metrics |= {f"{kind}/{name}": np.repeat(values, _ROLES, 0) for name, values in kind_metrics.items()}
    return interleave_roles(batches).replace(metrics=metrics)  # Interleaving gives each minibatch all the roles.


@dataclasses.dataclass
class _SelfPlayStep:
    """One step of proposing and solving. `memory` holds a buffer for each kind, with each puzzle stored as a list."""

    actor: Actor
    topics: list[Example]
    memory: dict[str, Json]
    language: TaskLanguage
    random: np.random.Generator
    references: int
    capacity: int
    room: int

    def seed(self, fill: int) -> None:
        """Fill the buffers. Deduction and abduction share their first puzzles, whose programs induction then uses."""
        seed = self.language.seed()
        wanted = min(fill * len(self.topics), self.capacity)
        for kind in KINDS:
            self.store(kind, [seed if kind == "induction" else Puzzle(seed.program, seed.inputs[:1], seed.outputs[:1])])
        for kinds in (KINDS[:2], KINDS[2:]):
            for number in range(_SEEDING_FACTOR * fill):
                if len(self.memory[kinds[0]]) >= wanted:
                    break
                _, puzzles = self.propose(kinds[number % len(kinds)])
                valid = [puzzle for puzzle in puzzles if puzzle]
                for kind in kinds:
                    self.store(kind, [puzzle for puzzle in valid if self._is_usable(kind, puzzle)])
        short = [kind for kind in KINDS if len(self.memory[kind]) < wanted]
        if short:
            logging.getLogger(__name__).warning(
                "Few proposals are valid, so the buffer for %s starts with %d of %d tasks. Raise "
                "rollout.max_new_tokens, or start from a model that follows the prompts' format.",
                short[0],
                len(self.memory[short[0]]),
                wanted,
            )

    def store(self, kind: str, puzzles: list[Puzzle]) -> None:
        """Append puzzles to a buffer, and drop the oldest puzzles beyond its capacity."""
        buffer = self.memory.setdefault(kind, [])
        buffer += [[program, list(inputs), list(outputs), hint] for program, inputs, outputs, hint in puzzles]
        del buffer[: -self.capacity]

    def choose(self, puzzles: Sequence[Json], count: int, repeat: bool = False) -> list[Puzzle]:
        """Return `count` random puzzles. If there are too few, return each once or, with `repeat`, repeat some."""
        size = count if repeat else min(count, len(puzzles))
        return [Puzzle(*puzzles[n]) for n in self.random.choice(len(puzzles), size, size > len(puzzles)).tolist()]

    def propose(self, kind: str) -> tuple[Batch, list[Puzzle | None]]:
        """Sample proposals, and return their batch and each response's puzzle, which is None if it is invalid."""
        prompts, shown = zip(*(self._proposer_prompt(kind, topic) for topic in self.topics), strict=True)
        batch = self.actor.generate(list(prompts)).replace(routes=None)
        drafts = []
        for (p, g), truncated in np.ndenumerate(batch.truncated):
            draft = None if truncated else self.language.proposal(kind, batch.responses[p][g])
            drafts.append(draft._replace(program=shown[p][0].program) if draft and kind == "induction" else draft)
        puzzles: list[Puzzle | None] = []
        for draft, outputs in zip(drafts, self._run(drafts), strict=True):
            puzzle = draft._replace(outputs=outputs) if draft and outputs else None
            puzzles.append(puzzle if puzzle and self._is_usable(kind, puzzle) else None)
        return batch, puzzles

    def solve_rates(self, kind: str, puzzles: list[Puzzle], samples: int) -> list[float]:
        """Return the fraction of `samples` attempts that solve each puzzle."""
        rates: list[float] = []
        for chunk in itertools.batched(puzzles, len(self.topics)):
            _, rewards = self.solve(kind, list(chunk), samples)
            rates.extend((rewards == _RIGHT).mean(-1))
        return rates

    def solve(self, kind: str, puzzles: list[Puzzle], count: int) -> tuple[Batch, np.ndarray]:
        """Sample `count` attempts at each puzzle, and return their batch and their [puzzles, count] rewards.

        The batch is padded with empty groups to one group per topic, so that its shape never changes.
        """
        prompts = [self._solver_prompt(kind, puzzle) for puzzle in puzzles]
        size = len(self.topics)
        budgets = (np.arange(size)[:, None] < len(puzzles)) * self.actor.sampler.sampling.max_new_tokens
        batch = self.actor.generate(prompts + prompts[:1] * (size - len(prompts)), budgets, group_size=count)
        trials = []
        for (p, g), truncated in np.ndenumerate(batch.truncated[: len(puzzles)]):
            answer = None if truncated else self.language.answer(kind, batch.responses[p][g])
            trials.append((puzzles[p], answer))
        rewards = np.array(self._rewards(kind, trials), np.float32).reshape(len(puzzles), count)
        return batch.replace(routes=None), rewards

    def _rewards(self, kind: str, trials: list[tuple[Puzzle, str | None]]) -> list[float]:
        """Return the solver's reward for each pair of a puzzle and an answer, which is None if it was malformed."""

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
        """Return the puzzles' outputs. Equal puzzles run once, on one host, since hosts could differ on a timeout."""
        calls = [puzzle and Puzzle(puzzle.program, tuple(puzzle.inputs)) for puzzle in puzzles]
        distinct = list(dict.fromkeys(filter(None, calls)))
        if not distinct:
            return [None] * len(calls)
        outputs = dict(zip(distinct, hosts.divided(self.language.run, distinct), strict=True))
        return [outputs[call] if call else None for call in calls]

    def _proposer_prompt(self, kind: str, topic: Example) -> tuple[Example, list[Puzzle]]:
        """Return the proposer's prompt and the references that it shows.

        If the prompt is too long, it gets fewer references or, for induction, the seed's program.
        """
        if kind == "induction":
            pool = [puzzle for other in KINDS[:2] for puzzle in self.memory[other]]
            options = [self.choose(pool, 1), [self.language.seed()]]
        else:
            drawn = self.choose(self.memory[kind], self.references)
            options = [drawn[:count] for count in range(len(drawn), -1, -1)]
        for shown in options:
            prompt = self.language.proposing(kind, as_text(topic.prompt), shown)
            example = self.actor.example({"prompt": prompt}, topic.index)
            if len(example.ids) <= self.room:
                return example, shown
        raise ConfigError(
            f"The proposer's prompt for {topic.where} has {len(example.ids)} tokens, with room for {self.room}. "
            "Shorten the topic, lower rollout.max_new_tokens, or raise max_prompt_tokens in the rollout and data."
        )

    def _solver_prompt(self, kind: str, puzzle: Puzzle) -> Example:
        """Return the solver's prompt. For induction, the second half of the inputs is hidden to test the answer."""
        program, inputs, outputs, hint = puzzle
        half = len(inputs) // 2
        shown = {
            "deduction": Puzzle(program, inputs),
            "abduction": Puzzle(program, (), outputs),
            "induction": Puzzle("", inputs[:half], outputs[:half], hint),
        }
        return self.actor.example({"prompt": self.language.solving(kind, shown[kind])})

    def _is_usable(self, kind: str, puzzle: Puzzle) -> bool:
        """Return whether a puzzle's prompt fits, and spells no special token, which would be read as that token."""
        text = " ".join([puzzle.program, *puzzle.inputs, *puzzle.outputs, puzzle.hint])
        if any(token in text for token in self._special_tokens):
            return False
        return len(self._solver_prompt(kind, puzzle).ids) <= self.room

    @functools.cached_property
    def _special_tokens(self) -> list[str]:
        added = self.actor.sampler.model.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special]
