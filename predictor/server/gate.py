"""Who may use the server, and whose text a request may learn of."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from predictor.server.address import is_loopback
from predictor.server.arguments import ORIGIN, ServerArgument
from predictor.server.errors import ApiError
from predictor.server.metrics import Metrics
from predictor.server.replies import error_response

OPEN_PATHS = ("/health", "/v1/health")
_APP_SCHEMES = ("app", "tauri", "vscode-file", "vscode-webview")  # no web page can have these
_CONTAINERS_NAMES = ("host.docker.internal", "host.containers.internal")  # for the machine that they run on


class Gate(CORSMiddleware):
    """Checks the key, or else that no foreign web page sent the request. It also counts the responses.

    The key that was sent becomes `request.auth`.
    """

    def __init__(self, app: ASGIApp, server: ServerArgument, metrics: Metrics) -> None:
        super().__init__(
            self._admit,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After",),
        )
        self._routes = app
        self._keys = server.api_keys
        self._origins = {origin.lower().removesuffix("/") for origin in server.allowed_origins}
        self._hosts = {*map(_name_in, (server.host, *server.allowed_hosts)), *_CONTAINERS_NAMES}
        # Elsewhere, clients use names that we can't know. A page still gives itself away by its Origin.
        self._checks_host = not self._keys and "*" not in self._hosts and is_loopback(server.host)
        self._responses = metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._routes(scope, receive, send)

        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            await send(message)

        headers = Headers(scope=scope)
        if complaint := self._complaint(headers, is_preflight=scope["method"] == "OPTIONS"):
            app: ASGIApp = error_response(ApiError(403, complaint))
        else:
            app = super().__call__ if "origin" in headers else self._admit
        await app(scope, receive, counting_send)

    def is_allowed_origin(self, origin: str) -> bool:
        if self._origins & {"*", origin.lower()}:
            return True
        parts = re.fullmatch(ORIGIN, origin.lower())
        return bool(parts and (parts["scheme"] in _APP_SCHEMES or _is_local(_name_in(parts["host"]))))

    def _complaint(self, headers: Headers, is_preflight: bool) -> str | None:
        """A page can post to any address, and can read from this one by making its own name resolve here."""
        for name in map(_name_in, headers.getlist("host") if self._checks_host else ()):
            if name not in self._hosts and not _is_local(name):
                return f"the host {name!r:.80} is not this machine; add it to the server's --allowed_hosts"
        for origin in headers.getlist("origin") if is_preflight or not self._keys else ():
            if not self.is_allowed_origin(origin):
                return f"the origin {origin!r:.80} is not local; add it to the server's --allowed_origins"
        return None

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        matches = [key for key in self._keys if hmac.compare_digest(offered, key.encode())]
        app = self._routes
        if self._keys and not matches and scope["path"] not in OPEN_PATHS:
            app = error_response(ApiError(401, "the API key is missing or wrong; send it as a bearer token"))
        scope["auth"] = matches[0] if matches else None
        await app(scope, receive, send)


def _name_in(host: str) -> str:
    """Without the port, or the brackets of an IPv6 address."""
    parts = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*?)\.?(?::\d*)?", host)
    return (parts[1] or parts[2] or "" if parts else host).lower()


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return bool(re.fullmatch(r"([\w-]+\.)*localhost", name))
    return address.is_loopback or address.is_unspecified
