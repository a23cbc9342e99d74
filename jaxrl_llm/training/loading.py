"""What a run starts from, new or resumed: its state, and the weights that it does not train."""

import dataclasses

import jax

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models import transfers
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.runs import oom
from jaxrl_llm.runs.checkpoint import restore
from jaxrl_llm.runs.model_source import ModelSource, check_base
from jaxrl_llm.runs.recovery import resume_point
from jaxrl_llm.runs.state import HostState, State
from jaxrl_llm.storage import Location
from jaxrl_llm.training import reference as resets
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.reward_model_training import RaterLearner


def load_state(job: Job, output: Location | None, learner: Learner, rater: RaterLearner | None) -> State:
    """That of the newest checkpoint that is not damaged, if there is one."""
    host = resume_point(output) if output else None
    with oom.loading():
        state = restore(output, _abstract(job, learner, rater, host)) if output and host else _new(job, learner, rater)
        jax.block_until_ready((state.params, state.optimizer, state.auxiliary))  # or a failure would surface later
    return state


def _new(job: Job, learner: Learner, rater: RaterLearner | None) -> State:
    params = job.task.model.read()
    state = State(params, learner.policy.init(params), HostState(job.method.prompts.init(len(job.examples))))
    state.host.keep(job.method.init())
    if critic := learner.critic:
        state.auxiliary["critic"] = critic.start(job.critic.read() if job.critic else None, job.task.settings.seed)
    if rater:
        state.auxiliary["rater"] = rater.start()
    return state


def _abstract(job: Job, learner: Learner, rater: RaterLearner | None, host: HostState) -> State:
    state = State(*learner.policy.abstract, host)
    if learner.critic:
        state.auxiliary["critic"] = learner.critic.abstract()
    if rater:
        state.auxiliary["rater"] = rater.abstract()
    if host.resets and job.reference and job.method.resets and job.method.resets.reference:
        state.auxiliary["reference"] = resets.abstract_snapshot(job.task.model.decoder)
    return state


def load_base(source: ModelSource, output: Location | None, state: State) -> tuple[ModelSource, Params | None]:
    """What LoRA freezes. Checkpoints leave it out, so the run keeps one copy if it has no lasting address."""
    if not source.decoder.lora:
        return source, None
    host, kept = state.host, output / "base" if output and not source.address else None
    if kept:
        source = source.with_base_in(kept, saved=host.step > 0)
    base = source.read_base() or {}
    host.base = check_base(base, host.base, source.files.name)
    if kept and host.step == 0:
        whole = base | {name: state.params[name] for name in source.decoder.head_table()}
        Model(whole, dataclasses.replace(source.decoder, lora=None), source.files).save(kept, overwrite=True)
    return source, base


def load_reference(job: Job, source: ModelSource, state: State, base: Params | None) -> Model | None:
    """`source` and `base` are the policy's."""
    if job.reference is None:
        return None
    offloaded = "reference" in job.task.settings.offload
    if "reference" in state.auxiliary:
        if offloaded:
            state.auxiliary["reference"] = transfers.to_host(state.auxiliary["reference"])
        return source.model(state.auxiliary["reference"], base)
    reference = job.reference.frozen(base if job.reference is job.task.model else None)
    found = int(fingerprint(reference.weights))
    if state.host.reference not in (None, found):
        raise ConfigError(
            f"The weights of the reference, {reference.files.name}, have changed since this run began. "
            "Put the old ones back, or choose another output folder."
        )
    state.host.reference = found
    return jax.block_until_ready(transfers.to_host(reference)) if offloaded else reference
