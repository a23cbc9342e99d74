"""The update: from a scored batch to new weights."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from jaxrl_llm.errors import TrainingError
from jaxrl_llm.kernels import Origin
from jaxrl_llm.methods import scoring
from jaxrl_llm.methods.derived import credit
from jaxrl_llm.methods.loss import next_state
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.bin_packing import RowShapes
from jaxrl_llm.models.costs import beside_trained, microbatch_tokens
from jaxrl_llm.models.lora import change_size
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.passes import Net, add, programs
from jaxrl_llm.models.token_outputs import Outputs
from jaxrl_llm.parts import Scope
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.runs.state import Frozen, HostState, State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Program, abstract
from jaxrl_llm.training.auxiliary_models import CriticLearner, Mix, Networks
from jaxrl_llm.training.gradient import Gradient, Neighbourhood, curvature_program, kernel_outputs
from jaxrl_llm.training.minibatches import Arrays, Minibatch, Updates, check_groups, concatenated, forward, share_of
from jaxrl_llm.training.optimizer import Optimizer, Optimizers, Trainee

MOST_SKIPPED_IN_A_ROW = 3
_global_norm = jax.jit(optax.tree.norm)


class Learner:
    """`critic` is the network of a critic that has its own."""

    def __init__(
        self, decoder: Network, method: Method, optimizers: Optimizers, updates: Updates, critic: Network | None = None
    ) -> None:
        self.decoder, self.method, self.updates = decoder, method, updates
        critic = critic and beside_trained(critic, decoder)
        decoder = beside_trained(decoder, critic, extra_gradients(method), updates.reserved)
        fitting = min(microbatch_tokens(decoder) // (2 if method.step else 1), microbatch_tokens(critic or decoder))
        self.limit = updates.microbatch_tokens or max(fitting, 1)  # curvature gives each activation a tangent
        own = Optimizer(optax.identity()) if method.step else optimizers.policy
        self.policy = Trainee(own, decoder.abstract_params(), decoder.mesh)
        self.critic: CriticLearner | None = None
        if method.critic and optimizers.critic:
            self.critic = CriticLearner(method.critic, decoder, critic, optimizers.critic, updates.temperature)
        self.networks = Networks(decoder, method, updates, self.limit, self.critic)
        self.mix: Mix | None = None
        self.before_first_update: Callable[[list[Program]], None] | None = None
        self.tokens = 0  # that the last step trained on
        self.advantages: np.ndarray | None = None  # [P, G] that it used, if the method has any
        self.gradient = Gradient(method, decoder.mesh, updates.balance, off_policy=updates.count > 1)
        self.ahead = method.needs.before_updates(updates.count)
        self._sparsity = jax.jit(jax.value_and_grad(lambda p: method.sparsity * change_size(p, decoder.lora)))
        self._shape = jax.jit(functools.partial(scoring.shape, method))
        self._credit = jax.jit(functools.partial(credit, method))
        self._renew = jax.jit(functools.partial(next_state, method))

    @property
    def flops(self) -> float:
        """The arithmetic of every pass since it was last set."""
        return self.networks.flops

    @flops.setter
    def flops(self, count: float) -> None:
        self.networks.flops = count

    def step(self, state: State, frozen: Frozen, batch: Batch, key: Array) -> dict[str, float]:
        """Update `state` in place, `passes` times `minibatches` times. Metrics are means over those updates."""
        method, host = self.method, state.host
        check_groups(method, batch)
        arrays: Arrays = batch.arrays() | {"key": key, "state": host.state()}
        if method.shaping or host.kernels:
            arrays |= jax.device_get(self._shape(arrays))
        spans, wanted = self.updates.spans(len(batch.examples)), batch.mask & batch.keep[..., None]
        if not method.needs.advantage_outputs:
            arrays |= self._credited(arrays, spans)
            if method.needs.skips_zero_advantage and not self.updates.balance:
                wanted &= (arrays["advantage"] != 0).any(-1, keepdims=True)
        minibatches = [self.networks.pack(batch, wanted, span) for span in spans]

        view, arrays = self._look_ahead(state, frozen, batch, minibatches, arrays)

        records, sampled = [], wanted & (batch.origin == Origin.SAMPLED)
        for number, minibatch in enumerate(self.updates.passes * minibatches):
            share = share_of(arrays, minibatch.span) | {"key": jax.random.fold_in(key, number)}
            update = host.step * self.updates.count + number
            share |= self.networks.mismatched(state, frozen, batch, minibatch.span)
            if self.before_first_update:
                self.before_first_update(self.programs(state, frozen, share_of(view, minibatch.span), share))
                self.before_first_update = None
            found, metrics = self._update(state, frozen, minibatch, share_of(view, minibatch.span), share, update)
            records.append(metrics)
            if number == 0:
                first, span = jax.device_get(found), minibatch.span
                gaps = np.abs(first["logp"] - batch.sampler_logp[span])[sampled[span]]
        if method.advantage:  # if the loss made them, there was one update, and `share` is the whole batch
            used = arrays if "advantage" in arrays else self._credit(share | kernel_outputs(first))
            self.advantages = _by_response(used["advantage"], arrays)
        if host.kernels:
            host.keep(self._renew(arrays | kernel_outputs(view if self.updates.count > 1 else first)))
        _stop_if_stuck(host, [record["grad_norm"] + record.get("critic/grad_norm", 0) for record in records])
        names = dict.fromkeys(name for record in records for name in record)
        means = {name: float(np.mean([record[name] for record in records if name in record])) for name in names}
        if self._learning(host) and method.needs.rollout.samples:
            means["sampler_gap"] = float(gaps.mean()) if gaps.size else 0.0
        tokens, room = sum(m.packed.tokens for m in minibatches), sum(m.packed.room for m in minibatches)
        self.tokens = tokens * self.updates.passes
        return means | {"skipped_updates": host.skipped, "padding": 1 - tokens / room if room else 0.0}

    def programs(self, state: State, frozen: Frozen, view: Outputs, arrays: Arrays) -> list[Program]:
        """Return the programs of a step, for every length of row. All the arguments may be abstract."""
        networks = self.networks
        minibatch = networks.pack.abstract(view["logp"].shape)
        nets = networks.nets(state, frozen, minibatch)
        found = self.gradient.programs(nets, view, arrays, self._may_be_coupled(nets, arrays))
        forwards = [("forward", net) for net in nets if self.ahead & set(net.reader.names)]
        if frozen.reference and networks.named & {"ref_logp", "mismatched"}:
            weights = (frozen.reference.decoder, frozen.reference.params, frozen.reference.base)
            forwards.append(("reference", networks.logp_net(*weights, minibatch.packed)))
        if "mismatched" in networks.named:
            weights = (networks.reader.decoder, state.params, frozen.base)
            forwards.append(("forward", networks.logp_net(*weights, minibatch.packed)))
        for name, net in forwards:  # They run first.
            found[:0] = [Program(name, programs(net.reader).forward, net.arguments(each)) for each in net.packed]
        if self.method.step:
            for microbatch in minibatch.packed:
                labels = microbatch.rows.labels
                shares = jax.ShapeDtypeStruct(labels.shape, np.float32, sharding=labels.sharding)
                arguments = (state.params, frozen.base, microbatch, shares, state.params)
                found.append(Program("curvature", curvature_program(nets[0].reader), arguments))
        else:
            scalar = abstract(np.float32(0), self.gradient.whole)
            applied = (state.params, state.optimizer, state.params, scalar, scalar)
            found.append(Program("optimizer", self.policy.apply, applied))
        return [*found, Program("norm", _global_norm, (state.params,))]

    def _may_be_coupled(self, nets: list[Net], arrays: Arrays) -> bool:
        """Return whether any update may need two passes, by the bounds on what a minibatch holds."""
        lengths = self.updates.lengths
        row = self.networks.pack.shapes.assured
        if lengths and lengths.minibatch <= row and len(nets) == 1:
            return False
        return self._is_coupled(arrays, whole_groups=lengths is not None and lengths.group <= row)

    def _is_coupled(self, arrays: Arrays, whole_groups: bool) -> bool:
        """Return whether the gradient in one microbatch may depend on the outputs of another."""
        apart = self.method.needs.scope is Scope.RESPONSE or (self.networks.by_group and whole_groups)
        return not apart or (self.method.advantage is not None and "advantage" not in arrays)

    def for_evaluation(self, longest: int) -> "Learner":
        """Return a copy whose rows all have one length, which holds a sequence of `longest` tokens."""
        twin = copy.copy(self)
        twin.networks = copy.copy(self.networks)
        twin.networks.pack = copy.copy(self.networks.pack)
        length = self.networks.pack.shapes.holding(longest, self.decoder.mesh).lengths[-1]
        twin.networks.pack.shapes = RowShapes((length,), length)
        return twin

    def read(self, state: State, frozen: Frozen, batch: Batch, key: Array) -> tuple[Outputs, Arrays]:
        """The models' outputs on a batch and the loss's other arrays, on the devices, with no update."""
        whole = self.networks.pack(batch, batch.mask & batch.keep[..., None], slice(None))
        view, arrays = self.networks.with_reference(frozen, batch, [whole], batch.arrays() | {"key": key})
        arrays |= {"state": state.host.state()} | self.networks.mismatched(state, frozen, batch, whole.span)
        for net in self.networks.nets(state, frozen, whole):
            view = net.forward(view)
        return hosts.place((view, arrays), self.gradient.whole)

    def reference_logp(self, reference: Model, batch: Batch, whole: bool = True) -> np.ndarray:
        """In the rows that an update would give the `whole` batch, or else each of its minibatches."""
        return self.networks.reference_logp(reference, batch, whole)

    def _look_ahead(
        self, state: State, frozen: Frozen, batch: Batch, minibatches: list[Minibatch], arrays: Arrays
    ) -> tuple[Arrays, Arrays]:
        """The outputs, computed where they are needed before the updates; and `arrays` with what depends on them."""
        spans = [minibatch.span for minibatch in minibatches]
        view, arrays = self.networks.with_reference(frozen, batch, minibatches, arrays)
        for nets_of_one in zip(*(self.networks.nets(state, frozen, each) for each in minibatches), strict=True):
            if self.ahead & set(nets_of_one[0].reader.names):
                found = forward(nets_of_one, spans, view)
                view |= found
                for minibatch in minibatches:
                    self.networks.count(nets_of_one[0].reader, minibatch)
                arrays |= {f"old_{name}": found[name] for name in ("logp", "values") if name in found}
        if self.ahead and "advantage" not in arrays:
            arrays |= self._credited(arrays | kernel_outputs(view), spans)
        return view, arrays

    def _learning(self, host: HostState) -> bool:
        """Whether the policy is, or only the critic."""
        return not self.critic or host.step >= self.critic.warmup

    def _credited(self, arrays: Arrays, spans: list[slice]) -> Arrays:
        apart = spans if self.method.needs.advantage_per_minibatch else [slice(None)]
        return concatenated([self._credit(share_of(arrays, span)) for span in apart])

    def _update(
        self, state: State, frozen: Frozen, minibatch: Minibatch, view: Outputs, arrays: Arrays, number: int
    ) -> tuple[Outputs, dict[str, Any]]:
        host, nets = state.host, self.networks.nets(state, frozen, minibatch)
        learning = self._learning(host)
        coupled = self._is_coupled(arrays, self.networks.by_group and minibatch.packed.has_whole_groups())
        nets, schedule = nets if learning or coupled else nets[-1:], self.policy.optimizer.learning_rate
        rate = {"learning_rate": schedule(host.updates)} if schedule else {}  # before the devices have a queue
        grads, view, metrics = self.gradient(nets, view, arrays, coupled)
        for net in nets:
            self.networks.count(net.reader, minibatch, backward=True)
        own = grads[0].params
        if learning and self.mix:
            more, metrics["loss/pretraining"] = self.mix(state.params, frozen.base, number, arrays["keep"].size)
            own, metrics["loss"] = add(own, more), metrics["loss"] + metrics["loss/pretraining"]
        if learning and self.method.sparsity:
            metrics["loss/sparsity"], more = self._sparsity(state.params)
            own, metrics["loss"] = add(own, more), metrics["loss"] + metrics["loss/sparsity"]
        metrics["grad_norm"] = _global_norm(own) if learning else 0.0
        if self.critic:
            critics = {"probe": grads[-1].probe} | ({"network": grads[-1].params} if self.critic.reader else {})
            metrics["critic/grad_norm"] = _global_norm(critics)
        logged = jax.device_get(metrics | rate)  # the one round trip, since the host decides whether to apply it
        if not np.isfinite([logged["grad_norm"], logged.get("critic/grad_norm", 0.0)]).all():
            host.skipped += 1
            message = "Step %d: skipped an update whose gradient is not finite."
            logging.getLogger(__name__).warning(message, host.step + 1)
            return view, logged

        if learning and self.method.step:
            state.params, more = self.method.step(Neighbourhood(nets[0], own, view, arrays, self.gradient))
            logged |= jax.device_get(more)
        elif learning:
            applied = self.policy.apply(state.params, state.optimizer, own, metrics["grad_norm"], metrics["loss"])
            state.params, state.optimizer = jax.block_until_ready(applied)
        host.updates += learning
        if self.critic:
            critic, norm = state.auxiliary["critic"], metrics["critic/grad_norm"]
            applied = self.critic.trainee.apply(critic["params"], critic["optimizer"], critics, norm, metrics["loss"])
            critic["params"], critic["optimizer"] = jax.block_until_ready(applied)
        return view, logged


def extra_gradients(method: Method) -> int:
    """How many more arrays of the policy's size an update holds: the mix's gradient, and a solver's vectors."""
    return bool(method.pretraining) + 6 * bool(method.step)


def _by_response(advantage: Array, arrays: Arrays) -> np.ndarray:
    """The mean over each response's trained tokens. NaN if it has none, or no reward."""
    trained = arrays["mask"] & (arrays["keep"] & ~np.isnan(arrays["rewards"]))[..., None]
    total = np.where(trained, np.asarray(advantage, np.float64).reshape(*trained.shape[:2], -1), 0).sum(-1)
    return np.where(trained.any(-1), total / trained.sum(-1).clip(1), np.nan).astype(np.float32)


def _stop_if_stuck(host: HostState, norms: list[float]) -> None:
    """Count the steps in a row that applied nothing. A gradient of 0 may not have been computed, so it is neutral."""
    if any(0 < norm < np.inf for norm in norms):
        host.skipped_in_a_row = 0
    elif not np.isfinite(norms).all():
        host.skipped_in_a_row += 1
    if host.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
        raise TrainingError(
            f"The gradient was not finite in {host.skipped_in_a_row} steps in a row, up to step {host.step + 1}; none "
            "was applied. Lower optimizer.learning_rate, scale the rewards down, or check the method's own kernels."
        )
