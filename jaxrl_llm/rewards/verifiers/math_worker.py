"""Comparing answers with math-verify, in a pool's worker."""

from typing import Any

import sympy
from math_verify import parse, verify


def equal(gold: list[Any], guess: list[Any]) -> bool:
    """math-verify's verdict, less two kinds of false match."""
    if not verify(gold, guess, timeout_seconds=None):
        return False
    a, b = gold[0], guess[0]
    if isinstance(a, sympy.Eq) and isinstance(b, sympy.Eq):  # it may compare only the right-hand sides
        if a.lhs.is_Symbol or b.lhs.is_Symbol or not all(isinstance(side, sympy.Expr) for side in a.args + b.args):
            return True
        one, other = a.lhs - a.rhs, b.lhs - b.rhs
        return one == other or not sympy.simplify(one / other).free_symbols
    if all(isinstance(x, sympy.Expr) and x.is_number for x in (a, b)):  # it rounds, so that all tiny numbers match
        sizes = [abs(x.evalf(30)) for x in (a, b)]
        if all(size.is_Number and size < 1e-4 for size in sizes):
            return bool(abs((a - b).evalf(30)) <= 1e-3 * max(sizes))
    return True


def score(golds: list[str], response: str) -> float | None:
    readable = [parsed for gold in golds if (parsed := parse(gold, parsing_timeout=None))]
    guess = parse(response, parsing_timeout=None)
    return float(any(equal(gold, guess) for gold in readable)) if readable else None


score([r"\frac{1}{2}"], "0.5")  # loads the grammar before any clock runs
