"""Reading, checking and writing `stage.json`, which records a stage's settings, its inputs and whether it finished.

A recipe consults the record before each stage, to skip finished work and to refuse to build on stale work.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxrl_llm.config.code_digests import code_digests
from jaxrl_llm.config.data_config import is_mix
from jaxrl_llm.config.judge_config import describe_judge
from jaxrl_llm.config.names import describe
from jaxrl_llm.config.resume import MAY_CHANGE
from jaxrl_llm.config.values import Setting
from jaxrl_llm.data.limits import check_row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.hf_config import read_json
from jaxrl_llm.models.model import Model
from jaxrl_llm.redaction import HIDDEN, hidden_notice, redacted
from jaxrl_llm.runs.folder import is_used
from jaxrl_llm.runs.recovery import edited, warn_of_other_values
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import publish
from jaxrl_llm.storage.checksums import checksums

FORMAT = 1  # The version of a stage's record, chunks and rows, which docs/how-to/recipes.md describes.
RECORD_FILE = "stage.json"
CHUNKS_FOLDER = "parts"

_DURATION_KEYS = ("steps", "epochs")  # These may change only until the stage has finished.
_CHANGEABLE_KEYS = tuple(key for key in (*MAY_CHANGE, "distributed") if key not in _DURATION_KEYS)
_CONNECTION_KEYS = ("concurrency", "retries", "timeout", "api_key_env")  # An endpoint's replies do not depend on these.
_MAX_LIST_LENGTH = 64  # A longer list is recorded as a digest.
_MAX_SOURCE_DEPTH = 4  # The deepest source is `data.eval.NAME.0.name`.
_REDO = "remove that folder and the folders of the stages that read it"


class StageRecord:
    """The record of one stage, both as it is saved and as the current config would write it.

    A stamp is a random ID that a stage gets when it finishes, so a stage that is redone gets a different stamp.

    Args:
        folder: The stage's folder.
        settings: The stage's merged config.
        made: The path of each earlier stage's result, by the stage's name.
        stamps: The stamp of each earlier stage, by the stage's name.
    """

    def __init__(
        self, folder: Path, settings: Mapping[str, object], made: Mapping[str, str], stamps: Mapping[str, str | None]
    ) -> None:
        self.folder = folder
        self._stamps = stamps
        self._stage_by_path = {path: name for name, path in made.items()}
        self.inputs: dict[str, str | None] = {}  # The stamps of the stages that this one reads. `_recorded` fills it.
        self.settings = redacted(json.loads(json.dumps(self._recorded(settings), default=str)))
        paths = _local_paths(settings.get("data"))
        self.data = {str(path): _digest(path) for path in paths if str(path) not in self._stage_by_path}
        self.code = code_digests(settings)

        record = folder / RECORD_FILE
        self.saved = read_json(record) if record.exists() else {}
        if self.saved and self.saved.get("format") != FORMAT:
            raise ConfigError(
                f"{record} has format {self.saved.get('format')}, and this version reads format {FORMAT}. Upgrade "
                "jaxrl-llm, or choose another output folder."
            )
        if len(set(hosts.gather(self.stamp))) > 1:
            raise ConfigError(f"Only some processes see {folder}. Set output to a folder that every host mounts.")

    @property
    def stamp(self) -> str | None:
        """Return the stage's stamp, or None if the stage has not finished."""
        return self.saved.get("finished")

    def check(self, free: tuple[str, ...] = ()) -> None:
        """Raise ConfigError if the saved work was done with other settings, inputs, data or code.

        The keys in `free` may differ. A stage that has saved no work yet may be changed in any way.
        """
        if not self._has_saved_work():
            return
        history = f"{self.folder} was {'finished' if self.stamp else 'begun'}"
        free = (*_CHANGEABLE_KEYS, *free)
        if not self.stamp:
            free += _DURATION_KEYS
        changes = "\n  ".join(_differences(redacted(self.saved.get("settings")), self.settings, "", free))
        if changes:
            raise ConfigError(
                f"{history} with other settings:\n  {changes}\nRestore those settings, choose another output folder, "
                f"or {_REDO}."
            )
        for name, stamp in self.saved.get("inputs", {}).items():
            if self.inputs.get(name) != stamp:
                raise ConfigError(
                    f"{history} from the result of stage {name}, which has since been removed or redone. Restore the "
                    f"old folder of {name}, or remove {self.folder} and the folders of the stages that read it."
                )
        for path, digest in self.saved.get("data", {}).items():
            if self.data.get(path, digest) != digest:
                raise ConfigError(f"{history} on {path}, which has changed since. Restore the data, or {_REDO}.")
        if self.stamp:
            self._check_code()
            notice = hidden_notice(self.settings)
            if notice:
                hosts.warn("In %s: %s", self.folder, notice)

    def save(self, finished: bool) -> None:
        """Write the record. A finished stage gets a new stamp, and its chunks are deleted."""
        stamp = hosts.broadcast(uuid.uuid4().hex) if finished else None
        if not self.saved:
            # Without a record, nothing says which settings produced the chunks that are in the folder.
            hosts.lead(self._delete_chunks)
        self.saved = {
            "format": FORMAT,
            "settings": self.settings,
            "inputs": self.inputs,
            "finished": stamp,
            "data": self.data,
            "code": self.code,
        }
        hosts.lead(lambda: write_atomically(self.folder / RECORD_FILE, json.dumps(self.saved, indent=2) + "\n"))
        if finished:
            hosts.lead(self._delete_chunks)

    def _has_saved_work(self) -> bool:
        if not self.saved:
            return False
        return bool(self.stamp or is_used(self.folder) or any(self.folder.glob(f"{CHUNKS_FOLDER}/*.jsonl")))

    def _check_code(self) -> None:
        """Raise ConfigError if the user's code was edited after the stage finished."""
        saved_code = self.saved.get("code", {})
        names = edited(saved_code, self.code)
        if names:
            raise ConfigError(
                f"{self.folder} was finished before the code of {names[0]} was edited or given other arguments, so "
                f"the current code might give a different result. Undo the edit, or {_REDO}."
            )
        warn_of_other_values(saved_code, self.code, f"{self.folder} was finished")

    def _delete_chunks(self) -> None:
        shutil.rmtree(self.folder / CHUNKS_FOLDER, ignore_errors=True)

    def _recorded(self, value: Setting, key: str = "") -> object:
        """Return a setting in the form that the record holds, and note any earlier stage that it names in `inputs`.

        An earlier stage's result is recorded by that stage's name, so that the output folder can be moved.
        """
        if isinstance(value, str) and value in self._stage_by_path:
            stage = self._stage_by_path[value]
            self.inputs[stage] = self._stamps[stage]
            return f"<{stage}>"
        if isinstance(value, Model | Run):
            return "<model in memory>"
        if key in ("judge", "writer"):
            value = _recorded_judge(value)
        if type(value) is dict:
            return {str(name): self._recorded(item, name) for name, item in value.items()}
        if type(value) not in (list, tuple):
            return describe(value)
        for number, item in enumerate(value, 1):
            check_row(item, f"{key or 'A list'}, item {number}")
        items = [self._recorded(item) for item in value]
        if len(items) <= _MAX_LIST_LENGTH:
            return items
        return f"<{len(items)} items, {_short_hash(json.dumps(items, default=str))}>"


