"""Keeping text as text where it spells one of the tokenizer's special tokens, such as `<|im_end|>`."""

import functools
import re
from typing import Any

BREAK = "\ufdd0"  # No token may span it, and it is not tokenised. Unicode keeps this character for such uses.
STAND_IN = "\ue000turn\ue000"  # It takes the place of a turn's text, to show where a template puts that.
_TAG = re.compile(r"<.+>|\[.+\]")


def escaped(tokenizer: Any, text: str, tags: bool = True) -> str:
    """Return the text with a `BREAK` inside each special token that it spells.

    With `tags`, that includes added tokens which are not flagged as special, such as Qwen's `<tool_call>`.
    """
    pattern = marker_pattern(tokenizer, tags)
    while (broken := pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)) != text:
        text = broken  # One marker may hold another.
    return text


@functools.lru_cache(maxsize=16)
def marker_pattern(tokenizer: Any, tags: bool = True) -> re.Pattern[str]:
    """Return a pattern that matches any special token or, with `tags`, any added token that looks like a tag."""
    added = tokenizer.added_tokens_decoder.values()
    names = [token.content for token in added if token.special or (tags and _TAG.fullmatch(token.content))]
    return re.compile("|".join(re.escape(name) for name in names if len(name) > 1) or "(?!)")


@functools.lru_cache(maxsize=16)
def anchor_of(tokenizer: Any) -> str:
    """Return text to put before a continuation, so that SentencePiece adds no space to its first word."""
    return "\x01" if len(tokenizer.encode("\x01", add_special_tokens=False)) > 1 else ""


def continuing_ids(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of text that continues other text."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    anchor = anchor_of(tokenizer)
    lead, whole = encode(anchor), encode(anchor + text)
    return whole[len(lead) :] if whole[: len(lead)] == lead else encode(text)
