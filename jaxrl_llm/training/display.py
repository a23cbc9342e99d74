"""What a run shows: a progress bar on a terminal, and plain lines anywhere else.

Telling the user which kernels a run computes with, and why if one is the slow one.
"""

import contextlib
import datetime
import logging
import statistics
import sys
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxrl_llm.errors import printable
from jaxrl_llm.evaluation.held_out_rewards import evaluation_sampler
from jaxrl_llm.evaluation.results import Evaluation
from jaxrl_llm.evaluation.summaries import headlines
from jaxrl_llm.models.attention import attention_choice
from jaxrl_llm.models.experts import experts_choice
from jaxrl_llm.redaction import scrubbed
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs.settings import Logging
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.collector import training_sampler
from jaxrl_llm.training.job import Job

_SHOWN = 300  # characters of a sample


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Fall silent. Rich would end the process."""
        self.quiet = True


class Display:
    def __init__(self, settings: Logging, steps: int) -> None:
        self.settings, self.steps, self.accuracies = settings, steps, frozenset[str]()
        self.quiet = settings.quiet or not hosts.is_first()
        self.seconds: list[float] = []
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
        self.on_terminal = sys.stdout.isatty() and not self.quiet
        self.bar = Progress(*columns, console=_Console(), disable=not self.on_terminal, refresh_per_second=1)
        self.task = self.bar.add_task("starting", total=steps)

    def __enter__(self) -> "Display":
        if self.on_terminal:
            with _unless_closed():
                self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.on_terminal:
            with _unless_closed():
                self.bar.stop()

    def say(self, text: str) -> None:
        text = scrubbed(text)
        with _unless_closed():
            if self.on_terminal:
                self.bar.console.out(printable(text), highlight=False)
            elif not self.quiet:
                print(printable(text), flush=True)

    def resumed(self, step: int) -> None:
        self.bar.update(self.task, completed=step)
        self.say(f"Resumed from step {step}.")

    def step(self, metrics: dict[str, Any], batch: Batch) -> None:
        step = metrics["step"]
        self.seconds = [*self.seconds[-19:], metrics["time/step"]]
        typical = statistics.median_low(self.seconds)  # a step that compiled is no guide
        left = datetime.timedelta(seconds=round(typical * (self.steps - step)))
        shown = [
            name
            for name in ("loss" * self.on_terminal * ("reward" not in metrics), "reward", "accuracy")
            if name in metrics
        ]
        status = (
            "".join(f"{name} {metrics[name]:z.3f}  " for name in shown)
            + f"{metrics['tokens_per_second']:.0f} tokens/s  {left} left"
        )
        self.bar.update(self.task, completed=step, description=status)
        if not self.on_terminal:
            loss = f"loss {metrics['loss']:z.4f}" if "loss" in metrics else "no update"
            self.say(f"step {step}/{self.steps}  {loss}  {status}")
        if "reward" in metrics and self.settings.show_every and (step == 1 or step % self.settings.show_every == 0):
            prompt, ranked = batch.examples[0].prompt, np.argsort(-batch.rewards[0], kind="stable")
            self.say(f"  prompt: {_excerpt(prompt if isinstance(prompt, str) else prompt[-1].get('content'))}")
            for g in dict.fromkeys((ranked[0], ranked[-1])):
                self.say(f"  reward {batch.rewards[0, g]:.3g}: {_excerpt(batch.responses[0][g])}")

    def evaluated(self, step: int, evaluation: Evaluation) -> None:
        self.accuracies, metrics = evaluation.accuracies, evaluation.metrics
        figures = ", ".join(
            f"{label} {value}" + f" ({interval})" * bool(interval)
            for label, value, interval in headlines(metrics, self.accuracies)
        )
        lost = (f", {n} {name}" for name in ("unscored", "undecided", "dropped") if (n := metrics.get(f"eval/{name}")))
        self.say(f"step {step}  held-out {figures} on {metrics['eval/count']} prompts{''.join(lost)}")

    def finished(self, history: list[dict[str, Any]]) -> None:
        if len(evaluated := [metrics for metrics in history if "eval/count" in metrics]) < 2:
            return
        before = {label: value for label, value, _ in headlines(evaluated[0], self.accuracies)}
        for label, value, _ in headlines(evaluated[-1], self.accuracies):
            if label in before:
                self.say(f"Held-out {label}: {before[label]} before, {value} after.")


def _unless_closed() -> contextlib.AbstractContextManager[None]:
    """A closed terminal or pipe, as when Ctrl-C ends `tee`, must not end the run."""
    return contextlib.suppress(OSError, ValueError)


def _excerpt(text: Any) -> str:
    return repr(str(text)[:_SHOWN]) + "..." * (len(str(text)) > _SHOWN)


def describe_kernels(job: Job, row_lengths: tuple[int, ...]) -> str:
    """Return one line that names the run's kernels, and warn of each that an accelerator could have had faster."""
    policy = job.task.model.abstract().model()
    choices = {"attention": attention_choice(policy.decoder)}
    if policy.decoder.architecture.experts:
        choices["experts"] = experts_choice(policy.decoder)
    if job.task.demands:
        samples = job.method.needs.rollout.samples
        sampler = training_sampler(job, policy, routes=False) if samples else evaluation_sampler(job.task, policy)
        choices["decoding"] = sampler.layout.kernel.name, sampler.layout.kernel.reason
    for use, (_, reason) in choices.items():
        if reason:
            logging.getLogger(__name__).warning("This run has the slow kernel for %s. %s", use, reason)
    kernels = "; ".join(f"{use}: {name}" for use, (name, _) in choices.items())
    return f"Kernels for {kernels}. Rows have {' or '.join(map(str, row_lengths))} tokens."
