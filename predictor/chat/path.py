"""From a conversation and its settings to a prompt, and the shape of its answer."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from predictor.arguments import GenerationSettings
from predictor.chat.dialect import Dialect
from predictor.chat.grammars import bare_arguments, whole_grammar
from predictor.chat.history import arranged, normalised
from predictor.chat.shape import Shape
from predictor.errors import PredictorError
from predictor.grammar.compiler import Compiler
from predictor.grammar.definition import answer_grammar
from predictor.options.answer_shape import offered_tools
from predictor.text.prompt import EncodedPrompt, Messages, Prompt, as_messages
from predictor.text.tokenizer import Framing, Tokenizer

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_TAIL = 16  # tokens of a prompt, in which its template may open or close the thoughts


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.dialect = Dialect(tokenizer)

    def compiler(self, vocabulary: int, end_tokens: Collection[int]) -> Compiler:
        """For its answers' grammars, which allow an end token or a marker only by name."""
        return Compiler(self._tokenizer, vocabulary, {*end_tokens, *self.dialect.stand_ins})

    def prepare(
        self, prompt: Prompt, settings: GenerationSettings, context: int | None
    ) -> tuple[EncodedPrompt, Shape]:
        """`context` is as in `Tokenizer.encode_prompt`."""
        messages, functions = normalised(as_messages(prompt)), offered_tools(settings)
        if not self._tokenizer.has_template:
            if name := "tools" if functions else "system_prompt" if settings.system_prompt else None:
                raise PredictorError(f"{name} needs a chat template, and none is in use; set chat_template")
            return raw(
                self._tokenizer.encode_prompt(messages, settings.src_length, context=context), settings
            )
        if settings.system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": settings.system_prompt})
        continues = settings.continue_final_message
        if continues is None:
            continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        variables = _variables(settings) | ({"tools": list(settings.tools)} if functions else {})
        has_tools = functions or any(one["role"] == "tool" or "tool_calls" in one for one in messages)
        framing = Framing(variables, continues, partial(arranged, self.dialect) if has_tools else None)
        encoded = self._tokenizer.encode_prompt(
            messages, settings.src_length, context=context, framing=framing
        )
        thinking = self._thinking(encoded, messages if continues else [])
        return self._shaped(encoded, thinking, functions, settings)

    def _thinking(self, prompt: EncodedPrompt, continued: Messages) -> tuple[str, str] | None:
        """As in Shape."""
        if not self.dialect.thinking:
            return None
        opener, closer = self.dialect.thinking
        if continued and (text := continued[-1]["content"]):
            is_open, is_closed = text.rfind(opener) > text.rfind(closer), True
        else:
            tail = b"".join(map(self._tokenizer.spelt_bytes, prompt.token_ids[-_TAIL:])).rstrip()
            is_open, is_closed = tail.endswith(opener.encode()), tail.endswith(closer.encode())
        if is_closed and not is_open:
            return None
        return "" if is_open else self.dialect.spelt(opener), self.dialect.spelt(closer)

    def _shaped(
        self,
        prompt: EncodedPrompt,
        thinking: tuple[str, str] | None,
        functions: list[dict[str, Any]],
        settings: GenerationSettings,
    ) -> tuple[EncodedPrompt, Shape]:
        is_forced = bool(functions) and settings.tool_choice != "auto"
        answer = None if is_forced else answer_grammar(settings)
        calls = self.dialect.spelt_calls if functions else None
        if calls and answer:  # or its JSON could not be told from a call
            calls = calls._replace(needs_opener=True)
        is_tagged = calls and calls.has_tagged_arguments
        bare = {one["name"]: bare_arguments(one, is_forced) if is_tagged else {} for one in functions}
        dialect, is_free = self.dialect, not (is_forced or answer)
        shape = Shape(dialect.stand_ins, thinking, dialect.wraps_response, calls, is_free, bare)
        shape = replace(shape, grammar=whole_grammar(shape, answer, functions, settings))
        return _keeping_first_space(prompt) if answer else prompt, shape


def raw(prompt: EncodedPrompt, settings: GenerationSettings) -> tuple[EncodedPrompt, Shape]:
    """For a prompt without a template, whose answer is all text."""
    answer = answer_grammar(settings)
    return (_keeping_first_space(prompt), Shape(grammar=(answer,))) if answer else (prompt, Shape())


def _keeping_first_space(prompt: EncodedPrompt) -> EncodedPrompt:
    """The grammar saw the space that SentencePiece would take off an answer."""
    return replace(prompt, is_continued=True)


def _variables(settings: GenerationSettings) -> dict[str, Any]:
    if (effort := settings.reasoning_effort) is None:
        return dict(settings.chat_template_kwargs)
    switches = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
    return {"reasoning_effort": effort, **switches, **settings.chat_template_kwargs}
