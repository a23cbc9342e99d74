"""A stage that generates a dataset. It takes its prompts a chunk at a time, and resumes after the last saved chunk.

The stage calls the script's `make` function on each chunk, with whichever inputs that function names as parameters.
Axes are `P` prompts and `G` responses per prompt.
"""

import dataclasses
import functools
import json
import math
import random
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax

import jaxrl_llm as jr
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.judge_config import describe_judge, open_judge
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import ModelConfig, parse
from jaxrl_llm.config.values import Setting, build, checked
from jaxrl_llm.data.examples import Example, Order
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, TrainingError, at_least, suggest
from jaxrl_llm.parts import Part, call, run_check, spec_of
from jaxrl_llm.recipes.asking import Writer, divided_among_hosts
from jaxrl_llm.recipes.ledger import CHUNKS_FOLDER, write_atomically
from jaxrl_llm.recipes.rows import Groups
from jaxrl_llm.recipes.sections import Section, only, without
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts import independent, unscored
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.runs.folder import json_line
from jaxrl_llm.runtime import hosts
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.storage import publish

ROWS_FILE = "rows.jsonl"

# For each input that `make` may take, the config keys that the stage reads to provide the input.
_KEYS_BY_INPUT = {
    "examples": ("model", "data", "seed", "mesh", "distributed", "limit", "chunk"),
    "responses": ("rollout", "batch_size"),
    "truncated": ("rollout", "batch_size"),
    "rewards": ("rollout", "batch_size", "reward", "judge"),
    "writer": ("rollout", "writer"),
    "judge": ("judge",),
    "rater": ("rater",),  # This is a reward model.
    "random": (),
}
# The keys of `data` that say how a prompt is rendered. The stage takes only these from the top level's `data`.
_RENDERING_KEYS = ("chat", "system", "template", "template_args", "step_separator", "max_prompt_tokens")


@dataclasses.dataclass(frozen=True)
class _Chunking:
    """The keys that say how many prompts the stage takes."""

    limit: int | None = None  # The number of prompts in all.
    chunk: int = 1024  # The number of prompts between saves.

    def __post_init__(self) -> None:
        at_least(self, limit=1, chunk=1)


class _Samples(NamedTuple):
    """The inputs of `make` that come from sampling the policy. Each is [P, G]."""

    responses: Groups[str]
    truncated: Groups[bool]
    rewards: Groups[float]


