"""llama.cpp's /completion, /tokenize and /detokenize, and its names for the settings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from predictor.arguments import MAX_TOKENS, GenerationSettings
from predictor.server import route_fields as declared
from predictor.server.conversation import conversation_tokens
from predictor.server.encoding import Json
from predictor.server.errors import bad_field
from predictor.server.exchange import SERVING_DEFAULTS, Exchange, timings
from predictor.server.field_names import SAMPLER_ORDERS
from predictor.server.fields import Fields, pieces_of
from predictor.server.logprobs import News, entries
from predictor.server.texts import Texts, refuse_long_text

TOKENIZE_TAKES: tuple[declared.Field[Any], ...] = (
    *declared.INPUTS,
    declared.ADD_SPECIAL_TOKENS,
    declared.ADD_SPECIAL,
    declared.RETURN_TOKEN_STRS,
    declared.WITH_PIECES,
    declared.ADD_GENERATION_PROMPT,
    *declared.FOREIGN_INPUTS,
)
DETOKENIZE_TAKES = (declared.TOKENS,)
_INPUTS = [field.name for field in declared.INPUTS]


class Completion(Exchange):
    takes = (declared.PROMPT, *Exchange.takes, declared.N_PROBS, declared.RETURN_TOKENS)
    defaults = SERVING_DEFAULTS | {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "penalty_window": 64,
        "temperature_last": True,
    }

    def read_options(self, fields: Fields) -> None:
        self.top_logprob_count = fields.integer(declared.N_PROBS) or None
        self._returns_tokens = fields.switch(declared.RETURN_TOKENS)
        self._streamed: Counter[int] = Counter()  # tokens, of each choice
        self._with_new_line: set[int] = set()

    def reply(self, choices: Sequence[News]) -> Json | list[Json]:
        replies = []
        for index, choice in enumerate(choices):
            replies.append(self._told(index, choice) | self._summary(index, choice))
            if not self._returns_tokens:
                replies[-1]["tokens"] = []
        return replies if len(replies) > 1 else replies[0]

    def events(self, index: int, news: News) -> Iterator[Json]:
        if news.tokens:
            yield self._told(index, news)
        if news.ending:
            yield self._told(index, news._replace(text="", tokens=[], placed=())) | self._summary(index, news)

    def _told(self, index: int, news: News) -> Json:
        self._streamed[index] += len(news.tokens)
        if "\n" in news.text:
            self._with_new_line.add(index)
        told = {
            "index": index,
            "content": news.text,
            "tokens": news.tokens,
            "stop": False,
            "id_slot": news.slot,
            "tokens_predicted": self._streamed[index],
            "tokens_evaluated": len(self.prompts[index // self.choices_each].token_ids),
        }
        if self.top_logprob_count and news.tokens:
            told["completion_probabilities"] = entries(news.placed, self.texts)
        return told

    def _summary(self, index: int, news: News) -> Json:
        ending, settings, prompt = news.ending, self.settings, self.prompts[index // self.choices_each]
        assert ending
        private = {
            "stop": settings.stop,
            "logit_bias": [{"token": token, "bias": bias} for token, bias in settings.logit_bias.items()],
            "stream": self.is_streamed,
            "n_probs": self.top_logprob_count or 0,
        }
        filled_context = ending.cause == "limit" and ending.token_count < settings.max_length
        return {
            "stop": True,
            "model": self.model_name,
            "generation_settings": parameters(settings) | private,
            "prompt": self.texts.decode(prompt.token_ids),
            "has_new_line": index in self._with_new_line,
            "truncated": prompt.was_cut or filled_context,
            "stop_type": ending.cause,
            "stopping_word": ending.stop_string or "",
            "tokens_cached": len(prompt.token_ids) + ending.token_count - 1,
            "timings": timings([ending]),
        }


def parameters(settings: GenerationSettings) -> Json:
    """The settings under llama.cpp's names, without any that hold a client's text."""
    limit = -1 if settings.max_length == MAX_TOKENS else settings.max_length
    strategy, window = settings.speculate_verify_strategy, settings.penalty_window
    return {
        "seed": -1 if settings.seed is None else settings.seed,
        "temperature": 0.0 if settings.greedy else settings.temperature,
        "top_k": settings.top_k,
        "top_p": settings.top_p,
        "min_p": settings.min_p,
        "repeat_last_n": -1 if window in (None, MAX_TOKENS) else window,
        "repeat_penalty": settings.repetition_penalty,
        "presence_penalty": settings.presence_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "max_tokens": limit,
        "n_predict": limit,
        "ignore_eos": settings.ignore_eos,
        "samplers": SAMPLER_ORDERS[settings.temperature_last],
        "speculative.n_max": settings.speculate_max_draft_token_num,
        "speculative.n_min": settings.speculate_min_draft_token_num,
        "speculative.p_min": settings.speculate_min_confidence,
        "speculate_verify_strategy": strategy if isinstance(strategy, str) else None,
    }


def tokenize(fields: Fields, texts: Texts) -> Json:
    """llama.cpp's takes `content`. vLLM's takes what a completion or a chat would, and gives its tokens."""
    given = [field.name for field in (*declared.INPUTS, *declared.FOREIGN_INPUTS) if fields.has(field)]
    field = given[-1] if given else "content"
    if len(given) > 1 or field not in _INPUTS:
        raise bad_field(field, f"would be ignored; give just one of {', '.join(_INPUTS)}")
    if field == "messages":
        tokens = conversation_tokens(fields, texts, SERVING_DEFAULTS)
    else:
        fields.refuse_chat_settings()
        pieces = pieces_of(field, fields.get(field)) if given else []
        refuse_long_text(field, sum(len(piece) if isinstance(piece, str) else 1 for piece in pieces))
        tokens = texts.encode(field, pieces, fields.adds_special_tokens(default=field == "prompt"))
    reply: Json = {"tokens": tokens}
    if field != "content":
        reply.update(count=len(tokens), max_model_len=texts.context)
    if fields.switch(declared.RETURN_TOKEN_STRS):
        reply["token_strs"] = map(texts.spelling, tokens)
    if fields.switch(declared.WITH_PIECES):
        reply["tokens"] = ({"id": token, "piece": _piece(texts.spelt_bytes(token))} for token in tokens)
    return reply


def detokenize(fields: Fields, texts: Texts) -> Json:
    tokens = [] if fields.get("tokens") is None else fields.get("tokens")
    if not isinstance(tokens, list) or not set(map(type, tokens)) <= {int}:
        raise bad_field("tokens", "must be a list of token ids")
    refuse_long_text("tokens", len(tokens))
    texts.require_known("tokens", tokens)
    return {"content": texts.decode(tokens)}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
