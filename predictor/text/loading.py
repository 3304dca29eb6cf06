"""The tokenizer that belongs to a checkpoint, and to an adapter on it."""

import os
from collections.abc import Mapping
from pathlib import Path

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.errors import PredictorError
from predictor.text.added_tokens import TokenSettings
from predictor.text.chat_template import Template, load_template
from predictor.text.gguf_tokenizer import gguf_template, read_gguf_tokenizer
from predictor.text.sentencepiece_backend import SentencePieceBackend
from predictor.text.tokenizer import Tokenizer
from predictor.text.tokenizer_files import Vocabulary, read_tokenizer


def load_tokenizer(
    checkpoint: Checkpoint,
    chat_template: str | None = None,
    pre_tokenizer: str | None = None,
    adapter_folder: Path | None = None,
) -> Tokenizer:
    """`chat_template` is None for the tokenizer's own, "none" for no template, or a file or folder.

    An adapter was trained with the tokenizer's files that lie beside it, so they come before the model's.
    """
    if pre_tokenizer is not None and not isinstance(checkpoint, GgufCheckpoint):
        raise PredictorError(
            f"pre_tokenizer is for GGUF files, and {checkpoint.name} is not one; leave it out"
        )
    if adapter_folder and os.path.lexists(adapter_folder / files.TOKENIZER):
        vocabulary = read_tokenizer(adapter_folder)
        if "eos_token" not in vocabulary.named:  # it came without its settings
            vocabulary = _renamed(vocabulary, _vocabulary(checkpoint, pre_tokenizer).named, adapter_folder)
    else:
        vocabulary = _vocabulary(checkpoint, pre_tokenizer)
        if adapter_folder:
            vocabulary = _renamed(vocabulary, TokenSettings(adapter_folder).named(), adapter_folder)
    tokenizer = Tokenizer(vocabulary, _template(checkpoint, chat_template, adapter_folder))
    if tokenizer.has_template:
        tokenizer.check_template()
    return tokenizer


def token_spellings(checkpoint: Checkpoint) -> list[str]:
    """As `Tokenizer.vocabulary`, for a model that is only ever given tokens, and so splits no text."""
    any_rule = "default" if isinstance(checkpoint, GgufCheckpoint) else None
    return Tokenizer(_vocabulary(checkpoint, any_rule), None).vocabulary()


def _vocabulary(checkpoint: Checkpoint, pre_tokenizer: str | None) -> Vocabulary:
    if isinstance(checkpoint, GgufCheckpoint):
        return read_gguf_tokenizer(checkpoint.vocabulary, pre_tokenizer)
    return read_tokenizer(checkpoint.folder, checkpoint.tokenizer_class)


def _renamed(vocabulary: Vocabulary, named: Mapping[str, str], folder: Path) -> Vocabulary:
    backend = vocabulary.backend
    known = {name: text for name, text in named.items() if backend.token_to_id(text) is not None}
    if "eos_token" in named.keys() - known.keys():
        raise PredictorError(
            f"the end token {named['eos_token']!r:.40} is not in the vocabulary for the adapter {folder}; "
            f"put the {files.TOKENIZER} and {files.TOKENIZER_CONFIG} that it was trained with beside it"
        )
    if not isinstance(backend, SentencePieceBackend):
        added = {entry.content for entry in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([text for text in known.values() if text not in added])
    return vocabulary._replace(named={**vocabulary.named, **known})


def _template(checkpoint: Checkpoint, choice: str | None, adapter_folder: Path | None) -> Template | None:
    if choice is None and adapter_folder and (template := load_template(adapter_folder, None)):
        return template
    if choice is None and isinstance(checkpoint, GgufCheckpoint):
        return gguf_template(checkpoint.vocabulary)
    return load_template(checkpoint.folder, choice)
