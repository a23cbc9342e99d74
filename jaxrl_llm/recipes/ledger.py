"""What each stage's folder says of it in `stage.json`: its settings, what it was made from, and whether it is done."""

import functools
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl_llm.config.code_digests import code_digests
from jaxrl_llm.config.data_config import is_mix
from jaxrl_llm.config.judge_config import describe_judge
from jaxrl_llm.config.names import describe
from jaxrl_llm.config.resume import MAY_CHANGE
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import read_json
from jaxrl_llm.models.model import Model
from jaxrl_llm.redaction import HIDDEN, hidden_notice, redacted
from jaxrl_llm.runs.folder import is_used
from jaxrl_llm.runs.recovery import edited, warn_of_other_values
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import publish
from jaxrl_llm.storage.checksums import checksums

FORMAT = 1  # of a stage's record, parts and rows; docs/how-to/recipes.md describes it
RECORD, PARTS = "stage.json", "parts"
_LENGTH = ("steps", "epochs")
_FREE = tuple(key for key in (*MAY_CHANGE, "distributed") if key not in _LENGTH)
_PATIENCE = ("concurrency", "retries", "timeout", "api_key_env")  # of an endpoint
_LONGEST_LIST = 64
_DEEPEST_SOURCE = 4  # as in data.eval.NAME.0.name


class Entry:
    """One stage's record. `made` has what the earlier stages made, and `stamps` tells each making from any other."""

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], made: Mapping[str, str], stamps: Mapping[str, str | None]
    ) -> None:
        self.folder, self.stamps, self.inputs = folder, stamps, dict[str, str | None]()
        self.sources = {path: name for name, path in made.items()}
        self.settings = redacted(json.loads(json.dumps(self._plain(settings), default=str)))
        self.data = {str(path): _digest(path) for path in _paths(settings.get("data")) if str(path) not in self.sources}
        self.code = code_digests(settings)
        self.saved = read_json(folder / RECORD) if (folder / RECORD).exists() else {}
        if self.saved and (found := self.saved.get("format")) != FORMAT:
            raise ConfigError(
                f"{folder / RECORD} has format {found}, and this version reads format {FORMAT}. Upgrade jaxrl-llm, or "
                "choose another output folder."
            )
        if len(set(hosts.gather(self.stamp))) > 1:
            raise ConfigError(f"Only some processes see {folder}. Set output to a folder that every host mounts.")

    @property
    def stamp(self) -> str | None:
        """Only a finished stage has one."""
        return self.saved.get("finished")

    def check(self, free: tuple[str, ...] = ()) -> None:
        """Refuse to build on work that these settings would not have done. One that has done none may be corrected."""
        if not self.saved or not (self.stamp or is_used(self.folder) or any(self.folder.glob(f"{PARTS}/*.jsonl"))):
            return
        free = (*_FREE, *free, *(() if self.stamp else _LENGTH))
        state, again = "finished" if self.stamp else "begun", "remove it and the folders of the stages that read it"
        if changes := list(_differences(redacted(self.saved.get("settings")), self.settings, "", free)):
            raise ConfigError(
                f"{self.folder} was {state} with other settings:\n  " + "\n  ".join(changes) + "\nSet them back, "
                f"choose another output folder, or {again}."
            )
        if stale := [name for name, stamp in self.saved.get("inputs", {}).items() if self.inputs.get(name) != stamp]:
            raise ConfigError(
                f"{self.folder} was {state} from a {stale[0]} that has since been removed or redone. Put that back, "
                f"or {again}."
            )
        if changed := [path for path, old in self.saved.get("data", {}).items() if self.data.get(path, old) != old]:
            raise ConfigError(
                f"{self.folder} was {state} on {changed[0]}, which has changed since. Put that back, or {again}."
            )
        if self.stamp and (names := edited(self.saved.get("code", {}), self.code)):
            raise ConfigError(
                f"{self.folder} was finished before the code of {names[0]} was edited or given other arguments, so "
                f"its result is not this code's. Undo the edit, or {again}."
            )
        if self.stamp:
            warn_of_other_values(self.saved.get("code", {}), self.code, f"{self.folder} was finished")
            if notice := hidden_notice(self.settings):
                hosts.warn("In %s: %s", self.folder, notice)

    def save(self, finished: bool) -> None:
        stamp = hosts.broadcast(uuid.uuid4().hex) if finished else None
        drop_parts = functools.partial(shutil.rmtree, self.folder / PARTS, ignore_errors=True)
        if not self.saved:  # nothing says with what settings they were made
            hosts.lead(drop_parts)
        self.saved = {"format": FORMAT, "settings": self.settings, "inputs": self.inputs, "finished": stamp}
        self.saved |= {"data": self.data, "code": self.code}
        hosts.lead(lambda: put(self.folder / RECORD, json.dumps(self.saved, indent=2) + "\n"))
        if finished:
            hosts.lead(drop_parts)

    def _plain(self, value: Any, key: str = "") -> Any:
        """An earlier stage's file appears by that stage's name, so that the output folder can be moved."""
        if isinstance(value, str) and value in self.sources:
            name = self.sources[value]
            self.inputs[name] = self.stamps[name]
            return f"<{name}>"
        if isinstance(value, Model | Run):
            return "<model in memory>"
        if key in ("judge", "writer"):
            value = _judge(value)
        if type(value) is dict:
            return {str(name): self._plain(item, name) for name, item in value.items()}
        if type(value) not in (list, tuple):
            return describe(value)
        for number, item in enumerate(value, 1):
            check_row(item, f"{key or 'A list'}, item {number}")
        items = list(map(self._plain, value))
        if len(items) <= _LONGEST_LIST:
            return items
        return f"<{len(items)} items, {hashlib.sha256(json.dumps(items, default=str).encode()).hexdigest()[:16]}>"


