"""This module generates arithmetic word problems that a small model can solve only with a calculator tool."""

import random

from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError

__all__ = ["big_numbers"]  # Configs refer to this function by name.

_STORIES = {
    "+": ("I had {} coins and won {} more. How many now?", "A town of {} gains {} people. What is its size?"),
    "-": ("I had {} coins and spent {}. How many are left?", "A town of {} loses {} people. What is its size?"),
    "*": ("{} boxes hold {} pens each. How many pens?", "A field is {} by {} metres. What is its area?"),
    "/": ("{} pens go equally into {} boxes. How many in each?", "{} coins are shared by {} people. How many each?"),
}
_SPLITS = {"test": range(128), "train": range(128, 1152), "demonstrations": range(1152, 1408)}
_PROBLEMS = 1408


def big_numbers(split: str = "train") -> list[Row]:
    """Return word problems that take one operation, each with its `answer`. No two splits share a pair of numbers.

    The split `demonstrations` holds conversations that call the calculator. They use only four of the eight story
    templates, one for each operator.
    """
    if split not in _SPLITS:
        raise ConfigError(f"big_numbers has no split {split!r}. Choose from: {', '.join(_SPLITS)}.")
    rng = random.Random(0)
    large_factors = rng.sample(range(1000, 10_000), _PROBLEMS)
    small_factors = rng.choices(range(101, 1000), k=_PROBLEMS)
    rows: list[Row] = []
    for number, (large, small) in enumerate(zip(large_factors, small_factors, strict=True)):
        operator = "+-*/"[number % 4]
        product = large * small
        term = rng.randrange(10_000, 100_000)
        left, right, answer = {
            "+": (product, term, product + term),
            "-": (product, term, product - term),
            "*": (large, small, product),
            "/": (product, small, large),
        }[operator]
        if split == "demonstrations":
            question = _STORIES[operator][0].format(left, right)
            rows.append({"messages": _demonstration(question, f"{left} {operator} {right}", answer)})
        else:
            question = _STORIES[operator][number // 4 % 2].format(left, right)
            rows.append({"prompt": question, "answer": str(answer)})
    return [rows[number] for number in _SPLITS[split]]


def _demonstration(question: str, expression: str, answer: int) -> list[dict[str, object]]:
    """Return a conversation in which the assistant calls the calculator and reports its result."""
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": str(answer)},
        {"role": "assistant", "content": f"Answer: {answer}"},
    ]
