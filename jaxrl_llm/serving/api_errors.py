"""The errors that a client gets, in the shape of OpenAI's API."""

from typing import Any

type Json = dict[str, Any]

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """An error response. `param` names the request's parameter that is at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> Json:
        """Return the JSON of the response."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, advice: str = "Leave it out.") -> ApiError:
    """Return the error for a parameter that would change the result, and that this server does not implement."""
    return ApiError(f"This server does not support {param} as given. {advice}", param, code="unsupported_parameter")


def too_long(message: str) -> ApiError:
    """Return the error by which harnesses know that they must shorten their history."""
    return ApiError(message, code="context_length_exceeded")