class GenerationStage:
    """A data generation stage. Building one checks its config, and no weights are read until a chunk needs them."""

    def __init__(self, name: str, make: Part, keys: Section, min_group_size: int) -> None:
        self.name = name
        self.make = make
        self.parameters = spec_of(make).parameters
        self.needs_samples = any(field in self.parameters for field in _Samples._fields)
        self.rollout = independent if "rewards" in self.parameters else unscored

        # Take out the keys that `jr.train` does not have, and parse the rest as a training config.
        keys = dict(keys)
        self.chunking = build(_Chunking, _pop_keys(keys, spec_of(_Chunking).parameters), "")
        setting_names = [key for key in self.parameters if key not in _KEYS_BY_INPUT]
        self.settings = checked(make, _pop_keys(keys, setting_names), "")
        models = {key: keys.pop(key, None) for key in ("writer", "judge", "rater") if key in self.parameters}
        if "writer" in models and models["writer"] is None:
            models["writer"] = "policy"
        self._check_settings(models)
        config = parse(keys)
        # The stage writes a result for every row, so it reads them all at its start.
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, streaming=False))
        self.config = config
        self.group_size = config.rollout.group_size or min_group_size
        self._check_config(min_group_size)

        # `build_task` needs a method, of which this stage uses only the rollout.
        method = jr.methods.reinforce().replace(name=name, rollout=self.rollout)
        start = RunStart.of(config)
        self.task, examples, shares = hosts.agreed(lambda: build_task(config, start, True, method=method))
        if self.task.model.decoder.expects_images:
            raise ConfigError("The rows have images, which a stage that writes data cannot keep. Use rows of text.")
        order = Order(examples, config.data.shuffle, self._seed("order"), shares)
        count = min(self.chunking.limit or len(examples), len(examples))
        self.examples = [order[position] for position in range(count)]

        mesh = self.task.model.decoder.mesh
        self.policy = functools.cache(self.task.model.frozen)
        if "rater" in models:
            self.reward_model = functools.cache(build(ModelConfig, models.pop("rater"), "rater").open(mesh).frozen)
        self.judges = hosts.agreed(lambda: {key: open_judge(value, key, config, mesh) for key, value in models.items()})
        self.policy_judges = {key for key, value in models.items() if _is_policy(value)}

    def write(self, folder: Path, unique: bool, may_be_empty: bool, report: Callable[[str], None]) -> None:
        """Generate and save each chunk that is not saved yet, and then join the chunks into `rows.jsonl`."""
        size = self.chunking.chunk
        total = len(self.examples)
        chunk_files = [folder / CHUNKS_FOLDER / f"{chunk:06}.jsonl" for chunk in range(math.ceil(total / size))]
        for chunk, file in enumerate(chunk_files):
            if not hosts.broadcast(file.exists()):
                end = min((chunk + 1) * size, total)
                text = to_jsonl(self.make_rows(self.examples[chunk * size : end], chunk))
                hosts.lead(functools.partial(write_atomically, file, text))
                report(f"prompt {end}/{total}")

        def join_chunks(draft: Path) -> None:
            lines = _read_lines(chunk_files)
            with (draft / ROWS_FILE).open("w", encoding="utf-8") as joined:
                joined.writelines(_first_per_prompt(lines) if unique else lines)

        def finish() -> int:
            publish(folder, [join_chunks])
            count = sum(1 for _ in _read_lines([folder / ROWS_FILE]))
            if not count and not may_be_empty:
                shutil.rmtree(folder / CHUNKS_FOLDER)  # A stage with no saved work may be given other settings.
                raise TrainingError(
                    f"No row was kept from {total} prompts. Check the stage's reward, judge or writer, and that "
                    "responses end within rollout.max_new_tokens. You may change the stage's settings and run again."
                )
            return count

        report(f"{hosts.lead(finish)} rows are in {folder / ROWS_FILE}.")

    def make_rows(self, examples: list[Example], chunk: int) -> list[Row]:
        """Return the rows that `make` yields for one chunk of prompts. The chunk's number selects the random seeds."""
        inputs: dict[str, object] = {"examples": examples, "random": random.Random(self._seed("choices", chunk))}
        for key, source in self.judges.items():
            # Only a judge that is the policy reads this argument, so the other judges load no policy weights.
            policy: Setting = self.policy() if key in self.policy_judges else None
            judge = divided_among_hosts(source.at(policy, self._seed(key, chunk)))
            inputs[key] = Writer(judge, self.task.sampling) if key == "writer" else judge
        if "rater" in self.parameters:
            chat = self.task.chat
            inputs["rater"] = functools.partial(
                jr.score, self.reward_model(), chat=chat.chat, system=chat.system, template_args=chat.template_args
            )
        inputs |= self.settings
        if self.needs_samples:
            inputs |= self._sample(examples, chunk)._asdict()
        return list(call(self.make, inputs))

    def _check_settings(self, models: Section) -> None:
        """Raise ConfigError if a setting or a model that `make` needs is missing, or if its own check fails."""
        missing = [key for key in spec_of(self.make).required if key not in (*_KEYS_BY_INPUT, *self.settings)]
        missing += [key for key, value in models.items() if value is None]
        if missing:
            raise ConfigError(f"{missing[0]} has no default, and this stage needs it. Set it in the stage's section.")
        run_check(self.make, self.settings)

    def _check_config(self, min_group_size: int) -> None:
        """Raise ConfigError if the data or sampling settings do not suit this stage."""
        rollout = self.config.rollout
        if self.config.data.eval is not None:
            raise ConfigError("data.eval is set, but the stage trains nothing and evaluates nothing. Remove data.eval.")
        if self.group_size < min_group_size:
            raise ConfigError(
                f"rollout.group_size is {self.group_size}, but this stage needs {min_group_size} or more responses "
                "to each prompt. Raise rollout.group_size."
            )
        if self.group_size > 1 and not self.needs_samples:
            raise ConfigError(
                f"rollout.group_size is {self.group_size}, but this stage samples no groups of responses: only its "
                "writer generates text. Remove rollout.group_size."
            )
        if self.group_size > 1 and (rollout.temperature == 0 or rollout.top_k == 1):
            key, value = ("temperature", 0) if rollout.temperature == 0 else ("top_k", 1)
            raise ConfigError(
                f"rollout.{key} is {value}, so all responses to a prompt would be the same. Raise rollout.{key}."
            )

    def _sample(self, examples: list[Example], chunk: int) -> _Samples:
        """Sample a group of responses to each prompt of a chunk, and score them if `make` takes `rewards`."""
        task = self.task
        batch_size = self.config.batch_size
        longest_prompt = max(len(example.ids) for example in examples)
        demand = Demand(batch_size, self.group_size, longest_prompt, task.sampling.max_new_tokens)
        sampler = Sampler(self.policy(), task.sampling, demand, task.decoding)
        key = jax.random.key(self._seed("samples", chunk))
        actor = Actor(sampler, task.scorer, self.group_size, key, TrainerState(0, 1, 0.0), chat=task.chat)
        samples = _Samples([], [], [])
        for start in range(0, len(examples), batch_size):
            batch = self.rollout(actor, examples[start : start + batch_size])
            samples.responses.extend(batch.responses)
            samples.truncated.extend(batch.truncated.tolist())
            samples.rewards.extend(batch.rewards.tolist())
        return samples

    def _seed(self, purpose: str, chunk: int = 0) -> int:
        """Return a seed that depends on the stage's name, so that two rounds draw different prompts and samples."""
        return zlib.crc32(f"{self.config.seed} {self.name} {purpose} {chunk}".encode()) % 2**31


