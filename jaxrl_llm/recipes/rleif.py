"""The recipe for RLEIF, from WizardMath (Luo et al. 2023, arXiv:2308.09583). The prompts' wording is our own."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges import Judge
from jaxrl_llm.parts import traits
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.recipes.rows import DEMONSTRATION, PROMPT, Groups, row_of
from jaxrl_llm.recipes.sections import Section
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards.judges.questions import Question, as_text
from jaxrl_llm.rewards.response_text import split_steps

_PROBLEM = "<problem>\n{problem}\n</problem>\n\n"
_REWRITE_ENDING = " It must have one answer. Give the new problem alone."
EASIER = _PROBLEM + "Write an easier problem, on this topic or one near it." + _REWRITE_ENDING
HARDER = (
    _PROBLEM + "Write a harder problem: add a condition, make it more concrete, or need more steps." + _REWRITE_ENDING
)
SOLVE = _PROBLEM + "Solve it with one step on each line, and end with the answer."
_RATE_PROBLEM = Question(
    _PROBLEM + "Rate the problem from 1 to 6, where 6 is both hard and clearly posed. Reply with the number alone.",
    ("problem",),
    tuple("123456"),
)
_JUDGE_STEP = Question(
    _PROBLEM + "<steps>\n{steps}\n</steps>\n\nIs the last of these steps right? Reply with yes or no alone.",
    ("problem", "steps"),
    ("yes", "no"),
)
POSE = "Pose a problem."  # The instruction reward model scores a problem as a response to this prompt.

# The dry run checks the two reward models' stages against these sample rows.
_RANKING_ROW = {"prompt": POSE, "completions": ["Hi", "No"], "scores": [2, 1]}
_STEP_LABELS_ROW = PROMPT | {"steps": ["Hi"], "labels": [True]}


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
    """Run SFT on solutions to rewritten problems, then PPO on a problem's quality times its solution's worst step.

    The quality is the sigmoid of the instruction reward model's score, because a negative quality would reward wrong
    steps.
    """
    evolved = recipe.write("problems", problems, rewritten, like=PROMPT, unique=True)
    solved = recipe.write("solutions", solutions, solve, data=[evolved], like=DEMONSTRATION)
    policy = recipe.train("sft", sft, data=[solved], method="sft")

    ranked = recipe.write("rankings", rankings, rank, like=_RANKING_ROW)
    ranking_loss = {"name": "reward_model", "loss": "ranking"}
    problem_scorer = recipe.train("instruction_model", instruction_model, data=[ranked], method=ranking_loss)

    labelled = recipe.write(
        "step_labels", step_labels, label_steps, model=policy, data=[evolved], like=_STEP_LABELS_ROW
    )
    step_scorer = recipe.train("process_model", process_model, data=[labelled], method="process_reward_model")

    like = PROMPT | {"quality": 0.5}
    prompts = recipe.write("rated", rated or {}, rate, data=[evolved], like=like, rater=problem_scorer)
    recipe.train("ppo", ppo, model=policy, data=[prompts], reward=ppo_rewards(step_scorer), method="ppo")


def ppo_rewards(process_model: str) -> list[Section | str]:
    """Return the PPO stage's reward entries: the worst step's score, with no weight, and the product that reads it."""
    worst_step = {"name": process_model, "label": "worst_step", "steps": "min", "weight": 0}
    return [worst_step, "jaxrl_llm.recipes:quality_times_worst_step"]


def quality_times_worst_step(other_scores: list[dict[str, float | None]], quality: list[float]) -> list[float | None]:
    """Return RLEIF's reward: the row's `quality` times the score of the earlier reward labelled `worst_step`."""
    worst_steps = [scores["worst_step"] for scores in other_scores]
    return [None if worst is None else factor * worst for factor, worst in zip(quality, worst_steps, strict=True)]


def _check_counts(easier: int, harder: int, lines: int = 1) -> None:
    if min(easier, harder) < 0 or easier + harder == 0:
        raise ConfigError(
            f"easier is {easier} and harder is {harder}, but they count the rewrites of each problem. Set both to 0 "
            "or more, and at least one above 0."
        )
    if lines < 1:
        raise ConfigError(f"lines is {lines}, so no problem would be rewritten. Set lines to 1 or more.")


@traits(check=_check_counts)
def rewritten(
    examples: list[Example], writer: Writer, *, easier: int = 2, harder: int = 3, lines: int = 1
) -> Iterator[Row]:
    """Yield each problem with its easier and harder rewrites. Each problem is rewritten `lines` separate times."""
    for versions in _problem_versions(examples * lines, writer, easier, harder):
        for problem in versions:
            yield {"prompt": problem}


def solve(examples: list[Example], writer: Writer) -> Iterator[Row]:
    """Yield each problem with the writer's step-by-step solution."""
    texts = writer(SOLVE, problem=[example.prompt for example in examples])
    return (row_of(example, completion=text) for example, text in zip(examples, texts, strict=True) if text)


