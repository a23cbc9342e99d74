"""The recipes for DeepSeek-R1-Zero and DeepSeek-R1 (Guo et al. 2025, arXiv:2501.12948)."""

from jaxrl_llm.config.values import Setting
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.recipes.rows import DEMONSTRATION, right_traces
from jaxrl_llm.recipes.sections import Section
from jaxrl_llm.recipes.stages import Recipe

ACCURACY = {"reward": "math_answer"}  # This is the accuracy reward, unless a stage's section names another.
_GRPO = {"name": "grpo", "beta": 0.001}
_FORMAT_REWARDS = ("think_format", "language_consistency")
_SCORERS = ("rules", "helpfulness", "safety")  # These are the values of the column `scored_by`.


def r1_zero(recipe: Recipe, *, grpo: Section) -> None:
    """Run GRPO from the base model, with rewards for only accuracy and format."""
    recipe.train("grpo", ACCURACY | grpo, reward=[{"name": "think_format", "answer_block": True}], method=_GRPO)


def r1(
    recipe: Recipe,
    *,
    cold_start: Section,
    reasoning: Section,
    rejection: Section,
    sft: Section,
    helpfulness: Section,
    safety: Section,
    general: Section,
    rules_first: Section | None = None,
    distill: Section | None = None,
    student: Setting = None,
) -> None:
    """Run SFT on long traces, GRPO, SFT of the base model on the result's correct samples, and GRPO on all prompts.

    The paper's last stage adds general prompts only towards its end, and `rules_first` is the part before that. With
    `distill`, the `student` is fine-tuned on the same data as the `sft` stage.
    """
    if student is not None and distill is None:
        raise ConfigError("student is set, but distill is not, so no stage would train it. Set both or neither.")
    policy = recipe.train("cold_start", cold_start, method="sft")
    policy = recipe.train("reasoning", ACCURACY | reasoning, model=policy, reward=_FORMAT_REWARDS, method=_GRPO)
    traces = recipe.write("rejection", ACCURACY | rejection, right_traces, model=policy, like=DEMONSTRATION)
    policy = recipe.train("sft", sft, data=[traces], method="sft")
    helpfulness_model = recipe.train("helpfulness", helpfulness, model=policy, method="reward_model")
    safety_model = recipe.train("safety", safety, model=policy, method={"name": "reward_model", "loss": "logistic"})
    if rules_first is not None:
        policy = recipe.train("rules_first", ACCURACY | rules_first, model=policy, reward=_FORMAT_REWARDS, method=_GRPO)
    rewards = [*model_rewards(helpfulness_model, safety_model), *_FORMAT_REWARDS]
    recipe.train("general", ACCURACY | general, model=policy, reward=rewards, method=_GRPO)
    if distill is not None:
        recipe.train("distill", {"data": sft.get("data")} | distill, model=student, data=[traces], method="sft")


def model_rewards(helpfulness_model: str, safety_model: str) -> list[Section]:
    """Return the reward entries for the two reward models, each of which scores only the rows that name it.

    The helpfulness model reads only the final answer, and the safety model also reads the thinking.
    """
    return [
        *_gated_reward("helpfulness", helpfulness_model, reads="answer"),
        *_gated_reward("safety", safety_model, reads="response"),
    ]


def _check_scorers(scored_by: list[object]) -> None:
    for value in scored_by:
        if value not in _SCORERS:
            raise ConfigError(
                f"A row's scored_by is {value!r}, which names no scorer. Set scored_by on every row, to one of: "
                f"{', '.join(_SCORERS)}."
            )


@traits(check=_check_scorers)
def is_scored_by(scored_by: list[str], *, scorer: str) -> list[float]:
    """Return 1 for the rows whose column `scored_by` names `scorer`, and otherwise 0. R1 uses this reward as a gate."""
    return [float(value == scorer) for value in scored_by]


def _gated_reward(scorer: str, model: str, reads: str) -> list[Section]:
    """Return two reward entries: a gate on the column `scored_by`, and the reward model behind that gate."""
    gate = {"name": "jaxrl_llm.recipes:is_scored_by", "scorer": scorer, "label": f"for_{scorer}", "weight": 0}
    return [gate, {"name": model, "label": scorer, "reads": reads, "gate": {"name": gate["label"], "otherwise": None}}]
