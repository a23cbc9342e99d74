"""Telling the user which kernels a run computes with, and why if one is the slow one."""

import logging

from jaxrl_llm.methods import demands
from jaxrl_llm.models.attention import attention_choice
from jaxrl_llm.models.grouped import experts_choice
from jaxrl_llm.train.acting import training_sampler
from jaxrl_llm.train.evaluation.answering import evaluation_sampler
from jaxrl_llm.train.job import Job


def describe_kernels(job: Job, row_lengths: tuple[int, ...]) -> str:
    """Return one line that names the run's kernels, and warn of each that an accelerator could have had faster."""
    policy = job.task.model.abstract().model()
    choices = {"attention": attention_choice(policy.decoder)}
    if policy.decoder.architecture.experts:
        choices["experts"] = experts_choice(policy.decoder)
    if job.task.demands:
        samples = demands.declared(job.method).samples
        sampler = training_sampler(job, policy, routes=False) if samples else evaluation_sampler(job.task, policy)
        choices["decoding"] = sampler.layout.kernel.name, sampler.layout.kernel.reason
    for use, (_, reason) in choices.items():
        if reason:
            logging.getLogger(__name__).warning("This run has the slow kernel for %s. %s", use, reason)
    kernels = "; ".join(f"{use}: {name}" for use, (name, _) in choices.items())
    return f"Kernels for {kernels}. Rows have {' or '.join(map(str, row_lengths))} tokens."
