"""The ASGI application: it finds a request's session, reads its body, and sends its response, stream or error."""

import asyncio
import dataclasses
import json
import logging
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from jaxrl_llm.errors import summary
from jaxrl_llm.sampler.requests import OverLimit, Overloaded, UnusableImage
from jaxrl_llm.serving.api_errors import ApiError, Json, too_long
from jaxrl_llm.serving.chat_completions import create_chat_completion
from jaxrl_llm.serving.parameters import Emit, json_object
from jaxrl_llm.serving.responses_api import create_response
from jaxrl_llm.serving.sessions import Session
from jaxrl_llm.serving.text_completions import create_text_completion

type Handler = Callable[[Session, Json, Emit], Awaitable[Json | None]]

MAX_BODY_BYTES = 16 << 20
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclasses.dataclass
class OpenSession:
    """A session that has a key, and the tasks that are answering its requests."""

    session: Session
    tasks: set[asyncio.Task[Json | None]] = dataclasses.field(default_factory=set)

    def close(self) -> None:
        """End the requests in progress."""
        self.session.end()
        for task in self.tasks:
            task.cancel()


def application(find: Callable[[Request], OpenSession]) -> Starlette:
    """Return the application. `find` returns a request's session, or raises `ApiError`."""
    routes = [
        Route("/v1/chat/completions", _Endpoint(find, create_chat_completion), methods=["POST"]),
        Route("/v1/responses", _Endpoint(find, create_response), methods=["POST"]),
        Route("/v1/completions", _Endpoint(find, create_text_completion), methods=["POST"]),
        Route("/v1/models", _Endpoint(find, _list_models), methods=["GET"]),
        Route("/v1/models/{model:path}", _Endpoint(find, _retrieve_model), methods=["GET"]),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    app.router.redirect_slashes = False
    return app


class _Responder:
    """Sends the answer to one request, which is either one JSON object or a stream of server-sent events."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self._streaming = False

    async def emit(self, event: Json | str) -> None:
        """Send an event. The first one starts the response, so an error before it still has its own status."""
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        data = event if isinstance(event, str) else json.dumps(event)
        await self._send({"type": "http.response.body", "body": f"{name}data: {data}\n\n".encode(), "more_body": True})

    async def finish(self, body: Json | None, status: int = 200) -> None:
        """Send the response. In a stream, `body` is the last event, if there is one."""
        if not self._streaming:
            await _json_response(body, status)(self._request.scope, self._request.receive, self._send)
            return
        if body is not None:
            await self.emit(body)
        await self._send({"type": "http.response.body", "body": b""})


@dataclasses.dataclass
class _Endpoint:
    """The ASGI application of one route. Its handler is cancelled if the client leaves or the session is closed."""

    find: Callable[[Request], OpenSession]
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        responder = _Responder(request, send)
        status = 200
        try:
            body = await self._answer(request, responder.emit)
        except ClientDisconnect:
            return
        except Exception as error:
            body, status = _refusal(error)
        await responder.finish(body, status)

    async def _answer(self, request: Request, emit: Emit) -> Json | None:
        self.find(request)  # A stranger's body is never read.
        body = await _read_body(request) if request.method == "POST" else request.path_params
        opened = self.find(request)  # The session may have been closed while the body came.

        async def handle() -> Json | None:
            return await self.handler(opened.session, body, emit)

        answer = asyncio.create_task(handle())
        departure = asyncio.create_task(_wait_for_disconnect(request))
        opened.tasks.add(answer)
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            opened.tasks.discard(answer)
            departure.cancel()
            if not answer.done():
                answer.cancel()
                await asyncio.wait([answer])
        if answer.cancelled():
            self.find(request)  # This raises the error for a key that is closed, or a server that is stopping.
            raise ClientDisconnect
        return answer.result()


async def _read_body(request: Request) -> Json:
    """Return a request's JSON. A body over the limit is refused as soon as that is known."""
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > MAX_BODY_BYTES:
        message = f"The request's body is over {MAX_BODY_BYTES >> 20} MiB. Shorten it."
        raise ApiError(message, status=413, code="request_too_large")
    return json_object(bytes(body), "The request's body")


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _refusal(error: Exception) -> tuple[Json, int]:
    """Return the body and the status for any exception. One that is not the request's fault is logged."""
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, OverLimit):
        refusal = too_long(str(error))
    elif isinstance(error, UnusableImage):
        refusal = ApiError(str(error), code="invalid_image")
    elif isinstance(error, Overloaded):
        refusal = ApiError(str(error), status=429, code="rate_limit_exceeded")
    else:
        logging.getLogger(__name__).error("A request failed with %s", summary(error), exc_info=error)
        refusal = ApiError(f"The server failed with {summary(error)}", status=500)
    return refusal.body(), refusal.status


def _json_response(body: Json | None, status: int) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = (
        f"There is no route {request.method} {request.scope['path']}. This server has POST /v1/chat/completions, "
        "POST /v1/responses, POST /v1/completions and GET /v1/models."
    )
    return _json_response(ApiError(message, code="unknown_url").body(), error.status_code)


async def _list_models(session: Session, _: Json, __: Emit) -> Json:
    return {"object": "list", "data": [_model(name) for name in session.models]}


async def _retrieve_model(session: Session, path: Json, _: Emit) -> Json:
    session.check_model(path["model"])
    return _model(path["model"])


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "jaxrl-llm"}
