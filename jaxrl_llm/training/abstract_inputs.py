"""What an update is given, as shapes alone: enough to check a method, plan a run, or compile before weights load."""

import functools
from typing import Any

import jax

from jaxrl_llm.methods import scoring
from jaxrl_llm.methods.derived import credit
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.needs import MODEL_OUTPUTS, VALUES
from jaxrl_llm.models.model import Model
from jaxrl_llm.rollouts.batch import abstract_arrays
from jaxrl_llm.runs.state import Frozen, HostState, State
from jaxrl_llm.runtime.compilation import Program
from jaxrl_llm.training.learner import Learner

OF_STEPS = {"step_rewards", "step_ends"}


def scored_arrays(method: Method, shape: tuple[int, int, int], rewards: int, *added: str) -> dict[str, Any]:
    """Return what the loop has once a batch of [P, G, T] is scored by so many `rewards`, with the `added` arrays."""

    def score(arrays: dict[str, Any]) -> dict[str, Any]:
        arrays = arrays | {"state": method.init()}
        arrays |= scoring.judge(method, arrays)
        return arrays | scoring.shape(method, arrays)

    more = {*method.needs.rollout_arrays, *added} - {"routes"}
    more |= method.needs.arrays & {"mismatched", *OF_STEPS}
    return jax.eval_shape(score, abstract_arrays(shape, *more, rewards=rewards))


def model_outputs(method: Method, shape: tuple[int, int, int]) -> dict[str, Any]:
    """Return the outputs that the loop will compute."""
    names = (method.needs.arrays & MODEL_OUTPUTS | {"logp", "old_logp"}) - VALUES
    names |= VALUES if method.critic or (method.heads and method.heads.classifies) else set()
    return dict.fromkeys(names, jax.ShapeDtypeStruct(shape, "float32"))


def update_programs(
    learner: Learner, reference: Model | None, shape: tuple[int, int, int], rewards: int, *added: str
) -> list[Program]:
    """Return the learner's programs for minibatches of [P, G, T]. The reference's weights are abstract."""
    method = learner.method
    outputs = model_outputs(method, shape)
    arrays = scored_arrays(method, shape, rewards, *added)
    if learner.ahead or not method.needs.advantage_outputs:
        arrays |= jax.eval_shape(functools.partial(credit, method), arrays | outputs)
    readers = [learner.networks.reader, learner.critic and learner.critic.reader]
    ahead = {name for reader in readers if reader and learner.ahead & set(reader.names) for name in reader.names}
    fixed = ["ref_logp"] * ("ref_logp" in outputs) + [f"old_{name}" for name in ahead & {"logp", "values"}]
    arrays |= dict.fromkeys(fixed, outputs["logp"])
    state = State(*learner.policy.abstract, HostState())
    frozen = Frozen(learner.decoder.abstract_base() if learner.decoder.lora else None, reference=reference)
    if learner.critic:
        state.auxiliary["critic"] = learner.critic.abstract()
        frozen.critic_base = learner.critic.network.abstract_base() if learner.critic.network.lora else None
    return learner.programs(state, frozen, dict.fromkeys(learner.networks.outputs, outputs["logp"]), arrays)
