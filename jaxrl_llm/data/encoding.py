"""A row's response as a passage: as generation would write it, or as a finished conversation.

From one row to examples, in the form that the method takes.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.assistant_turns import Conversation
from jaxrl_llm.data.cells import common_length, wrong
from jaxrl_llm.data.chat_templates import Prompt, Renderer, marker_pattern
from jaxrl_llm.data.conversations import Message, is_trained
from jaxrl_llm.data.examples import Response
from jaxrl_llm.data.limits import check_text
from jaxrl_llm.data.passages import Passage, Tokenised, conversation_of, prompt_passage, step_passage
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import COLUMNS, FORMS, Answer, Record, Unusable, margin_of, read_record
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.packing import common_prefix


def response_passage(render: Renderer, record: Record, content: Prompt, every_turn: bool = False) -> Passage:
    """Return a response as generation would write it. With `every_turn`, the prompt's assistant turns are its too."""
    if passage := plain_passage(render, record, content):
        return passage
    if isinstance(content, str) and is_unfinished(record):
        prompt = prompt_passage(render, record).text
        text = prompt + conversation_of(render, record, []).completion(prompt, content)
        return Passage(text, [(len(prompt), len(text))], False, True)
    reply = as_turns(content)
    conversation = conversation_of(render, record, reply)
    first = 1 if every_turn else len(conversation.messages) - len(reply)
    turns = [turn for turn, message in enumerate(conversation.messages) if turn >= first and is_trained(message)]
    if not turns:
        raise Unusable("having no assistant turn with a weight")
    trunk, *branches = _branches(conversation, turns)
    return trunk._replace(branches=tuple(branches))


def whole_passage(render: Renderer, record: Record, content: Prompt, verbatim: bool) -> Passage:
    """Return a prompt and response as the template writes a finished conversation, for a model that reads it whole.

    With `verbatim` every token is to be trained on, so that the assistant's turns must all be there, with a weight.
    """
    if passage := plain_passage(render, record, content):
        return passage
    if isinstance(content, str) and is_unfinished(record):
        *before, last = conversation_of(render, record, []).messages
        messages = [*before, last | {"content": last["content"] + content}]
        conversation = Conversation(render, messages, record.template_args)
    else:
        conversation = conversation_of(render, record, as_turns(content))
    text = render.apply(conversation.messages, record.template_args)
    prompt = prompt_passage(render, record).text
    if verbatim:
        conversation.check_shown(len(conversation.messages), opening=False)
        conversation.check_whole(text)
        if not all(is_trained(message) for message in conversation.messages if message["role"] == "assistant"):
            raise ConfigError("has a turn of weight 0, but the method trains on every token. Choose sft.")
    start = len(prompt) if text.startswith(prompt) else common_length(text, prompt)
    return Passage(text, [(start, len(text))], False)


def plain_passage(render: Renderer, record: Record, content: Prompt) -> Passage | None:
    """Return the passage of a row to which no template applies."""
    if record.prompt is None and not isinstance(content, str):
        raise ConfigError("has messages as its response, but no prompt. Add one.")
    if isinstance(content, str) and (record.prompt is None or record.plain or render.is_plain(record.prompt)):
        start = str(record.prompt or "")
        return Passage(start + content, [(len(start), len(start + content))], True)
    return None


def is_unfinished(record: Record) -> bool:
    """Return whether the prompt ends inside the assistant's turn, which a response in text then finishes."""
    return isinstance(record.prompt, list) and record.prompt[-1]["role"] == "assistant"


def as_turns(content: Prompt) -> list[Message]:
    """Return a response as messages, up to the assistant's last."""
    if isinstance(content, str):
        return [{"role": "assistant", "content": content}]
    own = [turn for turn, message in enumerate(content) if message["role"] == "assistant"]
    if not own:
        raise ConfigError("has a response with no assistant turn. Give one of its messages the role 'assistant'.")
    return content[: own[-1] + 1]


def _branches(conversation: Conversation, turns: list[int]) -> list[Passage]:
    """Return each turn behind its prompt, less what that shares with the text before it up to a special token.

    Text after a special token is tokenised as it would be alone, so every prompt gets the ids that generation gives it.
    """
    markers = marker_pattern(conversation.render.tokenizer)
    ends = tuple(conversation.render.ends)
    branches: list[Passage] = []
    whole = ""
    characters = 0
    for number, turn in enumerate(turns):
        prompt = conversation.prompt(turn)
        shared = len(whole) if prompt.startswith(whole) else common_length(whole, prompt)
        if shared < len(whole):
            conversation.check_shown(turns[number - 1])
        elif branches and not whole.endswith(ends):  # Some templates end a turn only with the next one's marker.
            closing = next((end for end in ends if prompt.startswith(end, shared)), "")
            last = branches.pop()
            ((start, stop),) = last.spans
            branches.append(last._replace(text=last.text + closing, spans=[(start, stop + len(closing))]))
        offset = _offset(markers, prompt, shared, branches[-1]) if branches else 0
        whole = prompt + conversation.target(turn, prompt)
        characters += len(whole) - offset
        check_text(characters)
        branches.append(Passage(whole[offset:], [(len(prompt) - offset, len(whole) - offset)], False, True, (), offset))
    conversation.check_shown(turns[-1])
    return branches


def _offset(markers: re.Pattern[str], prompt: str, shared: int, before: Passage) -> int:
    """Return where the last special token starts that a prompt shares with the prompt of the turn `before`.

    That turn's own text is tokenised again, since its first token may now span the end of its prompt.
    """
    stop = min(shared, before.offset + before.spans[0][0])
    for start in (before.offset, 0):
        if found := [marker.start() for marker in markers.finditer(prompt, start, stop)]:
            return found[-1]
    return 0


def as_one_text(passage: Passage) -> Passage:
    """Return a response's turns as one sequence, whose earlier turns keep their ids as they do in an episode."""
    text = passage.text
    spans = list(passage.spans)
    for branch in passage.branches:
        whole = text[: branch.offset] + branch.text
        if not whole.startswith(text):
            raise ConfigError(
                "has a response of several turns, whose earlier ones the chat template rewrites, but the method needs "
                "it as one sequence. Move all but its last turn into the prompt, or set data.template."
            )
        text = whole
        spans += [(branch.offset + start, branch.offset + stop) for start, stop in branch.spans]
    return passage._replace(text=text, spans=spans, branches=())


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
