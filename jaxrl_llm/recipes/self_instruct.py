"""RLEIF, from WizardMath (Luo et al. 2023, arXiv:2308.09583). The questions' words are ours.

SelfCodeAlign (Wei et al. 2024, arXiv:2410.24198). The worked examples are ours, and fewer than the paper's.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from jaxrl_llm.config.values import checked, convert
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges import Judge
from jaxrl_llm.parts import run_check, traits
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.recipes.rows import DEMONSTRATION, PROMPT, Groups, Section, row_of
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import unit_tests
from jaxrl_llm.rewards.judges.questions import Question, as_text
from jaxrl_llm.rewards.response_text import split_steps
from jaxrl_llm.rewards.verifiers.code_tests import program
from jaxrl_llm.runtime.hosts import divided

_PROBLEM, _ALONE = "<problem>\n{problem}\n</problem>\n\n", " It must have one answer. Give the new problem alone."
EASIER = _PROBLEM + "Write an easier problem, on this topic or one near it." + _ALONE
HARDER = _PROBLEM + "Write a harder problem: add a condition, make it more concrete, or need more steps." + _ALONE
SOLVE = _PROBLEM + "Solve it with one step on each line, and end with the answer."
_QUALITY = Question(
    _PROBLEM + "Rate the problem from 1 to 6, where 6 is both hard and clearly posed. Reply with the number alone.",
    ("problem",),
    tuple("123456"),
)
_STEP = Question(
    _PROBLEM + "<steps>\n{steps}\n</steps>\n\nIs the last of these steps right? Reply with yes or no alone.",
    ("problem", "steps"),
    ("yes", "no"),
)
POSE = "Pose a problem."  # the instruction model reads a problem as the response to this
_RANKED = {"prompt": POSE, "completions": ["Hi", "No"], "scores": [2, 1]}
_LABELLED = PROMPT | {"steps": ["Hi"], "labels": [True]}


def rleif(
    recipe: Recipe,
    *,
    problems: Section,
    solutions: Section,
    sft: Section,
    rankings: Section,
    instruction_model: Section,
    step_labels: Section,
    process_model: Section,
    ppo: Section,
    rated: Section | None = None,
) -> None:
    """SFT on solutions to rewritten problems; then PPO on a problem's quality times its solution's worst step.

    The quality is the sigmoid of the instruction model's score: a negative one would reward wrong steps.
    """
    evolved = recipe.write("problems", problems, rewritten, like=PROMPT, unique=True)
    solved = recipe.write("solutions", solutions, solve, data=[evolved], like=DEMONSTRATION)
    policy = recipe.train("sft", sft, data=[solved], method="sft")
    ranked = recipe.write("rankings", rankings, rank, like=_RANKED)
    ranking = {"name": "reward_model", "loss": "ranking"}
    rater = recipe.train("instruction_model", instruction_model, data=[ranked], method=ranking)
    labelled = recipe.write("step_labels", step_labels, label_steps, model=policy, data=[evolved], like=_LABELLED)
    checker = recipe.train("process_model", process_model, data=[labelled], method="process_reward_model")
    prompts = recipe.write("rated", rated or {}, rate, data=[evolved], like=PROMPT | {"quality": 0.5}, rater=rater)
    recipe.train("ppo", ppo, model=policy, data=[prompts], reward=rewards(checker), method="ppo")


def rewards(process_model: str) -> list[Any]:
    worst = {"name": process_model, "label": "worst_step", "steps": "min", "weight": 0}
    return [worst, "jaxrl_llm.recipes:quality_times_worst_step"]


def quality_times_worst_step(other_scores: list[dict[str, Any]], quality: list[float]) -> list[float | None]:
    """RLEIF's reward: the row's `quality` times the score of the earlier reward labelled `worst_step`."""
    worst = [scores["worst_step"] for scores in other_scores]
    return [None if step is None else each * step for each, step in zip(quality, worst, strict=True)]


def _check_counts(easier: int, harder: int, lines: int = 1) -> None:
    if min(easier, harder) < 0 or easier + harder == 0 or lines < 1:
        raise ConfigError("easier and harder must be 0 or more and not both 0, and lines must be 1 or more.")


@traits(check=_check_counts)
def rewritten(
    examples: list[Example], writer: Writer, *, easier: int = 2, harder: int = 3, lines: int = 1
) -> Iterator[Row]:
    """Each problem, and so many `lines` of descent from it."""
    for family in _families(examples * lines, writer, easier, harder):
        yield from ({"prompt": problem} for problem in family)


def solve(examples: list[Example], writer: Writer) -> Iterator[Row]:
    texts = writer(SOLVE, problem=[example.prompt for example in examples])
    return (row_of(example, completion=text) for example, text in zip(examples, texts, strict=True) if text)


@traits(check=_check_counts)
def rank(examples: list[Example], writer: Writer, judge: Judge, *, easier: int = 2, harder: int = 3) -> Iterator[Row]:
    """A problem and its rewrites, each with the judge's expected rating. The paper's judge ranks them together."""
    families = _families(examples, writer, easier, harder)
    replies = iter(_QUALITY.ask(judge, [[problem] for family in families for problem in family]))
    for family in families:
        read = {problem: chances for problem in family if (chances := next(replies).value)}
        scores = [sum(stars * chance for stars, chance in enumerate(chances, 1)) for chances in read.values()]
        if len(set(scores)) > 1:
            yield {"prompt": POSE, "completions": list(read), "scores": scores}


def label_steps(examples: list[Example], responses: Groups, judge: Judge) -> Iterator[Row]:
    """Each line of a response, and whether the judge finds it right. One without a verdict has no label."""
    groups = zip(examples, map(dict.fromkeys, responses), strict=True)
    solutions = [(example, split_steps(text, "\n")) for example, group in groups for text in group]
    asked = [(e.prompt, so_far) for e, steps in solutions for so_far in itertools.accumulate(steps, "{}\n{}".format)]
    replies = iter(_STEP.ask(judge, asked))
    for example, steps in solutions:
        labels = [chances[0] > 0.5 if (chances := next(replies).value) else None for _ in steps]
        if set(labels) != {None}:
            yield row_of(example, steps=steps, labels=labels)


def rate(examples: list[Example], rater: Callable[..., list[float | None]]) -> Iterator[Row]:
    scores = rater([POSE] * len(examples), [as_text(example.prompt) for example in examples])
    for example, score in zip(examples, scores, strict=True):
        if score is not None:
            yield row_of(example, quality=(1 + math.tanh(score / 2)) / 2)


def _families(examples: list[Example], writer: Writer, easier: int, harder: int) -> list[list[str]]:
    """Each rewrite is of the one before it, in its direction."""
    generations: list[list[Any]] = [[as_text(example.prompt) for example in examples]]
    for template, count in (EASIER, easier), (HARDER, harder):
        for number in range(count):
            generations.append(writer(template, problem=generations[-1 if number else 0]))
    return [list(dict.fromkeys(filter(None, family))) for family in zip(*generations, strict=True)]


END, TESTS = "\n=== End", "\n=== Tests"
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
_BASE = {"name": "policy", "chat": False}


def selfcodealign(recipe: Recipe, *, tasks: Section, solutions: Section, sft: Section) -> None:
    """The base model writes tasks and solutions with tests, and is tuned on solutions that pass their own."""
    posed = recipe.write("tasks", tasks, pose, like=PROMPT, unique=True, writer=_BASE)
    solved = recipe.write("solutions", solutions, passing, data=[posed], like=DEMONSTRATION, writer=_BASE)
    recipe.train("sft", sft, data=[solved], method="sft")


def pose(examples: list[Example], writer: Writer) -> Iterator[Row]:
    """The data's prompts are the seed functions."""
    concepts = writer(CONCEPTS, until=END, function=[example.prompt for example in examples])
    return ({"prompt": task} for task in writer(TASK, until=END, concepts=concepts) if task)


