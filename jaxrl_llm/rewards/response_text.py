"""Finding the parts of a response: its thinking, its answer, its reasoning steps, and the tokens that end the steps.

A response may go on after its answer with a self-evaluation, which starts at the tag `<post-completion>`. These
functions run with no time limit, so each takes time linear in the length of the text.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxrl_llm.data.readers import Tokenizer

THINK = "<think>"
POST_COMPLETION = "<post-completion>"

_ANSWER_LINE = re.compile(r"[ \t*#>]*+(?:(?i:(?:final )?answer)|A)\**:(.*)")
_NUMBER = re.compile(r"-?\$?[\d.,/]*\d")
_NORMALIZE_CHUNK = 512  # In characters.


def answer_part(response: str) -> str:
    """Return the text after the last `</think>`, without any self-evaluation. Unclosed thinking has no answer.

    >>> answer_part("<think>a</think> b <post-completion>c"), answer_part("<think>a")
    ('b', '')
    """
    text = response.partition(POST_COMPLETION)[0].rpartition("</think>")[2]
    return "" if THINK in text else text.strip()


def thinking_part(response: str) -> str:
    """Return the thinking, without its tags. The opening tag may be missing, because the prompt may hold it."""
    text = response.partition(POST_COMPLETION)[0]
    before, closing_tag, _ = text.rpartition("</think>")
    thinking = before.replace(THINK, "") if closing_tag else text.partition(THINK)[2]
    return thinking.strip()


def last_block(text: str, tag: str = "answer") -> str | None:
    """Return the contents of the last closed `<tag>` block, or None. The prompt may hold the opening tag."""
    before, closing_tag, _ = text.rpartition(f"</{tag}>")
    return before.rpartition(f"<{tag}>")[2] if closing_tag else None


def conclusion(response: str) -> str:
    """Return the last `<answer>` block of the answer part, or the whole answer part if it has no such block."""
    text = answer_part(response)
    block = last_block(text)
    return text if block is None else block.strip()


def last_box(text: str) -> str | None:
    r"""Return the contents of the last `\boxed{}` or `\fbox{}`: "" if it is never closed, and None if there is none."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))
    if not boxes:
        return None
    contents = text[boxes[-1].end() :]
    depth = 1
    for match in re.finditer(r"\\.|[{}]", contents):  # The first alternative skips escaped braces.
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return contents[: match.start()]
    return ""


def marked_line(text: str) -> str | None:
    r"""Return what follows `####` or `Answer:` on the last line that has either. `A:` counts only on the final line.

    >>> marked_line("#### 18\n#### Step 2\nNext"), marked_line("**Final answer:** B\nBye"), marked_line("A: 3\nB: 4")
    ('18', 'B', None)
    """
    for lines_from_end, line in enumerate(reversed(text.strip().split("\n"))):
        is_final = lines_from_end == 0
        labelled = _ANSWER_LINE.match(line)
        _, hashes, after_hashes = line.rpartition("####")
        if labelled and (is_final or not line.lstrip(" \t*#>").startswith(("A:", "A*"))):
            answer = labelled[1]
        elif hashes and (is_final or _NUMBER.fullmatch(after_hashes.strip())):  # Otherwise it is a Markdown heading.
            answer = after_hashes
        else:
            continue
        return answer.strip(" \t\r*") or None  # After a bare marker, the answer may be on the lines below.
    return None


def stated_answer(response: str) -> str | None:
    """Return the last box, or else the marked line, or else the whole `<answer>` block, or else None."""
    text = conclusion(response)
    answer = last_box(text)
    if answer is None:
        answer = marked_line(text)
    if answer is not None:
        return answer.strip()
    return text if "</answer>" in answer_part(response) else None


def normalize_unicode(text: str) -> str:
    """Return the text in Unicode's NFKC form, normalised in chunks: a run of combining marks takes quadratic time."""
    chunks = (text[start : start + _NORMALIZE_CHUNK] for start in range(0, len(text), _NORMALIZE_CHUNK))
    return "".join(unicodedata.normalize("NFKC", chunk) for chunk in chunks)


def split_steps(response: str, separator: str) -> list[str]:
    r"""Return the response's steps, without the blank ones. An empty response is one empty step.

    >>> split_steps("a\n\nb\n", "\n"), split_steps(" ", "\n")
    (['a', 'b'], [''])
    """
    return [step for step in response.split(separator) if step.strip()] or [""]


def step_ends(tokenizer: Tokenizer, ids: Sequence[int], response: str, separator: str) -> list[int]:
    """Return the index of the token that completes each step's separator. The last step ends on the last token."""
    pieces = response.split(separator)
    piece_ends = itertools.accumulate(len(piece) + len(separator) for piece in pieces)
    character_ends = [end for end, piece in zip(piece_ends, pieces, strict=True) if piece.strip()]
    token_ends = np.searchsorted(characters_written(tokenizer, ids, skip_special=True), character_ends[:-1])
    last_token = len(ids) - 1
    return [*np.minimum(token_ends, last_token).tolist(), last_token]


def characters_written(tokenizer: Tokenizer, ids: Sequence[int], skip_special: bool) -> np.ndarray:
    """Return the length of the decoded text after each token, with shape [len(ids)]."""
    from tokenizers.decoders import DecodeStream

    backend = tokenizer.backend_tokenizer
    stream = DecodeStream(skip_special_tokens=skip_special)
    lengths = [0]
    for count, token in enumerate(ids, 1):
        try:
            lengths.append(lengths[-1] + len(stream.step(backend, token) or ""))
        except Exception:
            # The stream raises a plain Exception when bytes that are not UTF-8 change text that it has already given.
            lengths.append(len(backend.decode(list(ids[:count]), skip_special_tokens=skip_special)))
            stream = DecodeStream(skip_special_tokens=skip_special)
            stream.step(backend, token)
    return np.maximum.accumulate(lengths)[1:]
