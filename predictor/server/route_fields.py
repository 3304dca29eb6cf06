"""The fields that are not settings, declared once for their readers and for /openapi.json."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from predictor.options.kinds import Boolean, Integer
from predictor.server.encoding import Json
from predictor.server.field_names import LACKING_IN_MESSAGES, ROLES, SAMPLER_ORDERS
from predictor.server.json_schema import (
    BOOLEAN,
    INTEGER,
    NULL,
    OBJECT,
    STRING,
    array,
    described,
    either,
    exactly,
    record,
)
from predictor.server.texts import MOST_CHARACTERS

MOST_CHOICES = 128  # of one request: its prompts times n
MOST_MESSAGES = 16384
LONGEST_SALT = 1024

T = TypeVar("T", Boolean, Integer, Json)


@dataclass(frozen=True)
class Field(Generic[T]):
    name: str
    takes: T  # a kind, which checks the value; or the schema of a structure, which has a reader of its own
    help: str
    off: tuple[object, ...] = ()  # what counts as left out, besides null
    is_required: bool = False


_TOKEN = INTEGER | {"minimum": 0}
_PIECES = array(either(STRING, _TOKEN))
_ONE_PROMPT = either(STRING, _PIECES | {"minItems": 1})
_TEXT = either(STRING, array(record({"type": exactly("text"), "text": STRING})))
TOOL_CALL = record(
    {"function": record({"name": STRING, "arguments": STRING})}, {"id": STRING, "type": exactly("function")}
)
_MESSAGE = record(
    {"role": exactly(*ROLES)},
    {
        "content": described(either(_TEXT, NULL), "Only the assistant's may be null or left out."),
        "name": either(STRING, NULL),
        "tool_calls": either(array(TOOL_CALL), NULL),
        "tool_call_id": either(STRING, NULL),
        "reasoning_content": either(STRING, NULL),
        **dict.fromkeys(LACKING_IN_MESSAGES, described(exactly(None, "", [], {}), "Not supported.")),
    },
) | {"if": record({"role": exactly("assistant")}), "else": record({"content": _TEXT})}
_MESSAGES = array(_MESSAGE, minItems=1, maxItems=MOST_MESSAGES)
_INPUT = either(STRING | {"maxLength": MOST_CHARACTERS}, _PIECES | {"maxItems": MOST_CHARACTERS})
_TOP_LOGPROBS = Integer(0, 20)

# Of every route that generates
STREAM = Field("stream", Boolean(), "Send the answer as server-sent events, while it is written.")
N = Field("n", Integer(1, MOST_CHOICES), f"Choices for each prompt, 1 unless given; {MOST_CHOICES} in all.")
N_CMPL = Field("n_cmpl", N.takes, "llama.cpp's name for n, which it overrides.", off=(0,))
CACHE_SALT = Field(
    "cache_salt",
    STRING | {"minLength": 1, "maxLength": LONGEST_SALT},
    "With the API key, it names the scope whose cached text and draft memory the request shares.",
)
PREDICTION = Field(
    "prediction",
    record({"type": exactly("content"), "content": _TEXT}),
    f"Up to {MOST_CHARACTERS} characters that the answer will probably resemble. Drafts are copied from "
    "them, and the model never sees them.",
)
SAMPLERS = Field(
    "samplers",
    array(STRING),
    f"Sets temperature_last. It must keep the order {' or '.join(map(str, SAMPLER_ORDERS.values()))}; "
    "any other sampler that is on must stand where llama.cpp has it.",
)
DO_SAMPLE = Field("do_sample", Boolean(), "Sets decode_strategy to sampling, or else to greedy_search.")
ADD_SPECIAL_TOKENS = Field(
    "add_special_tokens",
    Boolean(),
    "Add the tokenizer's start token. Unless given, only a prompt gets it. With messages, whose template "
    "adds it, true is refused if there is one.",
)
ADD_SPECIAL = Field("add_special", Boolean(), "llama.cpp's name for add_special_tokens.")
RESPONSE_FORMAT = Field(
    "response_format",
    either(
        record({"type": exactly("text", "json_object")}, {"schema": OBJECT}),
        record({"type": exactly("json_schema"), "json_schema": record({"schema": OBJECT})}),
        record({"type": exactly("structural_tag"), "structures": array(OBJECT), "triggers": array(STRING)}),
    ),
    "Sets json_schema, to any object or to the given schema. Its name and strict have no effect.",
    off=({},),
)
STRUCTURED_OUTPUTS = Field(
    "structured_outputs",
    record(
        {},
        {
            "json": either(OBJECT, STRING),
            "json_object": BOOLEAN,
            "regex": STRING,
            "choice": array(STRING),
            "grammar": STRING,
            "structural_tag": either(OBJECT, STRING),
        },
    )
    | {"additionalProperties": either(BOOLEAN, NULL)},
    "vLLM's way to give one constraint.",
)
NO_ECHO = Field("echo", exactly(False), "It is for /v1/completions alone.")
ADD_GENERATION_PROMPT = Field("add_generation_prompt", Boolean(), "The opposite of continue_final_message.")

PROMPT = Field(
    "prompt",
    either(STRING, _PIECES | {"contains": _TOKEN}, array(_ONE_PROMPT, minItems=1, maxItems=MOST_CHOICES)),
    "What to continue, without a template: text, or a list of token ids among which may be text. "
    "Any other list holds several prompts.",
    is_required=True,
)
MESSAGES = Field("messages", _MESSAGES, "The conversation, for the chat template.", is_required=True)

# OpenAI's
STREAM_OPTIONS = Field(
    "stream_options",
    record({}, {"include_usage": either(BOOLEAN, NULL)}),
    "With include_usage, a stream has one more event, with the usage and no choices.",
)
LOGPROB_COUNT = Field(
    "logprobs",
    _TOP_LOGPROBS,
    "Give each token's logprob, and this many of the most likely tokens in its place.",
    off=(False,),
)
ECHO = Field(
    "echo",
    Boolean(),
    "Give the prompt before the answer, with its logprobs if any. max_tokens may then be 0.",
)
LOGPROBS = Field("logprobs", Boolean(), "Give each token's logprob.")
TOP_LOGPROBS = Field(
    "top_logprobs", _TOP_LOGPROBS, "Give this many of the most likely tokens in each place. Needs logprobs."
)

# Of OpenAI's responses
INPUT = Field(
    "input",
    either(STRING, array(OBJECT, minItems=1)),
    "A user's message, or items: message, function_call, function_call_output and reasoning.",
    is_required=True,
)
RESPONSE_FIELDS = (
    INPUT,
    Field("instructions", STRING, "The system message."),
    Field("tools", array(OBJECT), "Flat functions. Tools of other types are not offered to the model."),
    Field("tool_choice", either(STRING, OBJECT), "none, auto, required, or a function by its name."),
    Field("text", record({}, {"format": OBJECT}), "Its format is a flat response_format."),
    Field("reasoning", record({}, {"effort": either(STRING, NULL)}), "Its effort is reasoning_effort."),
)

# Anthropic's
TURNS = Field(
    "messages",
    array(
        record({"role": exactly("user", "assistant", "system"), "content": either(STRING, array(OBJECT))}),
        minItems=1,
    ),
    "The conversation. Its blocks are text, thinking, tool_use and tool_result.",
    is_required=True,
)
MESSAGE_FIELDS = (
    TURNS,
    Field("system", _TEXT, "The system message."),
    Field(
        "tools", array(OBJECT), "Each with a name and an input_schema. Others are not offered to the model."
    ),
    Field("tool_choice", record({"type": exactly("auto", "any", "tool", "none")}), "Sets tool_choice."),
    Field(
        "thinking",
        record({"type": exactly("enabled", "adaptive", "disabled")}),
        "Turns thinking on or off. Its budget_tokens has no effect.",
    ),
    Field("output_config", OBJECT, "Its format holds a json_schema, and its effort is reasoning_effort."),
)

# llama.cpp's
N_PROBS = Field(
    "n_probs", Integer(0, 100), "Above 0, give each token's logprob, and this many of the most likely tokens."
)
RETURN_TOKENS = Field("return_tokens", Boolean(), "Fill in tokens, which a stream always does.")

# Of /tokenize and /detokenize
INPUTS = (
    Field("content", _INPUT, "Text, or a list of text and token ids."),
    Field("prompt", _INPUT, "As content, for the tokens that a completion would feed the model."),
    Field("messages", _MESSAGES, "A conversation, for the tokens that a chat would feed the model."),
)
FOREIGN_INPUTS = tuple(
    Field(name, NULL, "Refused, as it would be ignored; give content.")
    for name in ("text", "input", "inputs")
)
RETURN_TOKEN_STRS = Field("return_token_strs", Boolean(), "Give each token's spelling in the vocabulary.")
WITH_PIECES = Field("with_pieces", Boolean(), "Give each token as an object, with its text.")
TOKENS = Field("tokens", array(_TOKEN, maxItems=MOST_CHARACTERS), "The token ids to spell.")
