"""The gradient of a method's loss over a minibatch, whatever its split into microbatches.

In one pass, every microbatch evaluates the whole minibatch's loss, with its own tokens' outputs live and the others'
constants from `view`. Summed, these are the exact gradient if the loss is separable. Any other loss takes two passes:
the first finds all the outputs and the loss's slope along each, and the second backpropagates those slopes.

What a method's own `step` works with: the loss and the exact KL around the present weights.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.kernels import token_mean
from jaxrl_llm.methods.coefficient import clip_fraction
from jaxrl_llm.methods.loss import loss_of
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.network import Params, joined
from jaxrl_llm.models.packing import DevicePlacement, Microbatch, Placement
from jaxrl_llm.models.passes import Net, Reader, Trained, programs, total
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.token_outputs import Other, Outputs
from jaxrl_llm.rollouts.declarations import OPTIONAL
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Program, abstract

# Below this many weights a second pass costs less than compiling the model anew for each loss.
SMALL_MODEL = 2**18


def kernel_outputs(view: Outputs) -> Outputs:
    """Those that kernels may read. The experts' balance is the model's own loss, and no method's."""
    return {name: output for name, output in view.items() if name != "balance"}


def is_small(nets: list[Net]) -> bool:
    """Return whether the networks always take two passes."""
    return sum(math.prod(w.shape) for net in nets for w in jax.tree.leaves(net.reader.decoder.table())) < SMALL_MODEL


class Gradient:
    def __init__(self, method: Method, mesh: Mesh, balance: float = 0.0, off_policy: bool = False) -> None:
        self.method, self.whole, self.balance = method, sharding(mesh), balance
        self.off_policy = off_policy and method.advantage is not None
        self.backward = functools.cache(lambda reader: reader.backward(self._own_slopes))
        self.slopes = jax.jit(jax.grad(self._measured, has_aux=True), out_shardings=self.whole)
        self.measure = jax.jit(lambda *given: self._measured(*given)[1], out_shardings=self.whole)

    def __call__(
        self, nets: list[Net], view: Outputs, arrays: dict[str, Any], coupled: bool
    ) -> tuple[list[Trained], Outputs, dict[str, Any]]:
        """Each network's gradient, their outputs, and the loss with its metrics.

        Args:
            nets: With the tokens to compute. The loss must have no gradient at any other.
            view: [P, G, T] a stand-in for each output that the method reads.
            arrays: The loss's other arguments.
            coupled: Whether the gradient at one response, or in one network, may depend on another's outputs.
        """
        view, arrays = hosts.place((view, self.read(arrays)), self.whole)
        if is_small(nets) or (coupled and sum(len(net.packed) for net in nets) > 1):
            for net in nets:
                view = net.forward(view)
            slopes, metrics = self.slopes(hosts.place(view, self.whole), arrays)
            return [net.pull(view, slopes)[0] for net in nets], view, metrics
        packed = nets[0].packed
        whole = hosts.place(DevicePlacement.whole(packed.placements, math.prod(packed.shape)), self.whole)
        stops = np.cumsum([0, *(len(placement.entries) for placement in packed.placements)], dtype=np.int32)
        spans = hosts.place(list(itertools.pairwise(stops)), self.whole)
        grads = []
        for net in nets:
            own = net.zeros()
            for microbatch, (start, stop) in zip(net.packed, spans, strict=True):
                more = (whole._replace(start=start, stop=stop), view, arrays)
                own, view = net.add_gradient(self.backward(net.reader), microbatch, *more, onto=own)
            grads.append(own)
        return grads, view, self.measure(view, arrays)

    def programs(self, nets: list[Net], view: Outputs, arrays: dict[str, Any], coupled: bool) -> list[Program]:
        """Return the programs that a call may run, given `nets` with one microbatch of each shape.

        `coupled` says whether a coupled loss may ever have several microbatches.
        """
        view, arrays = abstract((view, self.read(arrays)), self.whole)
        placement = abstract(DevicePlacement.whole([], math.prod(nets[0].packed.shape)), self.whole)
        one_pass = not is_small(nets) and not (coupled and len(nets) > 1)
        two_passes = is_small(nets) or coupled
        found = []
        for net in nets:
            own = programs(net.reader)
            for microbatch in net.packed:
                first = net.arguments(microbatch)
                onto = {"onto": net.trained}
                if one_pass:
                    found.append(
                        Program("gradient", self.backward(net.reader), (*first, placement, view, arrays), onto)
                    )
                if two_passes:
                    labels = microbatch.rows.labels
                    slope = jax.ShapeDtypeStruct(labels.shape, np.float32, sharding=labels.sharding)
                    found.append(Program("gradient", own.pull, (*first, dict.fromkeys(net.reader.names, slope)), onto))
                    found.append(Program("forward", own.forward, first))
            found.append(Program("zeros", own.zeros, (net.trained,)))
        found += [Program("loss", self.measure, (view, arrays))] * one_pass
        return found + [Program("loss", self.slopes, (view, arrays))] * two_passes

    def read(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Return `arrays` without the optional ones that no kernel names, so that programs need not foresee them."""
        if self.method.needs.reads_anything:
            return arrays
        unread = {*OPTIONAL, "margins", "step_ends"} - self.method.needs.arrays
        return {name: array for name, array in arrays.items() if name not in unread}

    def _own_slopes(
        self, outputs: Outputs, placement: DevicePlacement, view: Outputs, arrays: dict[str, Any]
    ) -> tuple[Outputs, Outputs]:
        """Return the loss's slope along a microbatch's outputs [R, M], and the view with those outputs in it."""
        outputs = jax.lax.with_sharding_constraint(outputs, self.whole)
        own = {name: placement.write(view[name], found) for name, found in outputs.items()}
        slopes = jax.grad(lambda live: self._loss(view | live, arrays)[0])(own)
        collected = {name: placement.collect(slopes[name], found.shape) for name, found in outputs.items()}
        return jax.lax.with_sharding_constraint(collected, self.whole), view | own

    def _loss(self, view: Outputs, arrays: dict[str, Any]) -> tuple[Array, dict[str, Array]]:
        loss, metrics = loss_of(self.method, kernel_outputs(view) | arrays)
        if self.balance:
            metrics["balance"] = (token_mean(arrays["mask"] & arrays["keep"][..., None]) * view["balance"]).sum()
            loss += self.balance * metrics["balance"]
        return loss, {"loss": loss} | metrics

    def _measured(self, view: Outputs, arrays: dict[str, Any]) -> tuple[Array, dict[str, Array]]:
        loss, metrics = self._loss(view, arrays)
        if self.off_policy:
            outputs = jax.lax.stop_gradient(kernel_outputs(view))
            metrics["clip_fraction"] = clip_fraction(self.method, **outputs, **arrays)
        return loss, metrics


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
