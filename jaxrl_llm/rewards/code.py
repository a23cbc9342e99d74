"""Rewards for generated Python, which runs in the sandbox. docs/reference/sandbox.md is their reference."""

import dataclasses
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.code_cases import Problem, check_syntax, io_problem, unit_problem
from jaxrl_llm.rewards.code_grading import Grader, Sample
from jaxrl_llm.rewards.code_text import program
from jaxrl_llm.rewards.notes import Noted
from jaxrl_llm.sandbox import box

Column = list[Any] | None
Reader = Callable[[Mapping[str, Any]], Problem]
_SETTINGS = {field.name for field in dataclasses.fields(Grader)}
_SUPPLIED = ("responses", "trainer_state")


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


def _check(reward: Callable[..., Noted], read: Reader, needs: str) -> Callable[..., None]:
    """A check that names all of the reward's columns and settings."""
    whole = inspect.signature(reward)
    signature = whole.replace(parameters=[p for p in whole.parameters.values() if p.name not in _SUPPLIED])

    def check(**given: Any) -> None:
        bound = signature.bind(**given)
        bound.apply_defaults()
        found = False
        for problem in _problems(read, _prepare(bound.arguments)[1]):
            check_syntax(problem)
            found |= bool(problem.tests)
        if not found:
            raise ConfigError(
                f"{reward.__name__} finds no tests in the data. It reads {needs}. data.rename gives a column another "
                "name."
            )

    vars(check).update(__signature__=signature)
    return check


_IO_COLUMNS = "input_output, inputs with outputs, test_cases, verification_info, or public_tests and its like"
vars(unit_tests).update(parallel=True, check=_check(unit_tests, unit_problem, "the column test or test_list"))
vars(io_tests).update(parallel=True, check=_check(io_tests, io_problem, f"the column {_IO_COLUMNS}"))
