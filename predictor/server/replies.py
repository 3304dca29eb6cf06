"""HTTP's side of a request: its body, its key, and a reply that lasts only while the client listens."""

import asyncio
import hmac
from collections.abc import Iterable, Mapping
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from predictor.server.encoding import json_pieces, to_event, to_json
from predictor.server.errors import ApiError
from predictor.server.exchange import Exchange, joined
from predictor.server.link import Ticket
from predictor.server.messages import Update
from predictor.server.service import Service

CLIENT_LEFT = 499  # nginx's status for it; nobody is there to read it
LONGEST_WRITE = 1 << 16  # bytes of a reply that are made before other clients get a turn
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = f"the body is over the limit of {limit} bytes; send less, or raise max_body_size"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise ApiError(413, too_large)
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client left") from None
    return bytes(body)


class Gate:
    """Checks the key, and counts the responses."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._key = service.server.api_key
        self._responses = service.metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        if scope["type"] == "http" and not self._admits(scope):
            app = error_response(ApiError(401, "the API key is missing or wrong; send it as a bearer token"))
        await app(scope, receive, counting_send)

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] == "/health":
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        return hmac.compare_digest(offered, self._key.encode())


class Answer(Response):
    """Runs an exchange. If the client leaves, its choices are cancelled."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        super().__init__()
        self._service = service
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        self._service.require_room(exchange.choice_count)
        with self._service.link.submitted(exchange.submission, exchange.is_streamed) as ticket:
            watcher = asyncio.create_task(self._watch(ticket, receive))
            try:
                if exchange.is_streamed:
                    await self._stream(ticket, send)
                else:
                    await self._whole(ticket, scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch(self, ticket: Ticket, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        ticket.fail(ApiError(CLIENT_LEFT, "the client left"))

    async def _whole(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        choices: dict[int, list[Update]] = {key: [] for key in ticket.keys}
        for update in await ticket.take():
            choices[update.key].append(update)
        reply = self._exchange.reply([joined(updates) for updates in choices.values()])
        if self._exchange.top_logprob_count is None:
            return await json_response(reply)(scope, receive, send)
        # Logprobs can take kilobytes a token, so they are never all made at once.
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        with suppress(ApiError):  # the client left
            await _write(json_pieces(reply), ticket, send)
        await send({"type": "http.response.body"})

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        exchange, ending = self._exchange, self._exchange.stream_end
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not ticket.is_read:
                events = (
                    to_event(event)
                    for update in await ticket.take()
                    for event in exchange.events(update.key - ticket.keys.start, update)
                )
                await _write(events, ticket, send)
        except ApiError as error:
            ending = to_event(error.body)
        await send({"type": "http.response.body", "body": ending})


async def _write(pieces: Iterable[bytes], ticket: Ticket, send: Send) -> None:
    """Stops between two pieces if the request has failed meanwhile."""
    body = bytearray()
    for piece in pieces:
        if len(body) >= LONGEST_WRITE:
            await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
            body.clear()
            await asyncio.sleep(0)  # `send` gives way only when the socket is full
            if ticket.error:
                raise ticket.error
        body += piece
    if body:
        await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
