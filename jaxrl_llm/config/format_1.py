"""How format 1 read a run's data, which is needed only to resume such a run.

Its record holds a digest of the tokens, and today's reading gives other tokens for the same rows. So the rows are
read once more as they were then, to see that they have not changed. The run goes on with today's tokens.

Resuming a run that began in an older format, with the settings that it had then.

Defaults have changed since, so the config that started the run no longer describes it. Two rules mend that:

1. A setting that is newer than the run gets the value that the older format implied.
2. A setting that the config leaves out gets the value that the run recorded.

Only numbers, flags and nulls are taken from a run folder. Text could name code to import or a server to call.
"""

import contextlib
import copy
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxrl_llm import kernels
from jaxrl_llm.config.build_task import prompt_room, training_encoder
from jaxrl_llm.config.data_config import DataConfig, is_mix
from jaxrl_llm.config.method_config import build_method
from jaxrl_llm.config.names import by_file, describe, is_function
from jaxrl_llm.config.optimizer_config import optax_weight_decay
from jaxrl_llm.config.resume import MAY_CHANGE, defaults_of
from jaxrl_llm.config.reward_config import is_model
from jaxrl_llm.config.schema import Config, normalised, parse
from jaxrl_llm.config.values import named
from jaxrl_llm.data.cells import common_length
from jaxrl_llm.data.chat_templates import STAND_IN, Lost, Prompt, Renderer
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.encoding import Encoder, Marked, as_turns, is_unfinished, plain_passage, whole_passage
from jaxrl_llm.data.examples import digest
from jaxrl_llm.data.passages import Passage, Tokenised, conversation_of
from jaxrl_llm.data.row_formats import Record
from jaxrl_llm.data.sources import without_nulls
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import bind, unbind
from jaxrl_llm.runs.folder import FORMAT
from jaxrl_llm.training.job import Job

_REREAD = ("tool_call", "function_call", "'tools'", "'developer'", "kto_tag", "rejected_", "'enable_thinking'")


def accept_rows_of_format_1(config: Config, job: Job, saved: dict[str, Any], record: dict[str, Any]) -> None:
    """Put today's digest of the rows in a `saved` record that holds format 1's digest of the same rows.

    Rows with tools or other trainers' columns were then read wrongly, in ways that are not kept. They are trusted.
    """
    then, plus, corpus = saved["data"].partition("+")
    now = record["data"].partition("+")[0]
    if then == now or "held_out" in saved:  # A record that has that key was written by a later version.
        return
    if then not in _first_digests(config, job):
        if not any(word in repr(example.row) for example in job.examples for word in _REREAD):
            return
        logging.getLogger(__name__).warning(
            "This run began with an earlier release, which read rows like these otherwise, so they cannot be compared "
            "with its record. It resumes on data.train as that is now."
        )
    saved["data"] = now + plus + corpus


def without_ignored_keys(stated: Any, recorded: Any) -> tuple[Any, Any]:
    """Return sources and their record without a `split` or `subset` of a file or of rows, which format 1 ignored."""
    if is_mix(stated) and isinstance(recorded, list) and len(stated) == len(recorded):
        pairs = list(map(without_ignored_keys, stated, recorded))
        return [source for source, _ in pairs], [record for _, record in pairs]
    if type(stated) is not dict or not isinstance(recorded, dict):
        return stated, recorded
    if "name" not in stated:
        named = {name: without_ignored_keys(stated[name], recorded[name]) for name in stated.keys() & recorded.keys()}
        return stated | {n: pair[0] for n, pair in named.items()}, recorded | {n: pair[1] for n, pair in named.items()}
    name = stated["name"]
    is_named = isinstance(name, str | os.PathLike)
    if is_function(name) or isinstance(name, Mapping) or (is_named and not os.path.isfile(os.path.expanduser(name))):
        return stated, recorded
    source, record = ({k: v for k, v in each.items() if k not in ("split", "subset")} for each in (stated, recorded))
    return source, record


class _FirstRenderer(Renderer):
    """It let a message spell special tokens, and did not look for what the template leaves out."""

    def escaped(self, messages: list[Message]) -> list[Message]:
        return messages

    def lost(self, messages: list[Message], arguments: Mapping[str, Any], opening: bool) -> tuple[Lost, ...]:
        return ()


