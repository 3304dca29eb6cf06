"""OpenAI's /v1/completions and /v1/chat/completions."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

from predictor.engine.generation import assistant_message, thoughts_and_calls
from predictor.server import route_fields as declared
from predictor.server.chat import ChatExchange
from predictor.server.encoding import Json
from predictor.server.errors import bad_field
from predictor.server.exchange import OPENAI_DEFAULTS, Exchange, timings
from predictor.server.fields import Fields
from predictor.server.logprobs import Aligner, News, columns, entries
from predictor.server.messages import Ending, Ready, Update
from predictor.server.texts import Texts


class _OpenAiExchange(Exchange):
    defaults = OPENAI_DEFAULTS
    takes = (*Exchange.takes, declared.STREAM_OPTIONS)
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
        self.calls: Counter[int] = Counter()  # of each choice, so far
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.event_object if self.is_streamed else self.reply_object,
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": "predictor",
        }

    @abstractmethod
    def choice(self, index: int, news: News) -> Json:
        """Its content and logprobs."""

    def reply(self, choices: Sequence[News]) -> Json:
        self._endings = {index: choice.ending for index, choice in enumerate(choices) if choice.ending}
        listed = [self._choice(index, choice) for index, choice in enumerate(choices)]
        return self._head | {"choices": listed, "usage": self._usage(), "timings": self._timings()}

    def events(self, index: int, news: News) -> Iterator[Json]:
        if news.text or news.placed or news.asides:
            yield self._event(self._choice(index, news._replace(ending=None)))
        if not news.ending:
            return
        self._endings[index] = news.ending
        empty = news._replace(text="", placed=(), asides=())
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

    def _choice(self, index: int, news: News) -> Json:
        choice, ending = self.choice(index, news), news.ending
        reason = ending and (
            "length" if ending.cause == "limit" else "tool_calls" if self.calls[index] else "stop"
        )
        return {"index": index, **choice, "finish_reason": reason}

    def _has_logprobs(self, news: News) -> bool:
        return bool(news.placed) or (self.top_logprob_count is not None and not self.is_streamed)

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
                "reasoning_tokens": sum(ending.reasoning_tokens for ending in endings),
                "accepted_prediction_tokens": sum(ending.accepted_predictions for ending in endings),
                "rejected_prediction_tokens": sum(ending.rejected_predictions for ending in endings),
            },
        }


class TextCompletion(_OpenAiExchange):
    takes = (declared.PROMPT, *_OpenAiExchange.takes, declared.LOGPROB_COUNT, declared.ECHO)
    id_prefix = "cmpl"
    reply_object = event_object = "text_completion"
    always_streams_usage = True  # as llama.cpp does

    def __init__(self, fields: Fields, model: Ready, texts: Texts, scope: str | None) -> None:
        self._only_echoes = fields.switch(declared.ECHO) and fields.get("max_tokens") == 0
        if self._only_echoes:  # reading a prompt yields a token, which is dropped
            fields.set("max_tokens", 1)
        super().__init__(fields, model, texts, scope)
        self._beginnings = [pieces[:1] for pieces in fields.raw_prompts()] if self.echoes else []

    def news(self, index: int, update: Update) -> News:
        if self._only_echoes and update.ending:
            ending = update.ending._replace(cause="limit", token_count=0)
            update = update._replace(text="", tokens=[], logprobs=[], top_logprobs=[], ending=ending)
        return super().news(index, update)

    def aligner(self, prompt: int, first: Update) -> Aligner:
        if not self.echoes:
            return super().aligner(prompt, first)
        tokens, (beginning,) = self.prompts[prompt].token_ids, self._beginnings[prompt]
        is_written = not isinstance(beginning, str) or beginning.startswith(self.texts.spelling(tokens[0]))
        aligner = Aligner(self.texts, is_continued=False)
        aligner.echo(tokens, first.prompt_scores, unwritten=0 if is_written else 1)
        return aligner

    def read_options(self, fields: Fields) -> None:
        super().read_options(fields)
        if fields.get("logprobs") is not None and fields.get("logprobs") is not False:
            self.top_logprob_count = fields.integer(declared.LOGPROB_COUNT)

    def choice(self, index: int, news: News) -> Json:
        if not self._has_logprobs(news):
            return {"text": news.text, "logprobs": None}
        content = entries(news.placed, self.texts)  # where llama.cpp has them
        return {"text": news.text, "logprobs": columns(news.placed, self.texts) | {"content": content}}


class ChatCompletion(_OpenAiExchange, ChatExchange):
    takes = (
        declared.MESSAGES,
        *_OpenAiExchange.takes,
        declared.LOGPROBS,
        declared.TOP_LOGPROBS,
    )
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def read_options(self, fields: Fields) -> None:
        super().read_options(fields)
        count = fields.integer(declared.TOP_LOGPROBS)
        if fields.switch(declared.LOGPROBS):
            self.top_logprob_count = count
        elif count:
            raise bad_field("top_logprobs", "needs logprobs; set that to true")
        self._begun: set[int] = set()

    def events(self, index: int, news: News) -> Iterator[Json]:
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""}
            yield self._event({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
        yield from super().events(index, news)

    def choice(self, index: int, news: News) -> Json:
        logprobs = {"content": entries(news.placed, self.texts)} if self._has_logprobs(news) else None
        if self.is_streamed:
            return {"delta": {} if news.ending else self._delta(index, news), "logprobs": logprobs}
        thoughts, calls = thoughts_and_calls(news.asides)
        self.calls[index] = len(calls)
        return {
            "message": assistant_message(news.text, thoughts, calls) | _thoughts(thoughts),
            "logprobs": logprobs,
        }

    def _delta(self, index: int, news: News) -> Json:
        delta = _thoughts("".join(part.text for part in news.asides if part.kind == "reasoning"))
        if news.text or not news.asides:
            delta["content"] = news.text
        calls: list[Json] = []
        for part in news.asides:
            if part.kind == "call":
                function = {"name": part.text, "arguments": ""}
                calls.append(
                    {"index": self.calls[index], "id": part.call_id, "type": "function", "function": function}
                )
                self.calls[index] += 1
            elif part.kind == "arguments":
                calls = calls or [{"index": self.calls[index] - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += part.text
        return delta | {"tool_calls": calls} if calls else delta


def _thoughts(text: str) -> Json:
    """Under llama.cpp's name and vLLM's."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
