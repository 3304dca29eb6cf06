"""Tokenizers trained on the spot, in the files that came before tokenizer.json."""

import base64
import io
import json
import random

import tokenizers

TEXTS = [
    "The river's bank, and they'll say I'M here: 1234567 times 3.14.",
    "def f(x):\n    return x  +   1\n\n\n\tdone\r\n",
    "  two before, three after   ",
    "你好，世界。こんにちは 🙂👩‍👩‍👧 naïve e\u0301 ﬁn",
    " ",
]
_CORPUS = [*TEXTS[:3], "the other brother ran there in the rain 你好 世界 1234 4567"] * 5


def random_texts(count, extra=()):
    rng = random.Random(0)
    parts = [*"".join(TEXTS), *" ".join(_CORPUS).split(), "    ", *list(extra) * 10]
    return TEXTS + ["".join(rng.choices(parts, k=rng.randint(1, 20))) for _ in range(count)]


def write_sentencepiece(path, **options):
    """Like Llama 2's, unless `options` differ."""
    import sentencepiece

    model = io.BytesIO()
    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    usual |= {"remove_extra_whitespaces": False, "vocab_size": 360, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=model, minloglevel=2, num_threads=1, **usual | options
    )
    path.write_bytes(model.getvalue())
    return path


def write_merges(folder, more=()):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [*_CORPUS, *more], vocab_size=360, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    trained.save_model(str(folder))
    return folder / "vocab.json", folder / "merges.txt"


def write_ranks(folder):
    """In tiktoken's format, as Llama 3 has it."""
    visible = [byte for byte in range(256) if chr(byte) in tokenizers.pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    paths = write_merges(folder)
    ranks = json.loads(paths[0].read_text(encoding="utf-8"))
    lines = [b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.get, text))), n) for text, n in ranks.items()]
    for path in paths:
        path.unlink()
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return folder / "tokenizer.model"
