"""What is logged about a step."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.evaluation.results import held_out_names
from jaxrl_llm.evaluation.task import Task
from jaxrl_llm.kernels import Origin
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.costs import peak
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import logged_columns, mean, response_metrics, spread
from jaxrl_llm.sampler.engine import Usage
from jaxrl_llm.training.minibatches import Updates


def metric_names(method: Method, updates: Updates, of_loss: list[str], task: Task) -> list[str]:
    """What `checkpoint.best` may name, so that it can be checked before a run starts."""
    scoring = ["reward unscored completion_length truncated", *(f"reward/{r.name}" for r in task.training.rewards)]
    logged = {
        "grad_norm completion_length": True,
        "entropy sampler_gap": method.needs.rollout.samples,
        " ".join([*scoring, "zero_spread"]): method.needs.rollout.scores or method.needs.rollout.own_rewards,
        "correct": "correct" in method.needs.arrays,
        "balance": updates.balance,
        "clip_fraction": updates.count > 1 and method.advantage,
        "kept": method.select or method.needs.samples_reference,
        "rounds": method.refill,
        "resets": method.resets,
        "critic/grad_norm": method.critic,
        "rater/pairs rater/loss rater/accuracy": method.rater,
        "step/kl step/share": method.step,
        **{f"loss/{field}": getattr(method, field) for field in ("pretraining", "sparsity")},
    }
    training = [name for names, present in logged.items() if present for name in names.split()]
    return [*of_loss, *training, *state_metrics(method.init()), *held_out_names(task, of_loss)]


def batch_metrics(method: Method, batch: Batch, sampled: Batch) -> dict[str, float]:
    """Over all that was `sampled`, since what a refill keeps is no fair sample of the policy."""
    present, drawn = ~np.isnan(sampled.rewards), sampled.origin == Origin.SAMPLED
    if method.needs.rollout.scores or method.needs.rollout.own_rewards:
        metrics = response_metrics([sampled]) | {"zero_spread": mean(~spread(sampled))}
    else:
        metrics = {"completion_length": mean(sampled.lengths[present])}
    if method.needs.rollout.scores or drawn.any():
        metrics["entropy"] = mean(sampled.sampler_entropy[drawn])
    if "correct" in method.needs.arrays:
        metrics["correct"] = mean(sampled.correct if method.needs.rollout.scores else sampled.correct[present])
    if method.select or (method.needs.rollout.scores and not batch.keep.all()):
        metrics["kept"] = mean(batch.keep)
    return metrics | ({"rounds": len(sampled.examples) // len(batch.examples)} if method.refill else {})


def state_metrics(kernels: dict[str, Any]) -> dict[str, float]:
    """The stateful kernels' scalars."""
    own = ((part, state) for part, state in kernels.items() if isinstance(state, dict))
    return {f"state/{part}/{name}": x for part, state in own for name, x in state.items() if isinstance(x, float)}


def speed_metrics(tokens: int, flops: float, seconds: float, mesh: Mesh, peak_tflops: float | None) -> dict[str, float]:
    """Of an update. Every name that depends on the clock starts with "time/" or "tokens_per_second"."""
    rate, most = (
        flops / seconds / mesh.size,
        peak_tflops * 1e12 if peak_tflops else peak(mesh.devices.flat[0].device_kind).flops,
    )
    metrics = {"time/update": seconds, "tokens_per_second/update": tokens / seconds, "time/tflops": rate / 1e12}
    return metrics | ({"time/mfu": rate / most} if most else {})


def bandwidth_metrics(usage: Usage, mesh: Mesh, peak_gbps: float | None) -> dict[str, float]:
    """Return the rate at which decoding read a device's memory, and its share of the peak if that is known."""
    rate = usage.bytes / usage.seconds if usage.seconds else 0.0
    most = peak_gbps * 1e9 if peak_gbps else peak(mesh.devices.flat[0].device_kind).bandwidth
    return {"time/gbps": rate / 1e9} | ({"time/mbu": rate / most} if most else {})


def sample_records(batch: Batch, advantages: np.ndarray | None, step: int, count: int) -> list[dict[str, Any]]:
    """The first groups, as lines of samples.jsonl."""
    return [
        {
            "step": step,
            "prompt": example.prompt,
            "responses": batch.responses[p],
            "rewards": batch.rewards[p].tolist(),
            "scores": {name: scores[p].tolist() for name, scores in batch.scores.items()},
            "truncated": batch.truncated[p].tolist(),
        }
        | ({} if advantages is None else {"advantages": advantages[p].tolist()})
        | ({} if batch.keep[p].all() else {"kept": batch.keep[p].tolist()})
        | ({"notes": notes} if (notes := {n: x[p].tolist() for n, x in batch.notes.items() if any(x[p])}) else {})
        | logged_columns(batch, p)
        | ({"messages": [episode.messages for episode in batch.episodes[p]]} if batch.episodes else {})
        for p, example in enumerate(batch.examples[:count])
    ]
