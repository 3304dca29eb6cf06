"""What the HTTP process and the engine's process tell each other, over a socket pair of their own."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Literal, NamedTuple

from predictor.arguments import GenerationSettings, PredictorArgument
from predictor.chat.shape import Shape
from predictor.engine.generation import Stats
from predictor.text.prompt import EncodedPrompt
from predictor.text.stream import Part

_TOP_ENTRY = struct.Struct("<id")  # a tenth of what a tuple of the two takes


class Submit(NamedTuple):
    """One request. Its choices are numbered from `first_key`, prompt by prompt."""

    first_key: int
    prompts: Sequence[EncodedPrompt]
    choices_each: int
    settings: GenerationSettings
    top_logprob_count: int
    prediction: Sequence[Sequence[int]]  # in each spelling of its line ends
    has_crlf: bool  # whether a prompt does
    scope: str | None = None
    shape: Shape | None = None
    scores_prompts: bool = False

    @property
    def keys(self) -> range:
        return range(self.first_key, self.first_key + len(self.prompts) * self.choices_each)


class Cancel(NamedTuple):
    keys: Sequence[int]


class Ready(NamedTuple):
    name: str
    description: str
    context: int
    vocabulary: int
    total_blocks: int
    speculates: bool  # at the server's own settings
    refusals: dict[str, str]  # by decode_strategy: why the model can't take it
    arguments: PredictorArgument  # with the model's own settings filled in
    window_blocks: int = 0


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
    reasoning_tokens: int = 0


class Update(NamedTuple):
    """What a step added to one choice."""

    key: int
    slot: int
    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[bytes]  # for each token, packed
    ending: Ending | None
    fault: str | None
    asides: Sequence[Part] = ()  # its thoughts and calls
    prompt_scores: Sequence[tuple[float, bytes]] = ()  # in its first: of each token but the first, as above


def failure(key: int, fault: str) -> Update:
    return Update(key, -1, "", [], [], [], None, fault)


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
    used_window_blocks: int = 0
    # Since the start:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Report(NamedTuple):
    updates: list[Update]
    status: Status


def packed_top(top: Iterable[tuple[int, float]]) -> bytes:
    return b"".join(starmap(_TOP_ENTRY.pack, top))


def unpacked_top(data: bytes) -> Iterator[tuple[int, float]]:
    return _TOP_ENTRY.iter_unpack(data)
