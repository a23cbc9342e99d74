"""The checks of the whole sampler: that the learner agrees with its log-probs, and how fast it decodes."""

import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm import api, hosts
from jaxrl_llm.compilation import Compiler, counting_compilations
from jaxrl_llm.doctor.random_model import random_ids, random_model
from jaxrl_llm.doctor.sizes import Sizes
from jaxrl_llm.models.compute import Compute
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import run_now
from jaxrl_llm.sampler.engine import Usage
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.programs import Samples
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.train.metrics import bandwidth_metrics
from jaxrl_llm.train.source import open_model

# In nats. The random model's logits have a standard deviation of about 1.
_TOLERANCES = {"float32": {"mean": 1e-4, "worst": 1e-3}, "bfloat16": {"mean": 0.05, "worst": 0.5}}
_MEAN_LENGTH = 0.36  # Of the limit.
_LOG_SPREAD = 0.7  # The standard deviation of a length's logarithm.


def check_logprobs(sizes: Sizes, mesh: Mesh, found: dict[str, Any]) -> bool:
    """Sample uneven responses, and compare their log-probs with those that the learner's forward pass gives."""
    model = _on_devices(sizes.checked_model, mesh)
    sampler = sampler_for(model, sizes.rollout)
    tolerances = _TOLERANCES[model.decoder.dtype]
    found |= _kernel(sampler) | {"tolerance": tolerances}
    prompts = uneven_prompts(sizes.checked_model, sizes.rollout, mesh)
    samples = _sample(sampler, prompts, _budgets(len(prompts), sizes.rollout))
    responses = [
        [tokens[:length].tolist() for tokens, length in zip(*group, strict=True)]
        for group in zip(samples.tokens, samples.lengths, strict=True)
    ]
    logp, mask = map(hosts.fetch, api.logprobs(model, prompts, responses, chat=False))
    drawn = np.arange(samples.logp.shape[-1]) < samples.lengths[..., None]
    gaps = np.abs(logp[mask] - samples.logp[drawn])
    errors = {"mean": float(gaps.mean()), "worst": float(gaps.max())}
    found |= {"tokens": len(gaps), "errors": errors}
    return all(errors[name] <= tolerances[name] for name in errors)


def time_decoding(sizes: Sizes, mesh: Mesh, found: dict[str, Any]) -> bool:
    """Time one batch with log-normal lengths. It fails if a log-prob is not finite, or if the timed call compiles."""
    demand = sizes.decoding
    sampler = sampler_for(_on_devices(sizes.timed_model, mesh), demand)
    prompts = uneven_prompts(sizes.timed_model, demand, mesh)
    budgets = _budgets(len(prompts), demand)
    found |= _kernel(sampler) | {"model": sizes.timed_name, "responses": budgets.size, "limit": demand.new_tokens}
    with Compiler() as compiler:
        for program in compiler.start(sampler.programs(run_now)):
            program.result()
    _sample(sampler, prompts, np.minimum(budgets, 2))  # This compiles the small programs around those.
    sampler.usage = Usage()
    with counting_compilations() as compilations:
        start = time.perf_counter()
        samples = _sample(sampler, prompts, budgets)
        seconds = time.perf_counter() - start
    tokens = int(samples.lengths.sum())
    bandwidth = bandwidth_metrics(sampler.usage, mesh, None)
    found |= {
        "tokens": tokens,
        "cache_tokens": sampler.cache_tokens,
        "timed_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "gbps": bandwidth["time/gbps"],
        "mbu": bandwidth.get("time/mbu"),
    }
    if not np.isfinite(samples.logp).all():
        found["problem"] = "Some log-probs are not finite."
    elif compilations():
        found["problem"] = f"The timed call compiled {compilations()} programs, so its speed is understated."
    return "problem" not in found


def sampler_for(model: Model, each_device: Demand) -> Sampler:
    """Return the sampler of a run in which every device has this demand."""
    demand = each_device._replace(groups=each_device.groups * model.decoder.mesh.size)
    return Sampler(model, Sampling(max_new_tokens=demand.new_tokens), demand)


def uneven_prompts(config: dict[str, Any], each_device: Demand, mesh: Mesh) -> list[list[int]]:
    """Return random prompts whose lengths run from the demand's longest down to half of that."""
    longest = each_device.prompt_tokens
    return random_ids(config, np.linspace(longest, longest // 2, each_device.groups * mesh.size).astype(int))


def _budgets(groups: int, demand: Demand) -> np.ndarray:
    centre = np.log(_MEAN_LENGTH * demand.new_tokens) - _LOG_SPREAD**2 / 2
    lengths = np.random.default_rng(0).lognormal(centre, _LOG_SPREAD, (groups, demand.group_size))
    return np.clip(lengths, 1, demand.new_tokens).astype(np.int32)


def _sample(sampler: Sampler, prompts: list[list[int]], budgets: np.ndarray) -> Samples:
    keys = sample_keys(jax.random.key(0), np.arange(len(prompts)), budgets.shape[1])
    return sampler.generate(prompts, keys, budgets)


def _on_devices(config: dict[str, Any], mesh: Mesh) -> Model:
    return open_model(random_model(config, mesh), Compute(), mesh).model()


def _kernel(sampler: Sampler) -> dict[str, Any]:
    return {"kernel": sampler.layout.kernel.name, "slow_because": sampler.layout.kernel.reason}
