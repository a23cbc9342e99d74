"""The token with which a chat template closes the assistant's turn, which a base model's files may not call an end."""

import functools
import itertools
from typing import Any

_ANSWER = "Zq0qZ"  # It stands in for the assistant's text.
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]


def with_turn_end(stop_ids: tuple[int, ...], tokenizer: Any) -> tuple[int, ...]:
    """Return `stop_ids` with the token that closes a turn, unless one of them already does."""
    if not tokenizer.chat_template:
        return stop_ids
    closing = _closing_tokens(tokenizer, str(tokenizer.chat_template))
    return stop_ids if set(closing) & set(stop_ids) else (*stop_ids, *closing[:1])


@functools.lru_cache(maxsize=16)
def _closing_tokens(tokenizer: Any, template: str) -> list[int]:
    """Return the special tokens that follow an answer whether or not the conversation goes on.

    `template` is only the cache's key.
    """
    try:
        texts = [tokenizer.apply_chat_template(_EXCHANGE + _EXCHANGE[:more], tokenize=False) for more in (0, 1)]
    except Exception:  # A template may raise anything. It is reported when a row is rendered.
        return []
    last, earlier = (tokenizer.encode(text.partition(_ANSWER)[2], add_special_tokens=False) for text in texts)
    shared = [token for token, _ in itertools.takewhile(lambda two: two[0] == two[1], zip(last, earlier, strict=False))]
    added = tokenizer.added_tokens_decoder
    return [token for token in shared if token in added and added[token].special]
