"""Puts the routes' operations together as an OpenAPI document."""

import re
from collections.abc import Mapping
from importlib import metadata

from predictor.server.encoding import Json
from predictor.server.errors import HEADERS
from predictor.server.gate import OPEN_PATHS
from predictor.server.json_schema import STRING, described, either, exactly, named
from predictor.server.operations import REQUESTS, Operation
from predictor.server.reply_schemas import REPLIES
from predictor.server.request_schemas import unsupported

_ERRORS = {
    400: "The body is not a JSON object, a field is refused, or the prompt does not fit the context.",
    401: "The API key is missing or wrong.",
    403: "The Host or the Origin is neither local nor allowed.",
    404: "No model of this name is served.",
    408: "The body did not arrive within client_timeout.",
    413: "The body is over max_body_size.",
    429: "The queue is full, or too many large bodies are open.",
    500: "The request failed in the server, as when a plug-in fails.",
    503: "The model is loading, the engine has stopped, or the server is overloaded.",
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
_EVENTS = "With stream: the data of each event. An error ends the stream."


def document(operations: Mapping[str, Operation], has_keys: bool) -> Json:
    """`operations` are by path, as Starlette spells it."""
    paths = {}
    for pattern, operation in operations.items():
        path = pattern.replace(":path}", "}")
        paths[path] = {operation.method.lower(): _operation(path, operation, has_keys)}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "predictor",
            "version": _version(),
            "description": "Text generation for OpenAI's and llama.cpp's clients.",
        },
        "paths": paths,
        "components": {
            "schemas": REQUESTS | {"Unsupported": unsupported()} | REPLIES,
            "securitySchemes": _KEY_SCHEMES,
        },
    }


def _operation(path: str, operation: Operation, has_keys: bool) -> Json:
    needs_key = has_keys and path not in OPEN_PATHS
    content = {operation.media_type: {"schema": operation.reply}}
    if operation.event:
        content["text/event-stream"] = {
            "schema": described(either(operation.event, named(operation.error)), _EVENTS)
        }
    result: Json = {
        "operationId": "_".join(re.findall(r"\w+", path)),
        "summary": operation.summary,
        "security": [{scheme: []} for scheme in _KEY_SCHEMES if needs_key],
    }
    statuses = [500, 503]
    if needs_key:
        statuses.append(401)
    if not has_keys:  # with a key, the key is the check
        statuses.append(403)
    if names := re.findall(r"{(\w+)}", path):
        result["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": STRING} for name in names
        ]
        statuses.append(404)
    if operation.request:
        result["requestBody"] = {"required": True, "content": _as_json(operation.request)}
        statuses += [400, 408, 413, 429]
    errors = {str(status): _error(status, operation.error) for status in sorted(statuses)}
    return result | {"responses": {"200": {"description": "Success.", "content": content}} | errors}


def _error(status: int, name: str) -> Json:
    response: Json = {"description": _ERRORS[status], "content": _as_json(name)}
    if headers := HEADERS.get(status):
        response["headers"] = {header: {"schema": exactly(value)} for header, value in headers.items()}
    return response


def _as_json(name: str) -> Json:
    return {"application/json": {"schema": named(name)}}


def _version() -> str:
    try:
        return metadata.version("predictor")
    except metadata.PackageNotFoundError:  # run from a folder of sources
        return "unknown"
