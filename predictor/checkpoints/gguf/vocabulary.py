"""The `tokenizer.*` metadata of a GGUF file, checked, and read as llama.cpp reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from predictor.errors import PredictorError

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # GGUF's token types

# llama.cpp ends an answer at a token spelt like this, and takes it for a control token whatever its type.
_END_SPELLINGS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<end_of_utterance>"),
)
# It also ends at the token in each of these roles, which goes by its spelling where the file names none.
_END_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}


class GgufVocabulary:
    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.path, self.metadata = path, metadata
        self.model = self.setting("ggml.model", "none")
        self.tokens = self.texts("tokens")
        if not self.tokens:
            raise PredictorError(f"{path} holds no tokenizer; use a GGUF file that was converted with one")
        self.ids = {text: token for token, text in enumerate(self.tokens)}
        self.types = self.for_each_token("token_type", NORMAL)
        by_spelling = [self.ids[text] for text in _END_SPELLINGS if text in self.ids]
        if "<end_of_turn>" in self.ids:  # Gemma's </s> is an HTML tag, though llama.cpp ends at it
            by_spelling = [
                t for t in by_spelling if (self.tokens[t], self.types[t]) != ("</s>", USER_DEFINED)
            ]
        for role, spellings in _END_ROLES.items():
            if self.token_for(role) is None:
                by_spelling += [self.ids[text] for text in spellings if text in self.ids][:1]
        for token in by_spelling:
            self.types[token] = CONTROL
        named = (self.token_for(role) for role in _END_ROLES)
        self.end_token_ids = frozenset(by_spelling) | {token for token in named if token is not None}

    def token_for(self, role: str) -> int | None:
        """The id of "bos", "eos" and their like. Converters write an id out of range for none."""
        default = _SENTENCEPIECE_ROLES.get(role, -1) if self.model == "llama" else -1
        ids = (self.setting(f"ggml.{role}_token_id", default), default)
        return next((token for token in ids if 0 <= token < len(self.tokens)), None)

    def setting(self, key: str, default: T) -> T:
        """The value of tokenizer.KEY, which must be of the default's type."""
        value = self.metadata.get(f"tokenizer.{key}", default)
        if not isinstance(value, type(default)):
            raise self.malformed(key)
        return value

    def texts(self, key: str) -> list[str]:
        return self._list(key, str)

    def for_each_token(self, key: str, default: float) -> list[float]:
        values = self._list(key, int, float) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise self.malformed(f"ggml.{key}")
        return values[: len(self.tokens)]

    def malformed(self, key: str) -> PredictorError:
        return PredictorError(f"tokenizer.{key} in {self.path} is malformed; convert or download it again")

    def _list(self, key: str, *kinds: type) -> list[Any]:
        values: list[Any] = self.setting(f"ggml.{key}", [])
        if values and not isinstance(values[0], kinds):  # a GGUF list has one type
            raise self.malformed(f"ggml.{key}")
        return values
