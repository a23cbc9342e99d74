"""This module translates the thinking of Mistral, Gemma 4 and harmony to `<think>` tags, which all other code reads.

These families mark thinking with special tokens. Decoding drops such tokens, which would join thinking to the answer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrl_llm.data.readers import Tokenizer

_OPEN = "<think>"
_CLOSE = "</think>"
MISTRAL_OPEN = "[THINK]"
MISTRAL_CLOSE = "[/THINK]"
GEMMA_OPEN = "<|channel>thought"
GEMMA_CLOSE = "<channel|>"
_HARMONY_THINKING = "<|channel|>analysis"


class ThinkingFormat(NamedTuple):
    """A family's special tokens for thinking, and the function that rewrites its text with `<think>` tags."""

    tokens: tuple[str, ...]
    translate: Callable[[str], str]


def _from_mistral(text: str) -> str:
    return text.replace(MISTRAL_OPEN, _OPEN).replace(MISTRAL_CLOSE, _CLOSE)


def _from_gemma(text: str) -> str:
    return text.replace(GEMMA_OPEN, _OPEN).replace("<|channel>", _OPEN).replace(GEMMA_CLOSE, _CLOSE)


def _from_harmony(text: str) -> str:
    """Return the messages' bodies without their headers. The channel `analysis` holds the thinking."""
    messages = text.split("<|end|>")
    bodies = []
    for number, message in enumerate(messages, 1):
        header, separator, body = message.partition("<|message|>")
        if _HARMONY_THINKING in header:
            bodies.append(_OPEN + body + (_CLOSE if number < len(messages) else ""))
        elif separator or "<|channel|>" in header or "<|start|>" in header:
            bodies.append(body)
        else:  # The prompt holds this message's header.
            bodies.append(message)
    return "".join(bodies)


_FORMATS = (
    ThinkingFormat((MISTRAL_OPEN, MISTRAL_CLOSE), _from_mistral),
    ThinkingFormat(("<|channel>", GEMMA_CLOSE), _from_gemma),
    ThinkingFormat(("<|start|>", "<|channel|>", "<|message|>", "<|end|>"), _from_harmony),
)


@functools.lru_cache(maxsize=16)
def thinking_format(tokenizer: Tokenizer) -> ThinkingFormat | None:
    """Return the format whose tokens the tokenizer has, or None if it has no such tokens."""
    added = tokenizer.get_added_vocab()
    return next((each for each in _FORMATS if all(token in added for token in each.tokens)), None)


def decode_with_think_tags(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Return the text of `ids` without special tokens, but with a family's own marks for thinking as `<think>` tags."""
    own_format = thinking_format(tokenizer)
    if own_format is None:
        return tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)
    dropped = _other_special_ids(tokenizer, own_format.tokens)
    kept = [token for token in ids if token not in dropped]
    return own_format.translate(tokenizer.decode(kept, clean_up_tokenization_spaces=False))


@functools.lru_cache(maxsize=16)
def _other_special_ids(tokenizer: Tokenizer, kept: tuple[str, ...]) -> frozenset[int]:
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(number for number, token in added if token.special and token.content not in kept)


def ends_in_opening(prompt: str) -> bool:
    """Return whether a prompt's text ends by opening a block of thinking."""
    return prompt.rstrip().endswith((_OPEN, MISTRAL_OPEN, GEMMA_OPEN))


def closes_thinking(text: str) -> bool:
    """Return whether the text has a tag that closes a block of thinking."""
    return any(tag in text for tag in (_CLOSE, MISTRAL_CLOSE, GEMMA_CLOSE))


def without_thinking(turn: str) -> str:
    """Return a turn's text after its thinking, with all other special tokens. Unclosed thinking runs to the end.

    >>> without_thinking("[THINK]a[/THINK]b"), without_thinking("<|channel>thought a"), without_thinking("a</think>b")
    ('b', '', 'b')
    """
    if turn.lstrip().startswith(MISTRAL_OPEN):
        return turn.partition(MISTRAL_CLOSE)[2]
    if _HARMONY_THINKING in turn:
        return "<|end|>".join(message for message in turn.split("<|end|>") if not _is_harmony_thought(message))
    return turn.rpartition(GEMMA_CLOSE)[2].partition(GEMMA_OPEN)[0].rpartition(_CLOSE)[2].partition(_OPEN)[0]


def _is_harmony_thought(message: str) -> bool:
    """Return whether a message is on the channel of thinking and has no recipient, which would make it a call."""
    header = message.partition("<|message|>")[0]
    return _HARMONY_THINKING in header and "to=" not in header
