"""A network's named outputs and their gradients. These programs know no loss, so all methods share them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.models.costs import microbatch_tokens, token_bytes
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.heads import NAMES
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params, joined
from jaxrl_llm.models.packing import Microbatch, Packed, pack
from jaxrl_llm.models.sharding import sharding, shardings_of
from jaxrl_llm.models.token_outputs import Other, Outputs, Probe, token_outputs
from jaxrl_llm.models.truncation import Truncation
from jaxrl_llm.models.tuning import platform
from jaxrl_llm.runtime import hosts, process_settings

View = dict[str, Any]  # outputs as the loss sees them, each [P, G, T]
add = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)


class Trained(NamedTuple):
    """What a gradient is taken with respect to."""

    params: Params
    probe: Params | None = None


@dataclasses.dataclass(frozen=True)
class Reader:
    """All that those programs depend on. "values" come from `probe`, and a divergence from the `other` model."""

    decoder: Network
    names: tuple[str, ...]
    temperature: float = 1.0
    probe: Probe | None = None
    other: Other | None = None  # without its weights
    truncation: Truncation | None = None  # of the distribution under which "logp" is taken

    @property
    def own_head(self) -> bool:
        return self.probe is not None and self.probe.reads == "logp"

    def needed(self, params: Params) -> Params:
        """Without the model's own heads, if only the probe is read."""
        unread = self.probe and not self.own_head and self.names == ("values",) and isinstance(self.decoder, Decoder)
        return {name: value for name, value in params.items() if not (unread and name in ("head", *NAMES))}

    def shardings(self) -> tuple[Trained, Any]:
        """Of a gradient, and of a view."""
        whole: Any = sharding(self.decoder.mesh)
        return Trained(shardings_of(self.needed(self.decoder.abstract_params())), whole), whole

    def outputs(self, trained: Trained, base: Params | None, other: Params | None, microbatch: Microbatch) -> Outputs:
        """Return this network's outputs at the microbatch's targets [R, M]. `other` is the other model's weights."""
        probe = functools.partial(self.probe, trained.probe or {}) if self.probe else None
        weights, compared = joined(trained.params, base), self.other and self.other._replace(weights=other)
        outputs = functools.partial(token_outputs, self.decoder, weights, microbatch, temperature=self.temperature)
        if self.own_head:
            return {"values": outputs(("logp",))["logp"]}
        return outputs(self.names, probe=probe, other=compared, truncation=self.truncation)

    def backward(self, slopes_at: Callable[..., tuple[Outputs, Any]]) -> Callable[..., tuple[Trained, Any]]:
        """Return a program that takes the arguments of `outputs` and more, and adds a gradient to `onto`.

        `slopes_at(outputs, *more)` gives the loss's slope along each output, and whatever else the program is to
        return. Each layer's share is added in place as it is found, so there is never a second gradient in memory.
        """

        def gradient(
            trained: Trained, base: Params | None, other: Params | None, microbatch: Microbatch, *more: Any, onto: Any
        ) -> tuple[Trained, Any]:
            outputs, pull = jax.vjp(lambda own: self.outputs(own, base, other, microbatch), trained)
            slopes, result = slopes_at(outputs, *more)
            sums = jax.tree.map(jax.new_ref, onto)
            pull.with_refs(sums)(slopes)  # type: ignore[attr-defined]
            return jax.tree.map(jax.freeze, sums), result

        return jax.jit(gradient, donate_argnames="onto", out_shardings=self.shardings())


class Programs(NamedTuple):
    forward: Any  # `Reader.outputs`
    pull: Any  # `Reader.backward`, given the slopes [R, M]. It also returns the outputs
    zeros: Any


@functools.lru_cache(maxsize=32)
def programs(reader: Reader) -> Programs:
    gradient, whole = reader.shardings()
    zeros = jax.jit(functools.partial(jax.tree.map, jnp.zeros_like), out_shardings=gradient)
    pull = reader.backward(lambda outputs, slopes: (slopes, outputs))
    return Programs(jax.jit(reader.outputs, out_shardings=whole), pull, zeros)


