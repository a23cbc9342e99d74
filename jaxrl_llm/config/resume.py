"""Whether a config may continue the run that a folder holds."""

import datetime
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.data.examples import Example, digest
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.train.folder import FORMAT, saved_steps
from jaxrl_llm.train.job import Settings

MAY_CHANGE = ("steps", "mesh", "microbatch_tokens", "checkpoint", "eval", "log", "callbacks", "output")
_PACKAGES = ("jaxrl-llm", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "datasets", "grain", "numpy")


class Outset(NamedTuple):
    """What was fixed when a run first started, and holds for every resume."""

    horizon: int  # the updates that a schedule spans
    started: datetime.datetime  # what a chat template takes for the present

    @classmethod
    def of(cls, settings: Settings, saved: dict[str, Any] | None = None) -> "Outset":
        if saved:
            return cls(saved["record"]["horizon"], saved["record"]["started"])
        return cls(settings.steps * settings.passes * settings.minibatches, datetime.datetime.now())


def record(outset: Outset, examples: list[Example]) -> dict[str, Any]:
    """What config.yaml holds beside the settings."""
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    return {"format": FORMAT, **outset._asdict(), "data": digest(examples), "versions": versions}


def check_resume(run: Path, saved: dict[str, Any], config: dict[str, Any]) -> None:
    def fixed(keys: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if key not in (*MAY_CHANGE, "record")}

    changes = list(_differences(fixed(saved), fixed(config), ""))
    if not changes and saved["record"]["data"] != config["record"]["data"]:
        changes = ["data.train: its rows, or their tokens, are not the same"]
    if changes:
        raise ConfigError(
            f"{run} holds a run with other settings:\n  " + "\n  ".join(changes) + "\nSet them back to resume it, "
            f"or choose another output folder. These may change: {', '.join(MAY_CHANGE)}."
        )
    if not saved_steps(run) and (run / "model").exists():
        raise ConfigError(
            f"{run} holds a finished model but no checkpoint, so it cannot be resumed. Choose another output folder; "
            f"to train on from there, set model to {run / 'model'}."
        )
    if (reached := max(saved_steps(run), default=0)) > config["steps"]:
        raise ConfigError(
            f"steps is {config['steps']}, but {run} has reached step {reached}. Set steps to that or more."
        )


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key}: was {old!r}, now {new!r}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # such as a checkout that is only on the path
        return None
