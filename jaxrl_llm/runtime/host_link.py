"""The link between the hosts that train and the hosts that sample.

Each side is a group of hosts that runs programs of its own. The sides meet only here, where one side sends a message
and the other receives it, and in the transfers of weights that such a message announces.
"""

import atexit
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl_llm.errors import ConfigError, TrainingError, summary
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.signals import StopSignals

Message = dict[str, Any]  # Its values must be JSON-serialisable.

_SMALLEST_PIECE = 2**10
_LARGEST_PIECE = 2**22  # A message of more bytes than this travels in several pieces.
_TRANSPORTS = 4  # The number of sockets over which a process sends weights, which is JAX's default too.


class LinkBroken(TrainingError):
    """A process of the run can no longer be reached."""


class LinkedSignals(StopSignals):
    """Stop signals that also count a signal which the other side has received.

    That signal is kept apart until the hosts agree. Otherwise this process's own first signal would count as a second.
    """

    elsewhere: int | None = None
    is_agreed = False  # Whether every host of this side has agreed to stop.

    def agree(self) -> bool:
        """Return whether any host on either side is known to have received a signal."""
        self.received = self.received or self.elsewhere
        self.is_agreed = super().agree()
        return self.is_agreed

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Defer signals within the block, but do not exit at its end. The other side decides how the run ends."""
        self.__enter__()
        try:
            yield
        finally:
            for number, handler in self.previous.items():
                signal.signal(number, handler)


class Link:
    """One process's end of the link. Every process of one side calls `send` when those of the other call `receive`.

    Attributes:
        signals: This process's stop signals, which hear of every other process's with each message.
        is_broken: Whether an exchange has failed, after which the two sides cannot meet again.
    """

    def __init__(self) -> None:
        self.signals = LinkedSignals()
        self.is_broken = False

    def send(self, message: Message) -> None:
        """Send a message to the other side. It is the message of this side's first process that counts."""
        self._exchange(json.dumps(message).encode() if hosts.is_first() else b"")

    def receive(self) -> Message:
        """Wait for the other side's next message, and return it."""
        return json.loads(self._exchange(b""))

    def meet(self) -> None:
        """Wait until every process of both sides has come here."""
        self._exchange(b"")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark work that both sides do together. If it fails, they are out of step, and the link is broken."""
        if self.is_broken:
            raise LinkBroken(_lost("an earlier exchange failed"))
        try:
            yield
        except BaseException as error:
            self.is_broken = True
            # JAX raises a failed collective as a ValueError if it was found while a program was launched.
            if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
                raise LinkBroken(_lost(summary(error))) from error
            raise

    def _exchange(self, content: bytes) -> bytes:
        """Return, on every process, the `content` that one process gave."""
        with self.in_use():
            headers = multihost_utils.process_allgather(np.array([len(content), self.signals.received or 0], np.uint32))
            size, received = map(int, headers.max(0))
            self.signals.elsewhere = received or self.signals.elsewhere

            # Each size of piece needs its own compilation, so the size is rounded up to a power of 4.
            piece = min(max(4 ** -(-size.bit_length() // 2), _SMALLEST_PIECE), _LARGEST_PIECE)
            pieces = []
            for start in range(0, size, piece):
                packet = np.frombuffer(content[start : start + piece].ljust(piece), np.uint8)
                pieces.append(np.asarray(multihost_utils.broadcast_one_to_all(packet, bool(content)), np.uint8))
        return b"".join(part.tobytes() for part in pieces)[:size]


def _lost(reason: str) -> str:
    return (
        f"Process {jax.process_index()} has lost contact with another process of the run ({reason[:200]}). See that "
        "process's output for the cause, then run the same command on every host to resume."
    )


def exit_without_the_others(status: int) -> None:
    """Make this process skip JAX's shutdown when it exits, in which it would wait for every other process.

    That wait lasts for `distributed.timeout` if another process has died, or is itself waiting for this one.
    """

    def exit_now() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(status)

    atexit.register(exit_now)  # Handlers run newest first, so this one runs before JAX's.


def listen_for_transfers(coordinator: str | None) -> None:
    """Give JAX's transfer server its addresses, unless the user has. Call this before JAX first uses a device.

    A backend with no transfers of its own between hosts, such as the CPU's, sends arrays through that server. It
    listens only on the interface that leads to the coordinator, or else on the address of this host's name.
    """
    if jax.config.values["jax_cross_host_transfer_socket_address"]:
        return
    host = coordinator.rpartition(":")[0].strip("[]") if coordinator else socket.gethostname()
    try:
        family, _, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(destination)  # This sends nothing. It only chooses the interface.
            address = route.getsockname()[0]
        # JAX needs a real port, and binds it only at the first transfer. It shares ports silently, so if another
        # process chose the same one meanwhile, transfers would hang. This socket keeps the port until the exit.
        reservation = socket.socket(family)
        atexit.register(reservation.close)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reservation.bind((address, 0))
        port = reservation.getsockname()[1]
    except OSError as error:
        raise ConfigError(
            f"rollout.devices needs an address at which other hosts can reach this one, but {host!r} gives none "
            f"({summary(error)}). Set distributed.coordinator, processes and process."
        ) from error
    address = f"[{address}]" if family == socket.AF_INET6 else address
    jax.config.update("jax_cross_host_transfer_socket_address", f"{address}:{port}")
    jax.config.update("jax_cross_host_transport_addresses", ",".join([f"{address}:0"] * _TRANSPORTS))
