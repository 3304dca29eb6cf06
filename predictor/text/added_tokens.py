"""The tokens that a tokenizer's settings name, or add to its vocabulary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from predictor.checkpoints import files
from predictor.errors import PredictorError
from predictor.options.kinds import is_unicode

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens that the vocabulary lacks are numbered in this order, as in transformers.
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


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
        self._older = {} if "added_tokens_decoder" in own else older
        self.values = own

    def named(self) -> dict[str, str]:
        """bos_token, eos_token and their like."""
        return {
            name: text
            for layer in self._layers
            for name, value in _named(layer).items()
            if (text := _text(value)) is not None
        }

    def mentions(self, name: str) -> bool:
        """Even as null, which turns off the default of the tokenizer's class."""
        return any(name in layer for layer in self._layers)

    def controls(self) -> frozenset[str] | None:
        """The added tokens that frame a chat without being special, if the settings list them."""
        listed = self.values.get("chat_control_tokens")
        return frozenset(filter(None, map(_text, listed))) if isinstance(listed, list) else None

    def beyond(self, stored: Mapping[str, tokenizers.AddedToken]) -> list[Added]:
        """What transformers adds to a tokenizer.json whose added tokens are `stored`, in its order."""
        named = {**_named(self.values), **_named(self._older)}
        in_order = [named.pop(name, None) for name in _USUAL_NAMES] + list(named.values())
        special = [*in_order, *_further(self.values), *_further(self._older)]
        if "added_tokens_decoder" in self.values:
            tokens = [token for token in self.listed() if _differs(token, stored.get(token.text))]
        else:
            texts = set(map(_text, special))
            tokens = [
                Added(text, token, {"special": text in texts, "normalized": text not in texts})
                for text, token in sorted(self._numbered().items(), key=lambda item: item[1])
                if text not in stored
            ]
        known = {*stored, *(token.text for token in tokens)}
        for value in special:
            if (text := _text(value)) and text not in known:
                known.add(text)
                flags = _flags(value) if isinstance(value, dict) else {}
                tokens.append(Added(text, None, flags | {"special": True}))
        return tokens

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
        tokens = {text: Added(text, token, {}) for text, token in self._numbered().items()}
        tokens |= {token.text: token for token in self.listed()}
        special: list[Any] = list(named.values())
        for layer in self._layers:
            special += [*(value for name, value in layer.items() if name in named), *_further(layer)]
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

    def _numbered(self) -> dict[str, int]:
        path = self._folder / files.ADDED_TOKENS
        numbered = files.read_optional_json(path)
        if not all(type(token) is int and is_unicode(text) for text, token in numbered.items()):
            raise PredictorError(f"{path} must map each token to its id; download it again")
        return numbered


def _named(layer: Mapping[str, Any]) -> dict[str, Any]:
    extra = layer.get("extra_special_tokens")
    named = {name: value for name, value in layer.items() if name.endswith("_token")}
    return named | (extra if isinstance(extra, dict) else {})


def _further(layer: Mapping[str, Any]) -> list[Any]:
    """Special tokens without a name, under the key of transformers 5 or of 4."""
    lists = (layer.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    return next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])


def _differs(token: Added, stored: tokenizers.AddedToken | None) -> bool:
    return stored is None or any(getattr(stored, flag) != value for flag, value in token.flags.items())


def _text(value: object) -> str | None:
    """A token is stored as its text, or as an object with `content`."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) and is_unicode(text) else None


def _flags(entry: Mapping[str, Any]) -> dict[str, bool]:
    return {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
