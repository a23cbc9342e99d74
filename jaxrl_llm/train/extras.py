"""What a checkpoint holds beside the run's state, for the launch that resumes from it."""

import dataclasses
import json
from typing import Any

from jaxrl_llm import hosts
from jaxrl_llm.storage import Location
from jaxrl_llm.train import commits, folder

EXTRAS = "extras.json"  # Checkpoints of format 1 have none.


@dataclasses.dataclass(frozen=True)
class Unfinished:
    """A step that made its update and then failed. A resume does the rest of it.

    Attributes:
        metrics: The step's line so far.
        samples: Its lines of samples.jsonl.
        kernels: Set if the batch that a lag samples ahead is missing: the kernels' state before the update. The
            checkpoint then also holds the weights that the batch is to be sampled from.
    """

    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    kernels: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Extras:
    """The content of a checkpoint's extras.json.

    Attributes:
        code: A digest of each of the user's functions, as they were when the step ran.
        unfinished: What is left to do of the checkpoint's step.
        unwritten: For each log, the lines that could not be written to it.
        sums: In a bucket, the dtype and checksum that each array had before it was sent.
    """

    code: dict[str, str] = dataclasses.field(default_factory=dict)
    unfinished: Unfinished | None = None
    unwritten: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    sums: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def encode(self) -> bytes:
        content = dataclasses.asdict(self)
        if self.unfinished:  # As the log would have them, which is without secrets.
            content["unfinished"]["samples"] = [json.loads(folder.json_line(line)) for line in self.unfinished.samples]
        return json.dumps(content, default=folder.plain).encode()

    @classmethod
    def read(cls, run: Location, step: int) -> "Extras":
        found = json.loads(folder.read(commits.home(run, step) / EXTRAS) or "{}")
        if found.get("unfinished"):
            found["unfinished"] = Unfinished(**found["unfinished"])
        return cls(**found)

    def edited(self, code: dict[str, str]) -> list[str]:
        """Return the names of the functions whose digest in `code` is not the one that the step ran with."""
        return edited(self.code, code)


def edited(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return the names of the functions whose code or arguments differ."""
    return _differing(old, new, 1)


def warn_of_other_values(old: dict[str, str], new: dict[str, str], when: str) -> None:
    """Name the unedited functions that read other values than `when`. A timestamp and a threshold look alike here."""
    if names := [name for name in _differing(old, new, 2) if name not in edited(old, new)]:
        message = (
            "The code of %s is the same, but a value that it reads is not what it was when %s. That work is kept. If "
            "the value changes what is learned, choose another output folder."
        )
        hosts.warn(message, " and ".join(names), when)


def _differing(old: dict[str, str], new: dict[str, str], part: int) -> list[str]:
    """Compare one part of digests, which read PYTHON:CODE:VALUES. Those of two versions of Python do not compare."""
    pairs = {name: (old[name].split(":"), new[name].split(":")) for name in new if name in old}
    return [name for name, (a, b) in pairs.items() if a[0] == b[0] and len(a) == len(b) and a[part] != b[part]]
