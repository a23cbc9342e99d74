"""Rewards that need no gold answer: responses to one prompt vote for each other.

A reward for what a response says of itself, after its answer.
"""

import collections
import re
from collections.abc import Callable
from typing import NamedTuple

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import AFTERWORD, conclusion, last_block, stated_answer
from jaxrl_llm.rewards.verifiers.answer_matching import (
    Quantity,
    boxed,
    check_all,
    normalise,
    spelled_out,
    units_conflict,
)
from jaxrl_llm.rewards.verifiers.answers import final_quantities
from jaxrl_llm.runtime.worker_pool import check_timeout

Same = Callable[[str, str], bool]
_NO_ANSWER, _TIMED_OUT = -1, -2
_NUMBER_CONSENSUS = re.compile(
    r"(?:(?<![\w)}])-)?\\d?frac\{\d+\}\{\d+\}"
    r"|(?:(?<![\w)}])-)?(?<![\dA-Za-z])(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:[./]\d++)?|(?<![\w.])\.\d++)"
)


class _Answer(NamedTuple):
    text: str
    formula: bool = False
    quantities: tuple[Quantity, ...] = ()


def cluster(responses: list[str], same: Same | None = None, *, timeout: float = 5.0) -> list[int]:
    r"""For one group: equal ids for equivalent final answers, numbered as they first appear, and -1 for no answer.

    A final answer is the last box, `<answer>` block or marked line, else the last number, else the whole answer part.
    Each is compared with each cluster's first member: formulas by math-verify, and words as by `exact_match`. A
    formula that takes over `timeout` seconds to evaluate is no answer.

    `same(first, other)` replaces the comparison. It gets the marked answers, or else whole answer parts, as written.

    >>> cluster([r"\boxed{1,000}", "Paris", "", "So it is 1000.", "Answer: paris."])
    [0, 1, -1, 0, 1]
    """
    return [max(number, _NO_ANSWER) for number in _cluster(responses, same, timeout)]


def _check(same: Same | None, timeout: float) -> None:
    check_timeout(timeout)
    if same is not None and not callable(same):
        raise ConfigError(f"same is {same!r}. It must be a function of two answers that says whether they agree.")


@traits(finds_own_text=True, check=_check)
def majority_vote(
    responses: list[str], group_ids: list[int], truncated: list[bool], *, same: Same | None = None, timeout: float = 5.0
) -> Noted:
    """TTRL (Zuo et al. 2025, arXiv:2504.16084): 1 for the members of a group's largest cluster.

    A tie goes to the earliest. A response that is truncated or has no answer does not vote, and gets 0.

    >>> majority_vote(["a", "a", "b", ""], [0] * 4, [False] * 4)
    [1.0, 1.0, 0.0, 0.0]
    """

    def scores(ids: list[int]) -> list[float]:
        winner = max((number for number in ids if number >= 0), key=ids.count, default=None)
        return [float(number == winner) for number in ids]

    return _by_group(scores, responses, group_ids, truncated, same, timeout)


@traits(finds_own_text=True, check=_check)
def cluster_share(
    responses: list[str], group_ids: list[int], truncated: list[bool], *, same: Same | None = None, timeout: float = 5.0
) -> Noted:
    """EMPO (Zhang et al. 2025, arXiv:2504.05812): n / G, the share of the group that is in the response's cluster.

    A response that is truncated or has no answer counts in G, and gets 0.

    >>> cluster_share(["a", "a", "a", "b"], [0] * 4, [False] * 4)
    [0.75, 0.75, 0.75, 0.25]
    """
    return _by_group(lambda ids: [ids.count(n) / len(ids) for n in ids], responses, group_ids, truncated, same, timeout)


def _by_group(
    scores: Callable[[list[int]], list[float]],
    responses: list[str],
    group_ids: list[int],
    truncated: list[bool],
    same: Same | None,
    timeout: float,
) -> Noted:
    groups: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for place, (response, group, cut) in enumerate(zip(responses, group_ids, truncated, strict=True)):
        groups[group][place] = "" if cut else response
    outside, results = {_NO_ANSWER: (0.0, "no_answer"), _TIMED_OUT: (0.0, "timeout")}, {}
    for members in groups.values():
        ids = _cluster(list(members.values()), same, timeout)
        for place, number, score in zip(members, ids, scores(ids), strict=True):
            results[place] = outside.get(number, (score, ""))
    return Noted(results[place] for place in range(len(responses)))


