"""From one row to examples, in the form that the method takes."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.cells import wrong
from jaxrl_llm.data.chat import Prompt, Renderer
from jaxrl_llm.data.examples import Response
from jaxrl_llm.data.files import Row
from jaxrl_llm.data.forms import FORMS, Unusable, margin_of
from jaxrl_llm.data.limits import check_text
from jaxrl_llm.data.passages import Passage, Tokenised, prompt_passage, step_passage
from jaxrl_llm.data.records import COLUMNS, Answer, Record, read_record
from jaxrl_llm.data.responses import as_one_text, response_passage, whole_passage
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.packing import common_prefix


class Draft(NamedTuple):
    """A row that is read and rendered, and waits to be tokenised with others."""

    record: Record
    answers: list[Answer]
    passages: list[Passage]
    margin: float = 0.0


class Marked(NamedTuple):
    """A prompt and one response. Its branches lie one after another, each from where it leaves the one before."""

    ids: np.ndarray
    trained: np.ndarray
    positions: np.ndarray | None = None  # of the tokens, if there are branches
    joint: bool = False  # whether the prompt and the response were tokenised together

    def shared(self) -> int:
        """Return how many of the first tokens are in every branch, and are not trained on."""
        first_trained = int(self.trained.argmax())
        if self.positions is None:
            return first_trained
        return int(self.positions[first_trained:].min())

    def response(self, start: int, answer: Answer) -> Response:
        """Return all that follows the first `start` tokens."""
        trained = self.trained.copy()
        if self.joint:  # Another response may have taken in the prompt's last token.
            trained[start : trained.argmax()] = True
        positions = None if self.positions is None else self.positions[start:] - start
        return Response(self.ids[start:], trained[start:], answer.reward or 0.0, _text(answer), positions=positions)


@dataclasses.dataclass(frozen=True)
class Encoder:
    render: Renderer
    form: str = "prompts"
    column: str = "prompt"
    limit: int = 2**31  # of a prompt and a response together
    separator: str = "\n"  # after each step
    classifier: bool = False  # whether only a response's last token is read
    pad: int | None = None  # which a classifier passes over at the end, as it does in transformers

    def draft(self, row: Row) -> Draft:
        record, answers = read(row, self.form, self.column, self.render.wraps)
        passages, characters = [], 0
        for passage in self._passages(record, answers):
            check_text(characters := characters + sum(len(each.text) for each in (passage, *passage.branches)))
            passages.append(passage)
        return Draft(record, answers, passages, margin_of(record) if answers and self.form != "steps" else 0.0)

    def _passages(self, record: Record, answers: list[Answer]) -> Iterator[Passage]:
        if FORMS[self.form].pick is None:
            yield prompt_passage(self.render, record)
        elif self.form == "steps":
            yield step_passage(self.render, record, [str(answer.content) for answer in answers], self.separator)
        else:
            yield from (self.passage(record, answer.content) for answer in answers)

    def passage(self, record: Record, content: Prompt) -> Passage:
        every_turn = self.form == "demonstrations" and content is record.reply
        content = content.strip() if record.transcribed and isinstance(content, str) else content
        if self.form == "text":
            passage = whole_passage(self.render, record, content, verbatim=True)
            return passage._replace(spans=[(0, len(passage.text))])
        if self.classifier:
            return whole_passage(self.render, record, content, verbatim=False)
        passage = response_passage(self.render, record, content, every_turn)
        return as_one_text(passage) if self.form == "answers" else passage

    def splits(self, draft: Draft) -> bool:
        """Return whether a row that is over the limit is split into pieces, and not dropped."""
        return self.form == "text" or (self.form == "demonstrations" and draft.record.prompt is None)

    def encode(self, draft: Draft, sequences: list[Tokenised]) -> Iterator[tuple[np.ndarray, tuple[Response, ...]]]:
        """Yield the prompt's ids and the responses. A text that is over the limit gives several pieces."""
        if not draft.answers:
            yield sequences[0].ids, ()
            return
        if self.form == "steps":
            yield self._steps(draft, sequences[0])
            return
        marked = list(map(self.marked, draft.passages, sequences))
        first = marked[0]
        start = min(each.shared() for each in marked)
        if self.classifier:
            start = min(start, *(max(each.spans[0][0], 1) for each in sequences))
        for other in marked[1:]:
            start = common_prefix(first.ids[:start], other.ids)
        if start == 0:
            raise ConfigError("has responses that share no first token. Give them a prompt.")
        if len(first.ids) > self.limit and self.splits(draft):
            for at in range(1, len(first.ids), self.limit - 1):  # each starts from the last token of the one before
                piece = slice(at, at + self.limit - 1)
                response = Response(first.ids[piece], first.trained[piece], 1.0, _text(draft.answers[0]))
                yield first.ids[at - 1 : at], (response,)
        else:
            pairs = zip(marked, draft.answers, strict=True)
            yield first.ids[:start], tuple(each.response(start, answer) for each, answer in pairs)

    def marked(self, passage: Passage, sequence: Tokenised) -> Marked:
        """Return a passage's ids with those of its branches, and which of them are trained on."""
        ids, trained = self._trained(passage, sequence)
        if not passage.branches:
            return Marked(ids, trained, joint=passage.plain and not self.classifier)
        parts = [(ids, trained, np.arange(len(ids)))]
        for branch, own in zip(passage.branches, sequence.branches, strict=True):
            before = ids
            spans = [(own.offset + start, own.offset + stop) for start, stop in own.spans]
            ids, trained = self._trained(branch, Tokenised(np.concatenate([before[: own.offset], own.ids]), spans))
            shared = common_prefix(before, ids[: trained.argmax()])
            parts.append((ids[shared:].copy(), trained[shared:].copy(), np.arange(shared, len(ids))))
        ids, trained, positions = map(np.concatenate, zip(*parts, strict=True))
        return Marked(ids, trained, None if positions[-1] == len(ids) - 1 else positions.astype(np.int32))

    def _trained(self, passage: Passage, sequence: Tokenised) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, with an end token if the response has none, and which of them are trained on."""
        ids, spans = sequence.ids, sequence.spans
        stops = self.render.stop_ids
        last = ids[max(spans[-1][0], len(ids) - 1) :] if passage.plain else ids[spans[-1][0] :]
        if stops and (passage.plain or not self.classifier) and not set(last.tolist()) & set(stops):
            ids, spans = np.append(ids, np.int32(stops[0])), [*spans[:-1], (spans[-1][0], len(ids) + 1)]
        if self.classifier:
            ids = ids[: np.flatnonzero(ids != self.pad).max(initial=0) + 1]
            spans = [(len(ids) - 1, len(ids))]
        trained = np.zeros(len(ids), bool)
        for start, stop in spans:
            trained[max(start, 1) : stop] = True  # nothing predicts the first token
        if not trained.any():
            raise Unusable("having no token to train on")
        return ids, trained

    def _steps(self, draft: Draft, sequence: Tokenised) -> tuple[np.ndarray, tuple[Response, ...]]:
        """What follows the last labelled step is left out."""
        steps = zip(sequence.spans, draft.answers, strict=True)
        labels = {stop - 1: step.reward for (_, stop), step in steps if step.reward is not None and stop > 1}
        if not labels:
            raise Unusable("having no token to train on")
        start = min(max(sequence.spans[0][0], 1), min(labels))
        ids, text = sequence.ids[start : max(labels) + 1], self.separator.join(map(_text, draft.answers))
        trained, marks = np.isin(start + np.arange(len(ids)), list(labels)), np.array(list(labels.values()), np.float32)
        return sequence.ids[:start], (Response(ids, trained, float(marks.min()), text, marks),)


def read(row: Row, form: str, column: str, chat: bool) -> tuple[Record, list[Answer]]:
    """The prompt, and the responses that the form takes. This much needs no tokenizer."""
    pick = FORMS[form].pick
    record = read_record(row, column, chat, only_prompt=pick is None)
    if column not in row and (column != "prompt" or (record.prompt is None and pick is None)):
        raise ConfigError(f"has no column {column!r}, which data.prompt names. {suggest(column, row)}")
    if record.prompt is None and not record.plain and (pick is None or column in row):
        raise wrong(row[column], column, "A prompt must be text that is not blank, or a list of messages.")
    if pick is None:
        return record, []
    record.prompt = record.asked or record.prompt
    answers = pick(record)
    if record.prompt is None and not _needs_no_prompt(record):
        near = suggest("prompt", row).replace("Choose from", "Its columns are")
        raise ConfigError(f"has a response and no column 'prompt'. {near} Set data.prompt.")
    return record, answers


def _needs_no_prompt(record: Record) -> bool:
    """A text, or two, with no column beside them that could be their prompt."""
    if record.plain:
        return record.row.keys() <= set(COLUMNS) - {"text"}
    return not (record.column("completion") or record.column("list") or record.pair())


def _text(answer: Answer) -> str:
    content = answer.content
    return content if isinstance(content, str) else "\n".join(str(message["content"]) for message in content)
