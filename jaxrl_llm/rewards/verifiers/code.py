"""The rewards `unit_tests` and `io_tests`, which run a response's Python code against the tests in its row.

`code_tests` finds the code and reads the tests, and `Grader` runs them on all cores. Whether a test passed is always
decided outside the sandbox that runs the generated code. docs/reference/sandbox.md is the reference.
"""

import contextlib
import dataclasses
import math
import random
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import Part, spec_of, traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.sandbox import box
from jaxrl_llm.rewards.sandbox.box import Box, Limits, in_boxes
from jaxrl_llm.rewards.sandbox.inside.ending import LIMITS, Ending
from jaxrl_llm.rewards.verifiers.code_tests import (
    CallTest,
    Problem,
    StdioTest,
    UnitTest,
    candidate_sources,
    check_syntax,
    io_problem,
    program,
    runnable_prompt_code,
    unit_problem,
)

if TYPE_CHECKING:  # At run time this import would load JAX, which a reward does not need.
    from jaxrl_llm.rewards.scoring import TrainerState

Column = Sequence[object] | None  # One cell for each response, or None if the data lacks the column.
ProblemReader = Callable[[Mapping[str, object]], Problem]

# LeetCode's solutions use these names without importing them.
_LEETCODE_IMPORTS = (
    "from typing import *; from collections import *; import bisect, collections, functools, heapq, itertools, math"
)
_BLOCKS = ("first", "last")
_RUN_ARGUMENTS = ("responses", "trainer_state")  # The rewards' arguments that are neither columns nor settings.
_FATAL_ENDINGS = (*LIMITS, Ending.syntax)  # After any of these, a response scores 0 whatever else it passed.


def _check_unit_tests(**arguments: object) -> None:
    _check_data(unit_tests, unit_problem, "the column test or test_list", arguments)


def _check_io_tests(**arguments: object) -> None:
    columns = (
        "the column input_output, inputs with outputs, test_cases, verification_info, public_tests, private_tests or "
        "generated_tests"
    )
    _check_data(io_tests, io_problem, columns, arguments)


