"""OpenAI's /v1/completions and /v1/chat/completions."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

from predictor.server.encoding import Json
from predictor.server.errors import bad_field
from predictor.server.exchange import LEAST_LOGPROB, SERVING_DEFAULTS, Exchange, timings
from predictor.server.fields import Fields, text_of
from predictor.server.messages import Ending, Update
from predictor.text.prompt import EncodedPrompt

MOST_MESSAGES = 16384
MOST_TOP_LOGPROBS = 20
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class _OpenAiExchange(Exchange):
    defaults = SERVING_DEFAULTS | {"temperature": 1.0, "top_p": 1.0}
    stream_end = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    event_object: ClassVar[str]
    always_streams_usage = False

    def read_options(self, fields: Fields) -> None:
        options = fields.get("stream_options") or {}
        if not isinstance(options, dict) or options.get("include_usage") not in (None, True, False):
            raise bad_field("stream_options", 'must be {"include_usage": true or false}')
        self._streams_usage = bool(options.get("include_usage"))
        self._endings: dict[int, Ending] = {}
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.event_object if self.is_streamed else self.reply_object,
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": "predictor",
        }

    @abstractmethod
    def choice(self, index: int, update: Update) -> Json:
        """Its content and logprobs."""

    def reply(self, choices: Sequence[Update]) -> Json:
        self._endings = {index: choice.ending for index, choice in enumerate(choices) if choice.ending}
        listed = [self._choice(index, choice) for index, choice in enumerate(choices)]
        return self._head | {"choices": listed, "usage": self._usage(), "timings": self._timings()}

    def events(self, index: int, update: Update) -> Iterator[Json]:
        if update.text or self.top_logprob_count is not None:
            yield self._event(self._choice(index, update._replace(ending=None)))
        if not update.ending:
            return
        self._endings[index] = update.ending
        empty = update._replace(text="", tokens=[], logprobs=[], top_logprobs=[])
        last = self._event(self._choice(index, empty))
        if len(self._endings) == self.choice_count:
            if self._streams_usage:
                yield last
                last = self._head | {"choices": [], "usage": self._usage()}
            elif self.always_streams_usage:
                last["usage"] = self._usage()
            last["timings"] = self._timings()
        yield last

    def _event(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]}

    def _choice(self, index: int, update: Update) -> Json:
        reason = update.ending and ("length" if update.ending.cause == "limit" else "stop")
        return {"index": index, **self.choice(index, update), "finish_reason": reason}

    def _wants_logprobs(self, update: Update) -> bool:
        return self.top_logprob_count is not None and bool(update.tokens)

    def _timings(self) -> Json:
        return timings(list(self._endings.values()))

    def _usage(self) -> Json:
        endings = self._endings.values()
        firsts = [self._endings[index] for index in range(0, self.choice_count, self.choices_each)]
        prompt_tokens = sum(ending.stats.prompt_tokens for ending in firsts)
        completion_tokens = sum(ending.token_count for ending in endings)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(ending.reused for ending in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(ending.accepted_predictions for ending in endings),
                "rejected_prediction_tokens": sum(ending.rejected_predictions for ending in endings),
            },
        }


class TextCompletion(_OpenAiExchange):
    id_prefix = "cmpl"
    reply_object = event_object = "text_completion"
    always_streams_usage = True  # as llama.cpp does

    def read_options(self, fields: Fields) -> None:
        super().read_options(fields)
        if fields.get("logprobs") is not None and fields.get("logprobs") is not False:
            self.top_logprob_count = fields.integer("logprobs", 0, 0, MOST_TOP_LOGPROBS)
        self._characters: Counter[int] = Counter()  # that each choice's tokens have begun

    def choice(self, index: int, update: Update) -> Json:
        if not self._wants_logprobs(update):
            return {"text": update.text, "logprobs": None}
        spellings, offsets = list(map(self.texts.token_bytes, update.tokens)), []
        for data in spellings:
            offsets.append(self._characters[index])
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in data)
        logprobs = {
            "tokens": map(_distinct_text, spellings),
            "token_logprobs": (max(logprob, LEAST_LOGPROB) for logprob in update.logprobs),
            "top_logprobs": (
                {
                    _distinct_text(bytes(one["bytes"])): one["logprob"]
                    for one in [*entry["top_logprobs"], entry]
                }
                for entry in self.token_logprobs(update)
            ),
            "text_offset": offsets,
            "content": self.token_logprobs(update),  # where llama.cpp has them
        }
        return {"text": update.text, "logprobs": logprobs}


class ChatCompletion(_OpenAiExchange):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def read_options(self, fields: Fields) -> None:
        super().read_options(fields)
        count = fields.integer("top_logprobs", 0, 0, MOST_TOP_LOGPROBS)
        if fields.switch("logprobs"):
            self.top_logprob_count = count
        elif count:
            raise bad_field("top_logprobs", "needs logprobs; set that to true")
        self._begun: set[int] = set()

    def read_prompts(self, fields: Fields) -> tuple[list[EncodedPrompt], bool]:
        given = fields.get("messages")
        if not isinstance(given, list) or not 1 <= len(given) <= MOST_MESSAGES:
            raise bad_field("messages", f"must be a list of 1 to {MOST_MESSAGES} messages")
        messages = [_message(f"messages[{index}]", message) for index, message in enumerate(given)]
        has_crlf = any("\r\n" in message["content"] for message in messages)
        return [self.texts.conversation(messages, self.settings.src_length)], has_crlf

    def events(self, index: int, update: Update) -> Iterator[Json]:
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""}
            yield self._event({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
        yield from super().events(index, update)

    def choice(self, index: int, update: Update) -> Json:
        logprobs = {"content": self.token_logprobs(update)} if self._wants_logprobs(update) else None
        if self.is_streamed:
            return {"delta": {} if update.ending else {"content": update.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": update.text}, "logprobs": logprobs}


def _message(field: str, message: object) -> Json:
    if not isinstance(message, dict):
        raise bad_field(field, "must be an object with role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        lack = "; tools are not supported" if role in ("tool", "function") else ""
        raise bad_field(f"{field}.role", f"must be one of {', '.join(_ROLES)}{lack}")
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise bad_field(f"{field}.{name}", "is not supported; leave it out")
    return {"role": _ROLES[role], "content": text_of(f"{field}.content", message.get("content"))}


def _distinct_text(data: bytes) -> str:
    """Parts of characters are spelt as bytes, as OpenAI does, so that they differ as keys."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
