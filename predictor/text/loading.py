"""The tokenizer that belongs to a checkpoint."""

from predictor.checkpoints.base import Checkpoint
from predictor.text.tokenizer import Tokenizer


def load_tokenizer(checkpoint: Checkpoint, chat_template: str | None = None) -> Tokenizer:
    """`chat_template` is None for the tokenizer's own, "none" for no template, or a file or folder."""
    return Tokenizer.from_folder(checkpoint.folder, chat_template)
