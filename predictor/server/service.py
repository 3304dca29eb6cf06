"""The state behind the routes: the engine's process, the tokenizer, and the places in the queue."""

import asyncio
import hashlib
import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError
from predictor.server.arguments import ServerArgument
from predictor.server.bodies import Bodies
from predictor.server.errors import ApiError, bad_field
from predictor.server.fields import Fields
from predictor.server.link import EngineLink
from predictor.server.messages import Ready
from predictor.server.metrics import Metrics
from predictor.server.texts import Texts
from predictor.server.translation import Translate

LONGEST_INLINE = 8192  # bytes of a body whose work is too brief to be worth a thread
_SLOW_FIELDS = re.compile(rb"messages|schema|grammar|regex|choice|ebnf|guided|structured|response_format")

T = TypeVar("T")


class Lane:
    """Parses and tokenizes long bodies off the event loop, on one thread, so a flood takes one core.

    Short bodies with a template or a grammar have a second thread, since either may take seconds.
    """

    def __init__(self, most_waiting: int) -> None:
        self.waiting = 0
        self._most_waiting = most_waiting
        self._long, self._short = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def run(self, body: bytes, work: Callable[[Fields], T], translate: Translate | None = None) -> T:
        is_short = len(body) <= LONGEST_INLINE
        if is_short and not translate and not _SLOW_FIELDS.search(body):
            return work(Fields(body))
        if self.waiting >= self._most_waiting:
            raise ApiError(429, "too many texts wait to be tokenized; try again shortly")
        self.waiting += 1
        try:
            thread = self._short if is_short else self._long
            return await asyncio.wrap_future(thread.submit(lambda: work(Fields(body, translate))))
        finally:
            self.waiting -= 1

    def close(self) -> None:
        for thread in (self._long, self._short):
            thread.shutdown(wait=False, cancel_futures=True)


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
        self.places = arguments.batch_size + server.max_queue_length
        self.bodies = Bodies(server)
        self.preparing = Lane(self.places)
        self.converting = Lane(self.places)  # its own, so that /tokenize holds up no prompt

    async def load(self) -> None:
        self.model = await self.link.start(self.arguments)
        self.metrics.total_blocks = self.model.total_blocks
        self.metrics.window_blocks = self.model.window_blocks
        # After the engine, which has then fetched the files.
        self.texts = await asyncio.to_thread(Texts, self.model)
        self.is_loaded = True

    async def load_or_fail(self) -> None:
        try:
            await self.load()
        except PredictorError as error:
            self.fail(str(error))
        except Exception as error:  # or the server would say that it is loading for ever
            self.fail(f"the server could not start: {error!r}")

    def fail(self, reason: str) -> None:
        self.failure = reason
        self._on_engine_death()

    async def stop(self) -> None:
        await self.link.stop()
        self.preparing.close()
        self.converting.close()

    def scope_of(self, key: str | None, salt: str | None = None) -> str | None:
        """`Request.scope` for this API key and cache_salt. The engine never sees the key itself."""
        if salt is None and len(set(self.server.api_keys)) <= 1:
            return None if key is None else ""  # a sole key's is a Predictor's, which draft_memory stores
        return hashlib.sha256(json.dumps([key, salt]).encode()).hexdigest()

    @property
    def is_busy(self) -> bool:
        return bool(self.link.open_choices or self.preparing.waiting)

    def require_ready(self) -> None:
        if self.failure:
            raise ApiError(503, "the engine has stopped")  # /health needs no key, so it gives no details
        if not self.is_loaded:
            raise ApiError(503, "Loading model")

    def require_room(self, choices: int) -> None:
        if choices > self.places:
            raise bad_field("n", f"asks for {choices} choices, and the slots and queue hold {self.places}")
        if self.link.open_choices + self.preparing.waiting + choices > self.places:
            raise ApiError(429, f"the queue of {self.server.max_queue_length} is full; try again shortly")
