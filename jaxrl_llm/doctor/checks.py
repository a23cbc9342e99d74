"""The list of checks, in the order that they run: each kernel alone, then whole programs, then the timings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl_llm.doctor.attention import attention_comparison
from jaxrl_llm.doctor.comparison import Comparison
from jaxrl_llm.doctor.experts import experts_comparison, with_experts
from jaxrl_llm.doctor.paged import paged_comparison
from jaxrl_llm.doctor.random_model import network_of
from jaxrl_llm.doctor.sampling import check_logprobs, time_decoding
from jaxrl_llm.doctor.sizes import Sizes
from jaxrl_llm.doctor.training import check_repetition, time_update
from jaxrl_llm.models.mesh import MeshShape

# A check returns whether it passed. It adds its findings to the dict as it goes, so that they outlive an exception.
Check = Callable[[dict[str, Any]], bool]
_DECODED_TOKENS = 16  # That meet the experts at once, at the end of a batch.


def comparisons(sizes: Sizes, mesh: Mesh) -> dict[str, Callable[[], Comparison]]:
    """Return the function that builds each kernel's comparison, for a mesh of one device."""
    length = sizes.kernel_tokens
    dense = sizes.checked_model
    sparse = with_experts(dense)

    def case(build: Callable[..., Comparison], config: Any, tokens: int, **options: Any) -> Callable[[], Comparison]:
        return lambda: build(network_of(config, mesh), tokens, **options)

    cases = {
        "attention": case(attention_comparison, dense, length, limited=False),
        "attention, window and cap": case(attention_comparison, dense, length, limited=True),
        "experts": case(experts_comparison, sparse, length),
        "experts, few tokens": case(experts_comparison, sparse, _DECODED_TOKENS),
    }
    for name, decode in (("paged feed", False), ("paged decode", True)):
        paged = functools.partial(case, paged_comparison, dense, length, decode=decode)
        cases[name] = paged()
        cases[f"{name}, window and cap"] = paged(limited=True)
        cases[f"{name}, 8-bit cache"] = paged(cache_dtype="float8")
    return cases


def all_checks(sizes: Sizes) -> dict[str, Check]:
    """Return the checks by name. Kernels run on each process's first device, and the rest on the default mesh."""
    one = MeshShape().build(jax.local_devices()[:1])
    mesh = MeshShape().build()

    def compare(build: Callable[[], Comparison], found: dict[str, Any]) -> bool:
        return build().run(one, found)

    kernels: dict[str, Check] = {
        name: functools.partial(compare, each) for name, each in comparisons(sizes, one).items()
    }
    return kernels | {
        "sampler against learner": functools.partial(check_logprobs, sizes, mesh),
        "repeated training": functools.partial(check_repetition, sizes, mesh),
        "update speed": functools.partial(time_update, sizes, mesh),
        "decoding speed": functools.partial(time_decoding, sizes, mesh),
    }
