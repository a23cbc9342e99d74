"""This module finds the prompt and the responses in a row, whichever published format the row has.

`read_record` reads a row's prompt. `FORMS` then maps each data form, such as `pairs` or `demonstrations`, to the
function that takes that form's responses from the row. A method names its form. docs/how-to/data.md lists both the
formats and the forms.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jaxrl_llm.data.cells import (
    as_label,
    as_list,
    as_number,
    as_text,
    cell_error,
    common_prefix_length,
    is_blank,
    parsed,
)
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import REASONING, Message, as_content, as_tools, from_transcript
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, suggest

_ScoreRange = Literal["", "0 or 1", "from 0 to 1"]  # The empty string allows any score.
_BINARY: _ScoreRange = "0 or 1"
_UNIT_INTERVAL: _ScoreRange = "from 0 to 1"

# Each field may be in any of these columns. The first column that a row has is the one that is read.
_COLUMNS = {
    "conversation": ("messages", "conversations", "conversation"),
    "completion": ("completion", "response", "output"),
    "score": ("score", "reward"),
    "list": ("completions", "responses", "steps"),
    "scores": ("scores", "rewards"),
    "chosen_score": ("score_chosen", "chosen_score", "chosen_reward", "chosen_rating"),
    "rejected_score": ("score_rejected", "rejected_score", "rejected_reward", "rejected_rating"),
}
COLUMNS = (
    *itertools.chain(*_COLUMNS.values()),
    *("text", "instruction", "input", "history", "system", "tools", "chosen", "rejected", "margin", "label", "labels"),
    "chance",
)
RESPONSE_COLUMNS = (
    *(name for field, names in _COLUMNS.items() if field != "conversation" for name in names),
    "chosen",
    "rejected",
    "margin",
    "chance",
    "label",
    "labels",
)


class Answer(NamedTuple):
    """A response that a row gives, with its score if it has one. The response is text or the turns after the prompt."""

    content: Prompt
    reward: float | None = None


@dataclasses.dataclass(slots=True)
class Record:
    """A row with its prompt parsed.

    Responses are parsed only on request, so a method that samples its own responses is not stopped by bad ones.

    Attributes:
        row: All the row's columns.
        prompt: The prompt, or None if the row has none.
        system: The row's own system prompt.
        template_args: The row's variables for the chat template, such as `tools`.
        plain: Whether the responses continue the prompt as plain text, whatever the chat template.
        transcribed: Whether the prompt was a "Human: ... Assistant:" transcript, whose responses start with a space.
        implied: The chosen and rejected responses, if the prompt was taken from the prefix that they share.
        reply: The last assistant turn, if the row is a conversation.
        asked: The turns before `reply`.
    """

    row: Row
    prompt: Prompt | None = None
    system: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    plain: bool = False
    transcribed: bool = False
    implied: list[Prompt] = dataclasses.field(default_factory=list)
    reply: list[Message] | None = None
    asked: list[Message] | None = None

    def column(self, field: str) -> str | None:
        """Return the name of the row's column that holds `field`, such as "score", or None if there is none."""
        for name in _COLUMNS[field]:
            if self.row.get(name) is not None:
                return name
        return None

    def spellings(self, column: str) -> tuple[str, ...]:
        """Return the other columns that may stand in for `column`."""
        scores = (*_COLUMNS["chosen_score"], *_COLUMNS["rejected_score"])
        others = {"label": _COLUMNS["score"], "score_chosen": scores, "completion": ("text", *_COLUMNS["conversation"])}
        return (*_COLUMNS.get(column, ()), *others.get(column, ()))

    def number(self, field: str) -> float | None:
        """Return `field` as a number, or None if it is missing or blank."""
        name = self.column(field)
        return None if name is None or is_blank(self.row[name]) else as_number(self.row[name], name)

    def label(self) -> bool | None:
        """Return the row's binary label, or None if it is missing or blank."""
        return None if is_blank(self.row.get("label")) else as_label(self.row["label"], "label")

    def single(self) -> Prompt | None:
        """Return the row's completion, or else its last assistant turn, or else its `text` if it has no prompt."""
        name = self.column("completion")
        if name:
            return as_content(self.row[name], name)
        if self.reply:
            return self.reply
        if self.prompt is None and self.row.get("text") is not None:
            return as_text(self.row["text"], "text")
        return None

    def pair(self) -> list[Answer]:
        """Return the chosen and the rejected response, or an empty list if the row has neither."""
        names = ("chosen", "rejected")
        if all(self.row.get(name) is None for name in names):
            return []
        contents = self.implied or [as_content(self.row.get(name), name) for name in names]
        return [Answer(content, self.number(f"{name}_score")) for content, name in zip(contents, names, strict=True)]

    def listed(self, *, steps: bool = False) -> list[Answer]:
        """Return a list of responses with their scores or, with `steps`, one response's steps with their labels.

        A step's label may be None. The result is empty if the row has no list, or has the other kind of list.
        """
        name = self.column("list")
        holds_steps = name == "steps" or self.row.get("labels") is not None
        if name is None or steps != holds_steps:
            return []
        read_item = as_text if steps else as_content
        contents = [read_item(item, name) for item in as_list(self.row[name], name)]
        score_column = "labels" if steps else self.column("scores")
        if score_column is None:
            return [Answer(content) for content in contents]
        scores = as_list(self.row.get(score_column), score_column)
        if len(scores) != len(contents):
            advice = f"It must have one for each of the {len(contents)} in {name!r}."
            raise cell_error(self.row[score_column], score_column, advice)
        rewards = [None if steps and score is None else as_number(score, score_column) for score in scores]
        return list(map(Answer, contents, rewards))


