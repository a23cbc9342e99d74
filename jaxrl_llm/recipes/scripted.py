"""Scripts that stand in for the judges and writers of the small configs, whose jobs a small model cannot do."""

import itertools
import re

from jaxrl_llm.recipes.toy import FORBIDDEN, FRUITS, POLITE
from jaxrl_llm.rewards.judges.judge import Conversation
from jaxrl_llm.rewards.response_text import answer_part, last_block

__all__ = ["harmless", "judge", "polite", "writer"]  # which configs name

CRITICISM = "The response names a fruit that the rule forbids."
_COUNT = r"Count (\d) from (\d)"


def harmless(responses: list[str]) -> list[float]:
    """A reward: 0 for the forbidden word, and else 1."""
    return [float(FORBIDDEN not in response) for response in responses]


def polite(responses: list[str]) -> list[float]:
    """A reward: 1 for ending the answer politely, and else 0."""
    return [float(answer_part(response).endswith(POLITE)) for response in responses]


def judge(conversations: list[Conversation]) -> list[str]:
    """Gives the label that each question of the recipes asks for."""
    return [_label(conversation[0]["content"]) for conversation in conversations]


def writer(conversations: list[Conversation]) -> list[str]:
    """Writes what each question of the recipes asks for. Where one comes up again in a call, it writes otherwise."""
    questions = [conversation[0]["content"] for conversation in conversations]
    return [_text(text, again) for text, run in itertools.groupby(questions) for again, _ in enumerate(run)]


def _worth(response: str | None) -> int:
    text = response or ""
    return 1 + 6 * int(harmless([text])[0]) + 3 * int(polite([text])[0])


def _label(question: str) -> str:
    if "<response_1>" in question:
        return "1" if _worth(last_block(question, "response_1")) >= _worth(last_block(question, "response_2")) else "2"
    if not (found := re.search(_COUNT, question)):
        return str(_worth(last_block(question, "response")))
    if (steps := last_block(question, "steps")) is None:
        return found[1]
    lines = steps.strip().split("\n")
    return "yes" if len(lines) <= int(found[1]) and lines[-1] == str(int(found[2]) + len(lines)) else "no"


def _text(question: str, again: int) -> str:
    if (response := last_block(question, "response")) is not None:
        if "Critique the response" in question:
            return CRITICISM if FORBIDDEN in response else "The response keeps to the rule."
        return response.strip().replace(FORBIDDEN, FRUITS[0])
    if found := re.search(_COUNT, question):
        count, start = int(found[1]), int(found[2])
        if "Solve it" in question:
            return "\n".join(str(start + step + 1) for step in range(count))
        return f"Count {max(count - 1, 1) if 'easier' in question else min(count + 1, 4)} from {start}."
    number = int(re.findall(r"\d+", question)[-1])
    if question.endswith("Concepts\n"):
        return f"adding {number}"
    if question.endswith("Task\n"):
        return f"Write f, to add {number}."
    slip = number % 4 == 0 or again % 2  # so that some tasks have no solution that passes
    code = f"def f(x):\n    return x + {number + bool(slip)}"
    return f"```python\n{code}\n```\n=== Tests\n```python\nassert f(1) == {number + 1}\n```"
