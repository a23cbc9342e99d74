"""What a row says, in whichever published form it says it. docs/how-to/data.md lists them.

What each kind of method takes from a row. A method names one of these as its `form`; docs/how-to/data.md lists them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxrl_llm.data.cells import as_label, as_list, as_number, as_text, common_length, is_blank, parsed, wrong
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import REASONING, Message, as_content, as_tools, from_transcript
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, suggest

# For each thing, the columns that may hold it. The first that a row has is read.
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
    *(name for thing, names in _COLUMNS.items() if thing != "conversation" for name in names),
    "chosen",
    "rejected",
    "margin",
    "chance",
    "label",
    "labels",
)


class Answer(NamedTuple):
    content: Prompt  # text, or the messages that follow the prompt
    reward: float | None = None


@dataclasses.dataclass(slots=True)
class Record:
    """Responses are read when asked for, so that a method which samples its own is not held to them."""

    row: Row
    prompt: Prompt | None = None
    system: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    plain: bool = False  # whether the responses continue the prompt, whatever the chat template
    transcribed: bool = False  # whether the prompt was a transcript, whose responses start with a space
    implied: list[Prompt] = dataclasses.field(default_factory=list)  # a pair, without the prompt that both began with
    reply: list[Message] | None = None  # a conversation's last assistant turn
    asked: list[Message] | None = None  # the turns before that

    def column(self, thing: str) -> str | None:
        return next((name for name in _COLUMNS[thing] if self.row.get(name) is not None), None)

    def spellings(self, column: str) -> tuple[str, ...]:
        """Return the other columns that may stand in for `column`."""
        scores = (*_COLUMNS["chosen_score"], *_COLUMNS["rejected_score"])
        others = {"label": _COLUMNS["score"], "score_chosen": scores, "completion": ("text", *_COLUMNS["conversation"])}
        return (*_COLUMNS.get(column, ()), *others.get(column, ()))

    def number(self, thing: str) -> float | None:
        name = self.column(thing)
        return None if name is None or is_blank(self.row[name]) else as_number(self.row[name], name)

    def label(self) -> bool | None:
        return None if is_blank(self.row.get("label")) else as_label(self.row["label"], "label")

    def single(self) -> Prompt | None:
        """The row's one response."""
        if name := self.column("completion"):
            return as_content(self.row[name], name)
        text = self.row.get("text") if self.prompt is None else None
        return self.reply or (None if text is None else as_text(text, "text"))

    def pair(self) -> list[Answer]:
        names = ("chosen", "rejected")
        if all(self.row.get(name) is None for name in names):
            return []
        contents = self.implied or [as_content(self.row.get(name), name) for name in names]
        return [Answer(content, self.number(f"{name}_score")) for content, name in zip(contents, names, strict=True)]

    def listed(self, *, steps: bool = False) -> list[Answer]:
        """Several responses and their scores; or one's `steps` and their labels, of which some may be null."""
        name, marks = self.column("list"), "labels" if steps else self.column("scores")
        if name is None or (steps != (name == "steps" or self.row.get("labels") is not None)):
            return []
        contents = [(as_text if steps else as_content)(item, name) for item in as_list(self.row[name], name)]
        if marks is None:
            return [Answer(content) for content in contents]
        if len(values := as_list(self.row.get(marks), marks)) != len(contents):
            raise wrong(self.row[marks], marks, f"It must have one for each of the {len(contents)} in {name!r}.")
        rewards = [None if steps and value is None else as_number(value, marks) for value in values]
        return list(map(Answer, contents, rewards))


def read_record(row: Row, column: str, chat: bool, only_prompt: bool = False) -> Record:
    """`column` is the prompt's. With `chat`, transcripts become messages.

    With `only_prompt`, a prompt in that column is final, whatever conversations stand beside it.
    """
    record = Record(row, system=None if is_blank(row.get("system")) else as_text(row["system"], "system"))
    if isinstance(arguments := parsed(row.get("chat_template_kwargs")), Mapping):
        record.template_args = dict(arguments)
    if not is_blank(row.get("enable_thinking")):  # verl has it as a column.
        record.template_args["enable_thinking"] = as_label(row["enable_thinking"], "enable_thinking")
    if tools := as_tools(row.get("tools")):
        record.template_args["tools"] = tools
    if column in row and (not is_blank(row[column]) or column != "prompt"):
        _read_prompt(record, column, chat)
        if only_prompt and column not in _COLUMNS["conversation"]:
            return record
    elif not is_blank(row.get("instruction")) or not is_blank(row.get("input")):
        record.prompt = _from_alpaca(row, record.system, chat)

    if row.get("chosen") is not None and row.get("rejected") is not None:
        pair = [as_content(row[name], name) for name in ("chosen", "rejected")]
        turns = [from_transcript(each) or each for each in pair] if chat else pair
        if all(isinstance(each, list) and each[0]["role"] != "assistant" for each in turns):
            record.prompt, record.implied = _common_turns(*turns)  # type: ignore[arg-type]
        elif record.prompt is None and not record.column("conversation") and all(isinstance(x, str) for x in pair):
            (record.prompt, record.implied), record.plain = _common_text(*pair), True  # type: ignore[arg-type]
    name = record.column("conversation")
    if name and not record.implied and (record.prompt is None or not record.column("completion")):
        _read_conversation(record, name)
    return record


