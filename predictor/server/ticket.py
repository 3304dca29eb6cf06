"""A request that the engine has been given, and what has come back for it but is not yet written."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from predictor.server.errors import ApiError
from predictor.server.messages import Submit, Update
from predictor.text.stream import Part

# Rough bytes in memory.
_UPDATE_SIZE = 400
_TOKEN_SIZE = 128


class Ticket:
    def __init__(self, request: Submit, is_streamed: bool) -> None:
        self.keys = request.keys
        self.settings = request.settings
        self.scope = request.scope
        self.is_streamed = is_streamed
        self.unfinished = len(self.keys)
        self.error: ApiError | None = None
        self.submitted = time.monotonic()
        self.without_token = set(self.keys)
        self.size = 0  # bytes of answers that it holds
        self._asides: defaultdict[int, list[Part]] = defaultdict(list)
        self._unread: deque[Update] = deque()  # of a stream
        self._whole: dict[int, tuple[Update, list[str]]] = {}  # otherwise: each choice, and its text
        self._has_news = asyncio.Event()

    def put(self, update: Update) -> None:
        self.unfinished -= update.ending is not None
        self.size += self._size_of(update)
        if self.is_streamed:
            self._unread.append(update)
        else:
            self._gather(update)
        if self.is_streamed or not self.unfinished:
            self._has_news.set()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._unread.clear()
        self._whole.clear()
        self._asides.clear()
        self.size = 0
        self._has_news.set()

    async def wait(self) -> None:
        """Until a stream has news, or any other request has ended. Raises its error, if it failed."""
        await self._has_news.wait()
        self._has_news.clear()
        if self.error:
            raise self.error

    def news(self) -> Iterator[Update]:
        """A stream's updates. Each counts as held until it is taken."""
        while self._unread:
            update = self._unread.popleft()
            self.size -= self._size_of(update)
            yield update

    def choices(self) -> list[Update]:
        """One update for each choice, which holds all of it."""
        return [
            whole._replace(text="".join(texts), asides=self._asides[whole.key])
            for whole, texts in map(self._whole.__getitem__, self.keys)
        ]

    @property
    def is_read(self) -> bool:
        return not (self.unfinished or self._unread or self.error)

    def _gather(self, update: Update) -> None:
        whole, texts = self._whole.get(update.key, (update, []))
        if whole is not update:
            whole.tokens.extend(update.tokens)
            whole.logprobs.extend(update.logprobs)
            whole.top_logprobs.extend(update.top_logprobs)
        texts.append(update.text)
        self._asides[update.key] += update.asides
        self._whole[update.key] = whole._replace(slot=update.slot, ending=update.ending), texts

    def _size_of(self, update: Update) -> int:
        tops = sum(map(len, update.top_logprobs)) + sum(len(top) for _, top in update.prompt_scores)
        items = len(update.tokens) + len(update.asides) + len(update.prompt_scores)
        return _UPDATE_SIZE * self.is_streamed + _TOKEN_SIZE * items + tops
