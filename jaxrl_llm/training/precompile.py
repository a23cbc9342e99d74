"""Compiling all of a run's programs at its start, while its weights load."""

import contextlib
from concurrent.futures import Future
from typing import Any

import jax

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.evaluation.held_out_rewards import evaluation_sampler
from jaxrl_llm.models.costs import bytes_in_use
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.runs import oom
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Compiler, Program, compiled_results
from jaxrl_llm.training import reference as resets
from jaxrl_llm.training.abstract_inputs import update_programs
from jaxrl_llm.training.collector import training_sampler
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.learner import Learner, extra_gradients


class Precompilation:
    """It starts the work when it is made. The loop waits for all of it before step 1."""

    def __init__(self, job: Job, learner: Learner, compiler: Compiler) -> None:
        self.job = job
        self.learner = learner
        self.compiler = compiler
        policy = job.task.model.abstract().model()
        reference = job.reference.abstract().frozen() if job.reference else None
        self.sampling: list[Future[Any]] = []
        if job.task.eval_sets and job.task.scorer.rewards:
            self.sampling += compiler.start(evaluation_sampler(job.task, policy).programs(compiled_results))
        if job.method.needs.rollout.samples:
            self.sampling += self._start_sampler(self._acting(policy))
        if reference and job.method.needs.samples_reference:
            self.sampling += self._start_sampler(reference)
        self.updating = compiler.start(
            update_programs(learner, reference, job.view, job.components, *_added_arrays(job))
        )
        learner.before_first_update = self._wait_for_update

    def wait_for_start(self) -> None:
        """Wait for every program. On an accelerator, also see that every update will fit."""
        with oom.generation(self.job.task.sampling, self.job.task.settings.batch_size):
            _results(self.sampling)
        capacity = self.learner.decoder.capacity
        with oom.update(self.learner.limit):
            compiled = _results(self.updating)
        if capacity:
            hosts.agreed(lambda: self._check_memory(compiled, capacity))

    def _wait_for_update(self, programs: list[Program]) -> None:
        """Compile the real `programs`. They differ from those foreseen if a batch has undeclared arrays."""
        _results(self.compiler.start(programs))

    def _check_memory(self, compiled: list[Any], capacity: int) -> None:
        decoder = self.learner.decoder
        working = max(program.memory_analysis().temp_size_in_bytes for program in compiled)
        critic = self.learner.critic
        rollouts = self.job.rollouts
        needed = bytes_in_use(decoder.mesh) + working
        needed += (1 + extra_gradients(self.job.method)) * device_bytes(decoder.abstract_params())
        needed += device_bytes(critic.abstract()["params"]) if critic else 0
        needed += device_bytes(resets.abstract_snapshot(decoder)) if rollouts.lag and not rollouts.apart else 0
        if needed > capacity:
            raise ConfigError(
                f"As compiled, an update on rows of {self.learner.networks.pack.shapes.lengths[-1]} tokens needs "
                f"{needed / 2**30:.2f} GiB of a device's {capacity / 2**30:.2f}. Lower microbatch_tokens, or set "
                "model.remat to full. If a single sequence is that long, raise mesh.sequence."
            )

    def _acting(self, policy: Model) -> Model:
        """Return the policy as `Acting.copied` gives it to the actors, if a lag has them work on a copy."""
        rollouts = self.job.rollouts
        if not rollouts.lag:
            return policy
        decoder = policy.decoder.on(rollouts.apart or policy.decoder.mesh)
        base = decoder.abstract_base() if decoder.lora else None
        return policy.replace(params=resets.abstract_snapshot(decoder), base=base, decoder=decoder)

    def _start_sampler(self, model: Model) -> list[Future[Any]]:
        apart = self.job.rollouts.apart
        with jax.default_device(apart.devices.flat[0]) if apart else contextlib.nullcontext():
            return self.compiler.start(training_sampler(self.job, model, routes=False).programs(compiled_results))


def _added_arrays(job: Job) -> list[str]:
    """Return the names of the arrays that the run's data and rewards add to those of its rollout."""
    declared = job.method.needs.rollout
    rewards = job.task.training.rewards if declared.scores else []
    present = {
        "margins": not declared.samples,
        "token_rewards": not declared.samples and job.examples[0].given[0].labels is not None,
        "step_rewards": any(reward.stepwise and reward.weight for reward in rewards),
        "win_rate": bool(rewards) and all(reward.pairwise for reward in rewards),
    }
    return [name for name in present if present[name]]


def _results(futures: list[Future[Any]]) -> list[Any]:
    return [future.result() for future in futures]
