"""The tokenizer in a GGUF file, rebuilt so that it gives llama.cpp's token ids."""

import re
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers

from predictor.checkpoints.gguf.vocabulary import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, GgufVocabulary
from predictor.errors import PredictorError
from predictor.text.backend_parts import (
    ASCII_ENDINGS,
    SPACE,
    SPACE_RUNS,
    WORD_LEAD,
    byte_level_splitter,
    framer,
    sentencepiece_decoder,
    word_pattern,
)
from predictor.text.chat_template import ChatTemplate
from predictor.text.tokenizer_files import Vocabulary


class _WordRule(NamedTuple):
    """How byte-level BPE cuts text into words."""

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False  # a word that is a token skips the merges
    adds_start: bool = False  # unless the file says


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = word_pattern(3, ascii_case=True)
# llama.cpp tells the case of ASCII letters only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"(?:{WORD_LEAD}{_UPPER}*{_LOWER}+|{WORD_LEAD}{_UPPER}+)"
_NO_WORD = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACE_RUNS
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_NO_WORD}"
_GPT4O = rf"{_CASED_WORD}(?:{ASCII_ENDINGS})?|\p{{N}}{{1,3}}|{_NO_WORD}"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"

# By tokenizer.ggml.pre.
_WORD_RULES = {
    name: rule
    for names, rule in {
        "default": _WordRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 olmo granite-docling": _WordRule((_GPT2,)),
        "smollm starcoder refact": _WordRule((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _WordRule((_LLAMA3,), True, True),
        "smaug-bpe dbrx": _WordRule((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _WordRule((word_pattern(1, ascii_case=True),)),
        "qwen35": _WordRule((word_pattern(1, ascii_case=True, joins_marks=True),)),
        "gpt-4o": _WordRule((_GPT4O,)),
        "tekken": _WordRule((_TEKKEN,), True, True),
        "deepseek-coder": _WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    }.items()
    for name in names.split()
}
# Vocabularies that were only ever used with one pre-tokenizer, each known by the ids of a few tokens.
_LANDMARKS = {
    "llama-bpe": {"Ġthe": 279, "<|begin_of_text|>": 128000, "<|end_of_text|>": 128001},
    "qwen2": {"Ġthe": 279, "<|endoftext|>": 151643, "<|im_start|>": 151644},
}
_PADDING = re.compile(r"\[PAD\d+\]")  # a converter's names for rows of the embedding that have no token
_NAMED_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Files don't say which tokens take the whitespace after them. llama.cpp knows Phi-3's by general.name.
_PHI3_NAME, _PHI3_UNSTRIPPED = re.compile("phi-?3", re.IGNORECASE), ("<unk>", "<s>", "<|endoftext|>")
_MAX_PIECE_LENGTH = 512  # SentencePiece's own limit


def gguf_template(vocabulary: GgufVocabulary) -> ChatTemplate | None:
    source = vocabulary.setting("chat_template", "")
    return ChatTemplate(source, vocabulary.path) if source.strip() else None


def read_gguf_tokenizer(vocabulary: GgufVocabulary, pre_tokenizer: str | None = None) -> Vocabulary:
    """`pre_tokenizer` stands in for the one that the file names."""
    tokens, types = vocabulary.tokens, vocabulary.types
    ids = {
        text: token
        for text, token in vocabulary.ids.items()
        if text and not (types[token] == UNUSED and _PADDING.fullmatch(text))
    }
    if vocabulary.model == "gpt2":
        rule = _word_rule(vocabulary, pre_tokenizer)
        backend, adds_start = _byte_level(vocabulary, ids, rule), rule.adds_start
    elif vocabulary.model == "llama":
        if pre_tokenizer not in (None, "default"):
            raise PredictorError(
                f"pre_tokenizer is for byte-level BPE, and {vocabulary.path} has a SentencePiece "
                "vocabulary; leave it out"
            )
        backend, adds_start = _sentencepiece(vocabulary, ids), True
    else:
        raise PredictorError(
            f"{vocabulary.path} has a tokenizer of kind {vocabulary.model!r:.60}, which is not supported; "
            "use a model with byte-level BPE (gpt2) or SentencePiece (llama)"
        )
    is_phi3 = bool(_PHI3_NAME.search(str(vocabulary.metadata.get("general.name"))))
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                text,
                normalized=False,
                special=types[token] != USER_DEFINED,
                rstrip=is_phi3 and text not in _PHI3_UNSTRIPPED,
            )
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
    literal_ids = {token for token, kind in enumerate(types) if kind == USER_DEFINED}
    return Vocabulary(backend, named, literal_ids, spellings=_original_spellings(vocabulary, literal_ids))


def _original_spellings(vocabulary: GgufVocabulary, literal_ids: set[int]) -> dict[int, str]:
    """Of Gemma's runs of spaces, which the converter writes out, so that they are found in raw text."""
    if vocabulary.model != "llama" or vocabulary.setting("ggml.add_space_prefix", True):
        return {}
    texts = {token: vocabulary.tokens[token] for token in literal_ids}
    return {token: SPACE * len(text) for token, text in texts.items() if not text.strip(" ")}


def _word_rule(vocabulary: GgufVocabulary, given: str | None) -> _WordRule:
    names = ", ".join(_WORD_RULES)
    if given is not None and given not in _WORD_RULES:
        raise PredictorError(f"pre_tokenizer {given!r:.60} is not supported; give one of: {names}")
    name = given or vocabulary.setting("ggml.pre", "") or _implied_rule(vocabulary)
    if not name:
        raise PredictorError(
            f"{vocabulary.path} does not name its pre-tokenizer, so its text cannot be split as in training; "
            f"use a newer conversion, or set pre_tokenizer to one of: {names}"
        )
    if name not in _WORD_RULES:
        raise PredictorError(
            f"{vocabulary.path} has the pre-tokenizer {name!r:.60}, which is not supported; "
            f"use a model with one of: {names}"
        )
    return _WORD_RULES[name]


def _implied_rule(vocabulary: GgufVocabulary) -> str | None:
    if not _merges(vocabulary, vocabulary.ids):  # each byte is a token, however the text is split
        return "default"
    return next((name for name, marks in _LANDMARKS.items() if marks.items() <= vocabulary.ids.items()), None)


def _merges(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    # Of a repeated merge, llama.cpp keeps the first and the library the last.
    pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(vocabulary.texts("merges")))
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(vocabulary: GgufVocabulary, ids: dict[str, int], rule: _WordRule) -> Any:
    merges = _merges(vocabulary, ids)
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
