"""What the HTTP process and the engine's process tell each other, over a socket pair of their own."""

import pickle
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from predictor.arguments import GenerationSettings
from predictor.engine.generation import Stats
from predictor.text.prompt import EncodedPrompt

_LENGTH = struct.Struct("<Q")


class Submit(NamedTuple):
    """One request. Its choices are numbered from `first_key`, prompt by prompt."""

    first_key: int
    prompts: Sequence[EncodedPrompt]
    choices_each: int
    settings: GenerationSettings
    top_logprob_count: int
    prediction: Sequence[Sequence[int]]  # in each spelling of its line ends
    has_crlf: bool  # whether a prompt does


class Cancel(NamedTuple):
    keys: Sequence[int]


class Ready(NamedTuple):
    name: str
    description: str
    context: int
    vocabulary: int
    total_blocks: int
    speculates: bool  # at the server's own settings
    refusal_of_blocks: str | None  # why no request may ask for block_confidence


class LoadFailed(NamedTuple):
    reason: str


class Ending(NamedTuple):
    cause: Literal["eos", "word", "limit"]
    stop_string: str | None
    stats: Stats
    token_count: int
    reused: int
    accepted_predictions: int
    rejected_predictions: int


class Update(NamedTuple):
    """What a step added to one choice."""

    key: int
    slot: int
    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
    ending: Ending | None
    fault: str | None


class Slot(NamedTuple):
    key: int
    speculates: bool
    decoded: int
    remaining: int


@dataclass
class Status:
    slots: dict[int, Slot] = field(default_factory=dict)  # the busy ones
    waiting: int = 0
    used_blocks: int = 0
    kept_blocks: int = 0
    # Since the start:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Report(NamedTuple):
    updates: list[Update]
    status: Status


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Unframer:
    """Turns the bytes of a stream back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            yield message
