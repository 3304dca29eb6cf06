"""Replies that are ready at once."""

from collections.abc import Mapping

from starlette.responses import Response

from predictor.server.encoding import to_json
from predictor.server.errors import ApiError


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)
