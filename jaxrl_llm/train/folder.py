"""The run folder: its config, its logs, and who may write to it."""

import contextlib
import fcntl
import io
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from jaxrl_llm.errors import ConfigError, summary

FORMAT = 1  # of the folder and its checkpoints; docs/runs.md describes it
LOGS = ("metrics.jsonl", "samples.jsonl")
_OURS = ("config.yaml", *LOGS, "checkpoints", "tokenizer", "model")


def check_format(version: Any, run: Path) -> None:
    if version != FORMAT:
        raise ConfigError(f"{run} has format {version}, and this version reads format {FORMAT}. Upgrade jaxrl-llm.")


def saved_config(run: Path) -> dict[str, Any] | None:
    """The config that a run wrote there, or None if it is no run folder."""
    try:
        config = yaml.safe_load((run / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    if not isinstance(config, dict) or not isinstance(config.get("record"), dict):
        return None
    check_format(config["record"].get("format"), run)
    return config


def saved_steps(run: Path) -> list[int]:
    """Steps with a committed checkpoint. One that is being written has another name."""
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdecimal())


def is_used(run: Path) -> bool:
    """Whether it holds any training. A run that failed in its first step may be corrected and started again."""
    log = run / LOGS[0]
    with log.open("rb") if log.is_file() else io.BytesIO() as lines:
        logged = any(not line.startswith(b'{"step": 0,') for line in lines)
    return logged or bool(saved_steps(run)) or (run / "model").exists()


@contextlib.contextmanager
def claim(run: Path) -> Iterator[None]:
    """Create the folder and hold it against other runs. The lock goes with the process, however that ends."""
    if saved_config(run) is None and (foreign := [name for name in _OURS if (run / name).exists()]):
        raise ConfigError(f"output {run} holds a {foreign[0]} that is not a run's. Choose another output folder.")
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = (run / ".lock").open("w")
    except OSError as error:
        raise ConfigError(f"output {run} cannot be written ({summary(error)}). Choose another folder.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is using {run}. Wait for it, or choose another output folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        for draft in run.glob(".model.*"):  # from an export that was killed
            shutil.rmtree(draft, ignore_errors=True)
        yield


def write_config(run: Path, config: dict[str, Any]) -> None:
    draft = run / ".config.yaml"
    draft.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
    draft.replace(run / "config.yaml")


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(_finite(record), default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))


def append(path: Path, records: list[dict[str, Any]]) -> None:
    """Add lines, and make sure that they are on disk before a checkpoint can be."""
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json_line(record) + "\n" for record in records)
        file.flush()
        os.fsync(file.fileno())


def rewind(run: Path, step: int) -> list[dict[str, Any]]:
    """Cut the logs back to `step`, since later steps will run again. Returns the metrics that are left."""
    for name in LOGS:
        with (run / name).open("a+b") as file:
            file.seek(0)
            size = 0
            for line in file:
                if not line.endswith(b"\n") or (line.strip() and _parse(line, run / name)["step"] > step):
                    break
                size += len(line)
            file.truncate(size)
    lines = (run / LOGS[0]).read_bytes().splitlines()
    records = [json.loads(line) for line in lines if line.strip()]
    return [{name: math.nan if value is None else value for name, value in record.items()} for record in records]


def _parse(line: bytes, path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
            return record
    raise ConfigError(f"{path} holds a line that is not a step's: {line[:60]!r}. Remove it, then resume.")


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
