"""Compiling all of a run's programs at its start, while its weights load."""

from concurrent.futures import Future

from jax.stages import Compiled

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.evaluation.held_out_rewards import evaluation_sampler
from jaxrl_llm.models.costs import bytes_in_use
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.runs import oom
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Compiler, Program, compiled_results
from jaxrl_llm.training.abstract_inputs import update_programs
from jaxrl_llm.training.actors import on_generating_devices, training_sampler
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.learner import Learner, extra_gradients
from jaxrl_llm.training.reference import abstract_snapshot


class Precompilation:
    """Starts compiling in the background when it is made. The loop waits for all of the work before step 1."""

    def __init__(self, job: Job, learner: Learner, compiler: Compiler) -> None:
        self.job = job
        self.learner = learner
        self.compiler = compiler
        policy = job.task.model.abstract().model()
        reference = job.reference.abstract().frozen() if job.reference else None

        self.sampling: list[Future[Compiled]] = []
        if job.task.eval_sets and job.task.scorer.rewards:
            self.sampling += compiler.start(evaluation_sampler(job.task, policy).programs(compiled_results))
        if job.method.needs.rollout.samples and not job.rollouts.on_other_hosts:
            self.sampling += start_training_sampler(job, compiler)
        if reference and job.method.needs.samples_reference:
            self.sampling += _start_sampler(job, compiler, reference)

        programs = update_programs(learner, reference, job.minibatch_shape, job.reward_count, *_added_arrays(job))
        self.updating = compiler.start(programs)
        learner.before_first_update = self._compile_real_programs

    def wait_for_start(self) -> None:
        """Wait for every program. On an accelerator, also raise `ConfigError` if an update will not fit in memory."""
        with oom.generation(self.job.task.sampling, self.job.task.settings.batch_size):
            _results(self.sampling)
        with oom.update(self.learner.limit):
            compiled = _results(self.updating)
        capacity = self.learner.decoder.capacity
        if capacity:
            hosts.agreed(lambda: self._check_memory(compiled, capacity))

    def _compile_real_programs(self, programs: list[Program]) -> None:
        """Compile the first update's programs. They differ from those foreseen if a batch has undeclared arrays."""
        _results(self.compiler.start(programs))

    def _check_memory(self, compiled: list[Compiled], capacity: int) -> None:
        decoder = self.learner.decoder
        rollouts = self.job.rollouts
        analyses = [program.memory_analysis() for program in compiled]
        needed = bytes_in_use(decoder.mesh) + max(analysis.temp_size_in_bytes for analysis in analyses if analysis)
        needed += (1 + extra_gradients(self.job.method)) * device_bytes(decoder.abstract_params())
        if self.learner.critic:
            needed += device_bytes(self.learner.critic.abstract()["params"])  # The critic's gradient.
        if rollouts.lag and not rollouts.apart:
            needed += device_bytes(abstract_snapshot(decoder))  # The actors' copy of the policy.
        if needed > capacity:
            raise ConfigError(
                f"As compiled, an update on rows of {self.learner.networks.pack.shapes.lengths[-1]} tokens needs "
                f"{needed / 2**30:.2f} GiB of a device's {capacity / 2**30:.2f}. Lower microbatch_tokens, or set "
                "model.remat to full. If a single sequence is that long, raise mesh.sequence."
            )


def start_training_sampler(job: Job, compiler: Compiler) -> list[Future[Compiled]]:
    """Start to compile the programs that sample training's responses from the policy."""
    policy = job.task.model.abstract().model()
    if job.rollouts.lag:  # The actors then get the result of `ActorFactory.copy_of`.
        decoder = policy.decoder.on(job.rollouts.apart or policy.decoder.mesh)
        base = decoder.abstract_base() if decoder.lora else None
        policy = policy.replace(params=abstract_snapshot(decoder), base=base, decoder=decoder)
    return _start_sampler(job, compiler, policy)


def _start_sampler(job: Job, compiler: Compiler, model: Model) -> list[Future[Compiled]]:
    with on_generating_devices(job):
        return compiler.start(training_sampler(job, model, routes=False).programs(compiled_results))


def _added_arrays(job: Job) -> list[str]:
    """Return the names of the arrays that the run's data and rewards add to those of its rollout."""
    rollout = job.method.needs.rollout
    rewards = job.task.training.rewards if rollout.scores else []
    is_added = {
        "margins": not rollout.samples,
        "token_rewards": not rollout.samples and job.examples[0].given[0].labels is not None,
        "step_rewards": any(reward.stepwise and reward.weight for reward in rewards),
        "win_rate": bool(rewards) and all(reward.pairwise for reward in rewards),
    }
    return [name for name in is_added if is_added[name]]


def _results(futures: list[Future[Compiled]]) -> list[Compiled]:
    return [future.result() for future in futures]
