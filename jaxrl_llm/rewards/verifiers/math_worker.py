"""The script that compares answers with math-verify, in the worker processes of `answer_matching.check_all`.

A worker runs this file by its path, so the file must not import the package. The pool enforces the time limit.
"""

import sympy
from math_verify import parse, verify

Parsed = list[sympy.Basic | sympy.MatrixBase | str]  # What `parse` returns. Its best reading comes first.


def score(golds: list[str], response: str) -> float | None:
    """Return 1 if the response's answer equals a gold answer, 0 if not, and None if no gold answer can be parsed."""
    parsed_golds = [parse(gold, parsing_timeout=None) for gold in golds]
    readable_golds = [gold for gold in parsed_golds if gold]
    guess = parse(response, parsing_timeout=None)
    if not readable_golds:
        return None
    return float(any(equal(gold, guess) for gold in readable_golds))


def equal(gold: Parsed, guess: Parsed) -> bool:
    """Return whether math-verify accepts the guess, unless the match is one of two kinds that it gets wrong."""
    if not verify(gold, guess, timeout_seconds=None):
        return False
    expected = gold[0]
    actual = guess[0]
    if isinstance(expected, sympy.Eq) and isinstance(actual, sympy.Eq):
        return _same_equation(expected, actual)
    if _is_number(expected) and _is_number(actual):
        return _same_if_tiny(expected, actual)
    return True


def _same_equation(expected: sympy.Eq, actual: sympy.Eq) -> bool:
    """Return whether one equation is a multiple of the other. math-verify may compare only their right-hand sides."""
    if expected.lhs.is_Symbol or actual.lhs.is_Symbol:
        return True
    if not all(isinstance(side, sympy.Expr) for side in expected.args + actual.args):
        return True
    expected_difference = expected.lhs - expected.rhs
    actual_difference = actual.lhs - actual.rhs
    if expected_difference == actual_difference:
        return True
    return not sympy.simplify(expected_difference / actual_difference).free_symbols


def _same_if_tiny(expected: sympy.Expr, actual: sympy.Expr) -> bool:
    """Return False for two tiny numbers that differ by over 0.1%. math-verify rounds, so all tiny numbers match."""
    sizes = [abs(number.evalf(30)) for number in (expected, actual)]
    if all(size.is_Number and size < 1e-4 for size in sizes):
        return bool(abs((expected - actual).evalf(30)) <= 1e-3 * max(sizes))
    return True


def _is_number(value: object) -> bool:
    return isinstance(value, sympy.Expr) and value.is_number


score([r"\frac{1}{2}"], "0.5")  # This loads the LaTeX grammar before any job's time limit starts.
