"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from predictor.arguments import PredictorArgument
from predictor.server import llama_api, openai_api
from predictor.server.arguments import ServerArgument
from predictor.server.encoding import Json, to_json
from predictor.server.errors import ApiError
from predictor.server.exchange import Exchange
from predictor.server.fields import Fields
from predictor.server.replies import Answer, Gate, error_response, json_response, read_body
from predictor.server.service import Service
from predictor.server.texts import Texts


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
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={ApiError: _refuse, HTTPException: _refuse_route},
    )
    app.state.service = service
    app.add_middleware(Gate, service=service)
    routes = Routes(service)
    for method, path, endpoint in (
        ("POST", "/v1/chat/completions", partial(routes.generate, openai_api.ChatCompletion)),
        ("POST", "/v1/completions", partial(routes.generate, openai_api.TextCompletion)),
        ("POST", "/completion", partial(routes.generate, llama_api.Completion)),
        ("POST", "/tokenize", partial(routes.convert, llama_api.tokenize)),
        ("POST", "/detokenize", partial(routes.convert, llama_api.detokenize)),
        ("GET", "/health", routes.health),
        ("GET", "/v1/models", routes.models),
        ("GET", "/props", routes.props),
        ("GET", "/slots", routes.slots),
        ("GET", "/metrics", routes.metrics),
    ):
        app.add_route(path, endpoint, [method])
    return app


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def generate(self, kind: type[Exchange], request: Request) -> Response:
        service = self._service
        body = await self._body(request)
        service.require_room(1)
        exchange = await service.preparing.run(
            body, lambda fields: kind(fields, service.arguments, service.texts, service.model.name)
        )
        return Answer(service, exchange)

    async def convert(self, work: Callable[[Fields, Texts], Json], request: Request) -> Response:
        body = await self._body(request)
        service = self._service
        reply = await service.converting.run(body, lambda fields: to_json(work(fields, service.texts)))
        return Response(reply, media_type="application/json")

    async def health(self, _: Request) -> Response:
        self._service.require_ready()
        return json_response({"status": "ok"})

    async def models(self, _: Request) -> Response:
        service = self._service
        service.require_ready()
        model = {
            "id": service.model.name,
            "object": "model",
            "created": service.created,
            "owned_by": "predictor",
            "meta": {"n_vocab": service.model.vocabulary, "n_ctx": service.model.context},
        }
        return json_response({"object": "list", "data": [model]})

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

    async def slots(self, _: Request) -> Response:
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
            progress = {"has_next_token": True, "n_decoded": slot.decoded, "n_remain": slot.remaining}
            slots[number].update(
                is_processing=True, speculative=slot.speculates, id_task=slot.key, next_token=[progress]
            )
            if settings := service.link.settings_of(slot.key):
                slots[number]["params"] = llama_api.parameters(settings)
        return json_response(slots)

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _body(self, request: Request) -> bytes:
        self._service.require_ready()
        return await read_body(request, self._service.server.max_body_size)

    def _defaults(self) -> Json:
        service = self._service
        settings = Fields(b"{}").settings(service.arguments, llama_api.Completion.defaults, service.texts)
        return llama_api.parameters(settings)


async def _refuse(_: Request, error: Any) -> Response:
    return error_response(error)


async def _refuse_route(request: Request, error: Any) -> Response:
    allowed = (error.headers or {}).get("Allow")
    message = f"this route takes {allowed}" if allowed else "no such route; OpenAI's are under /v1"
    return json_response(ApiError(error.status_code, message).body, error.status_code, error.headers)
