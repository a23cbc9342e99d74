"""Running programs against their tests, on all cores. Every verdict is taken outside the program's sandbox.

Rewards for generated Python, which runs in the sandbox. docs/reference/sandbox.md is their reference.
"""

import contextlib
import dataclasses
import math
import random
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import Part, spec_of, traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.sandbox import box
from jaxrl_llm.rewards.sandbox.box import Box, Limits, in_boxes
from jaxrl_llm.rewards.sandbox.inside.ending import LIMITS, Ending
from jaxrl_llm.rewards.verifiers.code_tests import (
    Call,
    Problem,
    Stream,
    Unit,
    check_syntax,
    completed,
    io_problem,
    program,
    readings,
    unit_problem,
)

_LEETCODE = (
    "from typing import *; from collections import *; import bisect, collections, functools, heapq, itertools, math"
)
_BLOCKS = ("first", "last")


class Sample(NamedTuple):
    code: str
    problem: Problem


@dataclasses.dataclass(frozen=True)
class Grader:
    """The code rewards' settings."""

    require_all: bool
    block: str
    max_tests: int | None
    timeout: float
    memory: int
    packages: tuple[str, ...]
    workers: int | None
    sandbox: str
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if self.block not in _BLOCKS:
            raise ConfigError(f"block is {self.block!r}. {suggest(self.block, _BLOCKS)}")
        for name in ("max_tests", "workers"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ConfigError(f"{name} is {value!r}. Set it to a whole number above 0, or leave it out.")
        if not 0 <= self.tolerance < 1:
            raise ConfigError(f"tolerance is {self.tolerance}. Set it to 0 or more, and below 1.")

    @property
    def limits(self) -> Limits:
        return Limits.of(self.timeout, self.memory, self.packages, self.sandbox)

    def __call__(self, samples: list[Sample]) -> list[Score]:
        return in_boxes(self._grade, samples, self.limits, 2, self.workers)

    def _grade(self, sample: Sample, stop: threading.Event, theirs: Box, ours: Box) -> Score:
        tests, opening = sample.problem
        if not tests:
            return None, ""
        if not sample.code.strip():
            return 0.0, "no_code"
        programs, passed, note = readings(sample.code, opening), 0, ""
        for test in tests:
            if stop.is_set():
                break
            if isinstance(test, Stream):
                ending = self._stream(programs, test, theirs)
            else:
                ending = self._unit(programs, test, completed(opening), theirs, ours)
            if ending is Ending.untestable:
                return None, ending.name
            passed += ending is Ending.ok
            note = note if ending in (Ending.ok, Ending.wrong) else ending.name
            if ending in (*LIMITS, Ending.syntax) or (ending and self.require_all):
                return 0.0, note
        return passed / len(tests), note

    def _stream(self, programs: list[str], test: Stream, theirs: Box) -> Ending:
        theirs.start("program", {"readings": programs}, _bytes(test.stdin))
        ending, printed, _ = theirs.wait()
        if ending:
            return ending if ending in (*LIMITS, Ending.syntax) else Ending.error
        return Ending.ok if same_output(printed, _bytes(test.wanted), self.tolerance) else Ending.wrong

    def _unit(self, programs: list[str], test: Unit | Call, helpers: str, theirs: Box, ours: Box) -> Ending:
        call = (test.arguments, test.wanted, self.tolerance) if isinstance(test, Call) else None
        job = {"helpers": helpers, "source": getattr(test, "source", ""), "entry_point": test.entry_point, "call": call}
        near, far = socket.socketpair()
        with near:
            with far:
                theirs.start("library", {"readings": programs, "preamble": _LEETCODE if call else ""}, link=far)
            ours.start("test", job, link=near)
            verdict = ours.wait().ending
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)  # closing would not do, if the trainer has forked
        claim = theirs.wait().ending
        return claim if claim in (*LIMITS, Ending.syntax) and verdict is not Ending.untestable else verdict


def same_output(got: bytes, wanted: bytes, tolerance: float) -> bool:
    r"""The same words on the same lines, blank ones aside. A wanted number with a point may be missed by `tolerance`.

    >>> same_output(b"1  0.5000001\r\n\n", b"1 0.5", 1e-6), same_output(b"1\n2", b"1 2", 1e-6)
    (True, False)
    """
    count = len(wanted.split())
    if len(got.split(None, count)) != count:  # before any work that grows with a flood
        return False
    lines = [[line.split() for line in text.strip().split(b"\n") if line.strip()] for text in (got, wanted)]
    return len(lines[0]) == len(lines[1]) and all(
        ours == theirs or (len(ours) == len(theirs) and all(map(_same_word, ours, theirs, [tolerance] * len(ours))))
        for ours, theirs in zip(*lines, strict=True)
    )


