"""One Ray Serve replica: the server's app, with an engine process of its own."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import ray
from fastapi import FastAPI
from ray.serve._private import replica as serve_replica

from predictor.cluster.placement import Placement
from predictor.errors import PredictorError
from predictor.server.app import create_app
from predictor.server.arguments import ServerArgument


class Replica:
    def __init__(self, placement: Placement, server: ServerArgument) -> None:
        _keep_to_loopback()
        self._is_dead = False
        self._app = create_app(placement.settle(), server, self._note_death)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        """Starts the app's lifespan here, since Serve would drop the reason why a model can't be loaded."""
        started = AsyncExitStack()
        await started.enter_async_context(self._app.router.lifespan_context(self._app))

        @asynccontextmanager
        async def rest_of_lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with started:
                yield

        self._app.router.lifespan_context = rest_of_lifespan
        return self._app

    async def description(self) -> str:
        return str(self._app.state.service.model.description)

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this."""
        if self._is_dead:
            raise PredictorError("the engine's process died")

    def _note_death(self) -> None:
        self._is_dead = True


def _keep_to_loopback() -> None:
    """Serve opens each replica's gRPC port on every interface, even on a loopback node."""
    if ray.util.get_node_ip_address() == "127.0.0.1":  # type: ignore[no-untyped-call]
        names = vars(serve_replica)
        add_port = names["add_port_to_grpc_server"]
        names["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
