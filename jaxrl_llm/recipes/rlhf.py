"""The recipes for RLHF and its iterated forms, with the PPO stage and the round numbers that other recipes share."""

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.recipes.rows import PAIR, best_and_worst
from jaxrl_llm.recipes.sections import Section
from jaxrl_llm.recipes.stages import Recipe


def rlhf(recipe: Recipe, *, sft: Section, reward_model: Section, ppo: Section) -> None:
    """Run InstructGPT (Ouyang et al. 2022, arXiv:2203.02155): SFT, a reward model, and PPO against that model."""
    policy = recipe.train("sft", sft, method="sft")
    scorer = recipe.train("reward_model", reward_model, model=policy, method="reward_model")
    train_ppo(recipe, "ppo", ppo, policy, scorer)


def iterated_rlhf(
    recipe: Recipe, *, pairs: Section, reward_model: Section, ppo: Section, sft: Section | None = None, rounds: int = 3
) -> None:
    """Run iterated online RLHF (Bai et al. 2022, arXiv:2204.05862).

    In each round, the newest policy samples pairs, which the `reward` of `pairs` labels. The round's reward model and
    its policy both start again from the SFT model.
    """
    sft_model = None if sft is None else recipe.train("sft", sft, method="sft")
    policy = sft_model
    pair_files = []
    for n in round_numbers(rounds):
        pair_files.append(recipe.write(f"pairs_{n}", pairs, best_and_worst, model=policy, like=PAIR, group_size=2))
        scorer = recipe.train(
            f"reward_model_{n}", reward_model, model=sft_model, data=pair_files, method="reward_model"
        )
        policy = train_ppo(recipe, f"ppo_{n}", ppo, sft_model, scorer)


def iterated_dpo(recipe: Recipe, *, pairs: Section, dpo: Section, sft: Section | None = None, rounds: int = 3) -> None:
    """Run online iterative DPO (Dong et al. 2024, arXiv:2405.07863) on the newest policy's best and worst samples.

    The newest policy is also the round's starting point and its reference model, as in the authors' code.
    """
    policy = None if sft is None else recipe.train("sft", sft, method="sft")
    for n in round_numbers(rounds):
        pair_file = recipe.write(f"pairs_{n}", pairs, best_and_worst, model=policy, like=PAIR, group_size=2)
        policy = recipe.train(f"dpo_{n}", dpo, model=policy, data=[pair_file], method="dpo")


def train_ppo(recipe: Recipe, name: str, section: Section, policy: str | None, reward_model: str) -> str:
    """Add a PPO stage against a reward model, which also initialises the critic, and return the new model's folder.

    The pretraining loss is mixed in only if the section sets `data.pretraining`.
    """
    method: Section = {"name": "rlhf", "critic": {"model": reward_model}}
    data = section.get("data")
    if not (isinstance(data, dict) and data.get("pretraining")):
        method["pretraining_weight"] = 0
    return recipe.train(name, section, model=policy, reward=[reward_model], method=method)


def round_numbers(rounds: int) -> range:
    """Return the numbers from 1 to `rounds`, and raise ConfigError if there are none."""
    if rounds < 1:
        raise ConfigError(f"rounds is {rounds}, so no round would run. Set rounds to 1 or more.")
    return range(1, rounds + 1)
