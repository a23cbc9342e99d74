"""A few responses to held-out prompts, which show what a model writes when its evaluation is only a number."""

import dataclasses

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.evaluation.results import Evaluation, Generation
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.models.model import Model
from jaxrl_llm.sampler.generate import Sampler, sample_keys


def with_generations(evaluation: Evaluation, task: Task, model: Model) -> Evaluation:
    """Return the evaluation with responses to the first `eval.generations` prompts of each set.

    An evaluation by rewards has its responses already. For any other, the model answers greedily, and each answer
    becomes the `generation` of its row's result. Every host must call this.
    """
    chosen = {
        (name, task.census[name].rows[example.index]): example
        for name, examples in task.eval_sets.items()
        for example in _first_prompts(examples, task.settings.eval.generations)
    }
    if not chosen:
        return evaluation

    # A text that is split into several examples has several results, of which this keeps the first.
    rows = {(row["set"], row["row"]): row for row in reversed(evaluation.rows)}
    if task.scorer.rewards:
        responses = [rows[place]["responses"][0] for place in chosen]
    else:
        responses = _greedy_responses(task, model, list(chosen.values()))
        for place, response in zip(chosen, responses, strict=True):
            rows[place]["generation"] = response
    prompts = [readable(model.tokenizer, example.ids, skip_special_tokens=True) for example in chosen.values()]
    return evaluation._replace(generations=tuple(map(Generation, prompts, responses)))


def _first_prompts(examples: list[Example], count: int) -> list[Example]:
    """Return the first `count` examples that have different prompts. Plain text has no prompt to answer."""
    by_prompt: dict[tuple[int, ...], Example] = {}
    for example in examples:
        if len(by_prompt) == count:
            break
        if len(example.ids) > 1:
            by_prompt.setdefault(tuple(example.ids), example)
    return list(by_prompt.values())


def _greedy_responses(task: Task, model: Model, examples: list[Example]) -> list[str]:
    """Return the text of each example's greedy response, which ends at `rollout.max_new_tokens` or at the context."""
    room = np.array([[model.decoder.architecture.context - len(example.ids)] for example in examples])
    sampling = dataclasses.replace(task.sampling, temperature=0.0)
    sampler = Sampler(model, sampling, mesh=task.decoding, reserved=task.reserved)
    keys = sample_keys(jax.random.key(0), np.arange(len(examples)), 1)  # Greedy decoding does not depend on them.
    samples = sampler.generate([example.ids for example in examples], keys, room)
    return [texts[0] for texts in sampler.texts(samples.tokens, samples.lengths)]