def put(path: Path, text: str) -> None:
    """The file appears whole, or not at all."""
    publish(path.parent, [lambda draft: (draft / path.name).write_text(text, "utf-8")])


def _paths(data: Any, depth: int = 0) -> Iterator[Path]:
    """Yield the local files and folders that a stage's `data` names."""
    if isinstance(data, str | os.PathLike):
        if os.fspath(data) and os.path.exists(os.path.expanduser(data)):
            yield Path(data)
    elif type(data) is dict and depth < _DEEPEST_SOURCE:
        keys = ("train", "eval", "pretraining", "template") if not depth else ["name"] if "name" in data else data
        for key in keys:
            yield from _paths(data.get(key), depth + 1)
    elif isinstance(data, list | tuple) and is_mix(data):
        for source in data:
            yield from _paths(source, depth + 1)


def _digest(path: Path) -> str:
    """Return a digest of a file, or of the visible files under a folder. Every host calls it."""

    def compute() -> str:
        place = path.expanduser()
        found = checksums(place) if place.is_dir() else checksums(place.parent, [place.name])
        visible = [(name, each) for name, each in found.items() if place.is_file() or "/." not in f"/{name}"]
        return hashlib.sha256(repr(visible).encode()).hexdigest()[:16]

    return str(hosts.broadcast(hosts.lead(compute)))


def _judge(value: Any) -> Any:
    """Without an API key, and without defaults, so that a setting which a later version adds changes no record."""
    if not isinstance(described := describe_judge(value), dict):
        return described
    named, free = (("name",), ()) if "name" in described else (("url", "model"), _PATIENCE)
    identity = {key: described[key] for key in named}
    defaults = _keys(describe_judge(identity)).items()
    return identity | {key: x for key, x in described.items() if key not in free and (key, x) not in defaults}


def _keys(value: Any) -> Any:
    return value if isinstance(value, dict) else {}


def _differences(old: Any, new: Any, key: str, free: tuple[str, ...]) -> Iterator[str]:
    if key in free or old == new or HIDDEN in (old, new):
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if all(value is None or isinstance(value, dict) for value in (old, new)):
        for name in _keys(new) | _keys(old):
            yield from _differences(_keys(old).get(name), _keys(new).get(name), f"{key}.{name}".lstrip("."), free)
    else:
        yield f"{key}: was {old!r}, now {new!r}"
