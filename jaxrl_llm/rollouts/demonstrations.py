"""A prompt's demonstration, as tokens that the policy could have written."""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.chat import Prompt, Renderer
from jaxrl_llm.data.conversations import as_content
from jaxrl_llm.data.encoding import Draft, Encoder
from jaxrl_llm.data.forms import Unusable
from jaxrl_llm.data.passages import tokenise
from jaxrl_llm.data.records import Answer
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import Origin

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor


class Start(NamedTuple):
    """Tokens that a response begins with, and that were not sampled."""

    ids: np.ndarray
    origin: np.ndarray

    def first(self, count: int) -> Start:
        return Start(self.ids[:count], self.origin[:count])


NONE = Start(np.zeros(0, np.int32), np.zeros(0, np.int8))


def check_demonstrations(examples: list[Example], column: str | None, max_new_tokens: int) -> None:
    if column is not None:
        if not sum(_content(example, column) is not None for example in examples):
            row = examples[0].row
            fix = "Fill it in some rows." if column in row else suggest(column, row)
            raise ConfigError(f"No row has a demonstration in {column!r}, which the method's column names. {fix}")
    elif not (lengths := [len(example.given[0].ids) for example in examples if example.given]):
        raise ConfigError("method.rollout needs demonstrations. Set method.form to answers, or the rollout's column.")
    elif branched := next((e for e in examples if e.given and e.given[0].positions is not None), None):
        raise ConfigError(
            f"{branched.where} has several turns to train on, which do not form one sequence, but method.rollout "
            "continues a single one. Set method.form to answers."
        )
    elif min(lengths) > max_new_tokens:
        raise ConfigError(
            f"The shortest demonstration has {min(lengths)} tokens, but rollout.max_new_tokens is {max_new_tokens}, "
            "so none would be used. Raise it."
        )


def demonstrations(
    actor: Actor, examples: list[Example], column: str | None, memory: dict[str, Any]
) -> tuple[list[Example], list[Start]]:
    """The examples, and each one's demonstration up to its end token: NONE if it has none, or that is over the limit.

    They are the text or messages in `column`, or without one, what the method's `form` read.
    """
    model, limit, starts = actor.sampler.model, actor.sampler.sampling.max_new_tokens, []
    if column is not None:
        encoder = Encoder(Renderer(model.tokenizer, actor.chat, model.files.stop_ids), "answers")
        examples = [_answered(actor, encoder, example, _content(example, column)) for example in examples]
    for example in examples:
        start = NONE
        for ids, trained, *_ in example.given[:1]:
            ends = np.flatnonzero(np.isin(ids, model.files.stop_ids))  # a template may write more after the last
            start = Start(ids, np.where(trained, Origin.DEMONSTRATION, Origin.INSERTED))
            start = start.first(int(ends[-1]) + 1) if ends.size else start
        if len(start.ids) > limit and not memory.get("warned"):
            logging.getLogger(__name__).warning(
                "The demonstration of %s has %d tokens, but rollout.max_new_tokens is %d. Such prompts train on their "
                "samples alone; rollout/demonstrations is the share of the others.",
                *(example.where, len(start.ids), limit),
            )
            memory["warned"] = True
        starts.append(start if len(start.ids) <= limit else NONE)
    return examples, starts


def _content(example: Example, column: str) -> Prompt | None:
    if is_blank(cell := example.row.get(column)) or (isinstance(cell, list) and not cell):
        return None
    try:
        content = as_content(cell, column)
    except ConfigError as error:
        raise ConfigError(f"{example.where} {error}") from None
    if isinstance(content, str):
        return content
    if not (said := [m.get("tool_calls") or m["content"] for m in content if m["role"] == "assistant"]):
        raise ConfigError(f"{example.where} has no assistant turn in {column!r}. Give a message that role.")
    return None if all(map(is_blank, said)) else content


def _answered(actor: Actor, encoder: Encoder, example: Example, content: Prompt | None) -> Example:
    """As the form "answers" would have read it."""
    if content is None:
        return dataclasses.replace(example, given=())
    record = actor.scorer.record(example)
    try:
        passages = [encoder.passage(record, content)]
        draft = Draft(record, [Answer(content, 1.0)], passages)
        ((ids, given),) = encoder.encode(draft, list(tokenise(encoder.render, passages)))
    except Unusable:
        return dataclasses.replace(example, given=())
    except ConfigError as error:
        raise ConfigError(f"The demonstration of {example.where} {error}") from None
    return dataclasses.replace(example, ids=ids, given=given)
