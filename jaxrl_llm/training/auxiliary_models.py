"""A method's second learner: what it is made of, and how it starts.

The gradient of plain text, mixed into each update.

The networks that an update reads, and the forward passes that come before it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.data.examples import Order
from jaxrl_llm.kernels.protocol import POLICY_OUTPUTS
from jaxrl_llm.methods.method import Method
from jaxrl_llm.methods.records import Critic, Divergence, Pretraining
from jaxrl_llm.models import transfers
from jaxrl_llm.models.costs import model_flops
from jaxrl_llm.models.heads import rating
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.packing import Packed, lay_out, pack
from jaxrl_llm.models.passes import Net, Reader, Trained
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.token_outputs import Other, Probe
from jaxrl_llm.parts import Scope
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs.state import Frozen, State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.minibatches import Arrays, Minibatch, Packer, Updates
from jaxrl_llm.training.optimizer import Optimizer, Trainee


def _probe(settings: Critic) -> Probe:
    return Probe(settings.reads, settings.layers, settings.network == "detached")


def abstract_critic(settings: Critic, policy: Network, own: Network | None) -> Params:
    """Its parameters are a `probe` and, if it has its `own`, a `network`."""
    shapes = jax.eval_shape(lambda: _probe(settings).init((own or policy).architecture.width, jax.random.key(0)))
    whole = sharding(policy.mesh)
    params = {"probe": jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), shapes)}
    return params | (
        {"network": Reader(own, ("values",), probe=_probe(settings)).needed(own.abstract_params())} if own else {}
    )


class CriticLearner:
    def __init__(
        self, settings: Critic, policy: Network, own: Network | None, optimizer: Optimizer, temperature: float
    ) -> None:
        self.warmup, self.probe, self.network = settings.warmup, _probe(settings), own or policy
        self.reader = (
            Reader(own, ("values",), temperature if settings.reads == "logp" else 1.0, self.probe) if own else None
        )
        self.trainee = Trainee(optimizer, abstract_critic(settings, policy, own), policy.mesh)

    def abstract(self) -> dict[str, Any]:
        return dict(zip(("params", "optimizer"), self.trainee.abstract, strict=True))

    def start(self, network: Params | None, seed: int) -> dict[str, Any]:
        width, whole = self.network.architecture.width, sharding(self.network.mesh)
        params = {"probe": jax.jit(lambda: self.probe.init(width, jax.random.key(seed)), out_shardings=whole)()}
        if self.reader and network:
            if self.network.classifies and self.probe.layers == 1:  # a reward model's head gives the first values
                bias = rating(network, jnp.zeros((1, 1, width)))[0, 0]
                out = rating(network | {"score_bias": jnp.zeros(())}, jnp.eye(width)[None])[0]
                params["probe"] |= hosts.place({"out": out, "out_bias": bias}, whole)
            params["network"] = self.reader.needed(network)
        return {"params": params, "optimizer": self.trainee.init(params)}


class Mix:
    """`pieces` [N, length + 1] are read in a shuffled order, from a place that the update's number decides."""

    def __init__(self, settings: Pretraining, pieces: np.ndarray, reader: Reader, limit: int, seed: int) -> None:
        self.settings, self.reader, self.limit, self.order = settings, reader, limit, Order(pieces, True, seed)

    def __call__(self, params: Params, base: Params | None, update: int, responses: int) -> tuple[Params, float]:
        """The gradient, and the loss."""
        count = self.settings.ratio * responses
        pieces = np.stack([self.order[place] for place in range(update * count, (update + 1) * count)])
        tokens = pieces[:, None, 1:]
        microbatches = pack(
            list(pieces[:, :1]), tokens, np.ones(tokens.shape, bool), self.reader.decoder.mesh, self.limit
        )
        slopes: dict[str, Any] = {"logp": np.full(tokens.shape, -self.settings.weight / tokens.size, np.float32)}
        grads, view = Net(self.reader, Trained(params), base, microbatches).pull(slopes, slopes)
        return grads.params, float((slopes["logp"] * np.asarray(view["logp"])).sum())


