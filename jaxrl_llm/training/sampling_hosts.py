"""Collecting batches on hosts that do not train, when `rollout.devices` takes whole hosts.

The training hosts run the loop as if they were the whole run, with `RemoteCollector` in the place of `Collector`. The
sampling hosts run `serve_batches`, which does what each of that collector's messages asks:

    start     Take the run's state, and LoRA's base.
    weights   Take a new copy of the policy.
    collect   Collect a step's batch. The reply holds the batch and the state that collecting changed, or an error.
    return    Send the copy of the policy back, for the checkpoint of a step that failed.
    stop      End as the training hosts did: with the run, an error or a signal.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

import jax

from jaxrl_llm import errors
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.transfers import send_weights
from jaxrl_llm.runs import folder, oom
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runs.state import COLLECTION_FIELDS, Frozen, HostState
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Compiler
from jaxrl_llm.runtime.host_link import Link, Message, exit_without_the_others
from jaxrl_llm.runtime.waiting import abandon_waits_when
from jaxrl_llm.training.actors import ActorFactory
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.precompile import start_training_sampler
from jaxrl_llm.training.reference import abstract_snapshot
from jaxrl_llm.training.step import Collected, Collector

_FROM_SAMPLING = "On the sampling hosts: "
_FROM_TRAINING = "On the training hosts: "


class _End:
    """What the two ends of the link have in common."""

    def __init__(self, job: Job) -> None:
        assert job.rollouts.apart is not None
        self.job = job
        self.link = Link()
        self.learner_network = job.task.model.decoder
        self.sampler_network = self.learner_network.on(job.rollouts.apart)

    def _transfer(self, weights: Params, source: Network, destination: Network) -> Params:
        """Return the weights on the other side's devices. The side that lacks them gives, or gets, abstract arrays."""
        with self.link.in_use(), oom.loading():
            return send_weights(weights, source, destination.mesh, self.link.meet)


class RemoteCollector(_End):
    """The training hosts' end: a `Collector` whose work is done by the sampling hosts."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.host = HostState()
        self._awaits_reply = False

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Make the training hosts the whole run within the block. If it fails, end the sampling hosts alike."""
        with hosts.only(self.learner_network.mesh):
            try:
                yield
            except BaseException as error:
                if self.link.is_broken or self._awaits_reply or not self._is_shared(error):
                    exit_without_the_others(_status(error))
                elif isinstance(error, Exception):
                    self._stop(error=_described(error, _FROM_TRAINING))
                else:
                    self._stop(status=_status(error))
                raise

    def start(self, host: HostState, base: Params | None, microbatch_tokens: int) -> None:
        """Give the sampling hosts the state from which the run goes on. Collecting changes `host` in place."""
        self.host = host
        state = dataclasses.asdict(dataclasses.replace(host, queue=[]))
        self.link.send({"do": "start", "state": state, "microbatch_tokens": microbatch_tokens})
        if base is not None:
            self._transfer(base, self.learner_network, self.sampler_network)

    def copy_of(self, policy: Model) -> Model:
        """Send the policy to the sampling hosts, and return an abstract model that stands for their copy."""
        self.link.send({"do": "weights"})
        params = self._transfer(policy.params, self.learner_network, self.sampler_network)
        return policy.replace(params=params, base=None, decoder=self.sampler_network)

    def weights_of(self, copy: Model) -> Params:
        """Return the weights of the newest copy, on the training devices."""
        self.link.send({"do": "return"})
        return self._transfer(copy.params, self.sampler_network, self.learner_network)

    def collect(self, policy: Model, step: int, update: hosts.BackgroundTask | None = None) -> Collected:
        """Return the batch of `step`, sampled from the newest copy, which is `policy`. `update` runs meanwhile."""
        host = self.host
        self.link.send({"do": "collect", "step": step, "finished": host.step, "kernels": host.kernels})
        self._awaits_reply = True
        if update:  # The reply passes through the devices, so the update must have left them.
            failure = update.start().exception()
            if failure and not hosts.fails_everywhere(failure):
                raise failure
        reply = self.link.receive()
        self._awaits_reply = False
        if "error" in reply:
            raise _raised(reply["error"])
        vars(host).update(reply["state"])
        return Collected.from_json(reply["collected"], self.job.examples)

    def finish(self, run: Run) -> None:
        """End the sampling hosts, which return the same run."""
        self.copy_of(run.model)
        self.link.send({"do": "stop", "step": run.step, "metrics": json.dumps(run.metrics, default=folder.plain)})

    def close(self) -> None:
        """Do nothing, since the sampling hosts end their own rollouts."""

    def _is_shared(self, error: BaseException) -> bool:
        """Return whether every training host is leaving the loop with this error."""
        return hosts.fails_everywhere(error) if isinstance(error, Exception) else self.link.signals.is_agreed

    def _stop(self, **ending: object) -> None:
        try:
            self.link.send({"do": "stop"} | ending)
        except errors.Error:  # The error to report is the one that ended the run.
            exit_without_the_others(1)


