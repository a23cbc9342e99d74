"""reasoning-gym's generators and checkers, in a pool's worker. Each function returns a result and a complaint.

reasoning-gym's curricula, read in a pool's worker.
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
from typing import Any

_REFUSED = {
    "codeio": "making its questions runs programs outside the sandbox",
    "composite": "it only passes answers on to other tasks, which data.train can list",
    "game_of_life_halting": "its checker accepts any answer",
}


def catalogue() -> dict[str, dict[str, Any]]:
    """Each task's settings, and why it is refused, if it is."""
    return {
        name: {"settings": [field.name for field in dataclasses.fields(config)], "refusal": _refusal(name)}
        for name, (_, config) in _factory().DATASETS.items()
    }


def generate(name: str, settings: dict[str, Any], seed: int, size: int) -> tuple[Any, str]:
    random.seed(seed)  # list_functions draws from this too
    try:
        entries = map(_literal, _factory().create_dataset(name, seed=seed, size=size, **settings))
        return [(entry["question"], entry["answer"], repr((name, settings, entry))) for entry in entries], ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def score(task: str, answer: str) -> tuple[float | None, str]:
    """No result and no complaint, if the checker fails on this answer alone."""
    try:
        name, settings, entry = ast.literal_eval(task)
        left = signal.setitimer(signal.ITIMER_REAL, 0)[0]  # loading is not the answer's fault
        dataset = _dataset(name, repr(settings))
        signal.setitimer(signal.ITIMER_REAL, left)
        try:
            result = float(dataset.score_answer(answer, entry))
        except Exception:
            dataset.score_answer(entry["answer"], entry)
            return None, ""
        return result if math.isfinite(result) else None, ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def _factory() -> Any:
    from reasoning_gym import factory  # here, so that tools can import this file without the extra

    return factory


@functools.cache
def _dataset(name: str, settings: str) -> Any:
    if refusal := _refusal(name):
        raise ValueError(f"{name} is refused: {refusal}")
    return _factory().create_dataset(name, seed=0, size=1, **ast.literal_eval(settings))


def _literal(value: Any) -> Any:
    """As Python can read it back. JSON would make lists of tuples, which checkers compare."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if kind := next((kind for kind in (list, tuple, set) if isinstance(value, kind)), None):
        return kind(map(_literal, value))
    plain = type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value))
    return value if plain else str(value)


def _refusal(name: str) -> str:
    if name in _REFUSED:
        return _REFUSED[name]
    kind = _factory().DATASETS[name][0]
    if used := sorted(set(_evaluators(kind.score_answer, kind, set()))):
        return f"its checker uses {used[0]}, which can run a response as code"
    return ""


def _evaluators(thing: Any, owner: type, seen: set[Any]) -> Iterator[str]:
    """Uses of eval, exec and SymPy, which evaluates strings, in a function or class and all that it names.

    Reading the installed code, and not a list of names, also covers the tasks of later versions.
    """
    thing = getattr(thing, "__func__", thing)
    if inspect.ismodule(thing) or inspect.isfunction(thing) or inspect.isclass(thing):
        package = (thing.__name__ if inspect.ismodule(thing) else thing.__module__).partition(".")[0]
        if package == "sympy":
            yield "SymPy"
        if package != "reasoning_gym" or thing in seen:
            return
        seen.add(thing)
        if inspect.isfunction(thing):
            for name in _names(thing.__code__):
                yield from [name] if name in ("eval", "exec", "sympy") else []
                for named in (thing.__globals__.get(name), getattr(owner, name, None)):
                    yield from _evaluators(named, owner, seen)
        else:
            for member in list(vars(thing).values()):
                yield from _evaluators(member, owner, seen)


def _names(code: types.CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each)]
    return [*code.co_names, *inner]


def settings(name: str, level: int) -> dict[str, Any] | None:
    """Those of a task at just that level, or its last if it has fewer. None, if it has no curriculum."""
    from reasoning_gym import factory  # here, so that tools can import this file without the extra
    from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode

    if not factory.has_curriculum(name):
        return None
    curriculum = factory.create_curriculum(name)
    curriculum.set_global_level(level)
    config = curriculum.generate_configuration(context=DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND))
    fields = (
        x for each in curriculum.attributes.values() for key, x in vars(each).items() if key.endswith("field_name")
    )
    return {field: getattr(config, field) for field in fields}
