"""This module runs the HTTP server on the caller's event loop, and gives each session its key."""

import asyncio
import contextlib
import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import Request

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.serving.api_errors import ApiError
from jaxrl_llm.serving.endpoints import OpenSession, application
from jaxrl_llm.serving.sessions import Session

ANY_KEY = ""  # A session with this key answers every program on this machine that has no other session's key.

# Clients drop an idle connection long before this. If the server did so first, it could race with the next request.
_KEEP_ALIVE_SECONDS = 24 * 3600
_SHUTDOWN_SECONDS = 2  # A client that neither finishes its request nor reads its response is waited for this long.


class _Uvicorn(uvicorn.Server):
    """A uvicorn server that leaves the process's signal handlers alone."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class Server:
    """An OpenAI-compatible server for any number of sessions. Call every method on the thread of its event loop.

    Attributes:
        base_url: The URL that a client is given, which ends in /v1. It is set by `start`.
    """

    def __init__(self) -> None:
        self.base_url = ""
        self._sessions: dict[bytes, OpenSession] = {}
        self._running: tuple[_Uvicorn, asyncio.Task[None]] | None = None

    async def start(self, host: str = "127.0.0.1", port: int = 0, *, listener: socket.socket | None = None) -> None:
        """Start serving on the running loop. Port 0 is any free port. A `listener` from `listen` replaces both."""
        listener = listener or listen(host, port)
        address, port = listener.getsockname()[:2]
        self.base_url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
        config = uvicorn.Config(
            application(self._find),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = _Uvicorn(config)
        task = asyncio.create_task(server.serve([listener]))
        self._running = (server, task)
        while not server.started and not task.done():
            await asyncio.sleep(0)
        if task.done():
            task.result()

    def open(self, session: Session, key: str | None = None) -> str:
        """Serve a session to the clients that have `key`, and return the key. By default it is new and random."""
        key = new_key() if key is None else key
        if _digest(key) in self._sessions:
            raise ValueError("Another session has this key. Close that session first, or leave the key out.")
        self._sessions[_digest(key)] = OpenSession(session)
        return key

    def close(self, key: str) -> None:
        """Forget a key's session, and end its requests. When this returns, the session's `exchanges` are complete."""
        opened = self._sessions.pop(_digest(key), None)
        if opened:
            opened.close()

    async def stop(self) -> None:
        """Close every session, and stop listening."""
        while self._sessions:
            self._sessions.popitem()[1].close()
        if self._running:
            server, task = self._running
            self._running = None
            server.should_exit = True
            await task

    def _find(self, request: Request) -> OpenSession:
        """Return the session that a request's key opens."""
        if self._running is None:
            raise ApiError("The server is stopping.", status=503)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        if key and _digest(key) in self._sessions:
            return self._sessions[_digest(key)]
        if _digest(ANY_KEY) not in self._sessions:
            message = "The API key is missing, wrong or closed. Send the key as 'Authorization: Bearer KEY'."
            raise ApiError(message, status=401, code="invalid_api_key")
        if not _is_from_local_program(request):
            message = (
                "This server has no API key, so it answers only programs that call it as localhost, and no web page. "
                "Start it with a key to call it in any other way."
            )
            raise ApiError(message, status=403, code="key_required")
        return self._sessions[_digest(ANY_KEY)]


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise `ConfigError` if the address cannot be used."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        cause = reason.partition(" (while")[0].rstrip(".")
        raise ConfigError(f"Cannot listen on {host}, port {port}: {cause}. Choose another port or host.") from None
    # Connections inherit this. Without it, each response's body would wait for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str) -> bool:
    """Return whether a host's name or address can mean only this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def new_key() -> str:
    """Return a key that cannot be guessed."""
    return f"sk-{secrets.token_hex(24)}"


def _digest(key: str) -> bytes:
    """Return what a key is looked up by, so that the time of a look-up says nothing of any key."""
    return hashlib.sha256(key.encode()).digest()


def _is_from_local_program(request: Request) -> bool:
    """Return whether a request cannot be from a web page.

    A browser adds `Origin` to every POST. After DNS rebinding, a page's requests have its own name as their `Host`.
    """
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname or ""
    except ValueError:
        return False
    is_from_page = "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none"
    return is_loopback(host) and not is_from_page
