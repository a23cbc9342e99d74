"""What a recipe's script is given: a stage trains a model or writes rows, in a folder of its own."""

import contextlib
import gc
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import Outset
from jaxrl_llm.config.schema import parse
from jaxrl_llm.config.values import convert
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, Error, printable
from jaxrl_llm.parts import Part
from jaxrl_llm.recipes import toy
from jaxrl_llm.recipes.ledger import Entry, put
from jaxrl_llm.recipes.rows import WEIGHTS, Section, listed, merged, pooled, spelled_out
from jaxrl_llm.recipes.writing import ROWS, Writing, lines, writing_keys
from jaxrl_llm.runtime import hosts

_UNKNOWN_STEPS = 10**6  # stands in for the epochs of rows that are not written yet


class Recipe:
    """What `run` gives a script. It runs the stages that the script asks for, and skips those that are finished.

    With `scratch` it only checks them. Each then leaves a stand-in there for later ones to be checked against: a
    model's config and tokenizer, or a sample of its rows.
    """

    def __init__(self, output: Path, shared: Section, scratch: Path | None = None) -> None:
        self._output, self._scratch, model = output, scratch, shared["model"]
        self._start = {key: value for key, value in model.items() if key in WEIGHTS}
        self._shared = shared | {"model": {key: value for key, value in model.items() if key not in WEIGHTS}}
        self._quiet = parse(shared).log.quiet
        self._stamps: dict[str, str | None] = {}
        self.made: dict[str, str] = {}  # by stage

    def train(
        self,
        name: str,
        section: Section,
        *,
        model: Any = None,
        data: Sequence[str] | str = (),
        reward: Any = (),
        **defaults: Any,
    ) -> str:
        """Train as `jr.train` does, and return the model's folder.

        Args:
            name: Of the stage and its folder.
            section: The user's keys: those of `jr.train`, and `epochs` in place of `steps`.
            model: The weights to start from. By default the config's `model`.
            data: Files of earlier stages, to pool with the section's.
            reward: Entries to list after the section's.
            defaults: Other keys, which the section may change.
        """
        keys = self._keys(name, self._shared, defaults, section, model, data := listed(data))
        keys["reward"] = [*listed(keys.get("reward")), *listed(reward)]

        def act(folder: Path) -> None:
            job = {key: value for key, value in keys.items() if key != "epochs" and (key, value) != ("steps", None)}
            config = parse(job := job | {"output": str(folder)})
            if not config.checkpoint.export:
                raise ConfigError("checkpoint.export is false, but a stage hands over its export. Leave it out.")
            if (epochs := convert(keys.get("epochs"), float | None, "epochs")) is not None:
                if section.get("steps") is not None or not 0 < epochs < math.inf:
                    raise ConfigError(f"epochs is {epochs:g}. Set it above 0 and leave steps out, or set it to null.")
                rows = sum(1 for each in config.data.sets(config.data.train, "data.train", "train") for _ in each.rows)
                guessed = self._scratch and any(Path(file).is_relative_to(self._scratch) for file in data)
                job["steps"] = _UNKNOWN_STEPS if guessed else max(math.ceil(epochs * rows / config.batch_size), 1)
            if not self._scratch:
                jr.train(**job)
                return
            outset = Outset.of(config := parse(job))
            hosts.agreed(lambda: build_job(config, outset))[0].task.model.files.save(folder / "model")

        return self._stage(name, keys, "model", act)

    def write(
        self,
        name: str,
        section: Section,
        make: Part,
        *,
        model: Any = None,
        data: Sequence[str] | str = (),
        like: Row | None = None,
        group_size: int = 1,
        unique: bool = False,
        may_be_empty: bool = False,
        **defaults: Any,
    ) -> str:
        """Make rows from the section's prompts, and return their file.

        Args:
            name: Of the stage and its folder.
            section: The user's keys, with the keyword-only settings of `make`.
            make: Yields the rows for a chunk of prompts. docs/how-to/recipes.md lists what it may take.
            model: What samples, and what `policy` means. By default the config's `model`.
            data: Files of earlier stages, to pool with the section's.
            like: A row of the kind that it yields, to check later stages with. Without, the check runs `make` too.
            group_size: The fewest responses to a prompt that it needs, and the default.
            unique: Whether to keep only the first row with each prompt.
            may_be_empty: Whether the recipe can go on if there are no rows.
            defaults: Other keys, which the section may change.
        """
        with self._naming(name):
            shared = writing_keys(make, self._shared, defaults | section)
        keys = self._keys(name, shared, defaults, section, model, listed(data))

        def act(folder: Path) -> None:
            writing = Writing(name, make, keys, group_size)
            if self._scratch:
                put(folder / ROWS, lines([like] if like else writing.rows(writing.examples, 0)))
            else:
                writing.write(folder, unique, may_be_empty, self._say)

        return self._stage(name, keys, ROWS, act, free=("batch_size",))

    def _keys(
        self, name: str, shared: Section, defaults: Section, section: Section, model: Any, data: Sequence[str]
    ) -> Section:
        own = spelled_out(section)
        if wrong := [f"model.{key}" for key in WEIGHTS if key in own.get("model", ())] or own.keys() & {"output"}:
            raise ConfigError(f"In stage {name}: {min(wrong)} is set, but the recipe decides that. Leave it out.")
        weights = self._start if model is None else spelled_out({"model": model})["model"]
        weights = weights | {"name": self._toy()} if weights.get("name") == toy.NAME else weights
        keys = merged({key: value for key, value in shared.items() if key != "output"}, defaults, own)
        files = [file for file in data if Path(file).stat().st_size]
        return keys | {"model": keys["model"] | weights, "data": pooled(keys.get("data"), files)}

    def _toy(self) -> str:
        keys = {key: value for key, value in self._shared.items() if key in ("mesh", "distributed", "log")}

        def act(folder: Path) -> None:
            if self._scratch:
                toy.write_untrained(folder / "model")
            else:
                hosts.lead(lambda: toy.write_untrained(folder / "untrained"))
                jr.train(model=folder / "untrained", output=folder, **toy.pretraining() | keys)

        return self.made.get(toy.NAME) or self._stage(toy.NAME, {}, "model", act)

    def _stage(
        self, name: str, keys: Section, product: str, act: Callable[[Path], None], free: tuple[str, ...] = ()
    ) -> str:
        if name in self.made or not re.fullmatch(r"\w[\w-]*", name):
            raise ConfigError(f"A stage is called {name!r}. Give each a name of its own, in letters, digits, _ and -.")
        folder = self._output / name
        with self._naming(name):
            entry = Entry(folder, keys, self.made, self._stamps)
            entry.check(free)
            if entry.stamp:
                if not (folder / product).exists():
                    raise ConfigError(f"{folder / product} is gone. Put it back, or remove {folder} to redo the stage.")
                self._say(f"Stage {name} was finished before: {folder / product}")
            elif self._scratch:
                act(folder := self._scratch / name)
            else:
                self._say(f"Stage {name}")
                entry.save(finished=False)
                act(folder)
                entry.save(finished=True)
                gc.collect()  # the next stage needs the devices' memory
        self._stamps[name], self.made[name] = entry.stamp, str(folder / product)
        return self.made[name]

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            message = str(error).replace(str(self._scratch or self._output), str(self._output))
            raise type(error)(f"In stage {name}: {message}") from error

    def _say(self, text: str) -> None:
        if not (self._scratch or self._quiet) and hosts.is_first():
            with contextlib.suppress(OSError):  # a closed pipe must cost no work
                print(printable(text), flush=True)
