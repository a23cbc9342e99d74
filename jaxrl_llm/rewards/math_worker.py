"""One math-verify worker: a JSON line in, a JSON line out. It runs as a script and imports nothing of ours.

It sets an alarm for each job and leaves the signal's default action, so the kernel ends it even inside a C
call, even if its parent is gone. The clock thus starts when the work does.
"""

import json
import logging
import re
import signal
import sys
from typing import Any

import sympy
from math_verify import parse, verify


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


def read(text: str, *, gold: bool) -> list[Any]:
    boxed = last_box(text)
    marked = re.search(r"####[ \t]*([^\n]+?)\s*\Z", text)
    if boxed is None and marked:
        text = marked[1]
    elif boxed is None and not gold:
        # "#### 18" counts wherever it stands, but "#### Step 2" is a Markdown heading.
        text = (re.findall(r"####[ \t]*(-?\$?[\d.,/]*\d)[ \t]*$", text, re.MULTILINE) or [text])[-1]
    bare = (
        gold
        and not re.search(r"(?<!\\)\$.*\$|\\\(|\\\[", text)
        and not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", text)
    )
    if boxed is None and bare:
        boxed = re.sub(r"(?<=\d)e\+?(-?\d+)$", r"\\cdot10^{\1}", text.strip())
    if boxed is None:
        return parse(re.sub(r"(?<!\d)\*\*|\*\*(?![\d(])", "", text), parsing_timeout=None)  # bold, not a power
    return parse("\\boxed{" + re.sub(r"\^(\d{2,})", r"^{\1}", boxed) + "}", parsing_timeout=None)


def equal(gold: list[Any], guess: list[Any]) -> bool:
    """math-verify's verdict, less two kinds of false match."""
    if not verify(gold, guess, timeout_seconds=None):
        return False
    a, b = gold[0], guess[0]
    if isinstance(a, sympy.Eq) and isinstance(b, sympy.Eq):  # it may compare only the right-hand sides
        sides = [equation.lhs - equation.rhs for equation in (a, b) if isinstance(equation.lhs, sympy.Expr)]
        compound = not (a.lhs.is_Symbol or b.lhs.is_Symbol) and len(sides) == 2
        return not compound or sides[0] == sides[1] or not sympy.simplify(sides[0] / sides[1]).free_symbols
    if all(isinstance(x, sympy.Expr) and x.is_number for x in (a, b)):  # it rounds, so that all tiny numbers match
        sizes = [abs(x.evalf(30)) for x in (a, b)]
        if all(size.is_Number and size < 1e-4 for size in sizes):
            return bool(abs((a - b).evalf(30)) <= 1e-3 * max(sizes))
    return True


def score(golds: list[str], response: str) -> float | None:
    readable = [parsed for gold in golds if (parsed := read(gold, gold=True))]
    guess = read(response, gold=False)
    return float(any(equal(gold, guess) for gold in readable)) if readable else None


def serve() -> None:
    logging.disable()  # math-verify warns that its own time-outs are off
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals the whole job, which has a step to finish
    score([r"\frac{1}{2}"], "0.5")  # loads the grammar before any clock runs
    for line in sys.stdin:
        golds, response, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, timeout)
        verdict = score(golds, response)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    serve()
