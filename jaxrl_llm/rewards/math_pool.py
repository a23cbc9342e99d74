"""Comparing mathematical answers: plain numbers here, and the rest in workers that can be killed."""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from jaxrl_llm.rewards.notes import Score
from jaxrl_llm.rewards.pool import Pool

Job = tuple[tuple[str, ...], str]  # gold answers, and the answer to check

_PLAIN = re.compile(r"\\boxed\{(-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)\}")
_pool = Pool(Path(__file__).with_name("math_worker.py"))


def boxed(formula: str) -> str:
    return "\\boxed{" + re.sub(r"\^(\d{2,})", r"^{\1}", formula.strip()) + "}"


def check_all(jobs: Sequence[Job], timeout: float) -> list[Score]:
    """Return each job's verdict. An answer that hangs or crashes the checker is wrong, and has a note."""
    known = [_at_sight(*job) for job in jobs]
    rest = iter(_pool.map("score", [job for job, verdict in zip(jobs, known, strict=True) if not verdict], timeout))
    verdicts = [verdict or next(rest) for verdict in known]
    return [(0.0, note) if note else (score, "") for score, note in verdicts]


def _at_sight(golds: tuple[str, ...], answer: str) -> Score | None:
    """Unequal decimals are left to math-verify, which rounds them."""
    if not golds:
        return None, ""
    found = [_PLAIN.fullmatch(text) for text in (answer, *golds)]
    if not all(found):
        return None
    guess, *numbers = [Decimal(match[1].replace(",", "")) for match in found if match]
    if guess in numbers:
        return 1.0, ""
    return (0.0, "") if all(x == x.to_integral_value() for x in (guess, *numbers)) else None