def _cluster(responses: list[str], same: Same | None, timeout: float) -> list[int]:
    _check(same, timeout)
    answers = [_final(response, as_written=same is not None) for response in responses]
    ids = {answer: _NO_ANSWER for answer in answers if not answer.text}
    # Each formula is tried alone first, so that one which hangs costs one time-out and not one for each rival.
    formulas = [answer for answer in dict.fromkeys(answers) if answer.formula]
    trials = check_all([((boxed("1"),), answer.text) for answer in formulas], timeout)
    ids |= {answer: _TIMED_OUT for answer, (_, note) in zip(formulas, trials, strict=True) if note}
    count = 0
    while waiting := [answer for answer in dict.fromkeys(answers) if answer not in ids]:
        first, *rest = waiting
        if same is not None:
            alike = [answer for answer in rest if same(first.text, answer.text)]
        else:
            rest = [answer for answer in rest if answer.formula and first.formula]
            rest = [answer for answer in rest if not units_conflict(list(first.quantities), list(answer.quantities))]
            verdicts = check_all([((first.text,), answer.text) for answer in rest], timeout)
            alike = [answer for answer, (score, _) in zip(rest, verdicts, strict=True) if score]
        ids |= dict.fromkeys([first, *alike], count)
        count += 1
    return [ids[answer] for answer in answers]


def _final(response: str, as_written: bool) -> _Answer:
    stated = stated_answer(response)
    text = conclusion(response) if stated is None else stated
    if as_written:
        return _Answer(text)
    text = spelled_out(text)
    units = final_quantities(text)
    if stated is not None and not re.fullmatch(r"\w+[+#]+", text):  # C++ is a name
        text = re.sub(r"^\\(?:text|math)[a-z]*\{([^{}]*)\}$", r"\1", text.removesuffix("."))
        # math-verify reads a word as a product of letters, so that "dog" would equal "god".
        if re.search(r"[\d\\+*/^=<>-]", text) and not re.search(r"(?<![\\{a-zA-Z])[^\W\d_]{3}", _outside_text(text)):
            return _Answer(boxed(re.sub(r"\\?\$|\\[()]", "", text)), True, tuple(units))
    numbers = _NUMBER_CONSENSUS.findall(text)
    if numbers and (stated is None or len(numbers) == 1):  # "18 eggs" is 18
        last = tuple(each for each in units[-1:] if str(each[0]) == numbers[-1].replace(",", "").lstrip("-"))
        return _Answer(boxed(numbers[-1]), True, last)
    return _Answer(normalise(text))


def _outside_text(latex: str) -> str:
    return re.sub(r"\\(?:text|mbox)[a-z]*\{[^{}]*\}", "", latex)


_NUMBER_AFTERWORD = re.compile(r"(?<![\w.])-?(?:\d++(?:\.\d++)?|\.\d++)")


@traits(inference_stops=(AFTERWORD,), finds_own_text=True)
def self_evaluation(
    responses: list[str], other_scores: list[dict[str, float | None]], *, predicts: tuple[str, ...] = ()
) -> Noted:
    """Post-completion learning (Fei et al. 2025, arXiv:2507.20252): how well a response predicts its own rewards.

        r = 1 - mean over the rewards of min(1, |predicted - actual|)

    After `<post-completion>`, the last `<reward>` block holds one number for each reward, in order. Without that the
    response gets 0. A reward that gave None is left out of the mean.

    Args:
        predicts: The rewards' labels. By default all that are listed before this one.

    >>> self_evaluation(["4<post-completion><reward>1, 0.5</reward>"], [{"math_answer": 1.0, "think_format": 0.0}])
    [0.75]
    """

    def score(response: str, scores: dict[str, float | None]) -> tuple[float | None, str]:
        if not scores:
            raise ConfigError("self_evaluation has no reward to predict. List it after the others.")
        if unknown := [label for label in predicts if label not in scores]:
            raise ConfigError(f"predicts has {unknown[0]!r}, which is not listed before. {suggest(unknown[0], scores)}")
        actual = [scores[label] for label in predicts or scores]
        if all(value is None for value in actual):
            return None, ""
        predicted = _NUMBER_AFTERWORD.findall(last_block(response.partition(AFTERWORD)[2], "reward") or "")
        if len(predicted) != len(actual):
            return 0.0, "no_prediction"
        errors = [
            min(abs(float(p) - value), 1) for p, value in zip(predicted, actual, strict=True) if value is not None
        ]
        return 1 - sum(errors) / len(errors), ""

    return Noted(score(response, scores) for response, scores in zip(responses, other_scores, strict=True))
