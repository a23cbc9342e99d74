"""A reward from plain text: the response predicts how it goes on."""

from typing import Any

from jaxrl_llm.data.cells import WORD, common_length, is_blank
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.text import answer_part, last_block, last_box


def continuation(
    responses: list[str], continuation: list[Any], *, first_words: int | None = None
) -> list[float | None]:
    r"""Reinforcement pre-training (Dong et al. 2025, arXiv:2506.08007, eq. 3): 1 if the text goes on as predicted.

    The prediction is the last `<answer>` block, else the last box, else the whole answer part. It must be one or more
    whole words that begin the column `continuation`. The paper has tokens for words; here spacing is ignored.

    Args:
        first_words: Give instead the share of this many words that are right before the first mistake, whatever
            follows them. It suits a base model, which does not stop by itself.

    >>> continuation([r"\boxed{on the}", "on th", "on a"], ["on the mat."] * 3)
    [1.0, 0.0, 0.0]
    >>> continuation(["on the rug and slept"], ["on the mat."], first_words=4)
    [0.5]
    """
    _check(first_words)

    def score(response: str, truth: Any) -> float | None:
        if is_blank(truth):
            return None
        text = answer_part(response)
        guess = WORD.findall(next(x for x in (last_block(text), last_box(text), text) if x is not None))
        words = WORD.findall(str(truth))[:first_words]
        right = common_length(guess, words)
        return right / len(words) if first_words else float(0 < right == len(guess))

    return [score(response, truth) for response, truth in zip(responses, continuation, strict=True)]


def _check(first_words: int | None) -> None:
    if first_words is not None and first_words < 1:
        raise ConfigError(f"continuation's first_words is {first_words}. Set it to 1 or more, or leave it out.")


vars(continuation).update(parallel=True, check=_check)
