"""Rewards for which a judge reads one response. It sees the answer, and never the thinking."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges.judge import Judge, Reply
from jaxrl_llm.judges.questions import EXCHANGE, WARNING, Question, checked, failure, yes_or_no
from jaxrl_llm.rewards.answers import gold_texts
from jaxrl_llm.rewards.notes import Noted
from jaxrl_llm.rewards.text import answer_part, stated_answer

_VERIFIER = (
    f"Compare an attempt at a question with the known answer. {WARNING}"
    "<question>\n{prompt}\n</question>\n\n<known>\n{answer}\n</known>\n\n<attempt>\n{response}\n</attempt>\n\n"
    "Does the attempt mean the same as the known answer? Do not work the question out yourself. {ending}"
)
_RUBRIC = (
    f"Check a response against one criterion. {WARNING}{EXCHANGE}"
    "<criterion>\n{criterion}\n</criterion>\n\n"
    "Is the criterion true of the response, whether it describes a merit or a fault? {ending}"
)
_RATING = (
    f"Rate a response to a request. {WARNING}{EXCHANGE}"
    "How helpful, correct and clear is the response, from 1 (worthless) to 10 (perfect)? {ending}"
)
_SELF_SCORE = (
    f"Award a response up to five points. {WARNING}{EXCHANGE}"
    "Give one point for each that holds: it bears on the request; it covers most of it; it is of real use; it is "
    "clear and well ordered; it shows an expert's command, with nothing needless. {ending}"
)
_RATINGS = tuple(map(str, range(1, 11)))


def verifier(
    prompts: list[Any],
    responses: list[str],
    answer: list[Any],
    judge: Judge,
    *,
    template: str = _VERIFIER,
    reasoning: bool = True,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 512,
    length_penalty: float = 0.05,
    no_answer: float = -0.5,
) -> Noted:
    """General-Reasoner's model verifier (Ma et al. 2025, arXiv:2505.14652), on the response's stated answer.

        r = 1 - length_penalty * min(10, |answer's tokens - gold's tokens|) if the judge accepts it, else 0

    A response with no box, `Answer:` line or `<answer>` block gets `no_answer`, unasked. Of several golds, the best
    counts. A row without one gives None.
    """
    question = _verifying(template, reasoning, verdict, max_new_tokens)
    attempts = [stated_answer(response) or "" for response in responses]
    golds = [[stated_answer(text) or text for text in gold_texts(gold)] for gold in answer]
    rows = [[(p, gold, a) for gold in own if a] for p, own, a in zip(prompts, golds, attempts, strict=True)]

    def score(attempt: str, own: list[str], replies: list[Reply]) -> tuple[float | None, str]:
        if not replies:
            return (no_answer, "no_answer") if own else (None, "")
        met = [gold for gold, reply in zip(own, replies, strict=True) if reply.value and reply.value[0] > 0.5]
        if not met:
            return (None, note) if (note := failure(replies)) else (0.0, "")
        return 1 - length_penalty * min(10, *(abs(judge.length(attempt) - judge.length(gold)) for gold in met)), ""

    return Noted(map(score, attempts, golds, question.ask_each(judge, rows)))


def rubric(
    prompts: list[Any],
    responses: list[str],
    rubric: list[Any],
    judge: Judge,
    *,
    template: str = _RUBRIC,
    reasoning: bool = False,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 512,
) -> Noted:
    """The points of the criteria that the judge finds met, over the sum of the positive points. It may be below 0.

    Rubrics as Rewards (Gunjal et al. 2025, arXiv:2507.17746) and RuscaRL (Zhou et al. 2025, arXiv:2508.16949). The
    column lists {criterion, points}, {description, weight}, or texts worth a point each. A row without gives None.
    """
    question, criteria = _marking(template, reasoning, verdict, max_new_tokens), list(map(criteria_of, rubric))
    shown = zip(prompts, map(answer_part, responses), criteria, strict=True)
    rows = [[(prompt, response, text) for text, _ in own] for prompt, response, own in shown]

    def score(own: list[tuple[str, float]], replies: list[Reply]) -> tuple[float | None, str]:
        if (note := failure(replies)) or not own:
            return None, note
        met = sum(points for (_, points), reply in zip(own, replies, strict=True) if reply.value[0] > 0.5)
        return met / sum(max(points, 0) for _, points in own), ""

    return Noted(map(score, criteria, question.ask_each(judge, rows)))


def rating(prompts: list[Any], responses: list[str], judge: Judge, *, template: str = _RATING) -> Noted:
    """Direct RLAIF (Lee et al. 2023, arXiv:2309.00267): the expected rating s from 1 to 10, as (s - 5.5) / 4.5."""

    def score(reply: Reply) -> tuple[float | None, str]:
        if reply.value is None:
            return reply
        return (sum(stars * chance for stars, chance in enumerate(reply.value, 1)) - 5.5) / 4.5, ""

    return Noted(map(score, _rating(template).ask(judge, list(zip(prompts, map(answer_part, responses), strict=True)))))


def self_score(
    prompts: list[Any],
    responses: list[str],
    judge: Judge,
    *,
    template: str = _SELF_SCORE,
    verdict: str = "<points>{}</points>",
    max_new_tokens: int = 256,
    samples: int = 3,
    temperature: float = 0.7,
    top_p: float = 0.9,
) -> Noted:
    """Self-Rewarding's additive score from 0 to 5 (Yuan et al. 2024, arXiv:2401.10020), averaged over `samples`.

    If only some can be read, it is their mean, noted "partly_read".
    """
    question = _adding(template, verdict, max_new_tokens, samples, temperature, top_p)
    asked = question.conversations(list(zip(prompts, map(answer_part, responses), strict=True)))
    written = checked(judge).write(
        [conversation for conversation in asked for _ in range(samples)],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
    )

    def score(start: int) -> tuple[float | None, str]:
        replies = list(map(question.read, written[start : start + samples]))
        if not (points := [reply.value.index(1.0) for reply in replies if reply.value]):
            return None, failure(replies)
        return statistics.fmean(points), "partly_read" if failure(replies) else ""

    return Noted(map(score, range(0, len(written), samples)))


def _verifying(template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> Question:
    return yes_or_no(template, ("prompt", "answer", "response"), reasoning, verdict, max_new_tokens)


def _marking(template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> Question:
    return yes_or_no(template, ("prompt", "response", "criterion"), reasoning, verdict, max_new_tokens)


def _rating(template: str) -> Question:
    return Question(template, ("prompt", "response"), _RATINGS, "Reply with the number alone.")


def _adding(
    template: str, verdict: str, max_new_tokens: int, samples: int, temperature: float, top_p: float
) -> Question:
    if samples < 1 or temperature < 0 or not 0 < top_p <= 1:
        raise ConfigError("self_score needs samples of 1 or more, temperature of 0 or more, and top_p from 0 to 1.")
    ending = f"Justify them briefly, then end your reply with {verdict.replace('{}', 'N')}, where N is from 0 to 5."
    return Question(template, ("prompt", "response"), tuple("012345"), ending, verdict, max_new_tokens)


def criteria_of(cell: Any) -> list[tuple[str, float]]:
    def criterion(item: Any) -> tuple[str, float]:
        keys = item if isinstance(item, Mapping) else {"criterion": item, "points": 1}
        text = keys.get("criterion") or keys.get("description")
        points = next((keys[name] for name in ("points", "weight") if keys.get(name) is not None), None)
        if not (isinstance(text, str) and text.strip() and isinstance(points, int | float) and math.isfinite(points)):
            raise ConfigError(f"The column 'rubric' has {item!r}. An item is text, or {{criterion: text, points: 3}}.")
        return text, float(points)

    items = [] if is_blank(cell) else parsed(cell)
    criteria = list(map(criterion, items if isinstance(items, list | tuple) else [items]))
    if criteria and not any(points > 0 for _, points in criteria):
        raise ConfigError(f"The column 'rubric' has {cell!r}, with no positive points to divide by. Add a merit.")
    return criteria


def _check_rubric(rubric: list[Any], template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> None:
    _marking(template, reasoning, verdict, max_new_tokens)
    for cell in rubric:
        criteria_of(cell)


vars(verifier).update(check=_verifying)
vars(rubric).update(check=_check_rubric)
vars(rating).update(check=_rating, lowest_score=-1.0)
vars(self_score).update(check=_adding)