def _same_word(got: bytes, wanted: bytes, tolerance: float) -> bool:
    if got == wanted or b"." not in wanted:
        return got == wanted
    try:
        return math.isclose(float(got), float(wanted), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False


def _bytes(text: str) -> bytes:
    return text.replace("\r\n", "\n").encode(errors="replace")


Column = list[Any] | None
Reader = Callable[[Mapping[str, Any]], Problem]
_SETTINGS = {field.name for field in dataclasses.fields(Grader)}
_SUPPLIED = ("responses", "trainer_state")


def _check_unit_tests(**given: Any) -> None:
    _check_data(unit_tests, unit_problem, "the column test or test_list", given)


def _check_io_tests(**given: Any) -> None:
    columns = "input_output, inputs with outputs, test_cases, verification_info, or public_tests and its like"
    _check_data(io_tests, io_problem, f"the column {columns}", given)


@traits(finds_own_text=True, parallel=True, check=_check_unit_tests)
def unit_tests(
    responses: list[str],
    test: Column = None,
    test_list: Column = None,
    entry_point: Column = None,
    prompt: Column = None,
    test_imports: Column = None,
    test_setup_code: Column = None,
    trainer_state: Any = None,
    *,
    require_all: bool = True,
    block: str = "last",
    max_tests: int | None = None,
    timeout: float = 4.0,
    memory: int = 1024,
    packages: tuple[str, ...] = (),
    workers: int | None = None,
    sandbox: str = "bubblewrap",
) -> Noted:
    """1 if the response's code passes the row's tests, in HumanEval's columns or MBPP's. A row with none gives None.

    The tests run in a second sandbox and reach the code through a proxy, so nothing that it does but return the right
    values passes them. Code that goes over a limit scores 0, with the limit as its note.

    Args:
        require_all: As in Magistral (arXiv:2506.10910). False gives the share passed, as in PRIME (arXiv:2502.01456).
        block: Whether the `first` or the `last` fenced block is run.
        max_tests: Draw this many of a row's tests: the same for all of its responses, and anew at each step.
        timeout: Seconds of processor time for each test.
        memory: MB of address space.
        packages: Installed packages that code and tests may import, beside the standard library.
        workers: Responses run at once. By default one for each core, up to 32.
        sandbox: `unsafe` runs the code without isolation.
    """
    return _score(unit_problem, **locals())


@traits(finds_own_text=True, parallel=True, check=_check_io_tests)
def io_tests(
    responses: list[str],
    input_output: Column = None,
    inputs: Column = None,
    outputs: Column = None,
    test_cases: Column = None,
    verification_info: Column = None,
    public_tests: Column = None,
    private_tests: Column = None,
    generated_tests: Column = None,
    trainer_state: Any = None,
    *,
    require_all: bool = True,
    block: str = "last",
    max_tests: int | None = None,
    timeout: float = 4.0,
    memory: int = 1024,
    tolerance: float = 1e-6,
    packages: tuple[str, ...] = (),
    workers: int | None = None,
    sandbox: str = "bubblewrap",
) -> Noted:
    """1 if the response's program, given each input on stdin, prints its output and exits with status 0.

    Cases that have an `fn_name`, as in APPS, call that function. The settings are those of `unit_tests`, and
    `tolerance`: by how much, absolutely or relatively, a number that should have a decimal point may be off.
    """
    return _score(io_problem, **locals())


def _score(read: Reader, responses: list[str], trainer_state: Any, **given: Any) -> Noted:
    grader, columns = _prepare(given)
    if not columns:
        return Noted((None, "") for _ in responses)
    step, samples = getattr(trainer_state, "global_step", 0), []
    for response, problem in zip(responses, _problems(read, columns), strict=True):
        if grader.max_tests and len(problem.tests) > grader.max_tests:
            draw = random.Random(f"{step} {len(problem.tests)} {str(problem.tests[0][0])[:1000]}")
            problem = problem._replace(tests=draw.sample(problem.tests, grader.max_tests))
        samples.append(Sample(program(response, grader.block), problem))
    return Noted(grader(samples))


def _prepare(given: Mapping[str, Any]) -> tuple[Grader, dict[str, list[Any]]]:
    grader = Grader(**{name: value for name, value in given.items() if name in _SETTINGS})
    box.check(grader.limits)
    return grader, {name: value for name, value in given.items() if name not in _SETTINGS and value is not None}


def _problems(read: Reader, columns: Mapping[str, list[Any]]) -> Iterator[Problem]:
    """A group's responses repeat their row, which is read once."""
    last, problem = None, Problem([])
    for row in zip(*columns.values(), strict=True):
        last, problem = row, problem if row == last else read(dict(zip(columns, row, strict=True)))
        yield problem


def _check_data(reward: Part, read: Reader, columns_read: str, given: Mapping[str, Any]) -> None:
    """Raise `ConfigError` unless the data has tests, all of which compile, and the sandbox can start."""
    spec = spec_of(reward)
    arguments = {name: given.get(name, default) for name, default in spec.defaults.items() if name not in _SUPPLIED}
    has_tests = False
    for problem in _problems(read, _prepare(arguments)[1]):
        check_syntax(problem)
        has_tests |= bool(problem.tests)
    if not has_tests:
        raise ConfigError(
            f"{spec.name} finds no tests in the data. It reads {columns_read}. data.rename gives a column another name."
        )
