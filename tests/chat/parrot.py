"""Tiny models with each family's markers, which try to say what their last message dictates."""

import json
import re

from tokenizers import AddedToken, Tokenizer

from predictor import Verdict, Verifier
from tests.tiny_model import write_tiny_model

END = 258
_TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}CALLS<|end|>{% endfor %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\nOPENING{% endif %}"
_OFF = "{% if enable_thinking is false %}<think></think>{% endif %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


def _template(call="", opening="", tools=_TOOLS):
    calls = f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"
    return tools + _TURNS.replace("CALLS", calls) + _PROMPT.replace("OPENING", opening)


_HERMES = f'<tool_call>{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}</tool_call>'
_QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_TAGGED = (
    f"<tool_call><function={_NAME}>{{% for k, v in c.function.arguments | items %}}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
)
_ID = "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
# The template, the added tokens, and the special ones.
FAMILIES = {
    "described": (_template(tools=""), [], []),
    "qwen3": (_template(_HERMES, _OFF), _QWEN_TOKENS, []),
    "qwen3.5": (_template(_TAGGED, "<think>\n"), _QWEN_TOKENS, []),
    "hermes in text": (_template(_HERMES), [], []),
    "llama": (
        "{# <|start_header_id|> #}" + _template(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}'),
        [],
        ["<|python_tag|>"],
    ),
    "mistral": (_template(f"{_ID}[TOOL_CALLS]{_NAME}{_ARGUMENTS}"), [], ["[TOOL_CALLS]"]),
    "magistral": (
        _template(f"{_ID}[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"),
        [],
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "granite": (
        "{# <|start_of_role|> <|tool_call|> <think></think> <response> #}" + _template(),
        [],
        ["<|tool_call|>"],
    ),
    "lfm2": (
        "{# List of tools: <|im_start|> #}" + _template(),
        [],
        ["<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "ernie": ("{# <response> #}" + _template(_HERMES, "<think>\n"), _QWEN_TOKENS, []),
}


def write_family(folder, name):
    template, added, special = FAMILIES[name]
    folder = write_tiny_model(folder, vocab_size=272, max_position_embeddings=4096)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def say(text):
    """What a message must hold for that to be the answer."""
    return f"SAY {json.dumps(text).encode().hex()}."


class Parrot(Verifier):
    sees_empty_drafts = True

    def on_model_loaded(self, model):
        self.tokenizer = model.tokenizer

    def verify(self, draft, rows, request):
        orders = re.findall(
            r"SAY ([0-9a-f]+)\.", self.tokenizer.decode(request.tokens[: request.prompt_length])
        )
        script = (
            self.tokenizer.encode(json.loads(bytes.fromhex(orders[-1])))[request.output_length :]
            if orders
            else []
        )
        count = 0
        while (
            draft.tokens[count : count + 1]
            and list(draft.tokens[count : count + 1]) == script[count : count + 1]
        ):
            count += 1
        return Verdict(range(count), [*script, END][count] if orders else rows[0].drawn)


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


TOOLS = [
    function(
        "weather", ["city"], city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 9}
    ),
    function("weather_alert"),
]
