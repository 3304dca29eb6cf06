"""Answers the requests of an OpenAI batch in this process, by the server's own routes."""

import json
from collections.abc import Generator, Iterable
from typing import NamedTuple

from predictor.engine.generation import Generation
from predictor.engine.pipeline import Pipeline
from predictor.server import openai_api, responses_api
from predictor.server.encoding import Json, to_json
from predictor.server.errors import ApiError, bad_field
from predictor.server.exchange import OPENAI_DEFAULTS, Exchange
from predictor.server.fields import Fields
from predictor.server.messages import Report, Update
from predictor.server.route_fields import MOST_CHOICES
from predictor.server.texts import Texts
from predictor.server.ticket import Ticket
from predictor.server.worker import Worker

ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": openai_api.ChatCompletion,
    "/v1/completions": openai_api.TextCompletion,
    "/v1/responses": responses_api.Response,
}


class Reply(NamedTuple):
    status: int
    body: Json
    choices: list[Generation]  # with their counts and endings, for the summary


class Batch:
    def __init__(self, pipeline: Pipeline) -> None:
        self._worker = Worker(pipeline)
        self._texts = Texts(self._worker.ready, pipeline.opened, pipeline.compiler)
        self.arguments = self._texts.with_defaults(pipeline.arguments, OPENAI_DEFAULTS)
        """What its requests start from."""

    def replies(self, requests: Iterable[tuple[int, Json]]) -> Generator[tuple[int, Reply], None, None]:
        """Each request's index and reply, as they finish."""
        running: dict[int, tuple[Exchange, Ticket]] = {}
        requests = iter(requests)

        def deliver(report: Report) -> None:
            for update in report.updates:
                ticket = running[update.key // MOST_CHOICES][1]
                ticket.fail(ApiError(500, update.fault)) if update.fault else ticket.put(update)

        try:
            while True:
                while len(running) < 2 * self.arguments.batch_size and (request := next(requests, None)):
                    try:
                        running[request[0]] = self._start(*request)
                    except ApiError as error:
                        yield request[0], _failure(error)
                if not running:
                    return
                self._worker.step(deliver)
                for index, (exchange, ticket) in list(running.items()):
                    if ticket.error or not ticket.unfinished:
                        self._worker.cancel(running.pop(index)[1].keys)
                        yield (
                            index,
                            _failure(ticket.error) if ticket.error else _reply(exchange, ticket.choices()),
                        )
        finally:
            for _, ticket in running.values():
                self._worker.cancel(ticket.keys)
            self._worker.save()

    def _start(self, index: int, request: Json) -> tuple[Exchange, Ticket]:
        url = request.get("url")
        if not isinstance(url, str) or url not in ROUTES or request.get("method", "POST") != "POST":
            raise ApiError(404, f"a batch has no such route; POST to one of {', '.join(ROUTES)}", "url")
        fields = Fields(to_json(request["body"]), ROUTES[url].translate)
        if fields.get("stream"):
            raise bad_field("stream", "is not for a batch; leave it out")
        exchange = ROUTES[url](fields, self._worker.ready, self._texts, "")
        # A key seeds its choice, so it goes by the line, and is the same in a resumed run.
        submission = exchange.submission._replace(first_key=index * MOST_CHOICES)
        self._worker.handle(submission)
        return exchange, Ticket(submission, is_streamed=False)


def _reply(exchange: Exchange, choices: list[Update]) -> Reply:
    body = json.loads(to_json(exchange.reply([exchange.news(*numbered) for numbered in enumerate(choices)])))
    results = [
        Generation(
            token_ids=one.tokens,
            stats=ending.stats,
            finish_reason="length" if ending.cause == "limit" else "stop",
        )
        for one in choices
        if (ending := one.ending)
    ]
    return Reply(200, body, results)


def _failure(error: ApiError) -> Reply:
    return Reply(error.status, error.body, [Generation(finish_reason="error", error=str(error))])