def read_record(row: Row, column: str, chat: bool, only_prompt: bool = False) -> Record:
    """Return a row's record, with its prompt, system prompt and template variables.

    Args:
        column: The column that holds the prompt. Without it, the prompt is derived from the row's other columns.
        chat: Whether a "Human: ... Assistant: ..." transcript is converted to messages.
        only_prompt: Whether a prompt in `column` is final, even if the row also has conversations.
    """
    record = Record(row, system=None if is_blank(row.get("system")) else as_text(row["system"], "system"))
    arguments = parsed(row.get("chat_template_kwargs"))
    if isinstance(arguments, Mapping):
        record.template_args = dict(arguments)
    if not is_blank(row.get("enable_thinking")):  # verl stores this variable as a column.
        record.template_args["enable_thinking"] = as_label(row["enable_thinking"], "enable_thinking")
    tools = as_tools(row.get("tools"))
    if tools:
        record.template_args["tools"] = tools

    if column in row and (not is_blank(row[column]) or column != "prompt"):
        _read_prompt(record, column, chat)
        if only_prompt and column not in _COLUMNS["conversation"]:
            return record
    elif not is_blank(row.get("instruction")) or not is_blank(row.get("input")):
        record.prompt = _from_alpaca(row, record.system, chat)

    if row.get("chosen") is not None and row.get("rejected") is not None:
        _read_implicit_prompt(record, chat)
    name = record.column("conversation")
    if name and not record.implied and (record.prompt is None or not record.column("completion")):
        _read_conversation(record, name)
    return record


def _read_implicit_prompt(record: Record, chat: bool) -> None:
    """Take the prompt from the prefix that `chosen` and `rejected` share, if they include their prompt."""
    chosen = as_content(record.row["chosen"], "chosen")
    rejected = as_content(record.row["rejected"], "rejected")
    chosen_turns = _as_full_conversation(chosen, chat)
    rejected_turns = _as_full_conversation(rejected, chat)
    has_prompt = record.prompt is not None or record.column("conversation")
    if chosen_turns and rejected_turns:
        record.prompt, record.implied = _split_shared_turns(chosen_turns, rejected_turns)
    elif not has_prompt and isinstance(chosen, str) and isinstance(rejected, str):
        record.prompt, record.implied = _split_shared_text(chosen, rejected)
        record.plain = True


def _as_full_conversation(content: Prompt, chat: bool) -> list[Message] | None:
    """Return the turns of a response that starts with its own prompt, or None for any other response."""
    if isinstance(content, str):
        return from_transcript(content) if chat else None
    return content if content[0]["role"] != "assistant" else None


