"""The checks that go through `jr.train`: that training repeats bit for bit, and how fast an update is."""

import gc
import itertools
import math
import statistics
import zlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm import api, hosts
from jaxrl_llm.doctor.random_model import as_text, random_ids, random_model
from jaxrl_llm.doctor.sampling import uneven_prompts
from jaxrl_llm.doctor.sizes import Sizes
from jaxrl_llm.models import memory
from jaxrl_llm.models.attention import attention_choice
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.train import exhaustion

_REPEATED_STEPS = 2  # Adam's first update is only the gradient's sign, which would hide a difference in rounding.
_TIMED_STEPS = 4
_SEQUENCES = 2  # For each device in a timed step.
_CLOCKED = ("time/", "tokens_per_second", "compilations")


def check_repetition(sizes: Sizes, mesh: Mesh, found: dict[str, Any]) -> bool:
    """Train twice from the same start. Samples, metrics and weights must be identical, and the weights must move."""
    model = random_model(sizes.checked_model, mesh)
    first, second = (_short_run(model, sizes) for _ in range(2))
    identical = {part: first[part] == second[part] for part in first}
    found |= {"steps": _REPEATED_STEPS, "identical": identical}
    if not all(np.isfinite(np.frombuffer(leaf, np.float32)).all() for leaf in first["weights"]):
        found["problem"] = "Some weights are not finite."
    elif first["weights"] == _weight_bytes(model):
        found["problem"] = "Training left the weights as they were, so repeating it shows nothing."
    return all(identical.values()) and "problem" not in found


def time_update(sizes: Sizes, mesh: Mesh, found: dict[str, Any]) -> bool:
    """Time supervised updates at the longest length that fits, as the median of the steps that compiled nothing."""
    model = random_model(sizes.timed_model, mesh)
    kernel, reason = attention_choice(model.decoder)
    found |= {"model": sizes.timed_name, "kernel": kernel, "slow_because": reason, "too_long": []}
    most = memory.most_tokens(model.decoder, 2 * device_bytes(model.decoder.abstract_params()))
    for length in sizes.update_lengths:
        found["length"] = length
        last = length == sizes.update_lengths[-1]
        try:
            if last or most is None or length <= most:
                metrics = api.train(model=model, **update_settings(sizes, length, mesh.size)).metrics
                break
        except Exception as error:
            if last or exhaustion.shortage(error) is None:
                raise
        found["too_long"].append(length)
        gc.collect()  # The failed run's arrays must leave the devices before the next run starts.
    steady = [now for before, now in itertools.pairwise(metrics) if now["compilations"] == before["compilations"]]
    found |= {"first_step_seconds": metrics[0]["time/step"], "timed_steps": len(steady)}
    if not all(math.isfinite(step["loss"]) and not step["skipped_updates"] for step in metrics):
        found["problem"] = "The loss or its gradient is not finite."
    elif not steady:
        found["problem"] = "Every step compiled a program, so none could be timed."
    else:
        names = {"tokens_per_second": "tokens_per_second/update", "tflops": "time/tflops", "mfu": "time/mfu"}
        for name, metric in names.items():
            found[name] = statistics.median(step[metric] for step in steady) if metric in steady[0] else None
    return "problem" not in found


def update_settings(sizes: Sizes, length: int, devices: int) -> dict[str, Any]:
    """Return the keys of a run that trains on every token of sequences that have `length`, with their end token."""
    texts = random_ids(sizes.timed_model, [length - 1] * (_SEQUENCES * devices))
    return {
        "method": "sft",
        "data": {"train": [{"text": as_text(ids)} for ids in texts], "chat": False, "max_tokens": length},
        "batch_size": len(texts),
        "steps": _TIMED_STEPS,
        "log": {"quiet": True},
    }


def _short_run(model: Model, sizes: Sizes) -> dict[str, Any]:
    """Return what a few steps of GRPO sampled, logged and learned, in forms that `==` compares exactly."""
    samples: list[str] = []

    def checksum(responses: list[str]) -> list[float]:
        """Give every group a spread of rewards, so that every response has a gradient."""
        samples.extend(responses)
        return [zlib.crc32(response.encode()) / 2**32 for response in responses]

    prompts = uneven_prompts(sizes.checked_model, sizes.rollout, model.decoder.mesh)
    run = api.train(
        model=model,
        method={"name": "grpo", "beta": 0.0},
        data={"train": [{"prompt": as_text(ids)} for ids in prompts], "chat": False},
        reward=checksum,
        rollout={"group_size": sizes.rollout.group_size, "max_new_tokens": sizes.rollout.new_tokens},
        optimizer={"name": "adamw", "learning_rate": 1e-3, "weight_decay": 0.0},
        batch_size=len(prompts),
        steps=_REPEATED_STEPS,
        log={"quiet": True},
    )
    metrics = [{name: repr(x) for name, x in step.items() if not name.startswith(_CLOCKED)} for step in run.metrics]
    return {"samples": samples, "metrics": metrics, "weights": _weight_bytes(run.model)}


def _weight_bytes(model: Model) -> list[bytes]:
    return [hosts.fetch(leaf).tobytes() for leaf in jax.tree.leaves(model.params)]
