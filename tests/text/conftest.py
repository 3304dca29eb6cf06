import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from tests.text.folders import tokenizer_in
from tests.tiny_model import write_tiny_model

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "ab", "▁▁", "好"]
MERGES = [("▁", "a"), ("a", "b"), ("▁", "▁")]
PIECE_DECODERS = {
    "llama2": [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ],
    "unstripped": [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()],
    "metaspace": [decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()],
    "never_prepended": [decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="never")],
    "no_decoder": None,
}


def write_piece_tokenizer(folder, steps):
    """SentencePiece style. As in the tiny model, ids 0 to 255 are bytes."""
    spellings = [f"<0x{byte:02X}>" for byte in range(256)] + PIECES
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(PIECES[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    if steps:
        backend.decoder = decoders.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_in(write_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def piece_folder(tmp_path):
    return write_piece_tokenizer(tmp_path, PIECE_DECODERS["llama2"])


@pytest.fixture(scope="module", params=["byte_level", *PIECE_DECODERS])
def both(request, tmp_path_factory):
    """Our tokenizer and the library's, for each kind of decoder."""
    path = tmp_path_factory.mktemp(request.param)
    if request.param == "byte_level":
        backend = tokenizers.Tokenizer.from_file(str(write_tiny_model(path) / "tokenizer.json"))
        backend.add_tokens(["abĠb", "two words", "好", "é"])
        backend.save(str(path / "tokenizer.json"))
    else:
        write_piece_tokenizer(path, PIECE_DECODERS[request.param])
    return tokenizer_in(path), tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
