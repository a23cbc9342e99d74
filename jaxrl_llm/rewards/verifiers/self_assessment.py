"""Rewards that come from the policy's own responses, and need no gold answer.

In `majority_vote` and `cluster_share`, the responses to one prompt are clustered by final answer and vote for each
other. `self_evaluation` rewards a response for predicting, after its answer, what the other rewards will give it.
"""

import collections
import re
from collections.abc import Callable
from typing import NamedTuple

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.response_text import POST_COMPLETION, conclusion, last_block, stated_answer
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

Same = Callable[[str, str], bool]  # A function that says whether two answers agree.

# These stand in for a cluster id when a response belongs to no cluster.
_NO_ANSWER = -1
_TIMED_OUT = -2
_UNCLUSTERED_NOTES = {_NO_ANSWER: "no_answer", _TIMED_OUT: "timeout"}

_NUMBER_OR_FRACTION = re.compile(
    r"(?:(?<![\w)}])-)?\\d?frac\{\d+\}\{\d+\}"
    r"|(?:(?<![\w)}])-)?(?<![\dA-Za-z])(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:[./]\d++)?|(?<![\w.])\.\d++)"
)
_PREDICTED_SCORE = re.compile(r"(?<![\w.])-?(?:\d++(?:\.\d++)?|\.\d++)")


class _Answer(NamedTuple):
    """A response's final answer, ready to be compared. A formula is compared by math-verify, and other text exactly."""

    text: str
    is_formula: bool = False
    quantities: tuple[Quantity, ...] = ()


def cluster(responses: list[str], same: Same | None = None, *, timeout: float = 5.0) -> list[int]:
    r"""Return a cluster id for each of one group's responses. Equivalent final answers get the same id.

    Clusters are numbered as they first appear, and a response without an answer gets -1. A final answer is the last
    box, `<answer>` block or marked line, else the last number, else the whole answer part. Each answer is compared with
    each cluster's first member: formulas by math-verify, and words as in `exact_match`. A formula that takes over
    `timeout` seconds to evaluate counts as no answer.

    `same(first, other)` replaces that comparison. It gets the marked answers, or else whole answer parts, as written.

    >>> cluster([r"\boxed{1,000}", "Paris", "", "So it is 1000.", "Answer: paris."])
    [0, 1, -1, 0, 1]
    """
    return [max(cluster_id, _NO_ANSWER) for cluster_id in _cluster_ids(responses, same, timeout)]


def _check_voting(same: Same | None, timeout: float) -> None:
    check_timeout(timeout)
    if same is not None and not callable(same):
        raise ConfigError(
            f"same is {same!r}, which cannot be called. It must be a function of two answers that says whether they "
            "agree."
        )


@traits(finds_own_text=True, check=_check_voting)
def majority_vote(
    responses: list[str], group_ids: list[int], truncated: list[bool], *, same: Same | None = None, timeout: float = 5.0
) -> Noted:
    """Return 1 for the responses in a group's largest cluster, as in TTRL (Zuo et al. 2025, arXiv:2504.16084).

    A tie goes to the earliest cluster. A response that is truncated or has no answer does not vote, and gets 0.

    >>> majority_vote(["a", "a", "b", ""], [0] * 4, [False] * 4)
    [1.0, 1.0, 0.0, 0.0]
    """

    def scores(ids: list[int]) -> list[float]:
        winner = max((cluster_id for cluster_id in ids if cluster_id >= 0), key=ids.count, default=None)
        return [float(cluster_id == winner) for cluster_id in ids]

    return _by_group(scores, responses, group_ids, truncated, same, timeout)


@traits(finds_own_text=True, check=_check_voting)
def cluster_share(
    responses: list[str], group_ids: list[int], truncated: list[bool], *, same: Same | None = None, timeout: float = 5.0
) -> Noted:
    """Return the share of the group in the response's cluster, as in EMPO (Zhang et al. 2025, arXiv:2504.05812).

    A response that is truncated or has no answer counts towards the group's size, and gets 0.

    >>> cluster_share(["a", "a", "a", "b"], [0] * 4, [False] * 4)
    [0.75, 0.75, 0.75, 0.25]
    """

    def scores(ids: list[int]) -> list[float]:
        return [ids.count(cluster_id) / len(ids) for cluster_id in ids]

    return _by_group(scores, responses, group_ids, truncated, same, timeout)


