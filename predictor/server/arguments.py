"""The server's own options."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from predictor.errors import PredictorError
from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import ByteSize, Integer, Location, Text

API_KEY_VARIABLE = "PREDICTOR_API_KEY"
DEFAULT_SLOTS = 4

SERVING = Group("Serving", "speed")


@dataclass(kw_only=True, repr=False)  # a repr would show the key
class ServerArgument(CheckedOptions):
    """Where the server listens, and what it lets in."""

    host: str = SERVING.option(
        "127.0.0.1", Location("an address or a host name"), "The address to listen on; 0.0.0.0 is all."
    )
    port: int = SERVING.option(8080, Integer(0, 65535), "The port to listen on; 0 picks a free one.")
    api_key: str | None = SERVING.option(
        None,
        Text(),
        f"Required of every request but /health, as a bearer token. Unless given, it is ${API_KEY_VARIABLE}, "
        "which other users can't see in the list of processes.",
    )
    max_queue_length: int = SERVING.option(
        256, Integer(0, 65536), "The most choices that may wait for a slot. Further requests get 429."
    )
    max_body_size: int = SERVING.option(
        8 << 20, ByteSize(), "The largest body of a request. A larger one gets status 413."
    )

    def __post_init__(self) -> None:
        name = "api_key"
        if self.api_key is None and API_KEY_VARIABLE in os.environ:
            name, self.api_key = API_KEY_VARIABLE, os.environ[API_KEY_VARIABLE]
        # An empty key is usually a shell variable that was not set, and must not leave the server open.
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise PredictorError(f"{name} must be ASCII without spaces, and not empty; mend or remove it")
