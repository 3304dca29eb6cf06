"""Writes an answer to its client, whole or as a stream, without holding up other clients."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from predictor.server.encoding import json_pieces
from predictor.server.errors import ApiError
from predictor.server.exchange import Exchange
from predictor.server.replies import json_response
from predictor.server.ticket import Ticket

LONGEST_WRITE = 1 << 16  # bytes of a reply that are made before other clients get a turn
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def write_whole(exchange: Exchange, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
    await ticket.wait()
    reply = exchange.reply([exchange.news(*numbered) for numbered in enumerate(ticket.choices())])
    if exchange.top_logprob_count is None:
        return await json_response(reply)(scope, receive, send)
    # Logprobs can take kilobytes a token, so they are never all made at once.
    await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
    with suppress(ApiError):  # the reply is then left unfinished, which no client takes for a whole one
        await _write(json_pieces(reply), ticket, send)
        await send({"type": "http.response.body"})


async def write_stream(exchange: Exchange, ticket: Ticket, send: Send) -> None:
    ending = exchange.stream_end

    def events() -> Iterator[bytes]:
        for update in ticket.news():
            index = update.key - ticket.keys.start
            yield from map(exchange.as_event, exchange.events(index, exchange.news(index, update)))

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while not ticket.is_read:
            await ticket.wait()
            await _write(events(), ticket, send)
    except ApiError as error:
        ending = exchange.as_event(exchange.error_event(error))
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