def _read_prompt(record: Record, column: str, chat: bool) -> None:
    if is_blank(value := record.row[column]):
        raise wrong(value, column, "A prompt must be text that is not blank, or a list of messages.")
    record.prompt = as_content(value, column)
    if chat and (turns := from_transcript(record.prompt)) and turns[-1] == {"role": "assistant", "content": ""}:
        record.prompt, record.transcribed = turns[:-1], True


def _from_alpaca(row: Row, system: str | None, chat: bool) -> Prompt:
    names = [name for name in ("instruction", "input") if not is_blank(row.get(name))]
    if len(names) == 1 and isinstance(messages := as_content(row[names[0]], names[0]), list):
        return messages
    parts = [as_text(row[name], name) for name in names]
    history = [] if is_blank(row.get("history")) else as_list(row["history"], "history")
    if any(not isinstance(exchange, list | tuple) or len(exchange) != 2 for exchange in history):
        raise wrong(history, "history", "It must be a list of [question, answer].")
    said = [*(as_text(text, "history") for exchange in history for text in exchange), "\n\n".join(parts)]
    if not chat:
        return "\n\n".join([*filter(None, [system]), *said, ""])
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)] if history else said[0]


def _read_conversation(record: Record, name: str) -> None:
    """What follows its last assistant turn is the prompt's only if the row has responses of its own."""
    if isinstance(messages := as_content(record.row[name], name), str):
        if (turns := from_transcript(messages)) is None:
            raise wrong(messages, name, "It must be a list of messages with 'role' and 'content'.")
        messages = turns
    own = record.row.get("chosen") is not None or record.column("completion") or record.column("list")
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant" and place]
    if replies and (not own or replies[-1] == len(messages) - 1):
        record.asked, record.reply = messages[: replies[-1]], [messages[replies[-1]]]
    record.prompt = messages[:-1] if messages[-1]["role"] == "assistant" and replies else messages


def _common_turns(chosen: list[Message], rejected: list[Message]) -> tuple[Prompt, list[Prompt]]:
    for start in range(min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1), 0, -1):
        if chosen[start]["role"] == rejected[start]["role"] == "assistant":
            return chosen[:start], [chosen[start:], rejected[start:]]
    raise ConfigError("has a chosen and a rejected conversation that share no prompt. Start both with the same turns.")


def _common_text(chosen: str, rejected: str) -> tuple[Prompt | None, list[Prompt]]:
    """Up to the last space that both have, which goes with the next word."""
    shared = chosen[: common_length(chosen, rejected)]
    start = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return chosen[:start] or None, [chosen[start:], rejected[start:]]


class Unusable(Exception):
    """A sound row that the method has no use for. It is dropped and counted, with this as the reason."""


class Form(NamedTuple):
    pick: Callable[[Record], list[Answer]] | None = None
    fewest: int = 1  # responses in a row


def _missing(record: Record, what: str, column: str) -> ConfigError:
    for name in (column, *record.spellings(column)):
        if name in record.row and is_blank(record.row[name]):
            return ConfigError(f"has an empty cell in column {name!r}. Fill it in, or leave that row out.")
    near = suggest(column, record.row)
    return ConfigError(f"has no {what}. {near.replace('Choose from', 'Its columns are')} Set data.rename or data.map.")


def _ranked(record: Record) -> list[Answer]:
    """A pair as it is, or a list, best first. Either may have no scores."""
    if pair := record.pair():
        return pair
    answers = record.listed()
    if not answers and record.single() is None and record.row.get(record.column("list") or "") == []:
        raise Unusable("having no response")
    return answers if not answers or answers[0].reward is None else sorted(answers, key=lambda a: -(a.reward or 0))


def _scored(answers: list[Answer], by_rank: bool = False) -> list[Answer]:
    """Where there are no scores, ranks fall evenly from 1 to 0."""
    if not by_rank and all(answer.reward is not None for answer in answers):
        return answers
    return [Answer(answer.content, 1 - place / max(len(answers) - 1, 1)) for place, answer in enumerate(answers)]


def _within(answers: list[Answer], rule: str) -> list[Answer]:
    for reward in (answer.reward for answer in answers if answer.reward is not None):
        if not {"0 or 1": reward in (0, 1), "from 0 to 1": 0 <= reward <= 1}.get(rule, True):
            raise ConfigError(f"has the score {reward:g}, but the method needs scores {rule}. Scale them in data.map.")
    return answers


