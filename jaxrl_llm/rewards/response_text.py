"""The parts of a response: its thinking, its answer, and what it writes about that afterwards.

These run with no time limit, so each takes time linear in the text.

A response's steps, and the tokens on which they end.
"""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

THINK = "<think>"
AFTERWORD = "<post-completion>"
_LABELLED = re.compile(r"[ \t*#>]*+(?:(?i:(?:final )?answer)|A)\**:(.*)")


def answer_part(response: str) -> str:
    """What follows the last `</think>`, up to any afterword. Thinking that is never closed has no answer.

    >>> answer_part("<think>a</think> b <post-completion>c"), answer_part("<think>a")
    ('b', '')
    """
    text = response.partition(AFTERWORD)[0].rpartition("</think>")[2]
    return "" if "<think>" in text else text.strip()


def thinking_part(response: str) -> str:
    """Without its tags. The prompt may have opened it."""
    text = response.partition(AFTERWORD)[0]
    before, closed, _ = text.rpartition("</think>")
    return (before.replace("<think>", "") if closed else text.partition("<think>")[2]).strip()


def last_block(text: str, tag: str = "answer") -> str | None:
    """The contents of the last closed block. The prompt may have opened it."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    return before.rpartition(f"<{tag}>")[2] if closed else None


def conclusion(response: str) -> str:
    """The answer part's last `<answer>` block, or else all of it."""
    block = last_block(text := answer_part(response))
    return text if block is None else block.strip()


def last_box(text: str) -> str | None:
    """The contents of the last box, or "" if that one is never closed."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for mark in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return text[start : start + mark.start()]
    return ""


def marked_line(text: str) -> str | None:
    r"""What follows `####` or `Answer:`, on the last line that has either. `A:` counts on the closing line.

    >>> marked_line("#### 18\n#### Step 2\nNext"), marked_line("**Final answer:** B\nBye"), marked_line("A: 3\nB: 4")
    ('18', 'B', None)
    """
    for place, line in enumerate(reversed(text.strip().split("\n"))):
        _, hashes, rest = line.rpartition("####")
        if (found := _LABELLED.match(line)) and (not place or not line.lstrip(" \t*#>").startswith(("A:", "A*"))):
            rest = found[1]
        elif not hashes or (place and not re.fullmatch(r"-?\$?[\d.,/]*\d", rest.strip())):  # a Markdown heading
            continue
        return rest.strip(" \t\r*") or None  # the answer may stand on the lines below
    return None


def stated_answer(response: str) -> str | None:
    """The last box, else the marked line, else the whole of an `<answer>` block; None if there is none of them."""
    text = conclusion(response)
    if (found := last_box(text)) is not None or (found := marked_line(text)) is not None:
        return found.strip()
    return text if "</answer>" in answer_part(response) else None


def composed(text: str) -> str:
    """NFKC, in slices: it takes quadratic time on a run of combining marks."""
    return "".join(unicodedata.normalize("NFKC", text[start : start + 512]) for start in range(0, len(text), 512))


def split_steps(response: str, separator: str) -> list[str]:
    r"""Without the blank ones. An empty response is one empty step.

    >>> split_steps("a\n\nb\n", "\n"), split_steps(" ", "\n")
    (['a', 'b'], [''])
    """
    return [step for step in response.split(separator) if step.strip()] or [""]


def step_ends(tokenizer: Any, ids: Sequence[int], response: str, separator: str) -> list[int]:
    """The place of the token that completes each step's separator. The last step ends with the response."""
    pieces, written = response.split(separator), characters_written(tokenizer, ids, skip_special=True)
    characters = itertools.accumulate(len(piece) + len(separator) for piece in pieces)
    ends = [end for end, piece in zip(characters, pieces, strict=True) if piece.strip()]
    return [*np.minimum(np.searchsorted(written, ends[:-1]), len(ids) - 1).tolist(), len(ids) - 1]


def characters_written(tokenizer: Any, ids: Sequence[int], skip_special: bool) -> np.ndarray:
    """The length of the text after each token."""
    from tokenizers.decoders import DecodeStream

    backend, stream, totals = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=skip_special), [0]
    for count, token in enumerate(ids, 1):
        try:
            totals.append(totals[-1] + len(stream.step(backend, token) or ""))
        except Exception:  # it raises no finer kind, when bytes that are not UTF-8 change text that it has given
            totals.append(len(backend.decode(list(ids[:count]), skip_special_tokens=skip_special)))
            (stream := DecodeStream(skip_special_tokens=skip_special)).step(backend, token)
    return np.maximum.accumulate(totals)[1:]
