"""The schemas of replies. Later releases may add keys, so none is closed."""

from predictor.server.encoding import Json
from predictor.server.errors import ERROR_TYPES
from predictor.server.json_schema import (
    BOOLEAN,
    INTEGER,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    array,
    described,
    either,
    exactly,
    named,
    record,
)
from predictor.server.openai_api import ChatCompletion, TextCompletion
from predictor.server.route_fields import TOOL_CALL


def _each(schema: Json, names: str) -> Json:
    return dict.fromkeys(names.split(), schema)


def _openai(kind: str, choice: Json, logprobs: Json, is_event: bool) -> Json:
    reason = exactly("stop", "length", "tool_calls")
    choice = choice | {
        "index": INTEGER,
        "logprobs": either(logprobs, NULL),
        "finish_reason": either(reason, NULL) if is_event else reason,
    }
    head = _each(STRING, "id model system_fingerprint") | {
        "object": exactly(kind),
        "created": INTEGER,
        "choices": array(record(choice)),
    }
    totals = {"usage": named("Usage"), "timings": named("Timings")}
    return record(head, totals) if is_event else record(head | totals)


_BYTES = array(INTEGER | {"minimum": 0, "maximum": 255})
_TOKEN = {"id": INTEGER, "token": STRING, "bytes": _BYTES, "logprob": either(NUMBER, NULL)}
_LOGPROBS = array(named("TokenLogprobs"))
_CHAT_LOGPROBS = record({"content": _LOGPROBS})
_TEXT_LOGPROBS = record(
    {
        "tokens": array(STRING),
        "token_logprobs": array(either(NUMBER, NULL)),
        "top_logprobs": array(either({"type": "object", "additionalProperties": NUMBER}, NULL)),
        "text_offset": array(INTEGER),
        "content": _LOGPROBS,
    }
)
_MESSAGE = {"role": exactly("assistant"), "content": either(STRING, NULL)}
_THOUGHTS = _each(STRING, "reasoning_content reasoning")
_CALL_DELTA = record(
    {"index": INTEGER, "function": record({"arguments": STRING}, {"name": STRING})},
    {"id": STRING, "type": exactly("function")},
)
_TYPED = record({"type": STRING}) | {"additionalProperties": True}

_PARAMETERS = {
    **_each(INTEGER, "seed top_k repeat_last_n max_tokens n_predict speculative.n_min"),
    **_each(NUMBER, "temperature top_p min_p speculative.p_min"),
    **_each(NUMBER, "repeat_penalty presence_penalty frequency_penalty"),
    "ignore_eos": BOOLEAN,
    "samplers": array(STRING),
    "speculative.n_max": either(INTEGER, NULL),
    "speculate_verify_strategy": either(STRING, NULL),
}
_OWN_PARAMETERS = {
    "stop": array(STRING),
    "logit_bias": array(record({"token": INTEGER, "bias": NUMBER})),
    "stream": BOOLEAN,
    "n_probs": INTEGER,
}
_TOLD = _each(INTEGER, "index id_slot tokens_predicted tokens_evaluated") | {
    "content": STRING,
    "tokens": array(INTEGER),
}
_SUMMARY = {
    "stop": exactly(True),
    **_each(STRING, "model prompt stopping_word"),
    **_each(BOOLEAN, "has_new_line truncated"),
    "generation_settings": record(_PARAMETERS | _OWN_PARAMETERS),
    "stop_type": exactly("eos", "word", "limit"),
    "tokens_cached": INTEGER,
    "timings": named("Timings"),
}
_PROBABILITIES = {"completion_probabilities": _LOGPROBS}