@traits(inference_stops=(POST_COMPLETION,), finds_own_text=True)
def self_evaluation(
    responses: list[str], other_scores: list[dict[str, float | None]], *, predicts: tuple[str, ...] = ()
) -> Noted:
    """Return how well a response predicts its own rewards.

    This is the reward of post-completion learning (Fei et al. 2025, arXiv:2507.20252):

        r = 1 - mean over the rewards of min(1, |predicted - actual|)

    After `<post-completion>`, the last `<reward>` block holds one number for each reward, in order. Without that the
    response gets 0. A reward that gave None is left out of the mean.

    Args:
        predicts: The labels of the rewards to predict. The default is every reward that is listed before this one.

    >>> self_evaluation(["4<post-completion><reward>1, 0.5</reward>"], [{"math_answer": 1.0, "think_format": 0.0}])
    [0.75]
    """

    def score(response: str, scores: dict[str, float | None]) -> Score:
        if not scores:
            raise ConfigError("self_evaluation has no reward to predict. List it after the others.")
        for label in predicts:
            if label not in scores:
                raise ConfigError(
                    f"self_evaluation's predicts has {label!r}, but no reward with that label is listed before "
                    f"self_evaluation. {suggest(label, scores)}"
                )
        actual = [scores[label] for label in predicts or scores]
        if all(value is None for value in actual):
            return None, ""
        predicted = _PREDICTED_SCORE.findall(last_block(response.partition(POST_COMPLETION)[2], "reward") or "")
        if len(predicted) != len(actual):
            return 0.0, "no_prediction"
        pairs = zip(predicted, actual, strict=True)
        errors = [min(abs(float(guess) - value), 1) for guess, value in pairs if value is not None]
        return 1 - sum(errors) / len(errors), ""

    return Noted(score(response, scores) for response, scores in zip(responses, other_scores, strict=True))


def _by_group(
    score_group: Callable[[list[int]], list[float]],
    responses: list[str],
    group_ids: list[int],
    truncated: list[bool],
    same: Same | None,
    timeout: float,
) -> Noted:
    """Cluster each group's responses, and return the scores that `score_group` gives for the group's cluster ids."""
    groups: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for index, (response, group, is_truncated) in enumerate(zip(responses, group_ids, truncated, strict=True)):
        groups[group][index] = "" if is_truncated else response
    results: dict[int, Score] = {}
    for members in groups.values():
        ids = _cluster_ids(list(members.values()), same, timeout)
        for index, cluster_id, score in zip(members, ids, score_group(ids), strict=True):
            results[index] = (score, "") if cluster_id >= 0 else (0.0, _UNCLUSTERED_NOTES[cluster_id])
    return Noted(results[index] for index in range(len(responses)))


def _cluster_ids(responses: list[str], same: Same | None, timeout: float) -> list[int]:
    """Return the ids that `cluster` describes, but with `_TIMED_OUT` kept apart from `_NO_ANSWER`."""
    _check_voting(same, timeout)
    answers = [_final_answer(response, as_written=same is not None) for response in responses]
    distinct = list(dict.fromkeys(answers))
    ids = {answer: _NO_ANSWER for answer in distinct if not answer.text}

    # Each formula is first tried alone, so that a formula that hangs costs one timeout and not one for each comparison.
    formulas = [answer for answer in distinct if answer.is_formula]
    trials = check_all([((boxed("1"),), answer.text) for answer in formulas], timeout)
    ids |= {answer: _TIMED_OUT for answer, (_, note) in zip(formulas, trials, strict=True) if note}

    next_id = 0
    for first in distinct:
        if first in ids:
            continue
        ids[first] = next_id
        unclustered = [answer for answer in distinct if answer not in ids]
        ids |= dict.fromkeys(_equivalents(first, unclustered, same, timeout), next_id)
        next_id += 1
    return [ids[answer] for answer in answers]


def _equivalents(first: _Answer, others: list[_Answer], same: Same | None, timeout: float) -> list[_Answer]:
    """Return the answers in `others` that are equivalent to `first`. None of them is identical to it."""
    if same is not None:
        return [other for other in others if same(first.text, other.text)]
    if not first.is_formula:
        return []
    formulas = [
        other for other in others if other.is_formula and not units_conflict(first.quantities, other.quantities)
    ]
    scores = check_all([((first.text,), other.text) for other in formulas], timeout)
    return [other for other, (score, _) in zip(formulas, scores, strict=True) if score]


def _final_answer(response: str, as_written: bool) -> _Answer:
    """Return a response's final answer. With `as_written`, its text is not normalised."""
    stated = stated_answer(response)
    text = conclusion(response) if stated is None else stated
    if as_written:
        return _Answer(text)
    text = spelled_out(text)
    units = final_quantities(text)
    if stated is not None and not re.fullmatch(r"\w+[+#]+", text):  # C++ is a name, and not a formula.
        text = re.sub(r"^\\(?:text|math)[a-z]*\{([^{}]*)\}$", r"\1", text.removesuffix("."))
        # math-verify reads a word as a product of letters, so that "dog" would equal "god".
        has_word = re.search(r"(?<![\\{a-zA-Z])[^\W\d_]{3}", _without_latex_text(text))
        if re.search(r"[\d\\+*/^=<>-]", text) and not has_word:
            return _Answer(boxed(re.sub(r"\\?\$|\\[()]", "", text)), True, tuple(units))
    numbers = _NUMBER_OR_FRACTION.findall(text)
    if numbers and (stated is None or len(numbers) == 1):  # "18 eggs" is the answer 18.
        digits = numbers[-1].replace(",", "").lstrip("-")
        last_unit = tuple(quantity for quantity in units[-1:] if str(quantity.number) == digits)
        return _Answer(boxed(numbers[-1]), True, last_unit)
    return _Answer(normalise(text))


def _without_latex_text(latex: str) -> str:
    return re.sub(r"\\(?:text|mbox)[a-z]*\{[^{}]*\}", "", latex)