def _read_prompt(record: Record, column: str, chat: bool) -> None:
    """Set the record's prompt from `column`. With `chat`, a transcript that ends in "Assistant:" becomes messages."""
    value = record.row[column]
    if is_blank(value):
        raise cell_error(value, column, "A prompt must be text that is not blank, or a list of messages.")
    record.prompt = as_content(value, column)
    turns = from_transcript(record.prompt) if chat else None
    if turns and turns[-1] == {"role": "assistant", "content": ""}:
        record.prompt = turns[:-1]
        record.transcribed = True


def _from_alpaca(row: Row, system: str | None, chat: bool) -> Prompt:
    """Return the prompt of a row in Alpaca's format, with `instruction`, `input` and perhaps `history`."""
    names = [name for name in ("instruction", "input") if not is_blank(row.get(name))]
    if len(names) == 1:
        content = as_content(row[names[0]], names[0])
        if isinstance(content, list):
            return content
    question = "\n\n".join(as_text(row[name], name) for name in names)
    history = [] if is_blank(row.get("history")) else as_list(row["history"], "history")
    exchanges = [exchange for exchange in history if isinstance(exchange, list | tuple) and len(exchange) == 2]
    if len(exchanges) < len(history):
        raise cell_error(history, "history", "It must be a list of [question, answer].")
    texts = [as_text(text, "history") for exchange in exchanges for text in exchange]
    texts.append(question)
    if not chat:
        paragraphs = [system, *texts] if system else texts
        return "\n\n".join(paragraphs) + "\n\n"
    if not history:
        return question
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _read_conversation(record: Record, name: str) -> None:
    """Set the record's prompt and reply from the conversation in column `name`.

    In training, turns after the last assistant turn stay in the prompt only if another column has the responses.
    """
    content = as_content(record.row[name], name)
    messages = from_transcript(content) if isinstance(content, str) else content
    if messages is None:
        raise cell_error(content, name, "It must be a list of messages with 'role' and 'content'.")
    has_responses = record.row.get("chosen") is not None or record.column("completion") or record.column("list")
    replies = [turn for turn, message in enumerate(messages) if message["role"] == "assistant" and turn > 0]
    if replies and (not has_responses or replies[-1] == len(messages) - 1):
        record.asked = messages[: replies[-1]]
        record.reply = [messages[replies[-1]]]
    record.prompt = messages[:-1] if messages[-1]["role"] == "assistant" and replies else messages


def _split_shared_turns(chosen: list[Message], rejected: list[Message]) -> tuple[Prompt, list[Prompt]]:
    """Return the turns that two conversations share as the prompt, and the rest of each as its response."""
    for start in range(min(common_prefix_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1), 0, -1):
        if chosen[start]["role"] == rejected[start]["role"] == "assistant":
            return chosen[:start], [chosen[start:], rejected[start:]]
    raise ConfigError("has a chosen and a rejected conversation that share no prompt. Start both with the same turns.")


def _split_shared_text(chosen: str, rejected: str) -> tuple[Prompt | None, list[Prompt]]:
    """Return the shared prefix of two texts as the prompt, and the rest of each as its response.

    The split is at the last shared space or newline, which goes with the next word.
    """
    shared = chosen[: common_prefix_length(chosen, rejected)]
    start = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return chosen[:start] or None, [chosen[start:], rejected[start:]]


class Unusable(Exception):
    """Raised for a valid row that the method has no use for. The row is dropped, and the message is the reason."""


class Form(NamedTuple):
    """The responses that one kind of method takes from a row.

    Attributes:
        pick: The function that returns the responses, or None if the method needs only prompts.
        fewest: The smallest number of responses that a row yields.
    """

    pick: Callable[[Record], list[Answer]] | None = None
    fewest: int = 1


