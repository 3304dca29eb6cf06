"""What a prompt may be, whether it fits a model, and cutting a conversation down to a number of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

from predictor.errors import PredictorError

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
Messages: TypeAlias = list[dict[str, Any]]


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    was_cut: bool
    is_continued: bool = False  # the answer will be joined to the prompt's text, not shown by itself
    boundaries: tuple[int, ...] = ()  # rising counts of leading tokens, each ending with a whole message


class PromptTooLong(PredictorError):
    """The prompt leaves no room for an answer."""

    size: int | None = None  # its tokens, if they were all counted


class UnknownToken(PredictorError):
    """A token id that the model has no row for."""

    token: int


def too_long(size: int | str, context: int, other_mend: str = "") -> PromptTooLong:
    """LangChain knows this fault by its first words, and LiteLLM by those on the context."""
    error = PromptTooLong(
        f"the prompt is too long: it has {size} tokens, and this model's maximum context length is "
        f"{context} tokens, with the answer; {other_mend}shorten it, or cut it with src_length"
    )
    error.size = size if isinstance(size, int) else None
    return error


@dataclass(frozen=True)
class ModelLimits:
    """What a loaded model can be fed. The server's HTTP process has these too, to refuse before a stream."""

    context: int
    vocabulary: int
    other_mend: str = ""  # for a prompt that is too long

    def require_fit(self, prompt: EncodedPrompt) -> None:
        if len(prompt.token_ids) >= self.context:
            raise too_long(len(prompt.token_ids), self.context, self.other_mend)
        self.require_known(prompt.token_ids)

    def require_known(
        self,
        tokens: Collection[int],
        complaint: str = "the model has no token {}; use the tokenizer that came with it",
    ) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                error = UnknownToken(complaint.format(token))
                error.token = token
                raise error


def as_messages(prompt: object) -> Messages:
    """A checked copy of the prompt. A string is one message from the user."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise PredictorError(
            f"the prompt is of type {type(prompt).__name__}; give a string or a list of role/content messages"
        )
    if not prompt:
        raise PredictorError("the prompt is an empty list; give at least one message")
    for number, message in enumerate(prompt, 1):
        if not isinstance(message, Mapping):
            raise PredictorError(
                f"message {number} is of type {type(message).__name__}; give a mapping with role and content"
            )
        if not isinstance(message.get("role"), str) or not message["role"]:
            raise PredictorError(f'message {number} has no role; give one, such as "user"')
    # As in transformers, a field that is null is absent: a template would write "None".
    return [
        {key: value for key, value in message.items() if value is not None}
        | {"content": _text_of(message, number)}
        for number, message in enumerate(prompt, 1)
    ]


def _text_of(message: Mapping[str, Any], number: int) -> str:
    """Text parts are joined by newlines, as in vLLM and llama.cpp. An assistant may have said nothing."""
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        return ""
    if isinstance(content, list | tuple):
        texts = [
            part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
            for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
        raise PredictorError(f"message {number} has a part that is not text; give only parts of type text")
    if not isinstance(content, str):
        raise PredictorError(f"message {number} has no text as its content; give a string")
    return content


def cut_conversation(
    messages: Messages,
    limit: int,
    encode: Callable[[Messages], list[int] | None],
    token_starts: Callable[[str], list[int]],
) -> list[int]:
    """The tokens of the end of a conversation that is over `limit`, still framed by its template.

    Leading system messages count as frame. The oldest turns go first, each from a user's message up to
    the next, so that roles still alternate. If the last turn alone is too long, its text is cut on the left.
    `encode` applies the template, and may give None for what is far over the limit. `token_starts` gives
    the character at which each token of a text begins, or of a long text just the last `limit` or more.
    """
    first = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), None)
    first = len(messages) - 1 if first is None else first
    system, rest = messages[:first], messages[first:]
    turn_starts = [i for i, message in enumerate(rest) if i == 0 or message["role"] == "user"]

    def fits(ids: list[int] | None) -> bool:
        return ids is not None and len(ids) <= limit

    def with_turns(count: int) -> list[int] | None:
        return encode(system + rest[turn_starts[-count] :])

    if turns := _most_that_fit(len(turn_starts) - 1, lambda count: fits(with_turns(count))):
        return with_turns(turns) or []

    last_turn = rest[turn_starts[-1] :]
    starts: list[list[int]] = []  # from the last message back, as far as could be kept
    total = 0
    for message in reversed(last_turn):
        starts.append(token_starts(message["content"]))
        if (total := total + len(starts[-1])) > 2 * limit:
            break

    def with_tokens(count: int) -> list[int] | None:
        kept = []
        for message, offsets in zip_longest(reversed(last_turn), starts):
            text = "" if offsets is None else message["content"]
            if offsets and count < len(offsets):
                text = text[offsets[-count] :] if count else ""
            kept.append({**message, "content": text})
            count = max(0, count - len(offsets or ()))
        return encode(system + kept[::-1])

    if not fits(frame := with_tokens(0)):
        what = "the chat template and system message take" if system else "the chat template takes"
        size = "more" if frame is None else len(frame)
        raise PredictorError(f"src_length is {limit}, but {what} {size} tokens alone; raise src_length")
    return with_tokens(_most_that_fit(total, lambda count: fits(with_tokens(count)))) or []


def _most_that_fit(most: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `most` that was seen to fit, or 0.

    Doubling from below keeps every trial near the size of the answer, however long the prompt is.
    """
    low, high = 0, 1
    while high <= most and fits(high):
        low, high = high, 2 * high
    return low + bisect_left(range(low + 1, min(high, most + 1)), True, key=lambda count: not fits(count))
