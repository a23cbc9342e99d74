"""A stage that writes rows. It takes its prompts a chunk at a time, and a chunk that is saved is never made again."""

import dataclasses
import functools
import json
import random
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

import jaxrl_llm as jr
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.judge_config import describe_judge, open_judge
from jaxrl_llm.config.resume import Outset
from jaxrl_llm.config.schema import ModelConfig, parse
from jaxrl_llm.config.values import build, checked
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, TrainingError, at_least, suggest
from jaxrl_llm.parts import Part, call, run_check, spec_of
from jaxrl_llm.recipes.asking import Writer, shared_out
from jaxrl_llm.recipes.ledger import PARTS, put
from jaxrl_llm.recipes.rows import Section
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts import independent, unscored
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.runs.folder import json_line
from jaxrl_llm.runtime import hosts
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.storage import publish

ROWS = "rows.jsonl"
_SAMPLED = ("responses", "truncated", "rewards")
_KEYS = {  # that a stage reads, by what its function takes
    "examples": ("model", "data", "seed", "mesh", "distributed", "limit", "chunk"),
    "responses": ("rollout", "batch_size"),
    "truncated": ("rollout", "batch_size"),
    "rewards": ("rollout", "batch_size", "reward", "judge"),
    "writer": ("rollout", "writer"),
    "judge": ("judge",),
    "rater": ("rater",),
    "random": (),
}
_RENDERING = ("chat", "system", "template", "template_args", "step_separator", "max_prompt_tokens")


@dataclasses.dataclass(frozen=True)
class _Extent:
    limit: int | None = None  # prompts
    chunk: int = 1024  # prompts between saves

    def __post_init__(self) -> None:
        at_least(self, limit=1, chunk=1)


def writing_keys(make: Part, shared: Section, section: Section) -> Section:
    """Those of the config's top level that the stage reads. A key of its section that it would not read is refused."""
    read = {key for name in ("examples", *spec_of(make).parameters) for key in _KEYS.get(name, (name,))}
    if unread := [key for key in section if key not in (*read, "output")]:
        raise ConfigError(f"{unread[0]} is not a setting of this stage. {suggest(unread[0], read)}")
    data = {key: value for key, value in (shared.get("data") or {}).items() if key in _RENDERING}
    model = {key: value for key, value in shared["model"].items() if key not in ("lora", "remat")}
    return {key: value for key, value in shared.items() if key in read} | {"data": data, "model": model}


def lines(rows: Iterable[Row]) -> str:
    return "".join(json_line(row) + "\n" for row in rows)


