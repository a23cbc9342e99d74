"""What a method's own `step` works with: the loss and the exact KL around the present weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import hosts
from jaxrl_llm.models.head import Other, Outputs
from jaxrl_llm.models.network import Params, joined
from jaxrl_llm.models.packing import Microbatch
from jaxrl_llm.models.placement import Placement
from jaxrl_llm.models.reader import Net, Reader, Trained, total
from jaxrl_llm.train.gradient import Gradient


@functools.lru_cache(maxsize=8)
def curvature_program(policy: Reader) -> Any:
    """Forward over reverse, which the hand-written backward passes allow as long as they are plain XLA."""
    decoder = dataclasses.replace(policy.decoder, attention="blockwise")
    reader = Reader(decoder, ("exact_kl",), policy.temperature, other=Other(decoder, 0.0, policy.temperature))

    def product(
        params: Params, base: Params | None, microbatch: Microbatch, shares: Array, direction: Params
    ) -> Params:
        def kl(moved: Params) -> Array:
            outputs = reader.outputs(Trained(moved), base, joined(params, base), microbatch)
            return jnp.where(shares > 0, shares * outputs["exact_kl"], 0).sum()

        return jax.jvp(jax.grad(kl), (params,), (direction,))[1]

    return jax.jit(product, out_shardings=reader.shardings()[0].params)


class Neighbourhood:
    """A `methods.steps.Problem`. `view` holds any other network's outputs too."""

    def __init__(self, net: Net, grads: Params, view: Outputs, arrays: dict[str, Any], gradient: Gradient) -> None:
        self.net, self.view, self.gradient, self.arrays = (
            net,
            view,
            gradient,
            hosts.place(gradient.read(arrays), gradient.whole),
        )
        self.params, self.grads, self.loss = net.trained.params, grads, self._loss(view)
        mask = arrays["mask"] & arrays["keep"][..., None]
        self.shares = (mask / max(mask.sum(), 1)).astype(np.float32)

    def _loss(self, view: Outputs) -> float:
        return float(self.gradient.measure(hosts.place(view, self.gradient.whole), self.arrays)["loss"])

    def curvature(self, direction: Params) -> Params:
        net, program = self.net, curvature_program(self.net.reader)

        def product(microbatch: Microbatch, placement: Placement) -> Params:
            labels = microbatch.rows.labels
            shares = hosts.place(placement.collect(self.shares, labels.shape), labels.sharding)
            return program(self.params, net.base, microbatch, shares, direction)

        parts = map(product, net.packed, net.packed.placements)
        return total(parts) or jax.tree.map(lambda x: 0 * x, direction)

    def measure(self, params: Params) -> tuple[float, float]:
        net, own = self.net, self.net.reader
        reader = dataclasses.replace(
            own, names=(*own.names, "exact_kl"), other=Other(own.decoder, 0.0, own.temperature)
        )
        trained, before = net.trained._replace(params=params), joined(self.params, net.base)
        view = net._replace(reader=reader, trained=trained, other=before).forward(self.view | {"exact_kl": self.shares})
        kl = float((self.shares * np.asarray(view.pop("exact_kl"))).sum())
        return self._loss(view), kl
