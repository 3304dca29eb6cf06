"""What the routes that answer a conversation have in common, whatever their protocol."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from predictor.chat.shape import Shape
from predictor.server.conversation import read_messages
from predictor.server.encoding import Json, to_event
from predictor.server.errors import bad_field
from predictor.server.exchange import Exchange
from predictor.server.fields import Fields
from predictor.server.logprobs import News
from predictor.server.messages import Ending
from predictor.text.prompt import EncodedPrompt
from predictor.text.stream import Part


class ChatExchange(Exchange):
    def read_prompts(self, fields: Fields) -> tuple[list[EncodedPrompt], Shape, bool]:
        messages = read_messages(fields, self.texts)
        prompt, shape = self.texts.conversation(fields.origin("messages"), messages, self.settings)
        return [prompt], shape, any("\r\n" in message["content"] for message in messages)


def parts(news: News) -> list[Part]:
    """In the order in which they were written."""
    thoughts = [part for part in news.asides if part.kind == "reasoning"]
    return [*thoughts, *([Part("content", news.text)] if news.text else []), *news.asides[len(thoughts) :]]


@dataclass
class Block:
    """Thoughts, text, or one call."""

    first: Part
    index: int
    pieces: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.first.kind

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockExchange(ChatExchange):
    """For a protocol whose one answer is a list of blocks, and whose events are named."""

    def read_options(self, fields: Fields) -> None:
        if self.choices_each > 1:
            raise bad_field("n", "is only for OpenAI's completions and llama.cpp's; leave it out")
        self.blocks: list[Block] = []
        self.ending: Ending | None = None
        self._has_begun = False

    @abstractmethod
    def whole(self) -> Json:
        """The answer so far."""

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def block_opening(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def block_closing(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...

    def reply(self, choices: Sequence[News]) -> Json:
        for _ in self.events(0, choices[0]):
            pass
        return self.whole()

    def events(self, index: int, news: News) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.opening()
        # Clients take the first block for granted, so an empty answer has one too.
        for part in parts(news) or ([Part("content", "")] if news.ending and not self.blocks else []):
            last = self.blocks[-1] if self.blocks else None
            if last is None or part.kind == "call" or part.kind not in (last.kind, "arguments"):
                yield from self.block_closing(last) if last else ()
                self.blocks.append(last := Block(part, len(self.blocks)))
                yield from self.block_opening(last)
            if part.kind != "call":
                last.pieces.append(part.text)
                yield self.delta(last, part.text)
        if news.ending:
            self.ending = news.ending
            yield from self.block_closing(self.blocks[-1])
            yield from self.closing()

    def as_event(self, data: Json) -> bytes:
        return b"event: %b\n%b" % (data["type"].encode(), to_event(data))