class _Server(_End):
    """The sampling hosts' end."""

    def __init__(self, job: Job, compiler: Compiler) -> None:
        super().__init__(job)
        # This imports grain, which replaces Python's `__import__` meanwhile. No other thread may be tracing then.
        self.order = job.order()
        self.programs = start_training_sampler(job, compiler)
        self.policy = Model({}, self.sampler_network, job.task.model.files)
        self.failure: Exception | None = None  # The last error in collecting, which is kept for its traceback.

    def serve(self) -> Message:
        """Do what the training hosts ask, and return the message with which they stop."""
        request = self.link.receive()
        if request["do"] == "stop":
            return request
        with contextlib.closing(self._start(request)) as collector:
            while (request := self.link.receive())["do"] != "stop":
                if request["do"] == "weights":
                    self.policy = self.policy.replace(params={})  # The old copy is freed before the new one arrives.
                    self.policy = self.policy.replace(params=self._receive(abstract_snapshot(self.learner_network)))
                elif request["do"] == "return":
                    self._transfer(self.policy.params, self.sampler_network, self.learner_network)
                else:
                    self.link.send(self._collect(collector, request))
        return request

    def _start(self, request: Message) -> Collector:
        if self.learner_network.lora:
            self.policy = self.policy.replace(base=self._receive(self.learner_network.abstract_base()))
        host = HostState(**request["state"])
        actors = ActorFactory(self.job, host, Frozen(), request["microbatch_tokens"])
        return Collector(self.job, self.order, actors, [], self.link.signals)

    def _receive(self, abstract: Params) -> Params:
        return self._transfer(abstract, self.learner_network, self.sampler_network)

    def _collect(self, collector: Collector, request: Message) -> Message:
        """Return the reply to a request for a batch."""
        host = collector.host
        host.step = request["finished"]
        host.kernels = request["kernels"]
        try:
            with oom.generation(self.job.task.sampling, self.job.task.settings.batch_size):
                for program in self.programs:
                    program.result()
            collected = collector.collect(self.policy, request["step"])
        except Exception as error:
            if not hosts.fails_everywhere(error):
                raise
            self.failure = error
            return {"error": _described(error, _FROM_SAMPLING)}
        return {"collected": collected.to_json(), "state": {name: getattr(host, name) for name in COLLECTION_FIELDS}}


def serve_batches(job: Job, saves: bool) -> Run:
    """Collect batches for the training hosts until they stop, and return the run with the weights that sampled last.

    If the run `saves` checkpoints, a stop signal is passed on to the training hosts, which save and then stop the run.
    """
    task = job.task
    try:
        with contextlib.ExitStack() as stack:
            server = _Server(job, stack.enter_context(Compiler()))
            stack.enter_context(hosts.only(server.sampler_network.mesh))
            signals = server.link.signals
            if saves:
                stack.enter_context(signals.deferred())
                stack.enter_context(abandon_waits_when(lambda: signals.received is not None))
            ending = server.serve()
    except BaseException as error:
        exit_without_the_others(_status(error))
        raise
    if "error" in ending:
        raise _raised(ending["error"]) from server.failure
    if "status" in ending:
        raise KeyboardInterrupt if ending["status"] == _status(KeyboardInterrupt()) else SystemExit(ending["status"])
    model = server.policy.replace(files=server.policy.files.with_stops(task.inference.stop))
    return Run(model, json.loads(ending["metrics"]), ending["step"], task.chat, task.inference, task.episodes)


def is_sampling_host(job: Job) -> bool:
    """Return whether this process holds none of the devices that train."""
    return jax.process_index() not in hosts.processes_of(job.task.model.decoder.mesh)


def _described(error: Exception, origin: str) -> list[str]:
    """Return the type and the text with which the other side raises an error that began at `origin`, or was sent on."""
    text = str(error) if isinstance(error, errors.Error) else errors.summary(error)
    return [type(error).__name__, text if text.startswith(_FROM_SAMPLING) else origin + text]


def _raised(description: list[str]) -> errors.Error:
    type_name, text = description
    return hosts.error_type(type_name)(text)


def _status(error: BaseException) -> int:
    """Return the exit status of a process that `error` ends."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return 130 if isinstance(error, KeyboardInterrupt) else 1