def shared_keys_for(make: Part, shared: Section, section: Section) -> Section:
    """Return the top-level keys that a stage with this `make` reads.

    Raises:
        ConfigError: If the stage's own `section` has a key that the stage would not read.
    """
    readable: set[str] = set()
    for parameter in ("examples", *spec_of(make).parameters):
        readable.update(_KEYS_BY_INPUT.get(parameter, (parameter,)))
    for key in section:
        if key not in readable and key != "output":  # `Recipe` refuses `output` with a better message.
            raise ConfigError(f"{key} is not a setting of this stage. {suggest(key, readable)}")
    data = only(shared.get("data") or {}, *_RENDERING_KEYS)
    model = without(shared["model"], "lora", "quantize", "freeze", "train_tower", "remat")
    return only(shared, *readable) | {"data": data, "model": model}


def to_jsonl(rows: Iterable[Row]) -> str:
    """Return the rows as the text of a JSON Lines file."""
    return "".join(json_line(row) + "\n" for row in rows)


def _pop_keys(keys: Section, names: Iterable[str]) -> Section:
    """Remove from `keys` those of `names` that it has, and return them with their values."""
    return {name: keys.pop(name) for name in names if name in keys}


def _is_policy(judge: object) -> bool:
    """Return whether a judge's config names the stage's own model."""
    settings = describe_judge(judge)
    return isinstance(settings, dict) and settings.get("name") == "policy"


def _read_lines(files: Iterable[Path]) -> Iterator[str]:
    for path in files:
        with path.open(encoding="utf-8") as file:
            yield from file


def _first_per_prompt(lines: Iterable[str]) -> Iterator[str]:
    """Yield each JSON line whose prompt has not appeared in an earlier line."""
    seen: set[str] = set()
    for line in lines:
        prompt = str(json.loads(line)["prompt"])
        if prompt not in seen:
            seen.add(prompt)
            yield line
