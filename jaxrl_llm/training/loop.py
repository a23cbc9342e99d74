"""The one loop: draw prompts, generate, score, update."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl_llm.data.examples import Order
from jaxrl_llm.errors import Error
from jaxrl_llm.evaluation.held_out_rewards import HeldOutReward
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.passes import Reader
from jaxrl_llm.parts import name_of, spec_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs import folder, oom
from jaxrl_llm.runs.checkpoint import Checkpoints, read_sampler
from jaxrl_llm.runs.logs import Logs
from jaxrl_llm.runs.recovery import Extras, Unfinished, warn_of_other_values
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runs.schedule_free import averaged
from jaxrl_llm.runs.state import Frozen
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Compiler, counting_compilations
from jaxrl_llm.runtime.signals import StopSignals
from jaxrl_llm.runtime.waiting import abandon_waits_when, waiting_for
from jaxrl_llm.storage import Location
from jaxrl_llm.training import reference
from jaxrl_llm.training.auxiliary_models import Mix
from jaxrl_llm.training.collector import Acting, Collected, has_no_score, step_key, trainer_state
from jaxrl_llm.training.display import Display, describe_kernels
from jaxrl_llm.training.health import Health
from jaxrl_llm.training.held_out_loss import HeldOutLoss
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.loading import load_base, load_reference, load_state
from jaxrl_llm.training.metrics import sample_records, speed_metrics, state_metrics
from jaxrl_llm.training.precompile import Precompilation
from jaxrl_llm.training.profiler import Profile
from jaxrl_llm.training.reference import Remembered
from jaxrl_llm.training.rescue import SafePoint, rescue, snapshot
from jaxrl_llm.training.reward_model_training import RaterLearner


@oom.naming_memory_errors()
def run_job(job: Job, output: Location | None, code: dict[str, str]) -> Run:
    """Train to the last step, from the newest checkpoint in `output` if there is one.

    `code` has a digest of each of the user's functions.
    """
    settings, signals = job.task.settings, StopSignals()
    with (
        Display(settings.log, settings.steps) as display,
        Logs(output, settings.log) as logs,
        counting_compilations() as compilations,
        Compiler() as compiler,
    ):
        example = job.examples[0]
        response = example.given[0].first_branch if example.given else ()
        first = job.task.model.files.tokenizer.decode([*example.ids, *response])
        display.say(f"The first example, as the model sees it:\n{first}\n")
        if output is None:
            loop = Loop(job, None, display, compiler, compilations, signals)
            loop.train(logs, None)
        else:
            checkpoints = Checkpoints(output, settings.checkpoint.keep, logs.flush, code)
            if not hosts.agreed(lambda: settings.steps in folder.saved_steps(output)):
                checkpoints.try_writing()
            loop = Loop(job, output, display, compiler, compilations, signals)
            with signals, abandon_waits_when(lambda: signals.received is not None), checkpoints:
                _train_or_rescue(loop, signals, logs, checkpoints)
            _export(loop, output, display)
        display.finished(loop.run.metrics)
    loop.run.model = loop.run.model.replace(files=loop.run.model.files.with_stops(job.task.inference.stop))
    return loop.run


def _train_or_rescue(loop: "Loop", signals: StopSignals, logs: Logs, checkpoints: Checkpoints) -> None:
    """If training fails, save the last step before the error goes on."""
    try:
        loop.train(logs, checkpoints)
    except BaseException as error:
        saved = hosts.fails_everywhere(error) and rescue(loop.safe_point, loop.state, checkpoints, logs)
        if not (saved and isinstance(error, Error) and signals.agree()):
            raise
        hosts.warn("%s", error)  # The exit status is the signal's.


def _export(loop: "Loop", output: Location, display: Display) -> None:
    if loop.frozen.base is not None:
        loop.run.save(output / "adapter", overwrite=True, adapter=True)
    if loop.settings.checkpoint.export:
        loop.run.save(output / "model", overwrite=True)
        if loop.rater:
            loop.rater.model.save(output / "rater", overwrite=True)
        display.say(f"The model is in {output / 'model'}.")


class Loop:
    def __init__(
        self,
        job: Job,
        output: Location | None,
        display: Display,
        compiler: Compiler,
        compilations: Callable[[], int],
        signals: StopSignals,
    ) -> None:
        self.job, self.output, self.display = job, output, display
        self.compilations = compilations
        self.signals = signals
        self.task, self.settings, self.source = job.task, job.task.settings, job.task.model
        decoder, seed, critic = self.source.decoder, self.settings.seed, job.critic
        self.learner = Learner(decoder, job.method, job.optimizers, job.updates, critic.decoder if critic else None)
        display.say(describe_kernels(job, self.learner.networks.pack.shapes.lengths))
        # This imports grain, which replaces Python's `__import__` meanwhile. No other thread may be tracing then.
        order, size = Order(job.examples, job.shuffle, seed, job.shares), self.settings.batch_size
        self.precompilation = Precompilation(job, self.learner, compiler)
        if job.method.pretraining and job.corpus is not None:
            self.learner.mix = Mix(
                job.method.pretraining, job.corpus, Reader(decoder, ("logp",)), self.learner.limit, seed
            )
        self.remembered = Remembered(self.learner, order, size)
        self.rater = RaterLearner(job.rater) if job.rater else None
        self.held_out = self._held_out()  # first, since a rival answers now and then leaves the devices
        self.state = load_state(job, output, self.learner, self.rater)
        if step := self.state.host.step:
            display.resumed(step)
        if self.rater:
            self.rater.serve(self.state.auxiliary["rater"])
        self.source, base = load_base(self.source, output, self.state)
        self.frozen = Frozen(base, reference=load_reference(job, self.source, self.state, base))
        if critic:
            self.frozen.critic_base = self.frozen.base if critic is self.task.model else critic.read_base()
        self.acting = Acting(job, order, self.learner, self.frozen, self.rater)
        self.health = Health(job)
        self.queue = [Collected.of(text, job) for text in self.state.host.queue]
        self.needed = math.inf if output else self.settings.steps  # batches: a run that is kept may be extended
        self.extras = extras = hosts.agreed(lambda: Extras.read(output, step)) if output and step else Extras()
        self.edited: list[str] = []  # the user's functions that have changed, until a step's line has said so
        self.safe_point: SafePoint | None = None
        unfinished = extras.unfinished is not None
        history = hosts.lead(lambda: folder.rewind(output, step or -1, extras.unwritten, unfinished)) if output else []
        episodes = self.task.episodes
        self.run = Run(self._result(), hosts.broadcast(history), step, self.task.chat, self.task.inference, episodes)

    def train(self, logs: Logs, checkpoints: Checkpoints | None) -> None:
        settings, host = self.settings, self.state.host
        logs.resume(self.run.metrics)
        unfinished = self.extras.unfinished
        if host.step < settings.steps or unfinished:
            if checkpoints:
                checkpoints.start_from(self.state)
                self._note_edits(checkpoints.code)
            with self.signals.interruptible():
                self.precompilation.wait_for_start()
        if unfinished and self._finish_resumed(unfinished, logs, checkpoints):
            return
        if host.step == 0 and self.task.eval_sets:
            self.run.metrics.append({"step": 0} | self._evaluate(logs))
            logs.write(self.run.metrics[-1], [])
        with Profile(self.output if settings.profile else None, host.step, settings.steps) as profile:
            while host.step < settings.steps:
                with profile.step(host.step + 1):
                    if self._advance(logs, checkpoints):
                        return

    def _note_edits(self, code: dict[str, str]) -> None:
        self.edited = self.extras.edited(code)
        warn_of_other_values(self.extras.code, code, f"step {self.state.host.step} ran")
        if self.edited:
            message = "The code of %s has been edited since step %d. The run goes on with it, and its log says so."
            hosts.warn(message, " and ".join(self.edited), self.state.host.step)

    def _advance(self, logs: Logs, checkpoints: Checkpoints | None) -> bool:
        """Do a step and all that follows it. Return whether it is the last."""
        step, batch = self._step()
        if checkpoints and not self.state.host.skipped_in_a_row:
            checkpoints.trust_newest()
        self.display.step(step.metrics, batch)
        return self._finish(step, batch, logs, checkpoints)

    def _finish_resumed(self, step: Unfinished, logs: Logs, checkpoints: Checkpoints | None) -> bool:
        """Do the rest of the step that the last launch failed in. Return whether it is the last."""
        host = self.state.host
        if step.kernels is not None and self.output:
            policy = self.acting.copied(self._policy())
            policy = policy.replace(params=read_sampler(self.output, host.step, policy.params))
            number, kernels = host.step, host.kernels
            host.step, host.kernels = number - 1, step.kernels  # as the collection first saw them
            self._collect(policy, number + self.job.rollouts.lag)
            host.step, host.kernels = number, kernels
        return self._finish(Unfinished(step.metrics, step.samples), None, logs, checkpoints)

    def _finish(self, step: Unfinished, batch: Batch | None, logs: Logs, checkpoints: Checkpoints | None) -> bool:
        """Do all that follows an update: evaluate, reset, call back, log and save. Return whether to leave."""
        settings, host = self.settings, self.state.host
        metrics = step.metrics | ({"edited": self.edited} if self.edited else {})
        self.edited = []
        last = host.step == settings.steps
        if last or _due(host.step, settings.eval.every):
            self._mark_safe(Unfinished(dict(metrics), step.samples))
            metrics |= self._evaluate(logs)
        metrics |= self._reset(metrics)
        metrics["compilations"] = self.compilations()
        self.run.metrics.append(metrics)
        try:
            if batch is not None:
                self.health.observe(self.run.metrics, batch, self.learner.advantages)
            stop = any(hosts.gather(hosts.agreed(functools.partial(self._call_back, metrics, logs))))
            if stop and "eval/count" not in metrics:
                metrics |= self._evaluate(logs)
        finally:  # The step is finished, whatever a callback does.
            logs.write(metrics, step.samples)
            improved = self._improved(metrics)
            self._mark_safe()
        if checkpoints:
            checkpoints.check()
        leaving = self.signals.agree() or last or stop
        if checkpoints and (improved or leaving or _due(host.step, settings.checkpoint.every)):
            with TraceAnnotation("save"):
                host.queue = [collected.text() for collected in self.queue]
                checkpoints.save(self.state)
            if (last or stop) and not host.skipped_in_a_row:  # No later step will try these weights.
                checkpoints.trust_newest()
        return leaving

    def _mark_safe(self, unfinished: Unfinished | None = None, sampler: Params | None = None) -> None:
        """Note that a failure from here on can save the state as it is now."""
        if self.output:
            self.safe_point = SafePoint(self.state, self.queue, unfinished, sampler)

    def _step(self) -> tuple[Unfinished, Batch]:
        """Step n trains on a batch from the weights of step n - 1 - lag, while that of step n + lag is collected."""
        state, lag, start = self.state, self.job.rollouts.lag, time.perf_counter()
        step, policy = state.host.step + 1, self._policy()
        if lag and step + len(self.queue) <= self.needed:
            policy = self.acting.copied(policy)
        while len(self.queue) < max(lag, 1) and step + len(self.queue) <= self.needed:
            self._collect(policy, step + len(self.queue))
        collected = self.queue.pop(0)
        if not lag or step + lag > self.needed:
            return self._count_step(collected, self._update(collected.batch), start), collected.batch

        self.run.model = policy  # for any reward that has kept the run
        kernels = state.host.kernels
        with hosts.Aside(functools.partial(self._update, collected.batch), self.source.decoder.mesh) as update:
            try:
                self._collect(policy, step + lag, update)
            except BaseException:
                if self.output and update.succeeds():  # The weights before it are gone, so this step is saved.
                    done = self._count_step(collected, update.result(), start)
                    self._mark_safe(dataclasses.replace(done, kernels=kernels), policy.params)
                raise
            learned = update.result()
        return self._count_step(collected, learned, start), collected.batch

    def _count_step(self, collected: Collected, learned: dict[str, float], start: float) -> Unfinished:
        """Count a step whose update is made, and return its lines. `start` is when it began."""
        host = self.state.host
        host.step += 1
        self.run.model, self.run.step = self._result(), host.step
        seconds = time.perf_counter() - start
        apart = self.job.rollouts.apart
        devices = self.source.decoder.mesh.size + (apart.size if apart else 0)
        metrics = {"step": host.step} | learned | collected.metrics | state_metrics(host.kernels)
        metrics |= {
            "tokens_per_second": collected.tokens / seconds,
            "time/step": seconds,
            "time/compute": seconds * devices,
        }
        samples = sample_records(collected.batch, self.learner.advantages, host.step, self.settings.log.samples)
        return Unfinished(metrics, samples)

    def _collect(self, policy: Model, step: int, update: hosts.Aside | None = None) -> None:
        """Queue the batch of `step`. One past the last is for a longer run, and its failure must not cost this."""
        host, spare = self.state.host, step > self.settings.steps
        drawing = host.prompts, host.memory, host.surplus, host.drawn
        before = snapshot(drawing) if self.job.rollouts.lag else lambda: drawing  # Without a lag, `safe_point` has one.
        try:
            with self.signals.interruptible(), oom.generation(self.task.sampling, self.settings.batch_size):
                collected = self.acting.collect(self.state, policy, step, update)
            self.queue.append(collected)
        except BaseException as error:
            host.prompts, host.memory, host.surplus, host.drawn = before()
            if not (spare and isinstance(error, Error)):
                raise
            self.needed = self.settings.steps
            message = "The batch after the last step failed, so a longer run will sample it from newer weights: %s"
            hosts.warn(message, error)

    def _update(self, batch: Batch) -> dict[str, float]:
        if has_no_score(self.job.method, batch):
            self.learner.advantages = None
            return {"skipped_updates": self.state.host.skipped}
        learner, start, self.learner.flops = self.learner, time.perf_counter(), 0.0
        with TraceAnnotation("update"), oom.update(learner.limit):
            key = jax.random.split(step_key(self.job, self.state.host.step + 1))[1]
            learned = learner.step(self.state, self.frozen, self.remembered(self.frozen.reference, batch), key)
        seconds, mesh = time.perf_counter() - start, learner.decoder.mesh
        return learned | speed_metrics(learner.tokens, learner.flops, seconds, mesh, self.settings.log.peak_tflops)

    def _policy(self) -> Model:
        return self.source.model(self.state.params, self.frozen.base)

    def _result(self) -> Model:
        """Return the model to evaluate and export. With a schedule-free optimizer it is not the one that samples."""
        return self.source.model(averaged(self.state.params, self.state.optimizer), self.frozen.base)

    def _reset(self, metrics: dict[str, Any]) -> dict[str, int]:
        """Only the evaluations that `eval.every` asks for count, since where a run was stopped must not."""
        state, settings = self.state, self.job.method.resets
        if settings is None:
            return {}
        held_out = metrics.get("eval/reward") if _due(state.host.step, self.settings.eval.every) else None
        if reference.due(settings, state.host, held_out):
            if settings.optimizer:
                state.optimizer = self.learner.policy.reset(state.params, state.optimizer)
            if settings.reference and self.job.reference:
                self.frozen.reference = state.auxiliary["reference"] = None  # freed before its successor is made
                state.auxiliary["reference"] = reference.snapshot(self.source.decoder, state.params)
                self.frozen.reference = load_reference(self.job, self.source, state, self.frozen.base)
                self.remembered.logp.clear()
                if isinstance(self.held_out, HeldOutLoss):
                    self.held_out.forget()
        return {"resets": state.host.resets}

    def _held_out(self) -> HeldOutReward | HeldOutLoss | None:
        if not self.task.eval_sets:
            return None
        if not self.task.scorer.rewards:
            return HeldOutLoss(self.task, self.learner, self.job.group_size)
        with oom.evaluation(self.settings.eval.batch_size, self.task.sampling):
            return HeldOutReward(self.task)

    def _evaluate(self, logs: Logs) -> dict[str, float]:
        if self.held_out is None:
            return {}
        step, settings = self.state.host.step, self.settings.eval
        progress = trainer_state(self.job, self.state.host, step)
        with (
            self.signals.interruptible(),
            TraceAnnotation("evaluate"),
            oom.evaluation(settings.batch_size, self.task.sampling),
        ):
            if isinstance(self.held_out, HeldOutLoss):
                state = dataclasses.replace(self.state, params=self.run.model.params)
                evaluation = self.held_out(self.run.model, state, self.frozen, progress)
            else:
                evaluation = self.held_out(self.run.model, progress)
        self.display.evaluated(step, evaluation)
        if settings.results:
            logs.write_results([{"step": step} | row for row in evaluation.rows])
        return evaluation.metrics

    def _call_back(self, metrics: dict[str, Any], logs: Logs) -> bool:
        """Call every callback, once the earlier steps' lines are written. True if any returned True."""
        with waiting_for("the logs to be written", may_abandon=False):
            logs.wait()
        answers = []
        for callback in self.job.callbacks:
            with waiting_for(f"callback {name_of(callback)}", may_abandon=jax.process_count() == 1):
                answers.append(callback(*(metrics, self.run)[: max(1, len(spec_of(callback).required))]))
        return any(answer is True or answer is np.True_ for answer in answers)

    def _improved(self, metrics: dict[str, Any]) -> bool:
        """Note a new best by `checkpoint.best`."""
        if (goal := self.settings.checkpoint.best) is None:
            return False
        name, sign, host = goal.removeprefix("-"), -1 if goal.startswith("-") else 1, self.state.host
        value = metrics.get(name, math.nan)
        if math.isnan(value) or (
            host.best and host.best["metric"] == goal and sign * value <= sign * host.best["value"]
        ):
            return False
        host.best = {"metric": goal, "value": value, "step": host.step}
        return True


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