class Writing:
    """The stage, checked. Weights are read when a chunk first needs them."""

    def __init__(self, name: str, make: Part, keys: Section, group: int) -> None:
        keys, self.make, self.takes = dict(keys), make, spec_of(make).parameters
        self.extent = build(_Extent, {key: keys.pop(key) for key in spec_of(_Extent).parameters if key in keys}, "")
        self.settings = checked(make, {key: keys.pop(key) for key in self.takes if key in keys.keys() - _KEYS}, "")
        asked = {key: keys.pop(key, None) for key in ("writer", "judge", "rater") if key in self.takes}
        asked |= {"writer": "policy"} if asked.get("writer", "") is None else {}
        missing = [key for key in spec_of(make).required if key not in (*_KEYS, *self.settings)]
        if missing := missing + [key for key, value in asked.items() if value is None]:
            raise ConfigError(f"{missing[0]} has no default. Set it.")
        run_check(make, self.settings)

        config = self.config = parse(keys)
        self.group, self.samples = config.rollout.group_size or group, bool(self.takes.keys() & _SAMPLED)
        self.rollout, self.seed = independent if "rewards" in self.takes else unscored, f"{config.seed} {name}"
        problems = {
            "data.eval is set, but the stage trains nothing. Leave it out": config.data.eval is not None,
            f"rollout.group_size is {self.group}. It must be {group} or more": self.group < group,
            "rollout.group_size is set, but only the writer writes. Leave it out": self.group > 1 and not self.samples,
            "rollout.temperature is 0 or rollout.top_k is 1, so a group's responses would be the same. Raise it": (
                self.group > 1 and (config.rollout.temperature == 0 or config.rollout.top_k == 1)
            ),
        }
        for problem in filter(problems.get, problems):
            raise ConfigError(f"{problem}.")
        method, outset = jr.methods.reinforce().replace(name=name, rollout=self.rollout), Outset.of(config)
        self.task, examples, shares = hosts.agreed(lambda: build_task(config, outset, True, method=method))
        order = Order(examples, config.data.shuffle, self._seed("order"), shares)
        self.examples = [order[place] for place in range(min(self.extent.limit or len(examples), len(examples)))]
        self.policy, mesh = functools.cache(self.task.model.frozen), self.task.model.decoder.mesh
        if "rater" in asked:
            self.rater = functools.cache(build(ModelConfig, asked.pop("rater"), "rater").open(mesh).frozen)
        self.judges = hosts.agreed(lambda: {key: open_judge(value, key, config, mesh) for key, value in asked.items()})
        described = {key: describe_judge(value) for key, value in asked.items()}
        self.own = {key for key, each in described.items() if isinstance(each, dict) and each.get("name") == "policy"}

    def rows(self, examples: list[Example], part: int) -> list[Row]:
        offered: dict[str, Any] = {"examples": examples, "random": random.Random(self._seed("choices", part))}
        for key, source in self.judges.items():
            policy: Any = self.policy() if key in self.own else None
            judge = shared_out(source.at(policy, self._seed(key, part)))
            offered[key] = Writer(judge, self.task.sampling) if key == "writer" else judge
        if "rater" in self.takes:
            chat = {key: getattr(self.task.chat, key) for key in ("chat", "system", "template_args")}
            offered["rater"] = functools.partial(jr.score, self.rater(), **chat)
        return list(call(self.make, offered | self.settings | (self._sampled(examples, part) if self.samples else {})))

    def write(self, folder: Path, unique: bool, may_be_empty: bool, say: Callable[[str], None]) -> None:
        size, total = self.extent.chunk, len(self.examples)
        parts = [folder / PARTS / f"{number:06}.jsonl" for number in range(-(-total // size))]
        for number, part in enumerate(parts):
            if not hosts.broadcast(part.exists()):
                text = lines(self.rows(self.examples[number * size : (number + 1) * size], number))
                hosts.lead(functools.partial(put, part, text))
                say(f"prompt {min((number + 1) * size, total)}/{total}")

        def join(draft: Path) -> None:
            with (draft / ROWS).open("w", encoding="utf-8") as file:
                file.writelines(_first_of_each(_read(parts)) if unique else _read(parts))

        def finish() -> int:
            publish(folder, [join])
            if not (count := sum(1 for _ in _read([folder / ROWS]))) and not may_be_empty:
                shutil.rmtree(folder / PARTS)
                raise TrainingError(
                    f"No row was kept from {total} prompts. Check the stage's reward, judge or writer, and that "
                    "responses end within rollout.max_new_tokens. Its settings may be changed."
                )
            return count

        say(f"{hosts.lead(finish)} rows are in {folder / ROWS}.")

    def _sampled(self, examples: list[Example], part: int) -> dict[str, Any]:
        task, size = self.task, self.config.batch_size
        demand = Demand(size, self.group, max(len(example.ids) for example in examples), task.sampling.max_new_tokens)
        sampler = Sampler(self.policy(), task.sampling, demand, task.decoding)
        key = self._seed("samples", part)
        actor = Actor(sampler, task.scorer, self.group, jax.random.key(key), TrainerState(0, 1, 0.0), chat=task.chat)
        found: dict[str, Any] = {name: [] for name in _SAMPLED}
        for start in range(0, len(examples), size):
            batch = self.rollout(actor, examples[start : start + size])
            found["responses"] += batch.responses
            found["truncated"] += batch.truncated.tolist()
            found["rewards"] += batch.rewards.tolist()
        return found

    def _seed(self, use: str, part: int = 0) -> int:
        """Each stage has its own, so that two rounds draw other prompts and other samples."""
        return zlib.crc32(f"{self.seed} {use} {part}".encode()) % 2**31


def _read(files: Iterable[Path]) -> Iterator[str]:
    for path in files:
        with path.open(encoding="utf-8") as file:
            yield from file


def _first_of_each(rows: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for row in rows:
        if (prompt := str(json.loads(row)["prompt"])) not in seen:
            seen.add(prompt)
            yield row
