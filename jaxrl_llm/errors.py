"""The errors that users can act on, and helpers that word their messages.

The command line prints these errors without a traceback.
"""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from jaxrl_llm.redaction import scrubbed

__all__ = ["ConfigError", "Error", "RewardError", "TrainingError"]

_MAX_LISTED = 30  # The most options that a suggestion lists.


class Error(Exception):
    """The base class of every error whose message gives a cause and a fix. Known secrets are hidden in the message."""

    def __str__(self) -> str:
        return scrubbed(super().__str__())


class ConfigError(Error, ValueError):
    """A setting, file, model or dataset cannot be used."""


class RewardError(Error, RuntimeError):
    """A reward function raised, or returned something other than one number per completion."""


class TrainingError(Error, RuntimeError):
    """A run cannot go on."""


def suggest(word: object, options: Iterable[object]) -> str:
    """Return a sentence that offers the option nearest to `word`, or that lists the options if none is near."""
    names = {str(option).lower(): str(option) for option in options}
    typed = str(word).lower()
    near = difflib.get_close_matches(typed, names, n=8)
    if near:
        anagrams = (name for name in near if sorted(name) == sorted(typed))  # Swapped letters are the likeliest typo.
        return f"Did you mean {names[next(anagrams, near[0])]!r}?"
    if not names:
        return ""
    listed = sorted(names.values())
    if len(listed) > _MAX_LISTED:
        listed = [*listed[:_MAX_LISTED], "..."]
    return f"Choose from: {', '.join(listed)}."


def missing_path(what: str, path: str | Path) -> ConfigError:
    """Return the error for a path that does not exist. It suggests a similar path that does exist."""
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


def at_least(settings: object, **minimums: float) -> None:
    """Raise `ConfigError` if a named attribute of `settings` is below its minimum. None is allowed."""
    for name, minimum in minimums.items():
        value = getattr(settings, name)
        if value is not None and value < minimum:
            raise ConfigError(f"{name} is {value}. It must be {minimum} or more.")


def whole_numbers(minimum: int, prefix: str = "", /, **numbers: object) -> None:
    """Raise `ConfigError` unless each number is an int of at least `minimum`. `prefix` starts the message."""
    for name, number in numbers.items():
        if not isinstance(number, int) or number < minimum:
            raise ConfigError(f"{prefix}{name} is {number!r}. It must be a whole number, {minimum} or more.")


def summary(error: BaseException) -> str:
    """Return another library's exception as one line, with known secrets hidden."""
    lines = scrubbed(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def printable(text: str) -> str:
    r"""Return text that is safe to print on a terminal. Control characters are escaped, except newlines and tabs.

    >>> print(printable("red\x1b[31m"))
    red\x1b[31m
    """
    unsafe = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: match[0].encode("unicode_escape").decode(), text)
