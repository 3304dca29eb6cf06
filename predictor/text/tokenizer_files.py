"""Builds a tokenizer from whichever files a model has for it."""

import base64
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from predictor.checkpoints import files
from predictor.errors import PredictorError, one_line
from predictor.options.kinds import is_unicode
from predictor.text.added_tokens import Added, TokenSettings
from predictor.text.backend_parts import byte_level_splitter, framer, word_pattern
from predictor.text.decoding import spell_bytes, spells_broken_bytes
from predictor.text.sentencepiece_backend import SentencePieceBackend

MAX_VOCABULARY = 2**24
_RANKED_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ \d+\r?\n")
_END = "<|endoftext|>"


class Vocabulary(NamedTuple):
    """A tokenizer short of its chat template."""

    backend: tokenizers.Tokenizer | SentencePieceBackend
    named: Mapping[str, str]  # the text of "eos_token" and its like
    literal_ids: Collection[int] = ()  # as in TokenBytes
    controls: frozenset[str] | None = None  # as in TokenSettings
    spellings: Mapping[int, str] = {}  # the model's own, of the tokens that the backend spells otherwise


class _Kind(NamedTuple):
    """What a tokenizer's class adds to its files."""

    named: Mapping[str, str]  # unless the settings say otherwise
    adds_start: bool = False
    words: str | None = None  # what splits NFC text into words, in place of GPT-2's pattern
    strips: bool = True  # as in SentencePieceBackend