def _best(record: Record) -> list[Answer]:
    if (content := record.single()) is None:
        if not (ranked := _ranked(record)):
            if record.column("conversation"):
                raise Unusable("having no assistant turn")
            raise _missing(
                record, "response to imitate, such as a column 'completion', 'messages' or 'text'", "completion"
            )
        if all(answer.reward == 0 for answer in ranked):
            raise Unusable("having no response that scores other than 0")
        content = ranked[0].content
    elif record.label() is False:
        raise Unusable("being labelled bad")
    said = (
        [content]
        if isinstance(content, str)
        else [m.get("tool_calls") or m.get(REASONING) or m["content"] for m in content]
    )
    if all(map(is_blank, said)):
        raise Unusable("having an empty response")
    return [Answer(content, 1.0)]


def _any_text(record: Record) -> list[Answer]:
    """The label of a text with no prompt is a class, such as its topic, and no verdict."""
    text = record.single() if record.prompt is None else None
    if isinstance(text, str) and is_blank(text):
        raise Unusable("being blank")
    return [Answer(text, 1.0)] if text else _best(record)


def _list(record: Record, rule: str = "") -> list[Answer]:
    if not (ranked := _ranked(record)):
        raise _missing(record, "columns 'chosen' and 'rejected', and no list in 'completions'", "chosen")
    ranked = _within(_scored(ranked, by_rank=bool(record.pair()) and not rule), rule)
    if len({answer.reward for answer in ranked}) < 2:
        raise Unusable("having no two responses that differ in score")
    return sorted(ranked, key=lambda answer: -(answer.reward or 0))


def _pair(record: Record) -> list[Answer]:
    ranked = _list(record)
    return _scored([ranked[0], ranked[-1]], by_rank=True)


def _soft_pair(record: Record) -> list[Answer]:
    if not (pair := record.pair()) or is_blank(record.row.get("chance")):
        raise _missing(record, "pair with the 'chance' that its chosen response is better", "chance")
    chance = as_number(record.row["chance"], "chance")
    return _within([pair[0]._replace(reward=chance), pair[1]._replace(reward=1 - chance)], _UNIT)


def _scored_pair(record: Record) -> list[Answer]:
    if not (ranked := _ranked(record)) or any(answer.reward is None for answer in ranked):
        raise _missing(
            record, "pair with 'score_chosen' and 'score_rejected', and no list with 'scores'", "score_chosen"
        )
    if len(ranked) < 2:
        raise Unusable("having one response")
    return [ranked[0], ranked[-1]]


def _feedback(record: Record, rule: str = "", default: float | None = None) -> list[Answer]:
    content, binary = record.single(), rule == "0 or 1"
    if content is not None:
        score = None if binary and record.label() is not None else record.number("score")
        if (reward := record.label() if score is None else score) is not None:
            return _within([Answer(content, float(reward))], rule)
    if ranked := _ranked(record):
        return _within(_scored(ranked, by_rank=binary and bool(record.pair())), rule)
    if content is None:
        raise _missing(record, "response, such as a column 'completion' or 'messages'", "completion")
    if default is None:
        raise _missing(record, "column 'label' or 'score'", "label")
    return [Answer(content, default)]


def _negative(record: Record) -> list[Answer]:
    ranked = _ranked(record)
    worst = ranked[-1]._replace(reward=0.0) if len(ranked) > 1 else _feedback(record, "0 or 1", 0.0)[-1]
    if worst.reward:
        raise Unusable("being labelled good")
    return [worst]


def _steps(record: Record) -> list[Answer]:
    if record.column("list") is None or record.row.get("labels") is None:
        raise _missing(record, "steps in 'completions' or 'steps', with their 'labels'", "labels")
    steps = record.listed(steps=True)
    if all(step.reward is None for step in steps):
        raise Unusable("having no labelled step")
    return _within(steps, _UNIT)


_UNIT = "from 0 to 1"
FORMS = {
    "prompts": Form(),
    "text": Form(_any_text),
    "demonstrations": Form(_best),
    "answers": Form(_best),
    "pairs": Form(_pair, 2),
    "scored_pairs": Form(_scored_pair, 2),
    "soft_pairs": Form(_soft_pair, 2),
    "lists": Form(_list, 2),
    "rated_lists": Form(functools.partial(_list, rule=_UNIT), 2),
    "rewards": Form(_feedback),
    "ratings": Form(functools.partial(_feedback, rule=_UNIT)),
    "ratings_or_demonstrations": Form(functools.partial(_feedback, rule=_UNIT, default=1.0)),
    "labels": Form(functools.partial(_feedback, rule="0 or 1")),
    "labels_or_negatives": Form(functools.partial(_feedback, rule="0 or 1", default=0.0)),
    "negatives": Form(_negative),
    "steps": Form(_steps),
}


def margin_of(record: Record) -> float:
    value = record.row.get("margin")
    return 0.0 if is_blank(value) else as_number(value, "margin")
