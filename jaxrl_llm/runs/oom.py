"""What to say when memory runs out: the settings that would help the phase that failed, with their values."""

import contextlib
import re
from collections.abc import Iterator

import jax

from jaxrl_llm.errors import TrainingError, summary
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.storage.disk import causes

Explaining = contextlib.AbstractContextManager[None]


def loading() -> Explaining:
    fix = "Spread them over more devices with mesh.fsdp, or choose a smaller model"
    return _naming("while weights were loaded", f"{fix}. To train, set model.lora, or lower its rank.")


def generation(sampling: Sampling, batch_size: int | None = None) -> Explaining:
    """`batch_size` is a run's. Without it, the settings are named as `generate` takes them."""
    if batch_size is None:
        return _naming("during generation", f"Lower {_decoding(sampling, '')}, or give fewer prompts at once.")
    fix = f"Lower {_decoding(sampling, 'rollout.')}. For reward models, lower batch_size"
    return _naming("during generation", f"{fix} (now {batch_size}).")


def update(microbatch_tokens: int) -> Explaining:
    fix = f"Lower microbatch_tokens (now {microbatch_tokens}), or set model.remat to full"
    return _naming("during the update", f"{fix}. If a single sequence is too long, raise mesh.sequence.")


def evaluation(batch_size: int, sampling: Sampling) -> Explaining:
    fix = f"Lower eval.batch_size (now {batch_size}); or {_decoding(sampling, 'rollout.')}"
    return _naming("during evaluation", f"{fix}; or, for a loss, microbatch_tokens.")


@contextlib.contextmanager
def naming_memory_errors() -> Iterator[None]:
    """For whatever falls outside those phases."""
    with _naming("", "Lower microbatch_tokens, rollout.cache_tokens or batch_size."):
        yield


def shortage(error: BaseException) -> BaseException | None:
    """The failure to allocate that caused an error, if one did. JAX raises it as several kinds."""
    for cause in reversed(list(causes(error))):
        if isinstance(cause, MemoryError):
            return cause
        if isinstance(cause, jax.errors.JaxRuntimeError) and re.search("RESOURCE_EXHAUSTED|Out of memory", str(cause)):
            return cause
        # TensorStore starts a ValueError so too, for a full disk or a store's quota.
        if isinstance(cause, ValueError) and re.match("(?s)RESOURCE_EXHAUSTED.*(allocat|of memory)", str(cause)):
            return cause
    return None


@contextlib.contextmanager
def _naming(when: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        named = any(isinstance(each, TrainingError) for each in causes(error))
        if named or not (cause := shortage(error)):
            raise
        where = f"{'The host' if isinstance(cause, MemoryError) else 'A device'} ran out of memory {when}".strip()
        raise TrainingError(f"{where} ({summary(cause)}). {fix} `jaxrl-llm plan` shows what takes it.") from error


def _decoding(sampling: Sampling, prefix: str) -> str:
    values = {name: getattr(sampling, name) or "automatic" for name in ("cache_tokens", "slots", "max_new_tokens")}
    first, second, third = (f"{prefix}{name} (now {value})" for name, value in values.items())
    return f"{first}, {second} or {third}"
