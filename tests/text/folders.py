from pathlib import Path

from predictor.text.chat_template import load_template
from predictor.text.tokenizer import Tokenizer
from predictor.text.tokenizer_files import read_tokenizer


def tokenizer_in(folder, chat_template=None):
    """Of a folder that need hold no model."""
    return Tokenizer(read_tokenizer(Path(folder)), load_template(Path(folder), chat_template))
