"""What each route takes and gives."""

from dataclasses import dataclass

from predictor.server import anthropic_api, llama_api, openai_api, responses_api
from predictor.server.encoding import Json
from predictor.server.json_schema import STRING, array, either, exactly, named
from predictor.server.request_schemas import body

_chat, _text, _llama = openai_api.ChatCompletion, openai_api.TextCompletion, llama_api.Completion
_response, _message = responses_api.Response, anthropic_api.Message
_DONE = exactly("[DONE]")

REQUESTS: dict[str, Json] = {
    "ChatCompletionRequest": body(_chat.takes, _chat.defaults),
    "TextCompletionRequest": body(_text.takes, _text.defaults),
    "ResponseRequest": body(_response.takes, _response.defaults, is_translated=True),
    "MessageRequest": body(_message.takes, _message.defaults, is_translated=True),
    "CompletionRequest": body(_llama.takes, _llama.defaults),
    "TokenizeRequest": body(llama_api.TOKENIZE_TAKES),
    "DetokenizeRequest": body(llama_api.DETOKENIZE_TAKES),
}


@dataclass(frozen=True)
class Operation:
    summary: str
    reply: Json
    request: str | None = None  # its name in REQUESTS
    event: Json | None = None  # the data of each, if it can stream
    media_type: str = "application/json"
    error: str = "Error"  # its name in REPLIES

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"


CHAT = Operation(
    "Answer a conversation, as OpenAI does",
    named("ChatCompletion"),
    "ChatCompletionRequest",
    either(named("ChatCompletionChunk"), _DONE),
)
TEXT = Operation(
    "Continue a prompt, as OpenAI does",
    named("TextCompletion"),
    "TextCompletionRequest",
    either(named("TextCompletionChunk"), _DONE),
)
RESPONSE = Operation(
    "Answer a conversation, as OpenAI's responses do",
    named("Response"),
    "ResponseRequest",
    named("NamedEvent"),
)
MESSAGE = Operation(
    "Answer a conversation, as Anthropic does",
    named("Message"),
    "MessageRequest",
    named("NamedEvent"),
    error="AnthropicError",
)
COUNT = Operation(
    "Count the tokens that /v1/messages would read",
    named("TokenCount"),
    "MessageRequest",
    error="AnthropicError",
)
COMPLETION = Operation(
    "Continue a prompt, as llama.cpp does; several choices come as a list",
    either(named("Completion"), array(named("Completion"), minItems=2)),
    "CompletionRequest",
    either(named("CompletionChunk"), named("Completion")),
)
TOKENIZE = Operation(
    "Turn just one of content, prompt and messages into tokens", named("Tokens"), "TokenizeRequest"
)
DETOKENIZE = Operation(
    "Turn tokens into text, with special ones spelt out", named("Text"), "DetokenizeRequest"
)
MODELS = Operation("List the one model that is served", named("Models"))
MODEL = Operation("Show the model of this name", named("Model"))
HEALTH = Operation("Tell whether the model is ready", named("Health"))
PROPS = Operation("Show the model, its context and the defaults of /completion", named("Props"))
SLOTS = Operation("Show each slot's progress and settings", array(named("Slot")))
METRICS = Operation("Give the metrics in Prometheus's format", STRING, media_type="text/plain")
OPENAPI = Operation("Give this document", {"type": "object"})
