"""This module turns one row into token ids and loss masks, in the data form that the method trains on.

`Encoder.draft` renders the row as passages of text, `passages.tokenise` tokenises many passages at once, and
`Encoder.encode` then separates the prompt from the responses. Some chat templates rewrite earlier turns, for example by
removing their reasoning. Each later turn then becomes a branch that shares only a prefix with the text before it.

In shapes, `T` is the number of tokens.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.assistant_turns import Conversation
from jaxrl_llm.data.cells import cell_error, common_prefix_length
from jaxrl_llm.data.chat_templates import Prompt, Renderer
from jaxrl_llm.data.conversations import Message, images_in, is_trained
from jaxrl_llm.data.examples import Response
from jaxrl_llm.data.limits import check_text
from jaxrl_llm.data.passages import Passage, Tokenised, conversation_of, prompt_passage, step_passage
from jaxrl_llm.data.prompt_images import has_images, with_images, with_own_images
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import COLUMNS, FORMS, Answer, Record, Unusable, margin_of, read_record
from jaxrl_llm.data.turn_passages import turn_passages
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.packing import common_prefix


def response_passage(render: Renderer, record: Record, content: Prompt, every_turn: bool = False) -> Passage:
    """Return a response as generation would write it. `every_turn` also trains the prompt's assistant turns."""
    plain = plain_passage(render, record, content)
    if plain:
        return plain
    if isinstance(content, str) and is_unfinished(record):
        prompt = prompt_passage(render, record).text
        text = prompt + conversation_of(render, record, []).completion(prompt, content)
        return Passage(text, [(len(prompt), len(text))], plain=False, apart=True)
    reply = as_turns(content)
    conversation = conversation_of(render, record, reply)
    first = 1 if every_turn else len(conversation.messages) - len(reply)
    turns = [turn for turn, message in enumerate(conversation.messages) if turn >= first and is_trained(message)]
    if not turns:
        raise Unusable("having no assistant turn with a weight")
    trunk, *branches = turn_passages(conversation, turns)
    return trunk._replace(branches=tuple(branches))


def whole_passage(render: Renderer, record: Record, content: Prompt, verbatim: bool) -> Passage:
    """Return a prompt and response rendered as one finished conversation, for a model that reads the whole text.

    `verbatim` says that every token is trained on, so each assistant turn must be rendered in full and have weight 1.
    """
    plain = plain_passage(render, record, content)
    if plain:
        return plain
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
            raise ConfigError(
                "has a turn of weight 0, but the method trains on every token. Choose sft, or remove the weight."
            )
    start = len(prompt) if text.startswith(prompt) else common_prefix_length(text, prompt)
    return Passage(text, [(start, len(text))], plain=False)


def plain_passage(render: Renderer, record: Record, content: Prompt) -> Passage | None:
    """Return the prompt and response joined as plain text, or None if the chat template applies to the row."""
    if record.prompt is None and not isinstance(content, str):
        raise ConfigError("has messages as its response, but no prompt. Add a prompt to that row.")
    if isinstance(content, str) and (record.prompt is None or record.plain or render.is_plain(record.prompt)):
        prompt = str(record.prompt or "")
        return Passage(prompt + content, [(len(prompt), len(prompt + content))], plain=True)
    return None


def is_unfinished(record: Record) -> bool:
    """Return whether the prompt ends inside an assistant turn, which a plain-text response then completes."""
    return isinstance(record.prompt, list) and record.prompt[-1]["role"] == "assistant"


def as_turns(content: Prompt) -> list[Message]:
    """Return a response as messages, without any messages after the last assistant turn."""
    if isinstance(content, str):
        return [{"role": "assistant", "content": content}]
    assistant_turns = [turn for turn, message in enumerate(content) if message["role"] == "assistant"]
    if not assistant_turns:
        raise ConfigError("has a response with no assistant turn. Give one of its messages the role 'assistant'.")
    return content[: assistant_turns[-1] + 1]


def as_one_text(passage: Passage) -> Passage:
    """Return a passage and its branches as one text. Earlier turns keep their token ids, as they do in an episode."""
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
    """A row that has been read and rendered, but not yet tokenised."""

    record: Record
    answers: list[Answer]
    passages: list[Passage]
    margin: float = 0.0


