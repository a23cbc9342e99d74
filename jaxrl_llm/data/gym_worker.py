"""This script runs reasoning-gym's generators, checkers and curricula inside a worker process of `gym.workers`.

The pool calls the public functions by name. reasoning-gym is imported inside functions, so that this file can be
imported without the `gym` extra.
"""

import ast
import dataclasses
import functools
import inspect
import math
import random
import signal
import types
from collections.abc import Iterator
from typing import Any, TypedDict

_REFUSED = {
    "codeio": "making its questions runs programs outside the sandbox",
    "composite": "it only passes answers on to other tasks, which data.train can list",
    "game_of_life_halting": "its checker accepts any answer",
}


class TaskInfo(TypedDict):
    """The names of a task's settings, and the reason why the task is refused, which is empty if it is allowed."""

    settings: list[str]
    refusal: str


def catalogue() -> dict[str, TaskInfo]:
    """Return every task of the installed reasoning-gym, by name."""
    return {
        name: {"settings": [field.name for field in dataclasses.fields(config)], "refusal": _refusal(name)}
        for name, (_, config) in _factory().DATASETS.items()
    }


def generate(
    name: str, settings: dict[str, object], seed: int, size: int
) -> tuple[list[tuple[str, object, str]] | None, str]:
    """Return a task's problems and an empty string, or None and an error message."""
    random.seed(seed)  # The task list_functions also draws from the global generator.
    try:
        entries = map(_as_literal, _factory().create_dataset(name, seed=seed, size=size, **settings))
        return [(entry["question"], entry["answer"], repr((name, settings, entry))) for entry in entries], ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def score(task: str, answer: str) -> tuple[float | None, str]:
    """Return an answer's score and an empty string, or None and an error message.

    If the checker fails on this answer but works on the reference answer, the score is None and the message is empty.
    """
    try:
        name, settings, entry = ast.literal_eval(task)
        # Pause the timeout while the task loads, because that time does not depend on the answer.
        seconds_left = signal.setitimer(signal.ITIMER_REAL, 0)[0]
        dataset = _dataset(name, repr(settings))
        signal.setitimer(signal.ITIMER_REAL, seconds_left)
        try:
            result = float(dataset.score_answer(answer, entry))
        except Exception:
            dataset.score_answer(entry["answer"], entry)
            return None, ""
        return result if math.isfinite(result) else None, ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def _factory() -> types.ModuleType:
    from reasoning_gym import factory

    return factory


@functools.cache
def _dataset(name: str, settings: str) -> Any:
    """Return a one-problem dataset of the task, whose `score_answer` method is the task's checker."""
    if refusal := _refusal(name):
        raise ValueError(f"{name} is refused: {refusal}")
    return _factory().create_dataset(name, seed=0, size=1, **ast.literal_eval(settings))


def _as_literal(value: object) -> Any:
    """Return a value whose repr `ast.literal_eval` can read. JSON would turn tuples to lists, which checkers notice."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {_as_literal(key): _as_literal(item) for key, item in value.items()}
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(map(_as_literal, value))
    is_literal = type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value))
    return value if is_literal else str(value)


def _refusal(name: str) -> str:
    """Return why a task may not be used, or an empty string if it may."""
    if name in _REFUSED:
        return _REFUSED[name]
    dataset_class = _factory().DATASETS[name][0]
    evaluators = set(_code_evaluators(dataset_class.score_answer, dataset_class, set()))
    if evaluators:
        return f"its checker uses {min(evaluators)}, which can run a response as code"
    return ""


def _code_evaluators(target: object, owner: type, seen: set[object]) -> Iterator[str]:
    """Yield each use of eval, exec or SymPy (which evaluates strings) in `target` and in the code that it names.

    Inspecting the installed code, instead of listing unsafe tasks, also covers tasks that later versions add.
    """
    target = getattr(target, "__func__", target)
    if inspect.ismodule(target) or inspect.isfunction(target) or inspect.isclass(target):
        package = (target.__name__ if inspect.ismodule(target) else target.__module__).partition(".")[0]
        if package == "sympy":
            yield "SymPy"
        if package != "reasoning_gym" or target in seen:
            return
        seen.add(target)
        if inspect.isfunction(target):
            for name in _referenced_names(target.__code__):
                if name in ("eval", "exec", "sympy"):
                    yield name
                for named in (target.__globals__.get(name), getattr(owner, name, None)):
                    yield from _code_evaluators(named, owner, seen)
        else:
            for member in list(vars(target).values()):
                yield from _code_evaluators(member, owner, seen)


def _referenced_names(code: types.CodeType) -> list[str]:
    """Return the global and attribute names that a code object uses, including those in its nested functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _referenced_names(constant)
    return names


def settings(name: str, level: int) -> dict[str, object] | None:
    """Return a task's settings at a curriculum `level`, capped at its last level, or None if it has no curriculum."""
    from reasoning_gym import factory
    from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode

    if not factory.has_curriculum(name):
        return None
    curriculum = factory.create_curriculum(name)
    curriculum.set_global_level(level)
    config = curriculum.generate_configuration(context=DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND))
    fields = []
    for attribute in curriculum.attributes.values():
        fields += [value for key, value in vars(attribute).items() if key.endswith("field_name")]
    return {field: getattr(config, field) for field in fields}
