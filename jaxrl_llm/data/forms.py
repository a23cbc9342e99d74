"""What each kind of method takes from a row. A method names one of these as its `form`; docs/how-to/data.md lists them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxrl_llm.data.cells import as_number, is_blank
from jaxrl_llm.data.conversations import REASONING
from jaxrl_llm.data.records import Answer, Record
from jaxrl_llm.errors import ConfigError, suggest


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