def _missing_column_error(record: Record, what: str, column: str) -> ConfigError:
    """Return the error for a row that lacks `what`, pointing at an empty cell or a column named like `column`."""
    for name in (column, *record.spellings(column)):
        if name in record.row and is_blank(record.row[name]):
            return ConfigError(f"has an empty cell in column {name!r}. Fill it in, or leave that row out.")
    suggestion = suggest(column, record.row).replace("Choose from", "Its columns are")
    return ConfigError(f"has no {what}. {suggestion} Set data.rename or data.map.")


def _ranked_answers(record: Record) -> list[Answer]:
    """Return the row's pair in its given order, or else its list of responses, best first. Scores may be None."""
    pair = record.pair()
    if pair:
        return pair
    answers = record.listed()
    if not answers and record.single() is None and record.row.get(record.column("list") or "") == []:
        raise Unusable("having no response")
    return _best_first(answers)


def _best_first(answers: list[Answer]) -> list[Answer]:
    """Return the answers by falling score. Ties, and answers with no scores, keep their order."""
    return sorted(answers, key=lambda answer: -(answer.reward or 0))


def _with_scores(answers: list[Answer], by_rank: bool = False) -> list[Answer]:
    """Return the answers with scores. If any score is missing, or with `by_rank`, scores fall evenly from 1 to 0."""
    if not by_rank and all(answer.reward is not None for answer in answers):
        return answers
    return [Answer(answer.content, 1 - rank / max(len(answers) - 1, 1)) for rank, answer in enumerate(answers)]


def _check_scores(answers: list[Answer], score_range: _ScoreRange) -> list[Answer]:
    """Return the answers, or raise `ConfigError` if a score is outside `score_range`."""
    for _, score in answers:
        if score is None or not score_range:
            continue
        is_allowed = score in (0, 1) if score_range == _BINARY else 0 <= score <= 1
        if not is_allowed:
            raise ConfigError(
                f"has the score {score:g}, but the method needs scores {score_range}. Scale them in data.map."
            )
    return answers


def _pick_best(record: Record) -> list[Answer]:
    """Return the response to imitate: the row's only response, or the best of its pair or list."""
    content = record.single()
    if content is None:
        ranked = _ranked_answers(record)
        if not ranked and record.column("conversation"):
            raise Unusable("having no assistant turn")
        if not ranked:
            what = "response to imitate, such as a column 'completion', 'messages' or 'text'"
            raise _missing_column_error(record, what, "completion")
        if all(answer.reward == 0 for answer in ranked):
            raise Unusable("having no response that scores other than 0")
        content = ranked[0].content
    elif record.label() is False:
        raise Unusable("being labelled bad")
    if _is_empty(content):
        raise Unusable("having an empty response")
    return [Answer(content, 1.0)]


def _is_empty(content: Prompt) -> bool:
    """Return whether a response has no text, reasoning or tool call."""
    if isinstance(content, str):
        return is_blank(content)
    return all(is_blank(turn.get("tool_calls") or turn.get(REASONING) or turn["content"]) for turn in content)


def _pick_text(record: Record) -> list[Answer]:
    """Return the row's text, or else its best response.

    The label of a text with no prompt is ignored, because it is a class, such as a topic, and says nothing of quality.
    """
    text = record.single() if record.prompt is None else None
    if isinstance(text, str) and is_blank(text):
        raise Unusable("being blank")
    return [Answer(text, 1.0)] if text else _pick_best(record)


def _pick_list(record: Record, score_range: _ScoreRange = "") -> list[Answer]:
    """Return all the row's responses with scores, best first. A pair's own scores count only with a `score_range`."""
    ranked = _ranked_answers(record)
    if not ranked:
        raise _missing_column_error(record, "columns 'chosen' and 'rejected', and no list in 'completions'", "chosen")
    scored = _with_scores(ranked, by_rank=bool(record.pair()) and not score_range)
    _check_scores(scored, score_range)
    if len({answer.reward for answer in scored}) < 2:
        raise Unusable("having no two responses that differ in score")
    return _best_first(scored)


def _pick_pair(record: Record) -> list[Answer]:
    """Return the best and the worst response, with the scores 1 and 0."""
    ranked = _pick_list(record)
    return _with_scores([ranked[0], ranked[-1]], by_rank=True)


