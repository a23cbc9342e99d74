"""The recipe for Tulu 3 (Lambert et al. 2024, arXiv:2411.15124), with its preference pairs and its reward."""

from collections.abc import Iterator
from random import Random

from jaxrl_llm.config.values import named
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.judges import Judge
from jaxrl_llm.recipes.rows import PAIR, Groups, complete_responses, row_of, whole_row
from jaxrl_llm.recipes.sections import Section, listed
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import rating
from jaxrl_llm.rewards.judges.questions import as_text


def tulu3(recipe: Recipe, *, sft: Section, pairs: Section, dpo: Section, reward_model: Section, rlvr: Section) -> None:
    """Run SFT, then length-normalised DPO on pairs that a judge ranks, and then PPO on verifiable rewards.

    The reward model only initialises the critic. The rewards in `rlvr` are verifiers: they get a weight of 0, and the
    reward `verified` reads their scores.
    """
    sft_model = recipe.train("sft", sft, method="sft")
    pair_file = recipe.write("pairs", pairs, rated_pairs, model=sft_model, like=PAIR)
    normalised_dpo = {"name": "dpo", "beta": 5.0, "mean": True}
    policy = recipe.train("dpo", dpo, model=sft_model, data=[pair_file], method=normalised_dpo)
    critic = recipe.train("reward_model", reward_model, model=sft_model, data=[pair_file], method="reward_model")
    verifiers = []
    for entry in listed(rlvr.get("reward") or "math_answer"):
        name, settings = named(entry, "rlvr.reward")
        verifiers.append({"name": name} | settings | {"weight": 0})
    ppo = {"name": "ppo", "beta": 0.05, "critic": {"model": critic}}
    recipe.train("rlvr", rlvr | {"reward": verifiers}, model=policy, reward=["jaxrl_llm.recipes:verified"], method=ppo)


def rated_pairs(
    examples: list[Example], responses: Groups[str], truncated: Groups[bool], judge: Judge, random: Random
) -> Iterator[Row]:
    """Yield a pair for each prompt: the response that the judge rates highest, and a random one that it rates lower.

    The candidates are the sampled responses and the responses that the row already has.
    """
    pools = []
    for example, texts, cuts in zip(examples, responses, truncated, strict=True):
        candidates = complete_responses(texts, cuts) + _dataset_responses(example)
        pools.append(list(dict.fromkeys(candidates)))
    prompts = [example.prompt for example, pool in zip(examples, pools, strict=True) for _ in pool]
    ratings = iter(rating(prompts, [text for pool in pools for text in pool], judge))
    for example, pool in zip(examples, pools, strict=True):
        pool_ratings = {text: next(ratings) for text in pool}
        rated = {text: score for text, score in pool_ratings.items() if score is not None}
        lower = [text for text, score in rated.items() if score < max(rated.values())]
        if lower:
            yield row_of(example, chosen=max(rated, key=rated.__getitem__), rejected=random.choice(lower))


def verified(other_scores: list[dict[str, float | None]], truncated: list[bool]) -> list[float]:
    """Return Tulu 3's reward: -10 without an end token, otherwise 10 if an earlier reward gave 1, and otherwise 0.

    >>> verified([{"a": 1, "b": None}, {"a": 0.5}, {"a": 1}], [False, False, True])
    [10.0, 0.0, -10.0]
    """
    rewards = []
    for scores, is_cut in zip(other_scores, truncated, strict=True):
        if is_cut:
            rewards.append(-10.0)
        elif any((score or 0) >= 1 for score in scores.values()):
            rewards.append(10.0)
        else:
            rewards.append(0.0)
    return rewards


def _dataset_responses(example: Example) -> list[str]:
    """Return the responses in the example's own row: a pair, a list, a single response or none."""
    record = read_record(whole_row(example), "prompt", chat=True)
    several = [as_text(response.content) for response in record.pair() or record.listed()]
    if several:
        return several
    single = record.single()
    return [as_text(single)] if single else []
