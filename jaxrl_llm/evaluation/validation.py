"""Checks the `eval` settings against the run's rewards, before any weights load."""

from collections.abc import Sequence

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.runs.settings import Settings


def check_evaluation(run: Settings, rewards: Sequence[Reward], top_k: int | None) -> None:
    """Raise `ConfigError` if `eval` names an unknown reward, or asks for several samples that cannot be scored."""
    settings = run.eval
    names = [reward.name for reward in rewards]
    for name in settings.correct:
        if name not in names:
            raise ConfigError(f"eval.correct names {name!r}, which is no reward of this run. {suggest(name, names)}")
    if settings.samples == 1:
        return
    if not names:
        raise ConfigError("eval.samples is set, but there is no reward to score them. Set reward, or leave it out.")
    if top_k == 1:
        raise ConfigError("eval.samples is set, but with rollout.top_k at 1 they would all be the same. Raise top_k.")
    pick = settings.pick
    if pick is not None and pick not in names:
        raise ConfigError(f"eval.pick is {pick!r}, which is no reward of this run. {suggest(pick, names)}")
    verifiers = settings.verifiers(rewards)
    if pick is not None and not verifiers:
        raise ConfigError(
            f"eval.pick is {pick!r}, and no other reward has a weight to score its choice. Add a weighted reward, or "
            "set eval.correct."
        )
    if len(verifiers) > 1 and not settings.correct:
        raise ConfigError(
            "eval.samples is set, and pass@k must know which reward says that a response is right. Set eval.correct "
            f"to one or more of: {', '.join(verifiers)}."
        )
    for reward in rewards:
        if settings.against is not None and reward.receives((), ["group_ids"]):
            raise ConfigError(
                f"Reward {reward.name} compares a prompt's responses, and eval.against gives the baseline model "
                "only one. Set eval.samples to 1, or leave that reward out."
            )