class _FirstEncoder(Encoder):
    """It rendered and tokenised a conversation once, and trained on all that followed each turn's opening."""

    def passage(self, record: Record, content: Prompt) -> Passage:
        every_turn = self.form == "demonstrations" and content is record.reply
        content = content.strip() if record.transcribed and isinstance(content, str) else content
        passage = whole_passage(self.render, record, content, verbatim=False)
        if self.form == "text":
            return passage._replace(spans=[(0, len(passage.text))])
        if plain_passage(self.render, record, content) or (isinstance(content, str) and is_unfinished(record)):
            return passage
        reply = as_turns(content)
        messages = conversation_of(self.render, record, reply).messages
        turns = range(1 if every_turn else len(messages) - len(reply), len(messages))
        own = [turn for turn in turns if messages[turn]["role"] == "assistant"]
        return passage._replace(spans=[self._span(messages, turn, passage.text, record.template_args) for turn in own])

    def marked(self, passage: Passage, sequence: Tokenised) -> Marked:
        return super().marked(passage, sequence)._replace(joint=not self.classifier)

    def _span(self, messages: list[Message], turn: int, text: str, arguments: Mapping[str, Any]) -> tuple[int, int]:
        head = self.render.opened(messages[:turn], arguments)
        if not text.startswith(head):
            stand_in = [*messages[:turn], {"role": "assistant", "content": STAND_IN}, *messages[turn + 1 :]]
            head = self.render.apply(stand_in, arguments).partition(STAND_IN)[0]
        start = common_length(text, head)
        so_far = self.render.apply(messages[: turn + 1], arguments)
        if text.startswith(so_far):
            return start, len(so_far)
        ends = [text.find(end, start) + len(end) for end in self.render.ends if end in text[start:]]
        return start, min(ends, default=len(text))


def _first_digests(config: Config, job: Job) -> Iterator[str]:
    """Yield the digests that format 1 could have recorded. It dropped Arrow's nulls, and knew no end of a turn."""
    task, data = job.task, config.data
    context = task.model.decoder.architecture.context
    room = prompt_room(config, task.model, job.method) if job.method.needs.rollout.samples else context
    columns = tuple({name: None for example in job.examples for name in example.row})
    stop_ids = task.model.files.stop_ids
    for stops, keeps_nulls in itertools.product((stop_ids, stop_ids[:-1]), (True, False)):
        render = _FirstRenderer(task.model.files.tokenizer, task.chat, stops)
        first = _FirstEncoder(**vars(training_encoder(data, job.method, task.model, render)))
        with contextlib.suppress(ConfigError):
            examples, _ = data.examples(data.sets(data.train, "data.train", "train", columns), first, room)
            if not keeps_nulls:
                for example in examples:
                    example.row.update({name: without_nulls(value) for name, value in example.row.items()})
            yield digest(examples)


KeyPath = tuple[str | int, ...]


class Implied(NamedTuple):
    """The value that a setting had in format 1, which did not record it."""

    setting: str
    value: Any
    unless: tuple[str, ...]  # a section that recorded all these keys has settled the matter by them


_NO_DUAL_CLIP = Implied("dual", None, ("surrogate",))
_NO_GROUP_FILTER = Implied("dynamic_sampling", False, ("select", "refill"))
_PRESETS_OF_FORMAT_1 = dict.fromkeys(("dapo", "high_entropy", "treepo"), _NO_DUAL_CLIP)
_PRESETS_OF_FORMAT_1 |= dict.fromkeys(("clip_cov", "kl_cov"), _NO_GROUP_FILTER)
_REWARDS_OF_FORMAT_1 = {"multiple_choice": Implied("numbered_from", 0, ("letters",))}

_MODELS = (("model",), ("reference",))
_ALWAYS_PRESENT = ("data", "rollout", "moe", "episode", "method", "optimizer")


def as_recorded(
    config: Config, keys: Mapping[str, Any], saved: dict[str, Any] | None
) -> tuple[Config, dict[str, Any] | None]:
    """Return the config to resume with, and the run's record to compare it with.

    Args:
        config: What `keys` parse to.
        keys: The config as the user wrote it, which shows what was left out.
        saved: The run's config.yaml, or None for a new run.
    """
    if saved is None or saved["record"]["format"] == FORMAT:
        return config, saved
    saved = _with_implied(saved, config)
    stated: dict[str, Any] = dict.fromkeys(_ALWAYS_PRESENT) | normalised(keys)
    stated["method"] = _earlier_method(config.method, saved.get("method"))
    stated["optimizer"] = config.optimizer
    rewards = stated["reward"] = list(config.reward)
    for place, (entry, recorded) in enumerate(zip(config.reward, saved.get("reward") or (), strict=False)):
        name, settings = named(entry, "reward")
        if is_model(name):
            rewards[place] = _prompted_as_policy({"name": name} | settings, config.data)
            saved["reward"][place] = _prompted_as_policy(recorded, config.data)
    for key in ("train", "eval", "pretraining"):
        if (source := getattr(config.data, key)) is not None:
            source, saved["data"][key] = without_ignored_keys(source, saved["data"].get(key))
            stated["data"] = stated["data"] | {key: source}
    taken: dict[str, Any] = {}
    filled = _filled(stated, saved, (), taken)
    if taken:
        message = "This run began with an earlier release. Where the config is silent, it keeps what it had: %s."
        logging.getLogger(__name__).warning(message, ", ".join(f"{key}={value}" for key, value in taken.items()))
    return parse(filled), saved


