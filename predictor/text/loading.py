"""The tokenizer that belongs to a checkpoint."""

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.text.gguf_tokenizer import gguf_tokenizer
from predictor.text.tokenizer import Tokenizer


def load_tokenizer(checkpoint: Checkpoint, chat_template: str | None = None) -> Tokenizer:
    """`chat_template` is None for the tokenizer's own, "none" for no template, or a file or folder."""
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf_tokenizer(checkpoint.vocabulary, chat_template)
    return Tokenizer.from_folder(checkpoint.folder, chat_template)