@traits(finds_own_text=True, parallel=True, check=_check_unit_tests)
def unit_tests(
    responses: list[str],
    test: Column = None,
    test_list: Column = None,
    entry_point: Column = None,
    prompt: Column = None,
    test_imports: Column = None,
    test_setup_code: Column = None,
    trainer_state: "TrainerState | None" = None,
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
    """Return 1 if the response's code passes the row's tests, which are in HumanEval's columns or MBPP's.

    A row without tests gives None. The tests run in a second sandbox and call the code through a proxy, so the code
    can pass only by returning the right values. Code that exceeds a limit scores 0, with the limit as its note.

    Args:
        require_all: Whether the code must pass every test, as in Magistral (arXiv:2506.10910). False gives the
            share of tests passed, as in PRIME (arXiv:2502.01456).
        block: Whether the `first` or the `last` fenced code block is run.
        max_tests: How many of a row's tests to sample. The row's responses share a sample, which changes each step.
        timeout: The seconds of CPU time for each test.
        memory: The MB of address space for each test.
        packages: The installed packages that the code and the tests may import, besides the standard library.
        workers: How many responses are run at once. The default is one for each core, up to 32.
        sandbox: `bubblewrap` isolates the code, and `unsafe` runs it without isolation.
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
    trainer_state: "TrainerState | None" = None,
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
    """Return 1 if the response's program prints the expected output for each input on stdin, and exits with status 0.

    A test case that has an `fn_name`, as in APPS, calls that function instead. The settings are those of `unit_tests`
    and `tolerance`, which is the absolute or relative error allowed where the expected number has a decimal point.
    """
    return _score(io_problem, **locals())


class Submission(NamedTuple):
    """A response's code, and the problem whose tests it must pass."""

    code: str
    problem: Problem


@dataclasses.dataclass(frozen=True)
class Grader:
    """Runs submissions against their tests. The fields are the settings of `unit_tests` and `io_tests`."""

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
            raise ConfigError(f"block is {self.block!r}, which names no code block. {suggest(self.block, _BLOCKS)}")
        for name, value in (("max_tests", self.max_tests), ("workers", self.workers)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise ConfigError(
                    f"{name} is {value!r}, which is not a positive count. Set it to a whole number above 0, or leave "
                    "it out."
                )
        if not 0 <= self.tolerance < 1:
            raise ConfigError(
                f"tolerance is {self.tolerance}, which is out of range. Set it to 0 or more, and below 1."
            )

    @property
    def limits(self) -> Limits:
        """Return the limits of each test's sandbox."""
        return Limits.of(self.timeout, self.memory, self.packages, self.sandbox)

    def grade_all(self, submissions: list[Submission]) -> list[Score]:
        """Return each submission's score and note. Each worker has one sandbox for code and another for tests."""
        return in_boxes(self._grade, submissions, self.limits, boxes=2, workers=self.workers)

    def _grade(self, submission: Submission, stop: threading.Event, code_box: Box, test_box: Box) -> Score:
        """Run a submission's tests in order, until its score is settled."""
        tests, prompt_code = submission.problem
        if not tests:
            return None, ""
        if not submission.code.strip():
            return 0.0, "no_code"
        sources = candidate_sources(submission.code, prompt_code)
        passed = 0
        note = ""
        for test in tests:
            if stop.is_set():
                break
            if isinstance(test, StdioTest):
                ending = self._run_as_script(sources, test, code_box)
            else:
                ending = self._run_as_module(sources, test, runnable_prompt_code(prompt_code), code_box, test_box)
            if ending is Ending.untestable:
                return None, ending.name
            if ending is Ending.ok:
                passed += 1
                continue
            if ending is not Ending.wrong:
                note = ending.name
            if ending in _FATAL_ENDINGS or self.require_all:
                return 0.0, note
        return passed / len(tests), note

    def _run_as_script(self, sources: list[str], test: StdioTest, code_box: Box) -> Ending:
        """Run the code on a test's input, and compare its output here, in the trainer's process."""
        code_box.start("program", {"sources": sources}, _encode(test.stdin))
        ending, printed, _ = code_box.wait()
        if ending is not Ending.ok:
            return ending if ending in _FATAL_ENDINGS else Ending.error
        return Ending.ok if same_output(printed, _encode(test.expected), self.tolerance) else Ending.wrong

    def _run_as_module(
        self, sources: list[str], test: UnitTest | CallTest, helpers: str, code_box: Box, test_box: Box
    ) -> Ending:
        """Import the code in one sandbox, and run a test that calls it from the other."""
        test_job: dict[str, object] = {"helpers": helpers, "entry_point": test.entry_point}
        if isinstance(test, CallTest):
            test_job |= {"source": "", "call": (test.arguments, test.expected, self.tolerance)}
            preamble = _LEETCODE_IMPORTS
        else:
            test_job |= {"source": test.source, "call": None}
            preamble = ""
        test_end, code_end = socket.socketpair()
        with test_end:
            with code_end:
                code_box.start("library", {"sources": sources, "preamble": preamble}, link=code_end)
            test_box.start("test", test_job, link=test_end)
            test_ending = test_box.wait().ending
            with contextlib.suppress(OSError):
                test_end.shutdown(socket.SHUT_RDWR)  # Closing is not enough if a fork of the trainer holds the socket.
        # The code can fake its own exit status, so that status counts only when it counts against the code.
        code_ending = code_box.wait().ending
        if code_ending in _FATAL_ENDINGS and test_ending is not Ending.untestable:
            return code_ending
        return test_ending


def same_output(actual: bytes, expected: bytes, tolerance: float) -> bool:
    r"""Return whether two outputs have the same words on the same lines, ignoring blank lines.

    Where the expected word is a number with a decimal point, the actual number may be off by `tolerance`.

    >>> same_output(b"1  0.5000001\r\n\n", b"1 0.5", 1e-6), same_output(b"1\n2", b"1 2", 1e-6)
    (True, False)
    """
    word_count = len(expected.split())
    if len(actual.split(None, word_count)) != word_count:  # This rejects a huge output without splitting all of it.
        return False
    actual_lines = _words_by_line(actual)
    expected_lines = _words_by_line(expected)
    if len(actual_lines) != len(expected_lines):
        return False
    return all(_same_line(line, wanted, tolerance) for line, wanted in zip(actual_lines, expected_lines, strict=True))


def _words_by_line(output: bytes) -> list[list[bytes]]:
    return [line.split() for line in output.strip().split(b"\n") if line.strip()]


def _same_line(actual: list[bytes], expected: list[bytes], tolerance: float) -> bool:
    if actual == expected:
        return True
    if len(actual) != len(expected):
        return False
    return all(_same_word(word, wanted, tolerance) for word, wanted in zip(actual, expected, strict=True))


def _same_word(actual: bytes, expected: bytes, tolerance: float) -> bool:
    if actual == expected or b"." not in expected:
        return actual == expected
    try:
        return math.isclose(float(actual), float(expected), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False


def _encode(text: str) -> bytes:
    """Return the text as UTF-8 with Unix line endings."""
    return text.replace("\r\n", "\n").encode(errors="replace")


def _score(
    read_problem: ProblemReader, responses: list[str], trainer_state: "TrainerState | None", **arguments: object
) -> Noted:
    """Return the scores of either code reward. `arguments` holds the reward's columns and settings."""
    grader, columns = _grader_and_columns(arguments)
    if not columns:
        return Noted((None, "") for _ in responses)
    step = getattr(trainer_state, "global_step", 0)
    submissions = []
    for response, problem in zip(responses, _problems(read_problem, columns), strict=True):
        if grader.max_tests and len(problem.tests) > grader.max_tests:
            # The seed depends only on the step and the problem, so all of a group's responses get the same tests.
            generator = random.Random(f"{step} {len(problem.tests)} {str(problem.tests[0][0])[:1000]}")
            problem = problem._replace(tests=generator.sample(problem.tests, grader.max_tests))
        submissions.append(Submission(program(response, grader.block), problem))
    return Noted(grader.grade_all(submissions))


def _grader_and_columns(arguments: Mapping[str, Any]) -> tuple[Grader, dict[str, Sequence[object]]]:
    """Split a reward's arguments into a grader, whose sandbox is checked, and the columns that the data has."""
    settings = {field.name for field in dataclasses.fields(Grader)}
    grader = Grader(**{name: value for name, value in arguments.items() if name in settings})
    box.check(grader.limits)
    return grader, {name: value for name, value in arguments.items() if name not in settings and value is not None}


def _problems(read_problem: ProblemReader, columns: Mapping[str, Sequence[object]]) -> Iterator[Problem]:
    """Yield each row's problem. A row is repeated for each response in its group, but is parsed only once."""
    previous_row = None
    problem = Problem([])
    for row in zip(*columns.values(), strict=True):
        if row != previous_row:
            problem = read_problem(dict(zip(columns, row, strict=True)))
        previous_row = row
        yield problem


def _check_data(reward: Part, read_problem: ProblemReader, columns_read: str, arguments: Mapping[str, object]) -> None:
    """Raise `ConfigError` unless the data has tests, all of which compile, and the sandbox can start."""
    spec = spec_of(reward)
    with_defaults = {
        name: arguments.get(name, default) for name, default in spec.defaults.items() if name not in _RUN_ARGUMENTS
    }
    _, columns = _grader_and_columns(with_defaults)
    has_tests = False
    for problem in _problems(read_problem, columns):
        check_syntax(problem)
        has_tests |= bool(problem.tests)
    if not has_tests:
        raise ConfigError(
            f"{spec.name} finds no tests in the data. It reads {columns_read}. If the tests are in another column, "
            "rename that column with data.rename."
        )
