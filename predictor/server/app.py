"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import cached_property, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from predictor.arguments import PredictorArgument
from predictor.server import anthropic_api, llama_api, openai_api, openapi, operations, responses_api
from predictor.server.answer import Answer
from predictor.server.arguments import ServerArgument
from predictor.server.encoding import Json, to_json
from predictor.server.errors import ApiError
from predictor.server.exchange import Exchange
from predictor.server.fields import Fields
from predictor.server.gate import Gate
from predictor.server.replies import error_response, json_response
from predictor.server.service import Service
from predictor.server.settings import read_settings
from predictor.server.texts import Texts
from predictor.server.translation import Translate


def create_app(
    arguments: PredictorArgument,
    server: ServerArgument,
    on_engine_death: Callable[[], None],
    *,
    waits_for_model: bool = True,
) -> FastAPI:
    """The app's lifespan starts and stops the engine's process. `app.state.service` is its `Service`.

    Start-up waits for the model, and raises PredictorError if it can't be loaded. Without `waits_for_model`,
    the routes answer 503 meanwhile, and a failure to load counts as the engine's death.
    """
    service = Service(arguments, server, on_engine_death)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        loading = asyncio.create_task(service.load() if waits_for_model else service.load_or_fail())
        try:
            if waits_for_model:
                await loading
            yield
        finally:
            loading.cancel()
            await asyncio.wait([loading])
            await service.stop()

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,  # FastAPI's would know no field, since the routes read their own bodies
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={ApiError: _refuse, HTTPException: _refuse_route, Exception: _apologise},
    )
    app.state.service = service
    app.add_middleware(Gate, server=server, metrics=service.metrics)
    routes = Routes(service)
    chat, text = openai_api.ChatCompletion, openai_api.TextCompletion
    count_tokens = partial(routes.convert, anthropic_api.count_tokens, translate=anthropic_api.as_chat)
    openai_routes = (
        ("/chat/completions", operations.CHAT, partial(routes.generate, chat)),
        ("/completions", operations.TEXT, partial(routes.generate, text)),
        ("/responses", operations.RESPONSE, partial(routes.generate, responses_api.Response)),
        ("/models", operations.MODELS, routes.models),
        ("/models/{name:path}", operations.MODEL, routes.model),
        ("/health", operations.HEALTH, routes.health),
    )
    for path, operation, endpoint in (
        *((f"/v1{path}", operation, endpoint) for path, operation, endpoint in openai_routes),
        *openai_routes,
        ("/v1/messages", operations.MESSAGE, partial(routes.generate, anthropic_api.Message)),
        ("/v1/messages/count_tokens", operations.COUNT, count_tokens),
        ("/completion", operations.COMPLETION, partial(routes.generate, llama_api.Completion)),
        ("/tokenize", operations.TOKENIZE, partial(routes.convert, llama_api.tokenize)),
        ("/detokenize", operations.DETOKENIZE, partial(routes.convert, llama_api.detokenize)),
        ("/props", operations.PROPS, routes.props),
        ("/slots", operations.SLOTS, routes.slots),
        ("/metrics", operations.METRICS, routes.metrics),
        ("/openapi.json", operations.OPENAPI, routes.schema),
    ):
        app.add_route(path, endpoint, [operation.method])
        routes.operations[path] = operation
    return app


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.operations: dict[str, operations.Operation] = {}  # by path

    async def generate(self, kind: type[Exchange], request: Request) -> Response:
        service = self._service
        service.require_ready()
        with ExitStack() as held:
            body = await service.bodies.read(request, held.enter_context(service.bodies.share()))
            service.require_room(1)
            exchange = await service.preparing.run(
                body,
                lambda fields: kind(
                    fields, service.model, service.texts, service.scope_of(request.auth, fields.salt())
                ),
                kind.translate,
            )
            return Answer(service, exchange, held.pop_all())

    async def convert(
        self,
        work: Callable[[Fields, Texts], Json],
        request: Request,
        translate: Translate | None = None,
    ) -> Response:
        service = self._service
        service.require_ready()
        with service.bodies.share() as grow:
            body = await service.bodies.read(request, grow)
            reply = await service.converting.run(
                body, lambda fields: to_json(work(fields, service.texts)), translate
            )
        return Response(reply, media_type="application/json")

    async def health(self, _: Request) -> Response:
        self._service.require_ready()
        return json_response({"status": "ok"})

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._model()]})

    async def model(self, request: Request) -> Response:
        model, name = self._model(), request.path_params["name"]
        if name != model["id"]:
            raise ApiError(404, f"the model {name!r:.80} is not served here; ask for {model['id']}", "model")
        return json_response(model)

    async def props(self, _: Request) -> Response:
        service = self._service
        service.require_ready()
        return json_response(
            {
                "default_generation_settings": {"params": self._defaults(), "n_ctx": service.model.context},
                "total_slots": service.arguments.batch_size,
                "model_alias": service.model.name,
                "model_path": service.arguments.model_name_or_path,
                "modalities": {"vision": False, "audio": False},
                "build_info": service.model.description,
            }
        )

    async def slots(self, request: Request) -> Response:
        """A request of another scope shows only as a busy slot."""
        service = self._service
        service.require_ready()
        idle = {
            "n_ctx": service.model.context,
            "is_processing": False,
            "id_task": -1,
            "next_token": [{"has_next_token": False, "n_decoded": 0, "n_remain": -1}],
            "speculative": service.model.speculates,
            "params": self._defaults(),
        }
        slots = [{"id": number} | idle for number in range(service.arguments.batch_size)]
        for number, slot in service.link.status.slots.items():
            slots[number].update(is_processing=True, id_task=slot.key)
            ticket = service.link.ticket_of(slot.key)
            if ticket and ticket.scope == service.scope_of(request.auth):
                slots[number].update(
                    speculative=slot.speculates,
                    next_token=[
                        {"has_next_token": True, "n_decoded": slot.decoded, "n_remain": slot.remaining}
                    ],
                    params=llama_api.parameters(ticket.settings),
                )
        return json_response(slots)

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def schema(self, _: Request) -> Response:
        return Response(self._document, media_type="application/json")

    @cached_property
    def _document(self) -> bytes:
        return to_json(openapi.document(self.operations, has_keys=bool(self._service.server.api_keys)))

    def _model(self) -> Json:
        service = self._service
        service.require_ready()
        return {
            "id": service.model.name,
            "object": "model",
            "created": service.created,
            "owned_by": "predictor",
            "meta": {"n_vocab": service.model.vocabulary, "n_ctx": service.model.context},
        }

    def _defaults(self) -> Json:
        service = self._service
        settings = read_settings(
            Fields(b"{}"), service.model.arguments, llama_api.Completion.defaults, service.texts
        )
        return llama_api.parameters(settings)


async def _refuse(request: Request, error: Any) -> Response:
    if request.scope["path"].startswith("/v1/messages"):
        return json_response(anthropic_api.error_body(error), error.status, error.headers)
    return error_response(error)


async def _refuse_route(request: Request, error: Any) -> Response:
    allowed = (error.headers or {}).get("Allow")
    lack = (
        f"this server has no route {request.scope['path']:.80}; it generates text at /v1/chat/completions, "
        "/v1/responses, /v1/messages, /v1/completions and /completion"
    )
    message = f"this route takes {allowed}" if allowed else lack
    return json_response(ApiError(error.status_code, message).body, error.status_code, error.headers)


async def _apologise(_: Request, error: Exception) -> Response:
    return error_response(ApiError(500, f"the server met a {type(error).__name__}; its log says where"))
