"""The tokenizer in a GGUF file, rebuilt so that it gives llama.cpp's token ids."""

import logging
import re
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers

from predictor.checkpoints.gguf.vocabulary import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, GgufVocabulary
from predictor.errors import PredictorError
from predictor.text.backend_parts import (
    SPACE,
    SPACE_RUNS,
    WORD_LEAD,
    byte_level_splitter,
    framer,
    sentencepiece_decoder,
    word_pattern,
)
from predictor.text.chat_template import ChatTemplate, load_template
from predictor.text.tokenizer import Tokenizer

logger = logging.getLogger("predictor")


class _WordRule(NamedTuple):
    """How byte-level BPE cuts text into words."""

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False  # a word that is a token skips the merges
    adds_start: bool = False  # unless the file says


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = word_pattern(3, ascii_case=True)
# llama.cpp tells the case of ASCII letters only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN = (
    rf"{WORD_LEAD}{_UPPER}*{_LOWER}+|{WORD_LEAD}{_UPPER}+|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACE_RUNS
)
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"

# By tokenizer.ggml.pre.
_WORD_RULES = {
    name: rule
    for names, rule in {
        "default": _WordRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 olmo": _WordRule((_GPT2,)),
        "smollm starcoder refact": _WordRule((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _WordRule((_LLAMA3,), True, True),
        "smaug-bpe dbrx": _WordRule((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _WordRule((word_pattern(1, ascii_case=True),)),
        "tekken": _WordRule((_TEKKEN,), True, True),
        "deepseek-coder": _WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    }.items()
    for name in names.split()
}
_PADDING = re.compile(r"\[PAD\d+\]")  # a converter's names for rows of the embedding that have no token
_NAMED_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MAX_PIECE_LENGTH = 512  # SentencePiece's own limit


def gguf_tokenizer(vocabulary: GgufVocabulary, chat_template: str | None = None) -> Tokenizer:
    """`chat_template` is None for the file's own, "none" for no template, or a file or folder."""
    tokens, types = vocabulary.tokens, vocabulary.types
    ids = {
        text: token
        for text, token in vocabulary.ids.items()
        if text and not (types[token] == UNUSED and _PADDING.fullmatch(text))
    }
    if vocabulary.model == "gpt2":
        rule = _word_rule(vocabulary)
        backend, adds_start = _byte_level(vocabulary, ids, rule), rule.adds_start
    elif vocabulary.model == "llama":
        backend, adds_start = _sentencepiece(vocabulary, ids), True
    else:
        raise PredictorError(
            f"{vocabulary.path} has a tokenizer of kind {vocabulary.model!r:.60}, which is not supported; "
            "use a model with byte-level BPE (gpt2) or SentencePiece (llama)"
        )
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, normalized=False, special=types[token] != USER_DEFINED)
            for text, token in ids.items()
            if types[token] in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    backend.post_processor = framer(_added(vocabulary, "bos", adds_start), _added(vocabulary, "eos", False))
    # A named token is never shown, so an ordinary one that a converter picked for a role stays unnamed.
    roles = {name: vocabulary.token_for(role) for name, role in _NAMED_ROLES.items()}
    named = {
        name: tokens[token]
        for name, token in roles.items()
        if token is not None and (name == "eos_token" or types[token] in (UNKNOWN, CONTROL, USER_DEFINED))
    }
    if chat_template is not None:
        return Tokenizer(backend, named, load_template(vocabulary.path.parent, chat_template))
    source = vocabulary.setting("chat_template", "")
    return Tokenizer(backend, named, ChatTemplate(source, vocabulary.path) if source.strip() else None)


def _word_rule(vocabulary: GgufVocabulary) -> _WordRule:
    name = vocabulary.setting("ggml.pre", "")
    if not name:
        logger.warning(
            "%s does not name its pre-tokenizer, so text may be split wrongly; use a newer conversion",
            vocabulary.path,
        )
    elif name not in _WORD_RULES:
        raise PredictorError(
            f"{vocabulary.path} has the pre-tokenizer {name!r:.60}, which is not supported; "
            f"use a model with one of: {', '.join(_WORD_RULES)}"
        )
    return _WORD_RULES[name or "default"]


def _byte_level(vocabulary: GgufVocabulary, ids: dict[str, int], rule: _WordRule) -> Any:
    # Of a repeated merge, llama.cpp keeps the first and the library the last.
    pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(vocabulary.texts("merges")))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.prefers_whole_words))
    backend.pre_tokenizer = byte_level_splitter(rule.patterns)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: GgufVocabulary, ids: dict[str, int]) -> Any:
    """Any two neighbours that spell a token may merge, the best score first."""
    scores = vocabulary.for_each_token("scores", 0.0)
    # Among equal scores the leftmost pair goes first. Runs of spaces are the case, and there it is the
    # pair whose left side has grown the longest.
    ranked = sorted(
        (-scores[token], -cut, token, text[:cut], text[cut:])
        for text, token in ids.items()
        if len(text) <= _MAX_PIECE_LENGTH
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    if ranked and ranked[0][0] == ranked[-1][0]:  # the scores were lost; a vocabulary is listed best first
        ranked.sort(key=lambda merge: merge[2])
    unknown = vocabulary.tokens[vocabulary.token_for("unknown") or 0]
    if unknown not in ids:
        raise vocabulary.malformed("ggml.unknown_token_id")
    merges = [merge[3:] for merge in ranked]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True, unk_token=unknown))
    adds_space = vocabulary.setting("ggml.add_space_prefix", True)
    prefix: list[Any] = [normalizers.Prepend(SPACE)] if adds_space else []
    backend.normalizer = normalizers.Sequence([normalizers.Replace(" ", SPACE), *prefix])
    backend.decoder = sentencepiece_decoder(adds_space)
    return backend


def _added(vocabulary: GgufVocabulary, role: str, by_default: bool) -> list[int]:
    token = vocabulary.token_for(role)
    return [token] if token is not None and vocabulary.setting(f"ggml.add_{role}_token", by_default) else []