def _with_implied(saved: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return a copy of the record, with the settings that format 1 left out."""
    saved = copy.deepcopy(saved)
    if "method" in saved:  # format 1 named a kernel from a file by its module, which exists once the method is built
        build_method(config.method, warn=False)
        saved["method"] = jax.tree.map(lambda x: by_file(x) if isinstance(x, str) else x, saved["method"])
    sections = [(saved.get("method"), _PRESETS_OF_FORMAT_1)]
    sections += [(entry, _REWARDS_OF_FORMAT_1) for entry in saved.get("reward") or ()]
    for section, table in sections:
        implied = table.get(str(section.get("name"))) if isinstance(section, dict) else None
        if implied and isinstance(section, dict) and not section.keys() >= set(implied.unless):
            section.setdefault(implied.setting, implied.value)
    if isinstance(saved.get("optimizer"), dict) and (decay := optax_weight_decay(config.optimizer)):
        saved["optimizer"].setdefault("weight_decay", decay)
    return saved


def _prompted_as_policy(entry: Mapping[str, Any], data: DataConfig) -> dict[str, Any]:
    """Return a reward model's entry with the policy's prompting, which format 1 gave it by default."""
    chat = data.chat if entry.get("chat") is None else entry["chat"]
    inherited = {
        "chat": chat,
        "system": (chat and data.system) or "",
        "template_args": describe(data.template_args),
        "step_separator": data.step_separator,
    }
    return {**entry} | {key: value for key, value in inherited.items() if entry.get(key) is None}


def _earlier_method(value: Any, recorded: Any) -> Any:
    """Take from a `Method` what its preset has gained since format 1, if the run recorded the parts without it."""
    if isinstance(value, Mapping) and "name" in value:
        return {**value, "name": _earlier_method(value["name"], recorded)}
    if not isinstance(value, Method) or not isinstance(recorded, dict):
        return value
    method = value.replace(passes=1, minibatches=1)
    surrogate, settings = unbind(method.surrogate)
    old = recorded.get("surrogate")
    if surrogate is kernels.clipped and isinstance(old, dict) and "dual" not in old:
        settings.pop("dual", None)
        method = method.replace(surrogate=bind(surrogate, **settings))
    reads_covariance = {kernels.covariance_drop, kernels.covariance_kl}
    if any(unbind(part)[0] is kernel for part in method.kernels for kernel in reads_covariance):
        method = method.replace(
            select=method.select if recorded.get("select") else (),
            refill=method.refill if recorded.get("refill") else None,
        )
    return method


def _filled(stated: Any, recorded: Any, path: KeyPath, taken: dict[str, Any]) -> Any:
    """Return a section of the config with what it leaves out, where today's default is not what was recorded.

    Each such setting is also noted in `taken`.
    """
    if isinstance(stated, list | tuple) and isinstance(recorded, list) and len(stated) == len(recorded):
        pairs = enumerate(zip(stated, recorded, strict=True))
        return [_filled(entry, old, (*path, place), taken) for place, (entry, old) in pairs]
    section = _as_mapping(stated, recorded, path)
    if section is None:
        return stated
    defaults = defaults_of(path, recorded)
    bound = unbind(section["name"])[1] if "name" in section else {}
    added = {}
    for name, value in recorded.items():
        key = ".".join(map(str, (*path, name)))
        if re.sub(r"^reward\.\d+\.(?=judge\.)", "", key) in (*MAY_CHANGE, "record") or name in bound:
            continue
        if name in section:
            if (inner := _filled(section[name], value, (*path, name), taken)) is not section[name]:
                added[name] = inner
        elif isinstance(value, int | float | None) and defaults.get(name, value) != value:
            added[name] = taken[key] = value
    return section | added if added else stated


def _as_mapping(stated: Any, recorded: Any, path: KeyPath) -> dict[str, Any] | None:
    """Return a section as a mapping, or None if it takes no settings or names something other than the run did."""
    if not isinstance(recorded, dict):
        return None
    if stated is None:
        return {} if len(path) == 1 and path[0] in _ALWAYS_PRESENT else None
    section = dict(stated) if isinstance(stated, Mapping) else {"name": stated}
    if "name" not in section or path in _MODELS:
        return section
    name = section["name"]
    return (
        section if recorded.get("name") in (describe(name), describe(unbind(name)[0])) and "name" in recorded else None
    )
