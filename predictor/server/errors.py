"""A request's failure, in the shape that both OpenAI's and llama.cpp's clients read."""

from typing import Any

TOO_LONG = "exceed_context_size_error"
_OTHER_TYPE = "invalid_request_error"
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
ERROR_TYPES = (_OTHER_TYPE, TOO_LONG, *_TYPES.values())
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, kind: str | None = None) -> None:
        message = " ".join(message.splitlines())  # it may quote the client, or a template
        super().__init__(message)
        self.status = status
        self.headers = HEADERS.get(status)
        kind = kind or _TYPES.get(status, _OTHER_TYPE)
        self.body: dict[str, Any] = {
            "error": {"code": status, "message": message, "type": kind, "param": field}
        }


def client_left() -> ApiError:
    return ApiError(499, "the client left")  # nginx's status for it; nobody is there to read it


def bad_field(field: str, complaint: str, kind: str | None = None) -> ApiError:
    """`complaint` goes on from the field's name."""
    return ApiError(400, f"{field} {complaint}", field, kind)
