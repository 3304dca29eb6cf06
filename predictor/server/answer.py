"""A reply that lasts only while the client listens."""

import asyncio
from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from predictor.server.errors import client_left
from predictor.server.exchange import Exchange
from predictor.server.service import Service
from predictor.server.ticket import Ticket
from predictor.server.writing import write_stream, write_whole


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
                    await write_stream(exchange, ticket, send)
                else:
                    await write_whole(exchange, ticket, scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch(self, ticket: Ticket, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        ticket.fail(client_left())
