"""Thinking that the prompt opened and the response never closed, which by its text alone looks like an answer."""

from collections.abc import Sequence
from typing import Any

from jaxrl_llm.data.examples import Example
from jaxrl_llm.judges.reading import is_still_thinking
from jaxrl_llm.rewards.text import THINK

_LAST_TOKENS = 32  # enough for the tag spelled in single bytes, and the space after it


def opens_thinking(tokenizer: Any, example: Example) -> bool:
    """Return whether the response starts inside a think block. A prompt that only mentions the tag opens none."""
    last = example.prompt[-1] if isinstance(example.prompt, list) and example.prompt else {}
    if last.get("role") == "assistant" and is_still_thinking(str(last.get("content"))):
        return True
    ending = tokenizer.decode(list(example.ids[-_LAST_TOKENS:]), skip_special_tokens=False)
    return bool(ending.rstrip().endswith(THINK))


def reopened(tokenizer: Any, response: str, ids: Sequence[int], opened: bool) -> str:
    """Return the response with `<think>` in front if it ends inside thinking and its own text does not show that.

    `opened` says whether the prompt opened the block. A tokenizer that has the tags as special tokens leaves them out
    of the text, and an episode's text is only its last turn, so the tags are looked for in `ids`.
    """
    if THINK in response or "</think>" in response:
        return response
    if opened or THINK in tokenizer.all_special_tokens:
        whole = THINK * opened + tokenizer.decode(list(ids), skip_special_tokens=False)
        return THINK + response if is_still_thinking(whole) else response
    return response