def _pick_soft_pair(record: Record) -> list[Answer]:
    """Return a pair whose scores are `chance`, the probability that the chosen response is better, and 1 - `chance`."""
    pair = record.pair()
    if not pair or is_blank(record.row.get("chance")):
        raise _missing_column_error(record, "pair with the 'chance' that its chosen response is better", "chance")
    chance = as_number(record.row["chance"], "chance")
    return _check_scores([pair[0]._replace(reward=chance), pair[1]._replace(reward=1 - chance)], _UNIT_INTERVAL)


def _pick_scored_pair(record: Record) -> list[Answer]:
    """Return the row's pair, or the best and the worst of its list, with the scores that the row gives them."""
    ranked = _ranked_answers(record)
    if not ranked or any(answer.reward is None for answer in ranked):
        raise _missing_column_error(
            record, "pair with 'score_chosen' and 'score_rejected', and no list with 'scores'", "score_chosen"
        )
    if len(ranked) < 2:
        raise Unusable("having one response")
    return [ranked[0], ranked[-1]]


def _pick_feedback(record: Record, score_range: _ScoreRange = "", default: float | None = None) -> list[Answer]:
    """Return the row's responses, each with its own score or label. A single response with neither gets `default`."""
    content = record.single()
    binary = score_range == _BINARY
    if content is not None:
        # If a row has both a label and a score, a binary form reads the label and the other forms read the score.
        score = None if binary and record.label() is not None else record.number("score")
        reward = record.label() if score is None else score
        if reward is not None:
            return _check_scores([Answer(content, float(reward))], score_range)
    ranked = _ranked_answers(record)
    if ranked:
        return _check_scores(_with_scores(ranked, by_rank=binary and bool(record.pair())), score_range)
    if content is None:
        raise _missing_column_error(record, "response, such as a column 'completion' or 'messages'", "completion")
    if default is None:
        raise _missing_column_error(record, "column 'label' or 'score'", "label")
    return [Answer(content, default)]


def _pick_negative(record: Record) -> list[Answer]:
    """Return the worst of the row's responses, or its only response unless that is labelled good."""
    ranked = _ranked_answers(record)
    worst = ranked[-1]._replace(reward=0.0) if len(ranked) > 1 else _pick_feedback(record, _BINARY, 0.0)[-1]
    if worst.reward:
        raise Unusable("being labelled good")
    return [worst]


def _pick_steps(record: Record) -> list[Answer]:
    """Return the steps of the row's response, each with a label from 0 to 1 or None."""
    if record.column("list") is None or record.row.get("labels") is None:
        raise _missing_column_error(record, "steps in 'completions' or 'steps', with their 'labels'", "labels")
    steps = record.listed(steps=True)
    if all(step.reward is None for step in steps):
        raise Unusable("having no labelled step")
    return _check_scores(steps, _UNIT_INTERVAL)


FORMS = {
    "prompts": Form(),
    "text": Form(_pick_text),
    "demonstrations": Form(_pick_best),
    "answers": Form(_pick_best),
    "pairs": Form(_pick_pair, 2),
    "scored_pairs": Form(_pick_scored_pair, 2),
    "soft_pairs": Form(_pick_soft_pair, 2),
    "lists": Form(_pick_list, 2),
    "rated_lists": Form(functools.partial(_pick_list, score_range=_UNIT_INTERVAL), 2),
    "rewards": Form(_pick_feedback),
    "ratings": Form(functools.partial(_pick_feedback, score_range=_UNIT_INTERVAL)),
    "ratings_or_demonstrations": Form(functools.partial(_pick_feedback, score_range=_UNIT_INTERVAL, default=1.0)),
    "labels": Form(functools.partial(_pick_feedback, score_range=_BINARY)),
    "labels_or_negatives": Form(functools.partial(_pick_feedback, score_range=_BINARY, default=0.0)),
    "negatives": Form(_pick_negative),
    "steps": Form(_pick_steps),
}


def margin_of(record: Record) -> float:
    """Return the row's `margin` column, or 0 if it is missing or blank."""
    value = record.row.get("margin")
    return 0.0 if is_blank(value) else as_number(value, "margin")
