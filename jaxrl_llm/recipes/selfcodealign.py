"""The recipe for SelfCodeAlign (Wei et al. 2024, arXiv:2410.24198).

The few-shot examples in the prompts are our own, and there are fewer than in the paper.
"""

from collections.abc import Iterator
from random import Random

from jaxrl_llm.config.values import checked, convert
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import run_check, traits
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.recipes.rows import DEMONSTRATION, PROMPT, row_of
from jaxrl_llm.recipes.sections import Section
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import unit_tests
from jaxrl_llm.rewards.verifiers.code_tests import program
from jaxrl_llm.runtime.hosts import divided

END = "\n=== End"
TESTS = "\n=== Tests"
CONCEPTS = """Each Python function is followed by the programming concepts that it uses.

=== Function
def initials(name):
    return "".join(word[0].upper() for word in name.split())
=== Concepts
splitting a string, generator expressions, changing case
=== End

=== Function
def depth(tree):
    return 1 + max(map(depth, tree.values()), default=0) if isinstance(tree, dict) else 0
=== Concepts
recursion, nested dictionaries, checking types
=== End

=== Function
{function}
=== Concepts
"""
TASK = """Each list of concepts is followed by a new Python task that needs them.

=== Concepts
counting with a dictionary, sorting by a key
=== Task
Write a function `commonest(words)` that returns the most frequent word of a list. Of equals, return the first in the alphabet.
=== End

=== Concepts
slicing, list comprehensions
=== Task
Write a function `chunks(items, size)` that cuts a list into lists of that size. The last may be shorter.
=== End

=== Concepts
{concepts}
=== Task
"""  # noqa: E501
SOLUTION = """Each task is followed by a solution, and by tests of that solution.

=== Task
Write a function `chunks(items, size)` that cuts a list into lists of that size. The last may be shorter.
=== Solution
Step through the list `size` items at a time, and take a slice at each stop.

```python
def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]
```
=== Tests
```python
assert chunks([1, 2, 3], 2) == [[1, 2], [3]]
assert chunks([], 4) == []
```
=== End

=== Task
{task}
=== Solution
"""
_BASE_MODEL = {"name": "policy", "chat": False}  # The stage's own model writes, without a chat template.


def selfcodealign(recipe: Recipe, *, tasks: Section, solutions: Section, sft: Section) -> None:
    """Have the base model write tasks, solutions and tests, and fine-tune it on the solutions that pass their tests."""
    task_file = recipe.write("tasks", tasks, pose, like=PROMPT, unique=True, writer=_BASE_MODEL)
    solved = recipe.write("solutions", solutions, passing, data=[task_file], like=DEMONSTRATION, writer=_BASE_MODEL)
    recipe.train("sft", sft, data=[solved], method="sft")


def pose(examples: list[Example], writer: Writer) -> Iterator[Row]:
    """Yield a new task for each seed function, by way of the concepts that it uses. The prompts are the functions."""
    concepts = writer(CONCEPTS, until=END, function=[example.prompt for example in examples])
    return ({"prompt": task} for task in writer(TASK, until=END, concepts=concepts) if task)


def _check_passing(samples: int, tests: object) -> None:
    """Raise ConfigError if `samples` is too low, or if `unit_tests` cannot run with the settings in `tests`."""
    if samples < 1:
        raise ConfigError(f"samples is {samples}, so no solution would be written. Set samples to 1 or more.")
    settings = checked(unit_tests, convert(tests or {}, Section, "tests"), "tests")
    run_check(unit_tests, settings | {"test": ["assert f()"]})


@traits(check=_check_passing)
def passing(
    examples: list[Example], writer: Writer, random: Random, *, samples: int = 10, tests: Section | None = None
) -> Iterator[Row]:
    """Yield each task with one random solution, of those among `samples` attempts that pass their own tests.

    The row leaves out the solution's tests. `tests` holds settings for the reward `unit_tests`.
    """

    def run_tests(attempts: list[tuple[str, str]]) -> list[float | None]:
        # Any code would pass a test that asserts nothing, so such a test does not count.
        checks = [test if "assert" in test else None for _, test in attempts]
        return unit_tests([code for code, _ in attempts], checks, **tests or {})

    attempts = []
    for text in writer(SOLUTION, until=END, task=[example.prompt for example in examples for _ in range(samples)]):
        solution, _, test = (text or "").partition(TESTS)
        attempts.append((solution.strip(), program(test).strip()))
    scores = divided(run_tests, attempts)
    for number, example in enumerate(examples):
        indices = range(number * samples, (number + 1) * samples)
        passed = [attempts[index][0] for index in indices if scores[index] == 1]
        if passed:
            yield row_of(example, completion=random.choice(passed))
