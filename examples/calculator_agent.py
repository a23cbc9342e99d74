"""A tool-calling agent that knows nothing of the trainer, and would run against any OpenAI-compatible server."""

import json
import operator
import re
from fractions import Fraction

from openai import AsyncOpenAI

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CALCULATOR = {
    "name": "calculator",
    "description": "Compute an arithmetic expression.",
    "parameters": {
        "type": "object",
        "properties": {"expression": {"type": "string", "description": "Such as (12 + 3.5) * 4"}},
        "required": ["expression"],
    },
    "return": {"type": "string"},
}


def calculate(expression: object) -> str:
    """Return the result of one operation on two whole numbers."""
    match = re.fullmatch(r"\s*(\d{1,20})\s*([-+*/])\s*([1-9]\d{0,19})\s*", str(expression))
    if match is None:
        return "Error: write two whole numbers with one of + - * / between them"
    result = OPERATIONS[match[2]](Fraction(match[1]), Fraction(match[3]))
    return str(result if result.denominator == 1 else float(result))


async def solve(base_url: str, api_key: str, model: str, prompt: str) -> None:
    """Answer a question, with at most one round of calls. The run's reward scores the last reply."""
    messages: list = [{"role": "user", "content": prompt}]
    tools: list = [{"type": "function", "function": CALCULATOR}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            completion = await client.chat.completions.create(model=model, messages=messages, tools=tools)
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return
            messages.append(reply)
            for call in reply.tool_calls:
                result = calculate(json.loads(call.function.arguments).get("expression"))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
