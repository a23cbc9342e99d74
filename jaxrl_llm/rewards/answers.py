"""Rewards that compare a response's final answer with the dataset's `answer` column."""

import re
import unicodedata
from typing import Any

from jaxrl_llm.rewards.math_pool import check_all


def exact_match(responses: list[str], answer: list[Any]) -> list[float | None]:
    """1 if the last `<answer>` block, or else the whole response, is the answer or one of a list of them.

    Case, articles, punctuation and spacing are ignored, as in Search-R1 (Jin et al. 2025, arXiv:2503.09516),
    except that a number keeps its sign, point and slash. A row without an answer gives None.

    >>> exact_match(["The Nile.", "-5", "<answer>b</answer>"], ["nile", 5, ["a", "b"]])
    [1.0, 0.0, 1.0]
    """

    def score(response: str, golds: list[str]) -> float | None:
        return float(_normalise(_conclusion(response)) in map(_normalise, golds)) if golds else None

    return [score(response, _golds(gold)) for response, gold in zip(responses, answer, strict=True)]


def math_answer(responses: list[str], answer: list[Any], *, timeout: float = 5.0) -> list[float | None]:
    r"""1 if the response's final answer equals the gold one, by math-verify.

    The final answer is the last `\boxed{}`, else what follows `####`, else what math-verify finds. The gold may
    be a number, LaTeX, or a worked solution that ends in either form, as GSM8K's and MATH's do. A row whose gold
    is missing or unreadable gives None. A comparison that takes over `timeout` seconds is killed, and gives 0.
    """
    if timeout <= 0:
        raise ValueError(f"timeout is {timeout}. Set it to a positive number of seconds.")
    pairs = [(_golds(gold), _conclusion(response)) for response, gold in zip(responses, answer, strict=True)]
    return check_all(pairs, timeout)


def _golds(answer: Any) -> list[str]:
    golds = answer if isinstance(answer, list | tuple) else [answer]
    texts = [str(int(g) if isinstance(g, float) and g.is_integer() else g) for g in golds if g is not None and g == g]
    return [text for text in texts if text.strip()]


def _conclusion(response: str) -> str:
    """What follows the thinking, or its last answer block. Thinking that is never closed has no answer."""
    text = response.rpartition("</think>")[2]
    if "<think>" in text:
        return ""
    before, closed, _ = text.rpartition("</answer>")
    return before.rpartition("<answer>")[2] if closed else text


def _normalise(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    bare = re.sub(r"(?!(?<![^\W\d])[-.](?=\d)|(?<=\d)/(?=\d))[^\w\s]", "", text)
    words = bare.split()
    # The fall-backs keep the option "A" apart from an empty reply, and "+" from "-".
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or text