class MaskedTokens(NamedTuple):
    """The tokens of a prompt and one response, with their loss mask.

    Branches are concatenated, and each branch starts where it diverges from the previous branch.

    Attributes:
        ids: [T] The token ids.
        trained: [T] The loss mask.
        positions: [T] Each token's position in its branch, or None if there is only one branch.
        joint: Whether the prompt and the response were tokenised as one text.
    """

    ids: np.ndarray
    trained: np.ndarray
    positions: np.ndarray | None = None
    joint: bool = False

    def shared(self) -> int:
        """Return the length of the untrained prefix that all the branches share."""
        first_trained = int(self.trained.argmax())
        if self.positions is None:
            return first_trained
        return int(self.positions[first_trained:].min())

    def response(self, start: int, answer: Answer) -> Response:
        """Return the tokens after the first `start` as a `Response`."""
        trained = self.trained.copy()
        if self.joint:  # Another response may have merged with the prompt's last token, which moves `start` back.
            trained[start : trained.argmax()] = True
        positions = None if self.positions is None else self.positions[start:] - start
        text = _answer_text(answer)
        images = tuple(images_in(answer.content))
        return Response(self.ids[start:], trained[start:], answer.reward or 0.0, text, None, positions, images)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The settings and steps that turn a row into a prompt's ids and its responses.

    Attributes:
        render: The model's renderer.
        form: The key in `FORMS` that selects which responses are taken from a row.
        column: The column that holds the prompt.
        limit: The most tokens that a prompt and one response may have together.
        separator: The text that follows each step, for the form `steps`.
        classifier: Whether the model reads only a response's last token, as a reward model does.
        pad: The padding id. A classifier skips trailing padding, as it does in transformers.
    """

    render: Renderer
    form: str = "prompts"
    column: str = "prompt"
    limit: int = 2**31
    separator: str = "\n"
    classifier: bool = False
    pad: int | None = None

    @property
    def unit(self) -> str:
        """Return the word for what a row gives, for messages that count rows."""
        return "prompt" if self.form == "prompts" else "row"

    def draft(self, row: Row) -> Draft:
        """Read a row and render its passages. Raise `Unusable` if the method has no use for the row."""
        record, answers = read(row, self.form, self.column, self.render.wraps)
        self._read_images(record, answers)
        passages = []
        characters = 0
        for passage in self._passages(record, answers):
            characters += sum(len(branch.text) for branch in (passage, *passage.branches))
            check_text(characters)
            passages.append(passage)
        margin = margin_of(record) if answers and self.form != "steps" else 0.0
        return Draft(record, answers, passages, margin)

    def _read_images(self, record: Record, answers: list[Answer]) -> None:
        """Read the images of a row's prompt and `answers`. Without a vision tower, `image` is a column like any."""
        in_response = any(has_images(answer.content, {}) for answer in answers)
        if not self.render.vision or not (in_response or has_images(record.prompt or "", record.row)):
            return
        if in_response and self.form == "answers":
            raise ConfigError(
                "has an image in a response, which the method may cut short. Move the turns up to its last image into "
                "the prompt."
            )
        self.render.vision.check_supported()
        if self.classifier or self.form == "text":
            raise ConfigError(
                "has an image, but a reward model and a method that trains on every token take only text. Choose "
                "another method, or remove the image."
            )
        if not record.prompt or record.plain or self.render.is_plain(record.prompt):
            raise ConfigError(
                "has an image, which only the chat template can place, but its prompt is plain text or is missing. "
                "Give it a prompt that is not yet rendered, and leave data.chat on."
            )
        record.prompt = with_images(record.prompt, record.row)
        answers[:] = [answer._replace(content=with_own_images(answer.content)) for answer in answers]

    def _passages(self, record: Record, answers: list[Answer]) -> Iterator[Passage]:
        """Yield one passage for each response, or a single passage for a prompt alone or for labelled steps."""
        if FORMS[self.form].pick is None:
            yield prompt_passage(self.render, record)
        elif self.form == "steps":
            yield step_passage(self.render, record, [str(answer.content) for answer in answers], self.separator)
        else:
            yield from (self.passage(record, answer.content) for answer in answers)

    def passage(self, record: Record, content: Prompt) -> Passage:
        """Return the rendered text of a row's prompt followed by the response `content`."""
        every_turn = self.form == "demonstrations" and content is record.reply
        if record.transcribed and isinstance(content, str):
            content = content.strip()
        return self._render_response(record, content, every_turn)

    def _render_response(self, record: Record, content: Prompt, every_turn: bool) -> Passage:
        """Return a response's passage for this form. The encoder that resumes format-1 runs overrides this method."""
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
        """Yield the prompt's [T] ids with the responses. A text that is over the limit yields several such pairs."""
        if not draft.answers:
            yield sequences[0].ids, ()
            return
        if self.form == "steps":
            yield self._encode_steps(draft, sequences[0])
            return
        marked = list(map(self.marked, draft.passages, sequences))
        first = marked[0]
        # The prompt is the longest untrained prefix that all the responses share.
        start = min(tokens.shared() for tokens in marked)
        if self.classifier:
            start = min(start, *(max(sequence.spans[0][0], 1) for sequence in sequences))
        for other in marked[1:]:
            start = common_prefix(first.ids[:start], other.ids)
        if start == 0:
            raise ConfigError("has responses that share no first token. Give them a prompt.")
        if len(first.ids) > self.limit and self.splits(draft):
            for piece_start in range(1, len(first.ids), self.limit - 1):
                # The prompt of each piece is the last token of the previous piece.
                piece = slice(piece_start, piece_start + self.limit - 1)
                response = Response(first.ids[piece], first.trained[piece], 1.0, _answer_text(draft.answers[0]))
                yield first.ids[piece_start - 1 : piece_start], (response,)
        else:
            pairs = zip(marked, draft.answers, strict=True)
            yield first.ids[:start], tuple(tokens.response(start, answer) for tokens, answer in pairs)

    def marked(self, passage: Passage, sequence: Tokenised) -> MaskedTokens:
        """Return the ids and the loss mask of a passage, followed by those of its branches."""
        ids, trained = self._ids_and_mask(passage, sequence)
        if not passage.branches:
            return MaskedTokens(ids, trained, joint=passage.plain and not self.classifier)
        parts = [(ids, trained, np.arange(len(ids)))]
        for branch, tokens in zip(passage.branches, sequence.branches, strict=True):
            previous_ids = ids
            spans = [(tokens.offset + start, tokens.offset + stop) for start, stop in tokens.spans]
            full_ids = np.concatenate([previous_ids[: tokens.offset], tokens.ids])
            ids, trained = self._ids_and_mask(branch, Tokenised(full_ids, spans))
            shared = common_prefix(previous_ids, ids[: trained.argmax()])
            parts.append((ids[shared:].copy(), trained[shared:].copy(), np.arange(shared, len(ids))))
        ids, trained, positions = map(np.concatenate, zip(*parts, strict=True))
        return MaskedTokens(ids, trained, None if positions[-1] == len(ids) - 1 else positions.astype(np.int32))

    def _ids_and_mask(self, passage: Passage, sequence: Tokenised) -> tuple[np.ndarray, np.ndarray]:
        """Return the [T] ids, with a stop token added if the response has none, and their [T] loss mask."""
        ids = sequence.ids
        spans = sequence.spans
        stop_ids = self.render.stop_ids
        last_start = spans[-1][0]
        # Plain text must end in a stop token. In templated text, the stop token may be anywhere in the last turn.
        tail = ids[max(last_start, len(ids) - 1) :] if passage.plain else ids[last_start:]
        needs_stop = passage.plain or not self.classifier
        if stop_ids and needs_stop and set(stop_ids).isdisjoint(tail.tolist()):
            ids = np.append(ids, np.int32(stop_ids[0]))
            spans = [*spans[:-1], (last_start, len(ids))]
        if self.classifier:
            ids = ids[: np.flatnonzero(ids != self.pad).max(initial=0) + 1]
            spans = [(len(ids) - 1, len(ids))]
        trained = np.zeros(len(ids), bool)
        for start, stop in spans:
            trained[max(start, 1) : stop] = True  # Nothing predicts the first token, so it cannot be trained on.
        if not trained.any():
            raise Unusable("having no token to train on")
        return ids, trained

    def _encode_steps(self, draft: Draft, sequence: Tokenised) -> tuple[np.ndarray, tuple[Response, ...]]:
        """Return the prompt's [T] ids, and a response with a label on the last token of each labelled step.

        Any text after the last labelled step is left out.
        """
        steps = zip(sequence.spans, draft.answers, strict=True)
        labels = {stop - 1: step.reward for (_, stop), step in steps if step.reward is not None and stop > 1}
        if not labels:
            raise Unusable("having no token to train on")
        start = min(max(sequence.spans[0][0], 1), min(labels))
        ids = sequence.ids[start : max(labels) + 1]
        text = self.separator.join(map(_answer_text, draft.answers))
        trained = np.isin(start + np.arange(len(ids)), list(labels))
        step_labels = np.array(list(labels.values()), np.float32)
        return sequence.ids[:start], (Response(ids, trained, float(step_labels.min()), text, step_labels),)


