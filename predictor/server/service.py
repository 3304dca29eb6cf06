"""The state behind the routes: the engine's process, the tokenizer, and the places in the queue."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError
from predictor.server.arguments import ServerArgument
from predictor.server.errors import ApiError, bad_field
from predictor.server.link import EngineLink
from predictor.server.messages import Ready
from predictor.server.metrics import Metrics
from predictor.server.texts import Texts


class Service:
    model: Ready
    texts: Texts

    def __init__(
        self, arguments: PredictorArgument, server: ServerArgument, on_engine_death: Callable[[], None]
    ) -> None:
        self.arguments = arguments
        self.server = server
        self.failure: str | None = None  # why the engine is gone, or never came
        self.is_loaded = False
        self.created = int(time.time())
        self.metrics: Metrics = Metrics(lambda: self.link.status)
        self.link = EngineLink(self.fail, self.metrics.first_token_seconds.observe)
        self._on_engine_death = on_engine_death
        self._places = arguments.batch_size + server.max_queue_length
        self._preparing = 0  # requests that are being tokenized

    async def load(self) -> None:
        self.model = await self.link.start(self.arguments)
        self.metrics.total_blocks = self.model.total_blocks
        # After the engine, which has then fetched the files.
        self.texts = await asyncio.to_thread(Texts, self.arguments, self.model)
        self.is_loaded = True

    async def load_or_fail(self) -> None:
        try:
            await self.load()
        except PredictorError as error:
            self.fail(str(error))

    def fail(self, reason: str) -> None:
        self.failure = reason
        self._on_engine_death()

    async def stop(self) -> None:
        await self.link.stop()
        if self.is_loaded:
            self.texts.close()

    @property
    def is_busy(self) -> bool:
        return bool(self.link.open_choices or self._preparing)

    def require_ready(self) -> None:
        if self.failure:
            raise ApiError(503, "the engine has stopped")  # /health needs no key, so it gives no details
        if not self.is_loaded:
            raise ApiError(503, "Loading model")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a place in the queue."""
        self.require_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def require_room(self, choices: int) -> None:
        if choices > self._places:
            raise bad_field("n", f"asks for {choices} choices, and the slots and queue hold {self._places}")
        if self.link.open_choices + self._preparing + choices > self._places:
            raise ApiError(429, f"the queue of {self.server.max_queue_length} is full; try again shortly")