def _check(samples: int, tests: Any) -> None:
    if samples < 1:
        raise ConfigError(f"samples is {samples}. It must be 1 or more.")
    settings = checked(unit_tests, convert(tests or {}, dict[str, Any], "tests"), "tests")
    run_check(unit_tests, settings | {"test": ["assert f()"]})


@traits(check=_check)
def passing(
    examples: list[Example], writer: Writer, random: Random, *, samples: int = 10, tests: dict[str, Any] | None = None
) -> Iterator[Row]:
    """One solution at random of those that pass, without its tests. `tests` holds settings of `unit_tests`."""

    def run(attempts: list[tuple[str, str]]) -> list[float | None]:
        # Any code passes a test that asserts nothing.
        checks = [test if "assert" in test else None for _, test in attempts]
        return unit_tests([code for code, _ in attempts], checks, **tests or {})

    written = writer(SOLUTION, until=END, task=[example.prompt for example in examples for _ in range(samples)])
    halves = [(text or "").partition(TESTS) for text in written]
    attempts = [(solution.strip(), program(test).strip()) for solution, _, test in halves]
    verdicts = divided(run, attempts)
    for number, example in enumerate(examples):
        own = range(number * samples, (number + 1) * samples)
        if passed := [attempts[place][0] for place in own if verdicts[place] == 1]:
            yield row_of(example, completion=random.choice(passed))