def read(row: Row, form: str, column: str, chat: bool) -> tuple[Record, list[Answer]]:
    """Return a row's record, and the responses that `form` takes from the row. This needs no tokenizer."""
    pick = FORMS[form].pick
    record = read_record(row, column, chat, only_prompt=pick is None)
    if column not in row and (column != "prompt" or (record.prompt is None and pick is None)):
        raise ConfigError(f"has no column {column!r}, which data.prompt names. {suggest(column, row)}")
    if record.prompt is None and not record.plain and (pick is None or column in row):
        raise cell_error(row[column], column, "A prompt must be text that is not blank, or a list of messages.")
    if pick is None:
        return record, []
    record.prompt = record.asked or record.prompt
    answers = pick(record)
    if record.prompt is None and not _needs_no_prompt(record):
        suggestion = suggest("prompt", row).replace("Choose from", "Its columns are")
        raise ConfigError(f"has a response and no column 'prompt'. {suggestion} Set data.prompt.")
    return record, answers


def _needs_no_prompt(record: Record) -> bool:
    """Return whether the row is a standalone text or pair of texts, with no column that could be a prompt."""
    if record.plain:
        return record.row.keys() <= set(COLUMNS) - {"text"}
    return not (record.column("completion") or record.column("list") or record.pair())


def _answer_text(answer: Answer) -> str:
    content = answer.content
    return content if isinstance(content, str) else "\n".join(str(message["content"]) for message in content)
