"""The tokens that a tokenizer's settings name, or add to its vocabulary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from predictor.checkpoints import files
from predictor.errors import PredictorError
from predictor.options.kinds import is_unicode

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Added(NamedTuple):
    """A token that is matched in the text before the vocabulary sees it."""

    text: str
    id: int | None  # None if the files give none: the vocabulary's, or else the next free one
    flags: dict[str, bool]  # empty if the files give only its text

    def for_tokenizers(self) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(self.text, **self.flags)


class TokenSettings:
    """tokenizer_config.json, completed by special_tokens_map.json."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        own = files.read_optional_json(folder / files.TOKENIZER_CONFIG)
        older = files.read_optional_json(folder / files.SPECIAL_TOKENS)
        # As in transformers, the older file wins unless tokenizer_config.json is of the newer kind.
        self._layers = [older, own] if "added_tokens_decoder" in own else [own, older]
        self.values = own

    def named(self) -> dict[str, str]:
        """bos_token, eos_token and their like."""
        return {
            name: text
            for layer in self._layers
            for name, value in layer.items()
            if name.endswith("_token") and (text := _text(value)) is not None
        }

    def listed(self) -> list[Added]:
        """The tokens of added_tokens_decoder, by id."""
        try:
            entries = (self.values.get("added_tokens_decoder") or {}).items()
            tokens = [Added(entry["content"], int(token), _flags(entry)) for token, entry in entries]
            for token in tokens:
                token.for_tokenizers()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PredictorError(
                f"added_tokens_decoder in {self._folder / files.TOKENIZER_CONFIG} is malformed; "
                "download it again"
            ) from error
        return sorted(tokens, key=lambda token: token.id or 0)

    def all_added(self, named: Mapping[str, str]) -> list[Added]:
        """What tokenizer.json would list. Those with an id come first, in its order."""
        path = self._folder / files.ADDED_TOKENS
        numbered = files.read_optional_json(path)
        if not all(type(token) is int and is_unicode(text) for text, token in numbered.items()):
            raise PredictorError(f"{path} must map each token to its id; download it again")
        tokens = {text: Added(text, token, {}) for text, token in numbered.items()}
        tokens |= {token.text: token for token in self.listed()}
        special: list[Any] = list(named.values())
        for layer in self._layers:
            further = layer.get("additional_special_tokens")
            special += [value for name, value in layer.items() if name in named]
            special += further if isinstance(further, list) else []
        for value in special:
            if text := _text(value):
                known = tokens.get(text, Added(text, None, {}))
                flags = _flags(value) if isinstance(value, dict) else {}
                tokens[text] = known._replace(flags=flags | known.flags | {"special": True})
        found = [token for token in tokens.values() if token.text]
        return sorted(found, key=lambda token: (token.id is None, token.id or 0))

    def misnumbered(self, token: Added, found: int | None) -> PredictorError:
        return PredictorError(
            f"the tokenizer's settings in {self._folder} give {token.text!r:.40} the id {token.id}, but its "
            f"vocabulary implies {found}; copy all of the tokenizer's files from the original model"
        )


def _text(value: object) -> str | None:
    """A token is stored as its text, or as an object with `content`."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) and is_unicode(text) else None


def _flags(entry: Mapping[str, Any]) -> dict[str, bool]:
    return {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
