"""Explains out-of-memory (OOM) errors.

Each phase of a run has a context manager here. It turns an OOM into a `TrainingError` that names the settings which
would help in that phase, with their current values.
"""

import contextlib
import re
from collections.abc import Iterator

import jax

from jaxrl_llm.errors import TrainingError, summary
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.storage.disk import causes

Explaining = contextlib.AbstractContextManager[None]


def loading() -> Explaining:
    """Return a context that explains an OOM while weights are loaded."""
    fix = "Spread the weights over more devices with mesh.fsdp, or choose a smaller model"
    return _explaining("while weights were loaded", f"{fix}. To train, set model.lora, or lower its rank.")


def generation(sampling: Sampling, batch_size: int | None = None) -> Explaining:
    """Return a context that explains an OOM during generation.

    `batch_size` is a run's setting. Without it, the message names the settings as `generate` takes them.
    """
    if batch_size is None:
        fix = f"Lower {_sampling_settings(sampling, '')}, or give fewer prompts at once."
        return _explaining("during generation", fix)
    fix = f"Lower {_sampling_settings(sampling, 'rollout.')}. For reward models, lower batch_size"
    return _explaining("during generation", f"{fix} (now {batch_size}).")


def update(microbatch_tokens: int) -> Explaining:
    """Return a context that explains an OOM during the update."""
    fix = f"Lower microbatch_tokens (now {microbatch_tokens}), or set model.remat to full"
    return _explaining("during the update", f"{fix}. If a single sequence is too long, raise mesh.sequence.")


def evaluation(batch_size: int, sampling: Sampling) -> Explaining:
    """Return a context that explains an OOM during evaluation."""
    fix = f"Lower eval.batch_size (now {batch_size}); or {_sampling_settings(sampling, 'rollout.')}"
    return _explaining("during evaluation", f"{fix}; or, for a loss, microbatch_tokens.")


@contextlib.contextmanager
def naming_memory_errors() -> Iterator[None]:
    """Explain an OOM that happens outside the phases above."""
    with _explaining("", "Lower microbatch_tokens, rollout.cache_tokens or batch_size."):
        yield


def shortage(error: BaseException) -> BaseException | None:
    """Return the OOM that caused `error`, or None if it has another cause. JAX raises OOMs as several types."""
    for cause in reversed(list(causes(error))):
        if isinstance(cause, MemoryError):
            return cause
        if isinstance(cause, jax.errors.JaxRuntimeError) and re.search("RESOURCE_EXHAUSTED|Out of memory", str(cause)):
            return cause
        # TensorStore also starts a ValueError with RESOURCE_EXHAUSTED for a full disk or a bucket's quota.
        if isinstance(cause, ValueError) and re.match("(?s)RESOURCE_EXHAUSTED.*(allocat|of memory)", str(cause)):
            return cause
    return None


@contextlib.contextmanager
def _explaining(when: str, fix: str) -> Iterator[None]:
    """Turn an OOM into a `TrainingError`, unless an inner context has explained it already."""
    try:
        yield
    except Exception as error:
        if any(isinstance(cause, TrainingError) for cause in causes(error)):
            raise
        cause = shortage(error)
        if not cause:
            raise
        where = "The host" if isinstance(cause, MemoryError) else "A device"
        problem = f"{where} ran out of memory {when}".strip()
        raise TrainingError(
            f"{problem} ({summary(cause)}). {fix} `jaxrl-llm plan` shows what takes the memory."
        ) from error


def _sampling_settings(sampling: Sampling, prefix: str) -> str:
    """Return a phrase that lists the settings on which the sampler's memory depends, with their values."""
    values = {name: getattr(sampling, name) or "automatic" for name in ("cache_tokens", "slots", "max_new_tokens")}
    first, second, third = (f"{prefix}{name} (now {value})" for name, value in values.items())
    return f"{first}, {second} or {third}"