_GPT2 = _Kind({"bos_token": _END, "eos_token": _END, "unk_token": _END})
_QWEN2 = _Kind({"eos_token": _END, "pad_token": _END}, words=word_pattern(1))
_LLAMA = _Kind({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}, adds_start=True)
_GEMMA = _Kind({"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"}, True)
# Its template spells these two where the settings don't name them.
_ERNIE_FRAME = {"cls_token": "<|begin_of_sentence|>", "sep_token": "<|end_of_sentence|>"}
_ERNIE = _Kind({**_LLAMA.named, **_ERNIE_FRAME}, strips=False)
_LLAMA3 = _Kind(
    {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
    True,
    word_pattern(3),
)
# By tokenizer_class without "Tokenizer" and in lower case.
_MERGING_KINDS = dict.fromkeys(("gpt", "gpt2", "gptj", "codegen"), _GPT2)
_MERGING_KINDS |= {"qwen2": _QWEN2, "qwen3_5": _QWEN2._replace(words=word_pattern(1, joins_marks=True))}
_SENTENCEPIECE_KINDS = {"llama": _LLAMA, "gemma": _GEMMA, "ernie4_5": _ERNIE, "erniebot": _ERNIE}


def read_tokenizer(folder: Path, usual_class: str | None = None) -> Vocabulary:
    """`usual_class` is that of the model's family, for files that name none."""
    path = files.first_present(folder, files.TOKENIZER_FILES) or folder / files.TOKENIZER
    files.check_file(path)
    settings = TokenSettings(folder)
    name = _class_of(folder, settings, usual_class)
    backend, named = (_read_whole if path.name == files.TOKENIZER else _assemble)(path, settings, name)
    literal_ids = set()
    if isinstance(backend, tokenizers.Tokenizer):
        backend.encode_special_tokens = settings.values.get("split_special_tokens") is True
        literal_ids = {
            token
            for token, entry in backend.get_added_tokens_decoder().items()
            if spells_broken_bytes(entry.content) and backend.model.token_to_id(entry.content) is None
        }
    return Vocabulary(backend, named, literal_ids, settings.controls())


def _assemble(path: Path, settings: TokenSettings, name: str) -> tuple[Any, dict[str, str]]:
    """A backend from the older files, and its named tokens."""
    is_ranked = path.name != files.VOCABULARY and _RANKED_LINE.match(files.read_bytes(path))
    kinds = _MERGING_KINDS if path.name == files.VOCABULARY else _SENTENCEPIECE_KINDS
    kind = _LLAMA3 if is_ranked else _find_kind(path, name, kinds)
    named = {**kind.named, **settings.named()}
    added = settings.all_added(named)
    start = named.get("bos_token") if settings.values.get("add_bos_token", kind.adds_start) else None
    end = named.get("eos_token") if settings.values.get("add_eos_token") else None
    frame = [start] if start else [], [end] if end else []
    if is_ranked:
        model, built_in = _read_ranks(path)
        added = added if built_in[0].id in (token.id for token in added) else built_in + added
    elif path.name == files.VOCABULARY:
        model = _read_merges(path)
    else:
        return SentencePieceBackend(path, settings, added, *frame, kind.strips), named
    return _byte_level(model, kind, settings, added, *frame), named


def is_library_fault(error: BaseException) -> bool:
    """The tokenizers library raises nothing narrower than Exception, and its panics are not even that."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _class_of(folder: Path, settings: TokenSettings, usual: str | None) -> str:
    config = files.read_optional_json(folder / files.CONFIG)
    name = settings.values.get("tokenizer_class") or settings.values.get("init_class")
    return str(name or config.get("tokenizer_class") or usual or config.get("model_type"))


def _kind_of(name: str, kinds: Mapping[str, _Kind]) -> _Kind | None:
    return kinds.get(name.removesuffix("Fast").removesuffix("Tokenizer").removesuffix("_").lower())


def _find_kind(path: Path, name: str, kinds: Mapping[str, _Kind]) -> _Kind:
    kind = _kind_of(name, kinds)
    if kind is None:
        raise PredictorError(
            f"{path} is for a tokenizer of class {name!r:.60}, whose rules are not supported; "
            f"add the model's {files.TOKENIZER}"
        )
    return kind


def _read_whole(path: Path, settings: TokenSettings, name: str) -> tuple[Any, dict[str, str]]:
    text = files.read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:
        if not is_library_fault(error):
            raise
        raise PredictorError(
            f"{path} is damaged, or too new for tokenizers {tokenizers.__version__} "
            f"({one_line(error)}); download it again"
        ) from error
    stored = {entry.content: entry for entry in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token.for_tokenizers() for token in settings.beyond(stored)])
    kind = _kind_of(name, _MERGING_KINDS | _SENTENCEPIECE_KINDS)
    defaults = {
        name: text
        for name, text in (kind.named if kind else {}).items()
        if name in ("bos_token", "eos_token") and not settings.mentions(name) and text in stored
    }
    return backend, defaults | settings.named()


def _read_merges(path: Path) -> models.BPE:
    vocabulary, merges_path = files.read_json(path), path.parent / files.MERGES
    lines = files.read_text(merges_path).splitlines()
    merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    is_numbered = all(type(token) is int and 0 <= token < MAX_VOCABULARY for token in vocabulary.values())
    are_known = all(
        len(pair) == 2 and all(part in vocabulary for part in (*pair, "".join(pair))) for pair in merges
    )
    if not (is_numbered and are_known and is_unicode("".join(vocabulary))):
        raise PredictorError(f"{path} and {merges_path} are damaged or do not match; download them again")
    return models.BPE(vocabulary, [(left, right) for left, right in merges])


def _read_ranks(path: Path) -> tuple[models.BPE, list[Added]]:
    """Llama 3's tokenizer.model, a token in base64 and its rank on each line, with its special tokens."""
    try:
        pairs = [line.split() for line in files.read_text(path).splitlines() if line]
        ranks = {spell_bytes(base64.b64decode(token, validate=True)): int(rank) for token, rank in pairs}
        if sorted(ranks.values()) != list(range(len(pairs))):
            raise ValueError("the ranks have gaps")
    except ValueError as error:
        raise PredictorError(f"{path} is truncated or damaged; download it again") from error
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    names = [f"reserved_special_token_{number}" for number in range(251)]
    names[:5] = (
        "begin_of_text",
        "end_of_text",
        *names[:4],
        "start_header_id",
        "end_header_id",
        names[4],
        "eot_id",
    )
    special = [Added(f"<|{name}|>", token, {"special": True}) for token, name in enumerate(names, len(ranks))]
    return models.BPE(ranks, merges, ignore_merges=True), special


def _byte_level(
    model: models.BPE,
    kind: _Kind,
    settings: TokenSettings,
    added: list[Added],
    before: list[str],
    after: list[str],
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.decoder = decoders.ByteLevel()
    if kind.words:
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = byte_level_splitter([kind.words])
    else:
        prefix = bool(settings.values.get("add_prefix_space"))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    backend.add_tokens([token.for_tokenizers() for token in added])
    ids: dict[str, Any] = {token.text: backend.token_to_id(token.text) for token in added}
    for token in added:
        if token.id not in (None, ids[token.text]):
            raise settings.misnumbered(token, ids[token.text])
    backend.post_processor = framer([ids[text] for text in before], [ids[text] for text in after])
    return backend