REPLIES: dict[str, Json] = {
    "ChatCompletion": _openai(
        ChatCompletion.reply_object,
        {"message": record(_MESSAGE, _THOUGHTS | {"tool_calls": array(TOOL_CALL)})},
        _CHAT_LOGPROBS,
        is_event=False,
    ),
    "ChatCompletionChunk": _openai(
        ChatCompletion.event_object,
        {"delta": record({}, _MESSAGE | _THOUGHTS | {"tool_calls": array(_CALL_DELTA)})},
        _CHAT_LOGPROBS,
        is_event=True,
    ),
    "TextCompletion": _openai(TextCompletion.reply_object, {"text": STRING}, _TEXT_LOGPROBS, is_event=False),
    "TextCompletionChunk": _openai(
        TextCompletion.event_object, {"text": STRING}, _TEXT_LOGPROBS, is_event=True
    ),
    "Completion": described(
        record(_TOLD | _SUMMARY, _PROBABILITIES), "One choice. In a stream it is its end, without text."
    ),
    "CompletionChunk": record(_TOLD | {"stop": exactly(False)}, _PROBABILITIES),
    "Response": record(
        {
            **_each(STRING, "id model"),
            "object": exactly("response"),
            "created_at": INTEGER,
            "status": exactly("completed", "incomplete"),
            "error": NULL,
            "incomplete_details": either(record({"reason": exactly("max_output_tokens")}), NULL),
            "output": described(array(_TYPED), "Items of the types reasoning, message and function_call."),
            **_each(BOOLEAN, "parallel_tool_calls store"),
            "tool_choice": either(STRING, OBJECT),
            "tools": array(_TYPED),
            **_each(NUMBER, "temperature top_p"),
            "usage": record(
                {
                    **_each(INTEGER, "input_tokens output_tokens total_tokens"),
                    "input_tokens_details": record({"cached_tokens": INTEGER}),
                    "output_tokens_details": record({"reasoning_tokens": INTEGER}),
                }
            ),
        }
    ),
    "Message": record(
        {
            **_each(STRING, "id model"),
            "type": exactly("message"),
            "role": exactly("assistant"),
            "content": described(array(_TYPED), "Blocks of the types thinking, text and tool_use."),
            "stop_reason": exactly("end_turn", "tool_use", "max_tokens", "stop_sequence"),
            "stop_sequence": either(STRING, NULL),
            "usage": record(_each(INTEGER, "input_tokens cache_read_input_tokens output_tokens")),
        }
    ),
    "NamedEvent": described(_TYPED, "As its protocol has it. Its type is also the event's name."),
    "TokenCount": record({"input_tokens": INTEGER}),
    "TokenLogprobs": record(_TOKEN | {"top_logprobs": array(record(_TOKEN))}),
    "Usage": record(
        {
            **_each(INTEGER, "prompt_tokens completion_tokens total_tokens"),
            "prompt_tokens_details": record({"cached_tokens": INTEGER}),
            "completion_tokens_details": record(
                _each(INTEGER, "reasoning_tokens accepted_prediction_tokens rejected_prediction_tokens")
            ),
        }
    ),
    "Timings": record(
        {
            **_each(INTEGER, "cache_n prompt_n predicted_n"),
            **_each(NUMBER, "prompt_ms prompt_per_token_ms prompt_per_second"),
            **_each(NUMBER, "predicted_ms predicted_per_token_ms predicted_per_second"),
        },
        _each(described(INTEGER, "Only if anything was drafted."), "draft_n draft_n_accepted"),
    ),
    "Tokens": record(
        {"tokens": array(either(INTEGER, record({"id": INTEGER, "piece": either(STRING, _BYTES)})))},
        {
            **_each(described(INTEGER, "Only for a prompt or messages."), "count max_model_len"),
            "token_strs": array(STRING),
        },
    ),
    "Text": record({"content": STRING}),
    "Health": record({"status": exactly("ok")}),
    "Model": record(
        {
            **_each(STRING, "id owned_by"),
            "object": exactly("model"),
            "created": INTEGER,
            "meta": record(_each(INTEGER, "n_vocab n_ctx")),
        }
    ),
    "Models": record({"object": exactly("list"), "data": array(named("Model"))}),
    "Parameters": described(record(_PARAMETERS), "Settings, under llama.cpp's names."),
    "Props": record(
        {
            **_each(STRING, "model_alias model_path build_info"),
            "default_generation_settings": record({"params": named("Parameters"), "n_ctx": INTEGER}),
            "total_slots": INTEGER,
            "modalities": record(_each(BOOLEAN, "vision audio")),
        }
    ),
    "Slot": record(
        {
            **_each(INTEGER, "id id_task n_ctx"),
            **_each(BOOLEAN, "is_processing speculative"),
            "next_token": array(record({"has_next_token": BOOLEAN} | _each(INTEGER, "n_decoded n_remain"))),
            "params": named("Parameters"),
        }
    ),
    "Error": record(
        {
            "error": record(
                {
                    "code": described(INTEGER, "The HTTP status."),
                    "message": STRING,
                    "type": exactly(*ERROR_TYPES),
                    "param": described(either(STRING, NULL), "The field at fault, as the client spelt it."),
                },
                _each(
                    described(INTEGER, "Of a prompt that is too long, if counted."), "n_prompt_tokens n_ctx"
                ),
            )
        },
    ),
}
REPLIES["AnthropicError"] = record(REPLIES["Error"]["properties"], {"type": exactly("error")})
