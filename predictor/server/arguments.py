"""The server's own options."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from predictor.errors import PredictorError
from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import ByteSize, Integer, Location, Number, Several, Text

API_KEY_VARIABLE = "PREDICTOR_API_KEY"
DEFAULT_SLOTS = 4
ORIGIN = r"(?P<scheme>[a-zA-Z][\w+.-]*)://(?P<host>[^/\s*@]+)"

SERVING = Group("Serving", "speed")


@dataclass(kw_only=True, repr=False)  # a repr would show the key
class ServerArgument(CheckedOptions):
    """Where the server listens, and what it lets in."""

    host: str = SERVING.option(
        "127.0.0.1", Location("an address or a host name"), "The address to listen on; 0.0.0.0 is all."
    )
    port: int = SERVING.option(8080, Integer(0, 65535), "The port to listen on; 0 picks a free one.")
    api_key: str | tuple[str, ...] | None = SERVING.option(
        None,
        Several(Text(), most=4096, keeps_single=True),
        "Required of every request but /health, as a bearer token. The flag may be repeated, and each key "
        f"then has its own cached text. Unless given, it is ${API_KEY_VARIABLE}, which other users can't "
        "see in the list of processes.",
    )
    allowed_origins: tuple[str, ...] = SERVING.option(
        (),
        Several(Text(), most=256),
        "A web origin whose pages may use the server, such as https://chat.example, or * for all. "
        "The flag may be repeated. Local ones always may.",
    )
    allowed_hosts: tuple[str, ...] = SERVING.option(
        (),
        Several(Text(), most=256),
        "A name by which a server on loopback without a key may be reached, as through a proxy, or * for "
        "all. The flag may be repeated. Local names always pass.",
    )
    max_queue_length: int = SERVING.option(
        256, Integer(0, 65536), "The most choices that may wait for a slot. Further requests get 429."
    )
    max_body_size: int = SERVING.option(
        8 << 20, ByteSize(), "The largest body of a request. A larger one gets status 413."
    )
    client_timeout: float = SERVING.option(
        60.0,
        Number(0.1, 86400),
        "Seconds that a client has to send its headers, to send its body, and to read on in a reply.",
    )

    def __post_init__(self) -> None:
        name = "api_key"
        if self.api_key is None and API_KEY_VARIABLE in os.environ:
            name, self.api_key = API_KEY_VARIABLE, os.environ[API_KEY_VARIABLE]
        # An empty key is usually a shell variable that was not set, and must not leave the server open.
        if self.api_key == () or not all(re.fullmatch(r"[!-~]+", key) for key in self.api_keys):
            raise PredictorError(f"{name} must be ASCII without spaces, and not empty; mend or remove it")
        for name, pattern, example in (
            ("allowed_origins", rf"\*|null|file://|{ORIGIN}/?", "https://chat.example:8443"),
            ("allowed_hosts", r"\*|[\w.:\[\]-]+", "llm.example"),
        ):
            for value in getattr(self, name):
                if not re.fullmatch(pattern, value) or "," in value:
                    raise PredictorError(
                        f"{name} has {value!r:.80}; give * or one such as {example}, one to a flag"
                    )

    @property
    def api_keys(self) -> tuple[str, ...]:
        return (self.api_key,) if isinstance(self.api_key, str) else self.api_key or ()
