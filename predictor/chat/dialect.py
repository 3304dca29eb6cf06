"""How a model writes its thoughts and its tool calls, found from its chat template."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from predictor.errors import PredictorError
from predictor.text.prompt import Messages
from predictor.text.tokenizer import Framing, Tokenizer


class CallFormat(NamedTuple):
    """Calls are an opener, `before`, a name, `middle`, the arguments, and then `after`, or `between` and the
    next name. A grammar holds the model to just these spellings.
    """

    openers: tuple[str, ...]
    before: str
    middle: str
    between: str | None  # None if an answer has one call at most
    after: str
    has_tagged_arguments: bool = False  # each between PARAMETER and PARAMETER_END, and not one JSON object
    needs_opener: bool = True  # if not, an answer may also begin with `before`
    no_call: str | None = None  # what may follow an opener in place of any call
    needs_short_ids: bool = False


PARAMETER, PARAMETER_NAME_END, PARAMETER_END = "<parameter=", ">\n", "\n</parameter>\n"
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_LFM2_OPEN, _LFM2_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"

HERMES = CallFormat((_OPEN,), f"\n{_NAME}", _ARGUMENTS, f"}}\n{_CLOSE}\n{_OPEN}\n{_NAME}", f"}}\n{_CLOSE}")
QWEN_XML = CallFormat(
    (_OPEN,),
    "\n<function=",
    ">\n",
    f"</function>\n{_CLOSE}\n{_OPEN}\n<function=",
    f"</function>\n{_CLOSE}",
    has_tagged_arguments=True,
)
LLAMA = CallFormat(("<|python_tag|>",), _NAME, '", "parameters": ', None, "}", needs_opener=False)
GRANITE = CallFormat(("<|tool_call|>", _OPEN), f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL = GRANITE._replace(openers=("[TOOL_CALLS]",), needs_short_ids=True)
MISTRAL_ARGS = CallFormat(("[TOOL_CALLS]",), "", "[ARGS]", "[TOOL_CALLS]", "", needs_short_ids=True)
# Its models prefer Python's calls inside these markers, and write JSON if asked to.
LFM2 = GRANITE._replace(openers=(_LFM2_OPEN,), after=f"}}]{_LFM2_CLOSE}")
# SmolLM2's. Any model whose template has no tools is asked for it in the system prompt.
DESCRIBED = GRANITE._replace(openers=(_OPEN,), after=f"}}]{_CLOSE}", no_call=f"[]{_CLOSE}")

# The first whose signs are all in the template is the model's.
_SIGNS = (
    (("<function=", PARAMETER, _OPEN), QWEN_XML),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL_ARGS),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE),
    ((_OPEN, "arguments"), HERMES),
    (("List of tools: ", "<|im_start|>"), LFM2),
    ((_LFM2_OPEN,), LFM2),
    (("<|start_header_id|>", '"parameters"'), LLAMA),
)
_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MARKERS = (
    _OPEN,
    _CLOSE,
    "<|python_tag|>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    *sum(_THINKING, ()),
    _LFM2_OPEN,
    _LFM2_CLOSE,
)
RESPONSE, RESPONSE_END = "<response>", "</response>"

# A marker that is one token stands in text as a lone surrogate, which no other tokens can spell.
FIRST_STAND_IN = 0xD800
_TRIAL = "7351902"


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.template_source
        ids = {marker: token for marker in _MARKERS if (token := tokenizer.token_id(marker)) is not None}
        self.stand_ins = {token: chr(FIRST_STAND_IN + number) for number, token in enumerate(ids.values())}
        self._spellings = {marker: self.stand_ins[token] for marker, token in ids.items()}
        self.thinking = next((pair for pair in _THINKING if pair[1] in source or pair[1] in ids), None)
        self.wraps_response = RESPONSE in source

    def spelt(self, text: str) -> str:
        """With its markers as the model's answers have them."""
        for marker, stand_in in self._spellings.items():
            text = text.replace(marker, stand_in)
        return text

    @cached_property
    def calls(self) -> CallFormat:
        source = self._tokenizer.template_source
        own = next((format for signs, format in _SIGNS if all(sign in source for sign in signs)), DESCRIBED)
        function = {"name": _TRIAL, "description": "a", "parameters": {"type": "object", "properties": {}}}
        return own if self._shows([_USER], tools=[{"type": "function", "function": function}]) else DESCRIBED

    @cached_property
    def spelt_calls(self) -> CallFormat:
        calls, spelt = self.calls, self.spelt
        texts = {name: spelt(text) for name, text in calls._asdict().items() if isinstance(text, str)}
        return calls._replace(openers=tuple(map(spelt, calls.openers)), **texts)  # type: ignore[arg-type]

    @cached_property
    def shows_calls(self) -> bool:
        return self.calls is not DESCRIBED and self._shows(_exchange(_TRIAL, "a"))

    @cached_property
    def shows_results(self) -> bool:
        return self.calls is not DESCRIBED and self._shows(_exchange("a", _TRIAL))

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([{"role": "system", "content": _TRIAL}, _USER])

    def _shows(self, messages: Messages, **variables: Any) -> bool:
        try:
            return _TRIAL in self._tokenizer.render(messages, Framing(variables))
        except PredictorError:
            return False


_USER = {"role": "user", "content": "a"}


def _exchange(name: str, result: str) -> Messages:
    call: Mapping[str, Any] = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": {}}}
    return [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "a", "content": result},
    ]
