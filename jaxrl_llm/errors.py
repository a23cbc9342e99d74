"""Errors that users can act on, and the wording that they share. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from jaxrl_llm.redaction import scrubbed

__all__ = ["ConfigError", "Error", "RewardError", "TrainingError"]


class Error(Exception):
    """The base of every error whose message names a cause and a fix."""

    def __str__(self) -> str:
        return scrubbed(super().__str__())


class ConfigError(Error, ValueError):
    """A setting, file, model or dataset cannot be used."""


class RewardError(Error, RuntimeError):
    """A reward function raised, or returned something other than one number per completion."""


class TrainingError(Error, RuntimeError):
    """A run cannot go on."""


def suggest(word: object, options: Iterable[object]) -> str:
    """A sentence that offers the nearest option, or lists them when none is near."""
    names = {str(option).lower(): str(option) for option in options}
    typed = str(word).lower()
    if near := difflib.get_close_matches(typed, names, n=8):
        swapped = (name for name in near if sorted(name) == sorted(typed))  # the likeliest slip
        return f"Did you mean {names[next(swapped, near[0])]!r}?"
    listed = sorted(names.values())
    return f"Choose from: {', '.join(listed[:30])}{', ...' if listed[30:] else ''}." if listed else ""


def missing_path(what: str, path: str | Path) -> ConfigError:
    """The error for a path that does not exist, with the nearest one that does."""
    if "://" in str(path):
        return ConfigError(f"{what} {str(path)!r} does not exist. Check its name.")
    nearest = Path()
    for part in Path(path).parts:
        if not (nearest / part).exists():
            siblings = [entry.name for entry in nearest.iterdir()] if nearest.is_dir() else []
            near = difflib.get_close_matches(part, siblings, n=1)
            if not near:
                return ConfigError(f"{what} {str(path)!r} does not exist. Paths start from {Path.cwd()}.")
            part = near[0]
        nearest /= part
    return ConfigError(f"{what} {str(path)!r} does not exist. Did you mean {str(nearest)!r}?")


def at_least(settings: object, **floors: float) -> None:
    for name, floor in floors.items():
        if (value := getattr(settings, name)) is not None and value < floor:
            raise ConfigError(f"{name} is {value}. It must be {floor} or more.")


def whole_numbers(floor: int, whose: str = "", /, **numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int) or number < floor:
            raise ConfigError(f"{whose}{name} is {number!r}. It must be a whole number, {floor} or more.")


def summary(error: BaseException) -> str:
    """Another library's exception, in one line."""
    lines = scrubbed(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def printable(text: str) -> str:
    r"""Text that cannot command a terminal: control characters other than line ends and tabs are spelled out.

    >>> print(printable("red\x1b[31m"))
    red\x1b[31m
    """
    hostile = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(hostile, lambda match: match[0].encode("unicode_escape").decode(), text)
