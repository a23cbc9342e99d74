"""Watching `jr.train`. With plain SGD at rate 1, a step's change to the weights is its gradient."""

import inspect
import math
from unittest import mock

import tiny

import jaxrl_llm as jr
from jaxrl_llm.parts import spec_of
from jaxrl_llm.training import gradient

SGD = {"optimizer": {"name": "sgd", "learning_rate": 1.0, "max_grad_norm": None}, "steps": 1}
ONE_UPDATE = {"passes": 1, "minibatches": 1}
LONG = {"rollout": {"group_size": 4, "max_new_tokens": 48, "temperature": 0.8}, "batch_size": 4}


def observed(job, method, two_passes=False, **keys):
    """Return a run and its batches. The tiny model takes its gradient as a model of real size does, by default."""
    batches = []

    def rollout(actor, examples, **more):
        batches.append(method.rollout(actor, examples, **more))
        return batches[-1]

    rollout.__signature__ = inspect.Signature(list(spec_of(method.rollout).parameters.values()))
    with mock.patch.object(gradient, "SMALL_MODEL", math.inf if two_passes else 0):
        return jr.train(**ONE_UPDATE | job | SGD | keys | {"method": method.replace(rollout=rollout)}), batches


def scored(model, batch, temperature, span=slice(None)):
    responses = [
        [t[:n].tolist() for t, n in zip(*group, strict=True)] for group in zip(batch.tokens, batch.lengths, strict=True)
    ]
    prompts = [example.ids for example in batch.examples]
    return jr.logprobs(model, prompts[span], responses[span], temperature=temperature)


def change(model, run):
    return tiny.flat(model.params) - tiny.flat(run.params)