class Networks:
    """The policy, a critic and the reference. `limit` is a microbatch's tokens, and `flops` counts arithmetic."""

    def __init__(
        self, decoder: Network, method: Method, updates: Updates, limit: int, critic: CriticLearner | None
    ) -> None:
        self.method, self.updates, self.limit, self.critic = method, updates, limit, critic
        own = bool(critic and critic.reader)
        probe = critic.probe if critic and not own else None
        self.named = method.needs.arrays
        names = ["logp"] * (not decoder.classifies) + [name for name in POLICY_OUTPUTS[1:] if name in self.named]
        names += ["balance"] * bool(updates.balance) + ["values"] * bool(probe or (decoder.classifies and not own))
        self.reader = Reader(decoder, tuple(names), updates.temperature, probe, truncation=updates.truncation)
        self.outputs = list(dict.fromkeys(["logp", *names, *["values"] * own]))
        self.by_group = method.needs.scope is Scope.GROUP
        self.pack, self.flops = Packer(decoder, updates, self.limit, self.by_group), 0.0

    def reference_logp(self, reference: Model, batch: Batch, whole: bool) -> np.ndarray:
        spans = [slice(None)] if whole else self.updates.spans(len(batch.examples))
        wanted = batch.mask & batch.keep[..., None]
        return self._of_reference(reference, [self.pack(batch, wanted, span) for span in spans])

    def _of_reference(self, reference: Model, minibatches: list[Minibatch]) -> np.ndarray:
        self.flops += sum(model_flops(reference.decoder, minibatch.packed) for minibatch in minibatches)
        logp = functools.partial(self._logp, reference.decoder, reference.params, reference.base)
        return np.concatenate([logp(minibatch.packed) for minibatch in minibatches])

    def logp_net(self, decoder: Network, params: Params, base: Params | None, packed: Packed) -> Net:
        """Return a model at work on rows, for its log-probs alone and through experts of its own choice."""
        params, base = transfers.to_device((params, base))
        reader = Reader(decoder, ("logp",), self.updates.temperature, truncation=self.updates.truncation)
        return Net(reader, Trained(params), base, packed.unrouted())

    def _logp(self, decoder: Network, params: Params, base: Params | None, packed: Packed) -> np.ndarray:
        return self.logp_net(decoder, params, base, packed).forward({"logp": np.zeros(packed.shape)})["logp"]

    def mismatched(self, state: State, frozen: Frozen, batch: Batch, span: slice) -> Arrays:
        """Each prompt of a minibatch with the responses of the one before it, as far as the context allows."""
        if "mismatched" not in self.named or (reference := frozen.reference) is None:
            return {}
        prompts = [example.ids for example in batch.examples[span]]
        tokens, wanted = (np.roll(x[span], 1, 0) for x in (batch.tokens, batch.mask & batch.keep[..., None]))
        room = self.reader.decoder.architecture.context - np.array(list(map(len, prompts)))
        positions = None if batch.positions is None else np.roll(batch.positions[span], 1, 0)
        wanted &= (np.arange(tokens.shape[-1]) if positions is None else positions) < room[:, None, None]
        mesh = self.reader.decoder.mesh
        rows = lay_out(prompts, tokens, wanted, mesh, self.pack.shapes, positions=positions).placed(mesh)
        self.flops += model_flops(self.reader.decoder, rows) + model_flops(reference.decoder, rows)
        ours = self._logp(self.reader.decoder, state.params, frozen.base, rows)
        theirs = self._logp(reference.decoder, reference.params, reference.base, rows)
        return {"mismatched": np.where(wanted.any(-1), (ours - theirs).sum(-1), np.float32("nan"))}

    def with_reference(
        self, frozen: Frozen, batch: Batch, minibatches: list[Minibatch], arrays: Arrays
    ) -> tuple[Arrays, Arrays]:
        """A stand-in for each output; and `arrays` with `ref_logp`, if that is read."""
        stand_ins = {"logp": batch.sampler_logp, "entropy": batch.sampler_entropy}
        view: Arrays = {name: stand_ins.get(name, np.zeros_like(batch.sampler_logp)) for name in self.outputs}
        if (ref := frozen.reference) is None or "ref_logp" not in self.named or "ref_logp" in arrays:
            return view, dict(arrays)
        return view, arrays | {"ref_logp": self._of_reference(ref, minibatches)}

    def comparing(self, reference: Network) -> Reader:
        """The policy's reader, for a method that reads `divergence`."""
        settings = self.method.divergence or Divergence()
        return dataclasses.replace(self.reader, other=Other(reference, settings.mix, settings.temperature))

    def nets(self, state: State, frozen: Frozen, minibatch: Minibatch) -> list[Net]:
        """The policy and, if the critic has its own network, that."""
        critic = state.auxiliary["critic"]["params"] if self.critic else {}
        probe = critic["probe"] if self.reader.probe else None
        nets = [Net(self.reader, Trained(state.params, probe), frozen.base, minibatch.packed)]
        if "divergence" in self.named and frozen.reference:
            nets = [nets[0]._replace(reader=self.comparing(frozen.reference.decoder), other=frozen.reference.weights)]
        if self.critic and self.critic.reader:
            trained = Trained(critic["network"], critic["probe"])
            nets.append(Net(self.critic.reader, trained, frozen.critic_base, minibatch.packed.unrouted()))
        return nets

    def count(self, reader: Reader, minibatch: Minibatch, backward: bool = False) -> None:
        """Add a pass to `flops`."""
        logits = reader.own_head or not set(reader.names) <= {"values", "balance"}
        self.flops += model_flops(reader.decoder, minibatch.packed, logits=logits, backward=backward)
        self.flops += model_flops(reader.other.decoder, minibatch.packed) if reader.other else 0
