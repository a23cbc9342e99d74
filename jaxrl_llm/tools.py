"""Built-in tools. Each is a plain function, like a user's. docs/reference/built-in-tools.md is their reference.

The model reads a tool's docstring and its positional parameters. The keyword-only ones are the run's settings, and a
`check` attribute is given those before weights load. The model's mistakes come back as text, and raise nothing.
"""

from jaxrl_llm.rollouts.builtin_tools import calculator, python, search

__all__ = ["calculator", "python", "search"]