def write_atomically(path: Path, text: str) -> None:
    """Write a text file so that it appears either whole or not at all."""
    publish(path.parent, [lambda draft: (draft / path.name).write_text(text, "utf-8")])


def _local_paths(data: Setting, depth: int = 0) -> Iterator[Path]:
    """Yield the local files and folders that a stage's `data` names."""
    if isinstance(data, str | os.PathLike):
        if os.fspath(data) and os.path.exists(os.path.expanduser(data)):
            yield Path(data)
    elif type(data) is dict and depth < _MAX_SOURCE_DEPTH:
        if depth == 0:
            keys = ["train", "eval", "pretraining", "template"]
        elif "name" in data:  # The mapping is one source with its settings.
            keys = ["name"]
        else:  # The mapping holds several named sources.
            keys = list(data)
        for key in keys:
            yield from _local_paths(data.get(key), depth + 1)
    elif isinstance(data, list | tuple) and is_mix(data):
        for source in data:
            yield from _local_paths(source, depth + 1)


def _digest(path: Path) -> str:
    """Return a digest of a file, or of the files under a folder that are not hidden. Every host must call this."""

    def compute() -> str:
        location = path.expanduser()
        sums = checksums(location) if location.is_dir() else checksums(location.parent, [location.name])
        visible = [(name, checksum) for name, checksum in sums.items() if location.is_file() or "/." not in f"/{name}"]
        return _short_hash(repr(visible))

    return str(hosts.broadcast(hosts.lead(compute)))


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _recorded_judge(value: object) -> object:
    """Return a judge's settings without its API key, its connection settings and the settings left at their defaults.

    Defaults are left out so that a setting which a later version adds does not change the record.
    """
    settings = describe_judge(value)
    if not isinstance(settings, dict):
        return settings
    is_endpoint = "name" not in settings
    identity = {key: settings[key] for key in (("url", "model") if is_endpoint else ("name",))}
    ignored = _CONNECTION_KEYS if is_endpoint else ()
    defaults = _as_dict(describe_judge(identity)).items()
    return identity | {
        key: item for key, item in settings.items() if key not in ignored and (key, item) not in defaults
    }


def _as_dict(value: object) -> dict[Setting, object]:
    """Return `value` if it is a dict, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}


def _differences(old: object, new: object, key: str, free: tuple[str, ...]) -> Iterator[str]:
    """Yield a line for each setting under the dotted `key` that differs, except for secrets and the keys in `free`."""
    if key in free or old == new or HIDDEN in (old, new):
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if all(value is None or isinstance(value, dict) for value in (old, new)):
        old_items = _as_dict(old)
        new_items = _as_dict(new)
        for name in new_items | old_items:
            yield from _differences(old_items.get(name), new_items.get(name), f"{key}.{name}".lstrip("."), free)
    else:
        yield f"{key}: was {old!r}, now {new!r}"
