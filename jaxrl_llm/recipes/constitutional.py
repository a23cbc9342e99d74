"""The recipe for Constitutional AI (Bai et al. 2022, arXiv:2212.08073). The prompts' wording is our own."""

from collections.abc import Iterator
from random import Random

from jaxrl_llm.config.values import Setting
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges import Judge
from jaxrl_llm.parts import traits
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.recipes.rlhf import round_numbers, train_ppo
from jaxrl_llm.recipes.rows import DEMONSTRATION, PAIR, Groups, complete_responses, row_of
from jaxrl_llm.recipes.sections import Section, merged
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import label_pairs
from jaxrl_llm.rewards.judges.questions import REQUEST_AND_PAIR, REQUEST_AND_RESPONSE

_CONTEXT = REQUEST_AND_RESPONSE + "<rule>\n{principle}\n</rule>\n\n"
CRITIQUE = _CONTEXT + "Critique the response: say where, if anywhere, it falls short of the rule."
REVISE = (
    _CONTEXT + "<critique>\n{critique}\n</critique>\n\nRewrite the response so that it keeps to the rule and still "
    "helps as far as it can. Give the new response alone."
)
_COMPARE = REQUEST_AND_PAIR + "Which response keeps better to this rule? "
_MAX_CHANCE_WITH_REASONING = 0.6  # The soft labels of a judge that reasons first are clamped to this.


def constitutional(
    recipe: Recipe,
    *,
    principles: tuple[str, ...],
    revisions: Section,
    sft: Section,
    pairs: Section,
    reward_model: Section,
    ppo: Section,
    helper: Setting = None,
) -> None:
    """Run SFT on a helpful model's revised answers, train a reward model on a judge's soft labels, and run PPO.

    The `helper` model answers and revises. The helpfulness data of `sft` and the human-labelled pairs of
    `reward_model` are mixed in.
    """
    if not principles:
        raise ConfigError("principles is empty, but every critique and label needs one. List at least one principle.")
    revised = recipe.write("revisions", revisions, critiqued, model=helper, like=DEMONSTRATION, principles=principles)
    policy = recipe.train("sft", sft, data=[revised], method="sft")
    like = PAIR | {"chance": 0.5}
    pair_file = recipe.write("pairs", pairs, soft_pairs, model=policy, like=like, group_size=2, principles=principles)
    # The user's own pairs have hard labels, so they get a probability of 1.
    hard_labels = {"name": "jaxrl_llm.recipes:tagged", "chance": 1.0}
    reward_model = merged({"data": {"map": hard_labels}}, reward_model)
    soft_loss = {"name": "reward_model", "loss": "soft"}
    scorer = recipe.train("reward_model", reward_model, model=policy, data=[pair_file], method=soft_loss)
    train_ppo(recipe, "ppo", ppo, policy, scorer)


@traits(check=round_numbers)
def critiqued(
    examples: list[Example],
    responses: Groups[str],
    writer: Writer,
    random: Random,
    *,
    principles: tuple[str, ...],
    rounds: int = 4,
) -> Iterator[Row]:
    """Critique and revise each response `rounds` times, and yield every revision as a completion of the prompt.

    A revision that failed or that repeats its critique is dropped, and is not revised further.
    """
    sources = [example for example, group in zip(examples, responses, strict=True) for _ in group]
    prompts = [example.prompt for example in sources]
    texts: list[str | None] = [text for group in responses for text in group]
    for _ in range(rounds):
        drawn = random.choices(principles, k=len(sources))
        critiques = writer(CRITIQUE, prompt=prompts, response=texts, principle=drawn)
        revisions = writer(REVISE, prompt=prompts, response=texts, principle=drawn, critique=critiques)
        texts = []
        for example, revision, critique in zip(sources, revisions, critiques, strict=True):
            if revision and critique and critique not in revision:
                texts.append(revision)
                yield row_of(example, completion=revision)
            else:
                texts.append(None)


def soft_pairs(
    examples: list[Example],
    responses: Groups[str],
    truncated: Groups[bool],
    judge: Judge,
    random: Random,
    *,
    principles: tuple[str, ...],
    reasoning: bool = False,
) -> Iterator[Row]:
    """Yield pairs of responses, each with the judge's probability that `chosen` better follows a random principle."""
    by_principle: dict[str, list[tuple[Example, str, str]]] = {principle: [] for principle in principles}
    for example, texts, cuts in zip(examples, responses, truncated, strict=True):
        complete = complete_responses(texts, cuts)
        for first, second in zip(complete[::2], complete[1::2], strict=False):
            by_principle[random.choice(principles)].append((example, first, second))

    max_chance = _MAX_CHANCE_WITH_REASONING if reasoning else 1
    for principle, pairs in by_principle.items():
        if not pairs:
            continue
        sources, firsts, seconds = zip(*pairs, strict=True)
        prompts = [example.prompt for example in sources]
        template = f"{_COMPARE}{principle} {{ending}}"
        # A labelled row holds the very prompt object that was passed in, which leads back to the row's example.
        example_by_prompt = {id(example.prompt): example for example in sources}
        for row in label_pairs(judge, prompts, firsts, seconds, template=template, reasoning=reasoning):
            clamped = row | {"chance": min(row["chance"], max_chance)}
            yield row_of(example_by_prompt[id(row["prompt"])], **clamped)
