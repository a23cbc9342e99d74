"""Magistral's reward, but for its length penalty, which is a method's shaping."""

import re
from typing import Any

from jaxrl_llm.data.chat import Prompt
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.rewards.answers import gold_texts, math_answer
from jaxrl_llm.rewards.form import think_format
from jaxrl_llm.rewards.language import Detector, as_detector, language_of, question
from jaxrl_llm.rewards.notes import Noted
from jaxrl_llm.rewards.pool import check_timeout
from jaxrl_llm.rewards.text import answer_part, last_box, thinking_part


def magistral_reward(
    prompts: list[Prompt],
    responses: list[str],
    answer: list[Any] | None = None,
    other_scores: list[dict[str, float | None]] | None = None,
    *,
    code_reward: str | None = None,
    opened: bool | None = None,
    detector: Detector | None = None,
    timeout: float = 5.0,
) -> Noted:
    r"""Magistral (Mistral AI 2025, arXiv:2506.10910, section 2.2).

        r = 0.1 + 0.9 * correct + 0.1 * (problem, thinking and answer are in one language),   or 0 if malformed

    The form is one think block, then a box; or, for a code row, a fenced block that names its language.

    Args:
        code_reward: The label of an earlier reward, whose score of 1 marks a row without an `answer` as correct.
        opened: As for `think_format`.
        detector: As for `language_consistency`. The paper's is fastText.
        timeout: As for `math_answer`.

    >>> magistral_reward(["1 + 1"] * 3, [r"<think>a</think>\boxed{2}", r"a</think>\boxed{3}", r"\boxed{2}"], [2] * 3)
    [1.0, 0.1, 0.0]
    """
    _check(code_reward, detector, timeout, answer)
    detect, golds = as_detector(detector), [gold_texts(gold) for gold in answer or [None] * len(responses)]
    tests = [_tests(scores, code_reward) for scores in other_scores or [{}] * len(responses)]
    formed = [
        bool(thought and (last_box(answer_part(response)) if gold else _has_code(answer_part(response))))
        for thought, response, gold in zip(think_format(responses, opened=opened), responses, golds, strict=True)
    ]
    maths = math_answer(
        responses, [gold if ok else [] for gold, ok in zip(golds, formed, strict=True)], timeout=timeout
    )

    def score(place: int) -> tuple[float | None, str]:
        if not golds[place] and tests[place] is None:
            return None, ""
        if not formed[place]:
            return 0.0, "malformed"
        if (correct := maths[place] if golds[place] else float(tests[place] == 1)) is None:
            return None, ""
        parts = question(prompts[place]), thinking_part(responses[place]), answer_part(responses[place])
        languages = {language_of(part, detect) for part in parts}
        return 0.1 + 0.9 * correct + 0.1 * (len(languages) == 1 and None not in languages), maths.notes[place]

    return Noted(map(score, range(len(responses))))


def _tests(scores: dict[str, float | None], label: str | None) -> float | None:
    if label is not None and label not in scores:
        raise ConfigError(f"code_reward is {label!r}, which is not listed before it. {suggest(label, scores)}".strip())
    return None if label is None else scores[label]


def _has_code(text: str) -> bool:
    return any(re.match(r"[ \t]*[A-Za-z]\S*[ \t\r]*\n", block) for block in text.split("```")[1:-1:2])


def _check(code_reward: str | None, detector: Detector | None, timeout: float, answer: list[Any] | None = None) -> None:
    check_timeout(timeout)
    as_detector(detector)
    if answer is None and code_reward is None:
        raise ConfigError(
            "magistral_reward has nothing to grade by. Give the data a column 'answer', or set code_reward to the "
            "label of the reward that runs its tests."
        )


vars(magistral_reward).update(parallel=True, check=_check)
