"""Replaying one step of a stored run, to see which prompts, responses and tokens made up its gradient."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxrl_llm.config.launch import parse_and_connect
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.experiments.attribution import Attribution, Attributor
from jaxrl_llm.experiments.retraining import COMPARED, matches, open_parent, retrained
from jaxrl_llm.experiments.stored_run import Changes, Keys, StoredRun
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs import folder
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import disk
from jaxrl_llm.storage.compilation_cache import kept_programs


@dataclasses.dataclass(frozen=True)
class ReplayedResponse:
    """One response of a replayed step, as a line of `--into` has it. Each list has one entry for each token.

    Attributes:
        group: The place of the response's prompt in the batch, from 0.
        response: The response's place in its group, from 0.
        row: The file and line of the prompt.
        prompt: The prompt as the data has it.
        text: The response's text.
        reward: The reward before any shaping, or the data's label.
        advantage: The mean advantage of the response's tokens, if the method has advantages.
        kept: Whether the method's `select` kept the response.
        share: The sum of `shares`.
        ids: The token ids.
        tokens: The text of each token.
        trained: Whether the token is in the loss. A tool's result is not, for example.
        logp: The token's log-prob, or its sampler's if the update did not have to compute it.
        coefficients: Minus the loss's derivative with respect to each of the token's outputs, such as "logp".
        shares: The token's share of the step's gradient.
    """

    group: int
    response: int
    row: str
    prompt: Prompt
    text: str
    reward: float
    advantage: float | None
    kept: bool
    share: float
    ids: list[int]
    tokens: list[str]
    trained: list[bool]
    logp: list[float]
    coefficients: dict[str, list[float]]
    shares: list[float]


@dataclasses.dataclass(frozen=True)
class ReplayedStep:
    """A step that was taken again.

    Attributes:
        run: The run that took the step. For a step before a fork began, that is its parent.
        step: The step's number.
        first_step: The step of the state that training began again from.
        first_mismatch: The first earlier step that did not come out as it was logged, if any.
        logged: The loss and the gradient norm in the run's log.
        replayed: The loss and the gradient norm now.
        responses: Every response of the batch. There are none if the step made no update.
    """

    run: str
    step: int
    first_step: int
    first_mismatch: int | None
    logged: dict[str, float | None]
    replayed: dict[str, float | None]
    responses: list[ReplayedResponse]

    @property
    def matches(self) -> bool:
        """Return whether the replayed loss and gradient norm are exactly the logged ones."""
        return matches(self.logged, self.replayed)


def replay_step(name: str, step: int, changes: Changes = (), into: str | None = None) -> ReplayedStep:
    """Take a step of a run again, without writing to the run. `into` names a new file for every response's line."""
    run = StoredRun.open(name)
    if step < 1 or step not in run.logged:
        last = max(run.logged, default=0)
        advice = f"Choose a step from 1 to {last}." if last else "Let it take one first."
        raise ConfigError(f"{run.path} has not logged a step {step} of training. {advice}")
    file = Path(into).expanduser() if into else None
    if file and (file.exists() or not file.parent.is_dir()):
        problem = "exists already" if file.exists() else "is in a folder that does not exist"
        raise ConfigError(f"--into {into} {problem}. Name a new file.")
    while run.parent and step <= run.parent.step:
        run = open_parent(run, run.parent)

    keys = run.keys([("callbacks", []), *changes])
    parse_and_connect(keys)
    replayed = _replayed(run, step, keys)
    if file and hosts.is_first():
        lines = (folder.json_line({"step": step} | vars(response)) + "\n" for response in replayed.responses)
        with disk.writing(file):
            disk.write(file, "".join(lines).encode())
    return replayed


@kept_programs()
def _replayed(run: StoredRun, step: int, keys: Keys) -> ReplayedStep:
    with retrained(run, step - 1, keys) as (loop, first_step, first_mismatch):
        attributor = Attributor(loop.learner, step)
        lines, batch = loop.repeat_step()
        attribution = attributor.result(len(batch.examples))
        files = loop.job.task.model.files
        responses = list(_responses(batch, attribution, loop.learner.advantages, files)) if attribution else []
    logged = {name: run.logged.get(step, {}).get(name) for name in COMPARED}
    replayed = {name: lines.metrics.get(name) for name in COMPARED}
    return ReplayedStep(str(run.path), step, first_step, first_mismatch, logged, replayed, responses)


def _responses(
    batch: Batch, attribution: Attribution, advantages: np.ndarray | None, files: ModelFiles
) -> Iterator[ReplayedResponse]:
    lengths = batch.lengths
    mask = batch.mask
    for group, response in np.argwhere(lengths).tolist():
        tokens = (group, response, slice(lengths[group, response]))
        ids = batch.tokens[tokens].tolist()
        yield ReplayedResponse(
            group=group,
            response=response,
            row=batch.examples[group].where,
            prompt=batch.examples[group].prompt,
            text=batch.responses[group][response],
            reward=float(batch.rewards[group, response]),
            advantage=None if advantages is None else float(advantages[group, response]),
            kept=bool(batch.keep[group, response]),
            share=float(attribution.shares[tokens].sum()),
            ids=ids,
            tokens=[readable(files.tokenizer, [token]) for token in ids],
            trained=mask[tokens].tolist(),
            logp=attribution.logp[tokens].tolist(),
            coefficients={name: values[tokens].tolist() for name, values in attribution.coefficients.items()},
            shares=attribution.shares[tokens].tolist(),
        )
