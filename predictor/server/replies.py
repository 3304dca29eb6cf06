"""A reply that lasts only while the client listens."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from predictor.server.encoding import json_pieces, to_event, to_json
from predictor.server.errors import ApiError, client_left
from predictor.server.exchange import Exchange
from predictor.server.service import Service
from predictor.server.ticket import Ticket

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


class Answer(Response):
    """Runs an exchange. If the client leaves, its choices are cancelled."""

    def __init__(self, service: Service, exchange: Exchange, held: ExitStack) -> None:
        """`held` is closed when the request ends."""
        super().__init__()
        self._service = service
        self._exchange = exchange
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        with self._held as held:
            self._service.require_room(exchange.choice_count)
            ticket = held.enter_context(
                self._service.link.submitted(exchange.submission, exchange.is_streamed)
            )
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
        ticket.fail(client_left())

    async def _whole(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        await ticket.wait()
        exchange = self._exchange
        reply = exchange.reply([exchange.news(*numbered) for numbered in enumerate(ticket.choices())])
        if exchange.top_logprob_count is None:
            return await json_response(reply)(scope, receive, send)
        # Logprobs can take kilobytes a token, so they are never all made at once.
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        with suppress(ApiError):  # the reply is then left unfinished, which no client takes for a whole one
            await _write(json_pieces(reply), ticket, send)
            await send({"type": "http.response.body"})

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        exchange, ending = self._exchange, self._exchange.stream_end

        def events() -> Iterator[bytes]:
            for update in ticket.news():
                index = update.key - ticket.keys.start
                yield from map(to_event, exchange.events(index, exchange.news(index, update)))

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not ticket.is_read:
                await ticket.wait()
                await _write(events(), ticket, send)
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