@traits(check=_check_counts)
def rank(examples: list[Example], writer: Writer, judge: Judge, *, easier: int = 2, harder: int = 3) -> Iterator[Row]:
    """Yield a ranking of each problem and its rewrites, by the expected value of the judge's rating.

    The judge rates each version separately, whereas the paper's judge ranks the versions together.
    """
    all_versions = _problem_versions(examples, writer, easier, harder)
    replies = iter(_RATE_PROBLEM.ask(judge, [[problem] for versions in all_versions for problem in versions]))
    for versions in all_versions:
        ratings = {}
        for problem in versions:
            chances = next(replies).value
            if chances:
                ratings[problem] = sum(rating * chance for rating, chance in enumerate(chances, 1))
        if len(set(ratings.values())) > 1:
            yield {"prompt": POSE, "completions": list(ratings), "scores": list(ratings.values())}


def label_steps(examples: list[Example], responses: Groups[str], judge: Judge) -> Iterator[Row]:
    """Yield the lines of each distinct response, labelled by whether the judge finds each line correct.

    A line that the judge gives no verdict on has the label None.
    """
    solutions = []
    for example, texts in zip(examples, responses, strict=True):
        solutions += [(example, split_steps(text, "\n")) for text in dict.fromkeys(texts)]
    # The judge sees each step together with the steps before it.
    prefixes = []
    for example, steps in solutions:
        prefixes += [(example.prompt, prefix) for prefix in itertools.accumulate(steps, "{}\n{}".format)]
    replies = iter(_JUDGE_STEP.ask(judge, prefixes))
    for example, steps in solutions:
        verdicts = [next(replies).value for _ in steps]  # Each holds the probabilities of "yes" and "no".
        labels = [chances[0] > 0.5 if chances else None for chances in verdicts]
        if set(labels) != {None}:
            yield row_of(example, steps=steps, labels=labels)


def rate(examples: list[Example], rater: Callable[[list[str], list[str]], list[float | None]]) -> Iterator[Row]:
    """Yield each problem with its `quality`, which is the sigmoid of the score from the reward model `rater`."""
    scores = rater([POSE] * len(examples), [as_text(example.prompt) for example in examples])
    for example, score in zip(examples, scores, strict=True):
        if score is not None:
            yield row_of(example, quality=(1 + math.tanh(score / 2)) / 2)


def _problem_versions(examples: list[Example], writer: Writer, easier: int, harder: int) -> list[list[str]]:
    """Return each problem's distinct versions: the original, a chain of easier rewrites, and a chain of harder ones."""
    originals = [as_text(example.prompt) for example in examples]
    generations: list[Sequence[str | None]] = [originals]
    for template, count in ((EASIER, easier), (HARDER, harder)):
        previous: Sequence[str | None] = originals
        for _ in range(count):
            previous = writer(template, problem=previous)
            generations.append(previous)
    return [list(dict.fromkeys(filter(None, versions))) for versions in zip(*generations, strict=True)]
