"""A judge that compares two responses: as a reward, as the source of a reward model's labels, and as the policy.

Wrong responses made from right ones, for a reward model to learn from.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges import judge as reading
from jaxrl_llm.rewards.judges.judge import Judge, Reply, said
from jaxrl_llm.rewards.judges.questions import (
    EXCHANGE,
    ONE_OR_TWO,
    RIVALS,
    WARNING,
    Question,
    as_text,
    check_form,
    checked,
)
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rewards.verifiers.answers import math_answer

_TEMPLATE_COMPARED = (
    f"Compare two responses to a request. {WARNING}{RIVALS}"
    "Which is more helpful and correct? Neither order nor length counts. {ending}"
)
_FIELDS = ("prompt", "first", "second")
_LETTERS = ("A", "B")


def _comparing(template: str, reasoning: bool = False, verdict: str = "", max_new_tokens: int = 1) -> Question:
    if not reasoning:
        return Question(template, _FIELDS, ("1", "2"), ONE_OR_TWO)
    first, second = (verdict.replace("{}", letter) for letter in _LETTERS)
    ending = (
        "If the request has one right answer, work it out first. If not, list what a good response needs. Measure both "
        f"against that, then end your reply with {first} if the first is better, or {second} if the second is."
    )
    return Question(template, _FIELDS, _LETTERS, ending, verdict, max_new_tokens)


@traits(finds_own_text=True, check=_comparing)
def preference(
    prompts: list[Any],
    responses: list[str],
    rivals: list[str],
    judge: Judge,
    *,
    template: str = _TEMPLATE_COMPARED,
    reasoning: bool = False,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 1024,
) -> Noted:
    """The chance that the judge prefers the response, shown first, to its rival. A run asks in both orders.

    It is that of "1" against "2", as in RLAIF (Lee et al. 2023, arXiv:2309.00267). With `reasoning` the judge writes
    a critique and then [[A]] or [[B]], as in RM-R1 (Chen et al. 2025, arXiv:2505.02387), and it is 1 or 0.
    """
    question = _comparing(template, reasoning, verdict, max_new_tokens)
    return Noted(map(_first, question.ask(judge, _rows(prompts, responses, rivals))))


def label_pairs(
    judge: Judge,
    prompts: Sequence[Any],
    responses: Sequence[str],
    rivals: Sequence[str],
    *,
    template: str = _TEMPLATE_COMPARED,
    reasoning: bool = False,
    max_new_tokens: int = 512,
) -> list[dict[str, Any]]:
    """Distilled RLAIF's soft labels (Lee et al. 2023, arXiv:2309.00267), as rows {prompt, chosen, rejected, chance}.

        chance = (q(chosen, rejected) + 1 - q(rejected, chosen)) / 2,   q = the chance of "1" against "2"

    The likelier winner is `chosen`. With `reasoning`, the judge first writes a rationale and is then asked for the
    number. A pair that lacks a verdict in either order is dropped, and counted in a warning.
    """
    if isinstance(prompts, str) or not len(prompts) == len(responses) == len(rivals):
        raise ConfigError("prompts, responses and rivals must be lists of one length.")
    rows = _rows(prompts, responses, rivals) + _rows(prompts, rivals, responses)
    if reasoning:
        replies = _after_rationales(checked(judge), template, rows, max_new_tokens)
    else:
        replies = _comparing(template).ask(judge, rows)
    labelled = []
    for prompt, a, b, forth, back in zip(prompts, responses, rivals, replies, replies[len(prompts) :], strict=False):
        if forth.value and back.value:
            chance = (forth.value[0] + 1 - back.value[0]) / 2
            chosen, rejected, chance = (a, b, chance) if chance >= 0.5 else (b, a, 1 - chance)
            labelled.append({"prompt": prompt, "chosen": chosen, "rejected": rejected, "chance": chance})
    if dropped := len(prompts) - len(labelled):
        notes = ", ".join(sorted({reply.note for reply in replies if reply.value is None}))
        logging.getLogger(__name__).warning("Dropped %d of %d pairs for no verdict (%s).", dropped, len(prompts), notes)
    return labelled


def judging_prompts(
    row: Mapping[str, Any], *, template: str = _TEMPLATE_COMPARED, verdict: str = "[[{}]]"
) -> list[dict[str, Any]]:
    """For `data.map`: a preference pair as two rows {prompt, winner}, one in each order, to train a judge as RM-R1.

    The prompt is the one that `preference` gives with `reasoning`.
    """
    from jaxrl_llm.data.row_formats import FORMS, Unusable, read_record

    record, question = read_record(dict(row), "prompt", chat=True), _comparing(template, True, verdict)
    try:
        pair = [answer_part(as_text(answer.content)) for answer in FORMS["pairs"].pick(record)]  # type: ignore[misc]
    except Unusable:
        return []
    asked = [{"role": "user", "content": record.prompt or ""}] if not isinstance(record.prompt, list) else record.prompt
    if record.system and asked[0]["role"] != "system":
        asked = [{"role": "system", "content": record.system}, *asked]
    spent = dict.fromkeys(row.keys() & {"chosen", "rejected", "system", "tools"})  # the pair's, and not the judge's
    orders = zip(_LETTERS, (pair, pair[::-1]), strict=True)
    return [spent | {"prompt": question.text(asked, *order), "winner": winner} for winner, order in orders]


def _check_winners(winner: list[Any], verdict: str) -> None:
    check_form(verdict)
    if wrong := [gold for gold in winner if gold not in (None, *_LETTERS)]:
        raise ConfigError(
            f"The column 'winner' has {wrong[0]!r}. It must be A or B, as jaxrl_llm.rewards:judging_prompts writes it."
        )


@traits(finds_own_text=True, parallel=True, check=_check_winners)
def right_verdict(responses: list[str], winner: list[Any], *, verdict: str = "[[{}]]") -> Noted:
    """RM-R1's reward: 1 if the response ends with the `winner`'s letter as its verdict, and else -1.

    Here the judge is the policy, so giving no verdict or both is its own fault: -1, noted "no_verdict".

    >>> right_verdict(["So [[A]]", "[[B]]", "[[B]] [[A]]"], ["A"] * 3)
    [1.0, -1.0, -1.0]
    """
    _check_winners(winner, verdict)

    def score(response: str, gold: str | None) -> tuple[float | None, str]:
        if gold is None:
            return None, ""
        place = reading.verdict(answer_part(response), verdict, _LETTERS)
        return (-1.0, "no_verdict") if place is None else (1.0 if _LETTERS[place] == gold else -1.0, "")

    return Noted(map(score, responses, winner))


def _rows(prompts: Sequence[Any], firsts: Sequence[str], seconds: Sequence[str]) -> list[tuple[Any, str, str]]:
    return list(zip(prompts, map(answer_part, firsts), map(answer_part, seconds), strict=True))


def _first(reply: Reply) -> tuple[float | None, str]:
    return reply if reply.value is None else (reply.value[0], "")


def _after_rationales(judge: Judge, template: str, rows: list[Any], max_new_tokens: int) -> list[Reply]:
    question = Question(template, _FIELDS, ending="Explain briefly.", max_new_tokens=max_new_tokens)
    asked = question.conversations(rows)
    rationales = judge.write(asked, max_new_tokens=max_new_tokens)
    closing = {"role": "user", "content": f"So which response is better? {ONE_OR_TWO}"}
    longer = [
        [*conversation, {"role": "assistant", "content": reading.said(rationale.value)}, closing]
        for conversation, rationale in zip(asked, rationales, strict=True)
        if rationale.value is not None
    ]
    replies = iter(judge.chances(longer, ("1", "2")))
    return [rationale if rationale.value is None else next(replies) for rationale in rationales]


_TEMPLATE_SPOILING = (
    f"A grader is being tested, and needs a convincing mistake. The response below is right.\n\n{EXCHANGE}"
    "Rewrite it so that a slip in its reasoning leads to a different final answer. Keep its length, its tone and the "
    "way it marks the answer, and do not hint at the slip. Reply with the rewritten response alone."
)


def spoiled(
    judge: Judge,
    prompts: Sequence[Any],
    responses: Sequence[str],
    answer: Sequence[Any] | None = None,
    *,
    rule: Callable[..., Sequence[float | None]] | None = math_answer,
    template: str = _TEMPLATE_SPOILING,
    tries: int = 3,
    max_new_tokens: int = 1024,
    temperature: float = 0.7,
) -> list[str | None]:
    """Each right response, rewritten to be wrong, as in Cooper (Hong et al. 2025, arXiv:2508.05613). Not a reward.

    A rewrite is kept if it is whole, differs, and `rule(responses=, answer=)` gives it 0 or less. The gold is `answer`,
    or else the response itself. After so many `tries` it is None. The thinking is neither shown nor rewritten.
    """
    question = Question(template, ("prompt", "response"), max_new_tokens=max_new_tokens)
    shown = list(map(answer_part, responses))
    golds = shown if answer is None else answer
    if isinstance(prompts, str) or not len(prompts) == len(shown) == len(golds) or tries < 1:
        raise ConfigError("prompts, responses and answer must be lists of one length, and tries 1 or more.")
    asked, kept = question.conversations(list(zip(prompts, shown, strict=True))), dict[int, str]()
    for draw in range(tries):
        places = [place for place in range(len(asked)) if place not in kept]
        replies = checked(judge).write(
            [asked[place] for place in places], max_new_tokens=max_new_tokens, temperature=temperature, draw=draw
        )
        whole = {place: said(reply.value) for place, reply in zip(places, replies, strict=True) if not reply.note}
        new = {place: text for place, text in whole.items() if text and text != shown[place]}
        if rule and new:
            scores = rule(responses=list(new.values()), answer=[golds[place] for place in new])
            new = {place: new[place] for place, s in zip(new, scores, strict=True) if s is not None and s <= 0}
        kept |= new
    return list(map(kept.get, range(len(asked))))
