"""How format 1 read a run's data, which is needed only to resume such a run.

Its record holds a digest of the tokens, and today's reading gives other tokens for the same rows. So the rows are
read once more as they were then, to see that they have not changed. The run goes on with today's tokens.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl_llm.config.names import is_function
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.sources import is_mix
from jaxrl_llm.config.task import prompt_room, training_encoder
from jaxrl_llm.data.cells import common_length
from jaxrl_llm.data.chat import Prompt, Renderer
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.encoding import Encoder, Marked
from jaxrl_llm.data.examples import digest
from jaxrl_llm.data.markers import STAND_IN
from jaxrl_llm.data.passages import Passage, Tokenised, conversation_of
from jaxrl_llm.data.records import Record
from jaxrl_llm.data.responses import as_turns, is_unfinished, plain_passage, whole_passage
from jaxrl_llm.data.sources import without_nulls
from jaxrl_llm.data.templates import Lost
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.methods import demands
from jaxrl_llm.train.job import Job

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
    room = prompt_room(config, task.model, job.method) if demands.declared(job.method).samples else context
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