class Net(NamedTuple):
    """A network at work on a minibatch."""

    reader: Reader
    trained: Trained
    base: Params | None
    packed: Packed
    other: Params | None = None  # all the weights of the reader's other model

    def arguments(self, microbatch: Microbatch) -> tuple[Any, ...]:
        """Return what each of the reader's programs takes first."""
        return self.trained, self.base, self.other, microbatch

    def outputs(self) -> list[Outputs]:
        """Return each microbatch's outputs [R, M], on the devices."""
        hosts.await_turn(sharding(self.reader.decoder.mesh))
        return [programs(self.reader).forward(*self.arguments(microbatch)) for microbatch in self.packed]

    def forward(self, view: View) -> View:
        """Return `view` with this network's outputs at the tokens that the minibatch holds."""
        return self._filled(view, self.outputs())

    def pull(self, view: View, slopes: View) -> tuple[Trained, View]:
        """Return the gradient of a loss that has these slopes [P, G, T], and the view filled in."""
        slopes = jax.device_get({name: slopes[name] for name in self.reader.names})
        grads = self.zeros()
        outputs = []
        for microbatch, placement in zip(self.packed, self.packed.placements, strict=True):
            own = {name: placement.collect(slope, microbatch.rows.labels.shape) for name, slope in slopes.items()}
            own = hosts.place(own, microbatch.rows.labels.sharding)
            grads, found = self.add_gradient(programs(self.reader).pull, microbatch, own, onto=grads)
            outputs.append(found)
        return grads, self._filled(view, outputs)

    def zeros(self) -> Trained:
        """Return a gradient to add to."""
        return programs(self.reader).zeros(self.trained)

    def add_gradient(self, program: Any, microbatch: Microbatch, *more: Any, onto: Trained) -> tuple[Trained, Any]:
        """Launch a `Reader.backward` program. An accelerator queues it behind the one before, and never waits."""
        if len(self.packed) > 1 and platform(self.reader.decoder.mesh) == "cpu":
            jax.block_until_ready(onto)  # On a CPU, queued microbatches would each claim their activations' memory.
            process_settings.make_room(microbatch.rows.tokens.size * token_bytes(self.reader.decoder, "light"))
        return program(*self.arguments(microbatch), *more, onto=onto)

    def _filled(self, view: View, outputs: list[Outputs]) -> View:
        own = {name: np.array(view[name], np.float32) for name in self.reader.names}
        for placement, found in zip(self.packed.placements, jax.device_get(outputs), strict=True):
            for name, array in own.items():
                placement.write(array, found[name])
        return view | own


def total(parts: Iterable[Any]) -> Any:
    """None for no parts. Waiting keeps queued microbatches from each claiming a gradient's worth of memory."""
    result = None
    for part in parts:
        result = part if result is None else jax.block_until_ready(add(result, part))
        del part
    return result


def logp(
    model: Model, prompts: Sequence[Any], tokens: np.ndarray, mask: np.ndarray, temperature: float, limit: int | None
) -> Array:
    """[P, G, T] log-probs of given responses, 0 where `mask` is false, in microbatches of up to `limit` tokens."""
    model.check_writes()
    return read(model, "logp", prompts, tokens, mask, temperature, limit)


def read(
    model: Model,
    name: str,
    prompts: Sequence[Any],
    tokens: np.ndarray,
    mask: np.ndarray,
    temperature: float = 1.0,
    limit: int | None = None,
) -> Array:
    """Likewise, any one output."""
    packed = pack(prompts, tokens, mask, model.decoder.mesh, limit or microbatch_tokens(model.decoder))
    net = Net(Reader(model.decoder, (name,), temperature), Trained(model.params), model.base, packed)
    found = [outputs[name] for outputs in net.outputs()]
    arrays: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in found) else np  # NumPy compiles nothing.
    index = np.zeros(mask.shape, np.int32)
    first = 1
    for placement, outputs in zip(packed.placements, found, strict=True):
        index.put(placement.entries, first + placement.targets)
        first += outputs.size
    flat = arrays.concatenate([np.zeros(1, np.float32), *(arrays.asarray(x).ravel() for x in found)])
    return jax.device_put(flat[index])
