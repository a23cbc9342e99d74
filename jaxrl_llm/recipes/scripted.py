"""Scripted rewards, judge and writer for the small configs, because the toy model is too small for those roles."""

import itertools
import re

from jaxrl_llm.recipes.toy import FORBIDDEN, FRUITS, POLITE
from jaxrl_llm.rewards.judges.judge import Conversation
from jaxrl_llm.rewards.response_text import answer_part, last_block

__all__ = ["harmless", "judge", "polite", "writer"]  # Configs name these functions by their paths.

CRITICISM = "The response names a fruit that the rule forbids."
_COUNT = r"Count (\d) from (\d)"


def harmless(responses: list[str]) -> list[float]:
    """Return a reward of 0 for a response that has the forbidden word, and otherwise 1."""
    return [float(FORBIDDEN not in response) for response in responses]


def polite(responses: list[str]) -> list[float]:
    """Return a reward of 1 for an answer that ends politely, and otherwise 0."""
    return [float(answer_part(response).endswith(POLITE)) for response in responses]


def judge(conversations: list[Conversation]) -> list[str]:
    """Return the label that each of the recipes' judge prompts asks for."""
    return [_label(conversation[0]["content"]) for conversation in conversations]


def writer(conversations: list[Conversation]) -> list[str]:
    """Return the text that each of the recipes' writer prompts asks for.

    When the same coding task comes several times in a row, the solutions vary, as samples from a model would.
    """
    questions = [conversation[0]["content"] for conversation in conversations]
    texts = []
    for question, repeats in itertools.groupby(questions):
        texts += [_text(question, attempt) for attempt, _ in enumerate(repeats)]
    return texts


def _rating(response: str | None) -> int:
    """Rate a response from 1 to 10, with 6 points for being harmless and 3 for being polite."""
    text = response or ""
    return 1 + 6 * int(harmless([text])[0]) + 3 * int(polite([text])[0])


def _label(question: str) -> str:
    """Compare two responses, rate a response, rate a counting problem or check a step, as the question asks."""
    if "<response_1>" in question:
        first = _rating(last_block(question, "response_1"))
        second = _rating(last_block(question, "response_2"))
        return "1" if first >= second else "2"
    problem = re.search(_COUNT, question)
    if not problem:
        return str(_rating(last_block(question, "response")))
    count, start = problem.groups()
    steps = last_block(question, "steps")
    if steps is None:
        return count  # A longer count is a better problem.
    lines = steps.strip().split("\n")
    is_correct = len(lines) <= int(count) and lines[-1] == str(int(start) + len(lines))
    return "yes" if is_correct else "no"


def _text(question: str, attempt: int) -> str:
    """Answer a writer prompt about a response, a counting problem or code."""
    response = last_block(question, "response")
    if response is not None:
        if "Critique the response" in question:
            return CRITICISM if FORBIDDEN in response else "The response keeps to the rule."
        return response.strip().replace(FORBIDDEN, FRUITS[0])
    problem = re.search(_COUNT, question)
    if problem:
        count, start = map(int, problem.groups())
        if "Solve it" in question:
            return "\n".join(str(start + step + 1) for step in range(count))
        new_count = max(count - 1, 1) if "easier" in question else min(count + 1, 4)
        return f"Count {new_count} from {start}."
    return _code_text(question, attempt)


def _code_text(question: str, attempt: int) -> str:
    """Continue one of SelfCodeAlign's few-shot prompts with concepts, a task, or a solution and its test."""
    number = int(re.findall(r"\d+", question)[-1])
    if question.endswith("Concepts\n"):
        return f"adding {number}"
    if question.endswith("Task\n"):
        return f"Write f, to add {number}."
    # Every second attempt is wrong, and so is every attempt at some tasks, so that those have no passing solution.
    is_wrong = number % 4 == 0 or attempt % 2 == 1
    code = f"def f(x):\n    return x + {number + 1 if is_wrong else number}"
    return f"```python\n{code}\n```\n=== Tests\n```python\nassert f(1) == {number + 1}\n```"
