"""Vocabularies are trained here, by tokenizers and by sentencepiece, and stored as a converter would."""

import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.checkpoints.gguf.file import GgufFile
from predictor.checkpoints.gguf.vocabulary import GgufVocabulary
from predictor.text.gguf_tokenizer import _WORD_RULES
from predictor.text.loading import load_tokenizer
from tests.checkpoints.faults import refused
from tests.gguf_model import needs_llama_cpp, run_llama_cpp, write_file

FRAGMENTS = [
    *(" ", " ", "  ", " " * 19, "\n", "\r\n", "\t", "\n\n", "\u00a0", "\u3000", "\u200b"),
    *("the", "Hello", "camelCase", "HTTPServer", "aaa", "'s", "'LL", "'", "é", "привет", "ไทย"),
    *("1", "12345", "²", "你好", "世界。", "こんにちは", "한국어", "😀", "👨‍👩‍👧", "🇫🇷"),
    *("def f(x):", "{", "});", "=>", "$", "+", "`", "/", "_", "...", "Ġ", "<", "<0x41>"),
]
MARKS = ["\u0301", "\u0e35", "\u093f"]  # an accent, and vowel signs of Thai and Hindi
CONTROL, USER_DEFINED = ["<s>", "</s>"], ["<think>", "<think>more"]
# As in these models' tokenizer.json.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT4O = "|".join(
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
    ]
    + [r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"]
)
ORIGINAL_CUTS = {
    "gpt-2": None,
    "smollm": pre_tokenizers.Digits(individual_digits=True),
    "llama-bpe": pre_tokenizers.Split(tokenizers.Regex(LLAMA3), "isolated"),
    "qwen2": pre_tokenizers.Split(tokenizers.Regex(LLAMA3.replace("{1,3}", "")), "isolated"),
    "gpt-4o": pre_tokenizers.Split(tokenizers.Regex(GPT4O), "isolated"),
}


def random_texts(seed, count, more=()):
    rng = random.Random(seed)
    return ["".join(rng.choices([*FRAGMENTS, *more], k=rng.randint(1, 12))) for _ in range(count)]


def keyed(**settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def build(metadata, chat_template=None, pre_tokenizer=None):
    vocabulary = GgufVocabulary(Path("a.gguf"), metadata)
    checkpoint = GgufCheckpoint("a.gguf", Path(), {}, frozenset(), None, None, vocabulary)
    return load_tokenizer(checkpoint, chat_template, pre_tokenizer)


@pytest.fixture(scope="module")
def byte_level():
    """Trained on uncut text, so a wrong cut changes the ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(random_texts(0, 3000, MARKS), trainer)
    model = json.loads(backend.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return keyed(
        model="gpt2",
        pre="gpt-2",
        tokens=[*tokens, "unmerged", *CONTROL, *USER_DEFINED, "[PAD9]"],
        token_type=[1] * len(tokens) + [1, 3, 3, 4, 4, 5],
        merges=[" ".join(pair) for pair in model["merges"]],
        bos_token_id=len(tokens) + 1,
        eos_token_id=len(tokens) + 2,
    )


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model with Llama's settings, and its metadata."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.replace("😀", "") for text in random_texts(0, 2000)),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(own.vocab_size())
    return own, keyed(
        model="llama",
        tokens=[*map(own.id_to_piece, ids), *USER_DEFINED],
        scores=[*map(own.get_score, ids), 0.0, 0.0],
        token_type=[2, 3, 3, *(6 if own.is_byte(token) else 1 for token in ids[3:]), 4, 4],
    )


@pytest.mark.parametrize("pre", ORIGINAL_CUTS)
def test_byte_level_ids_equal_those_of_the_original_tokenizer(byte_level, pre):
    ids = {text: token for token, text in enumerate(byte_level["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split()) for merge in byte_level["tokenizer.ggml.merges"]]
    original = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre == "llama-bpe"))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre in ("gpt-2", "smollm"))
    original.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [ORIGINAL_CUTS[pre]]), last])
    original.add_tokens(CONTROL + USER_DEFINED)
    ours = build(byte_level | keyed(pre=pre))
    for text in random_texts(1, 500, [*CONTROL, *USER_DEFINED, *MARKS, "unmerged"]):
        if pre == "gpt-4o":  # llama.cpp tells the case of ASCII letters only
            text = text.replace("é", "").replace("привет", "").replace("Ġ", "")
        assert ours.encode(text) == original.encode(text).ids
        assert ours.decode(ours.encode(text)) == text.replace("<s>", "").replace("</s>", "")


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_ids_equal_those_of_sentencepiece(pieces, has_scores):
    original, metadata = pieces
    ours = build(metadata if has_scores else metadata | keyed(scores=[-1000.0] * 602))
    for text in random_texts(1, 500):
        assert ours.encode_prompt(text).token_ids == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


def assert_ids_equal_llama_cpps(metadata, folder, more=(), without=()):
    path = write_file(folder / "vocabulary.gguf", metadata)
    text = "</s>".join(random_texts(2, 400, [*CONTROL, *USER_DEFINED, "unmerged", "▁", *more]))
    text = text.translate(dict.fromkeys(map(ord, without)))
    (folder / "text").write_bytes(text.encode())
    expected = run_llama_cpp("tokenize", "-m", path, "-f", folder / "text", "--ids", "--no-escape")
    assert build(GgufFile(path).metadata).encode_prompt(text).token_ids == json.loads(expected)


@needs_llama_cpp
@pytest.mark.parametrize("pre", _WORD_RULES)
def test_byte_level_ids_equal_llama_cpps(byte_level, tmp_path, pre):
    marks = [] if pre in ("tekken", "gpt-4o") else MARKS  # llama.cpp's versions differ on those
    assert_ids_equal_llama_cpps(byte_level | keyed(pre=pre), tmp_path, marks)


@needs_llama_cpp
@pytest.mark.parametrize("settings", [{}, {"add_space_prefix": False, "add_bos_token": False}])
def test_sentencepiece_ids_equal_llama_cpps(pieces, tmp_path, settings):
    tokens, scores = (pieces[1][f"tokenizer.ggml.{key}"] for key in ("tokens", "scores"))
    # As in Llama 2, every run of spaces has the same score.
    scores = [score if text.strip("▁") else -1e9 for text, score in zip(tokens, scores, strict=True)]
    assert_ids_equal_llama_cpps(pieces[1] | keyed(scores=scores, **settings), tmp_path)


def with_tokens(metadata, added):
    """`added` has each one's type. A converter gives them all one score."""
    tokens, scores, types = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    scores = [*scores, *[-1000.0] * len(added)]
    return metadata | keyed(tokens=[*tokens, *added], scores=scores, token_type=[*types, *added.values()])


@pytest.fixture(scope="module")
def gemma(pieces):
    """As converted: runs of whitespace and HTML tags are user-defined, and the spaces are written out."""
    tokens, types = (list(pieces[1][f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    tokens[1:3] = "<bos>", "<eos>"
    for token, text in enumerate(tokens):
        if len(set(text)) == 1 and text[0] in "▁\n" and text != "▁":
            tokens[token], types[token] = text.replace("▁", " "), 4
    added = {"<start_of_turn>": 3, "<end_of_turn>": 3} | dict.fromkeys(["<s>", "</s>", "\t" * 3], 4)
    return with_tokens(pieces[1] | keyed(tokens=tokens, token_type=types, add_space_prefix=False), added)


@needs_llama_cpp
def test_gemma_s_ids_equal_llama_cpps(gemma, tmp_path):
    assert_ids_equal_llama_cpps(gemma, tmp_path, ["<start_of_turn>", "<end_of_turn>", "\t\t"])


def test_gemma_s_spaces_and_html_tags_are_those_of_its_folder(gemma, pieces):
    tokenizer = build(gemma | {"tokenizer.chat_template": "{{ messages[0].content }}<end_of_turn>"})
    spellings, text = tokenizer.vocabulary(), " <s>a</s>  \n\n\n"
    assert spellings[3:602] == pieces[1]["tokenizer.ggml.tokens"][3:]  # or a draft model would be refused
    ids = tokenizer.encode_prompt(text).token_ids
    assert [spellings[token] for token in ids] == ["▁", "<s>", "a", "</s>", "▁▁", "\n\n\n", "<end_of_turn>"]
    assert tokenizer.decode(ids) == text
    assert GgufVocabulary(Path("a.gguf"), gemma).end_token_ids == {2, ids[-1]}


@needs_llama_cpp
@pytest.mark.parametrize("name", ["Phi3", "my-PHI-3.5", "Phi 3.5 Mini Instruct"])
def test_phi_3_s_ids_equal_llama_cpps(pieces, tmp_path, name):
    added = dict.fromkeys(["<|endoftext|>", "<|user|>", "<|end|>"], 3)
    metadata = with_tokens(pieces[1], added) | {"general.architecture": "phi3", "general.name": name}
    # llama.cpp strips ASCII's whitespace only.
    assert_ids_equal_llama_cpps(metadata, tmp_path, [*added, "<unk>"], without="\u00a0\u3000")


@needs_llama_cpp
@pytest.mark.parametrize("settings", [{}, {"add_space_prefix": False}])
def test_ernie_s_ids_equal_llama_cpps(pieces, tmp_path, settings):
    tokens, types = (pieces[1][f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    types = [4 if text in set("12345") else kind for text, kind in zip(tokens, types, strict=True)]
    metadata = with_tokens(pieces[1] | keyed(token_type=types, **settings), {"<|begin_of_sentence|>": 3})
    assert_ids_equal_llama_cpps(metadata, tmp_path, ["<|begin_of_sentence|>"])


def test_a_bare_prompt_gets_the_tokens_that_the_file_asks_for(byte_level):
    a, start = build(byte_level).encode("a<s>")
    for settings, expected in [
        ({}, [a]),
        ({"pre": "llama-bpe"}, [start, a]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [a]),
        ({"add_bos_token": True, "add_eos_token": True}, [start, a]),
    ]:
        assert build(byte_level | keyed(**settings)).encode_prompt("a").token_ids == expected


def test_the_files_template_can_be_replaced_or_turned_off(pieces, tmp_path):
    metadata = pieces[1] | {"tokenizer.chat_template": "{{ bos_token }}[{{ messages[0].content }}]"}
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    for choice, text in [(None, "<s>[a]"), ("none", "<s>a"), (str(tmp_path / "other.jinja"), "a</s>")]:
        tokenizer = build(metadata, choice)
        assert tokenizer.encode_prompt("a").token_ids == tokenizer.encode(text)


def test_the_files_template_runs_in_the_sandbox(byte_level):
    tokenizer = build(byte_level | {"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"})
    with refused("unsafe"):
        tokenizer.encode_prompt("a")


def test_padding_rows_have_no_text_and_an_ordinary_token_keeps_its_own(byte_level):
    tokenizer = build(byte_level | keyed(padding_token_id=0))
    assert "[PAD9]" not in tokenizer.vocabulary()
    assert tokenizer.decode([0, len(byte_level["tokenizer.ggml.tokens"]) - 1]) == "!"


def test_answers_end_at_the_named_tokens_and_at_those_that_llama_cpp_knows():
    tokens = ["a", "eos", "eot", "eom", "<|im_end|>", "<|file_sep|>", "<|im_start|>"]
    metadata = keyed(model="gpt2", tokens=tokens, eos_token_id=1, eot_token_id=2, eom_token_id=3)
    assert GgufVocabulary(Path("a.gguf"), metadata).end_token_ids == {1, 2, 3, 4, 5}


def test_an_unknown_tokenizer_is_refused(byte_level):
    with refused("pre-tokenizer 'chameleon'.*qwen2"):
        build(byte_level | keyed(pre="chameleon"))
    with refused("tokenizer of kind 'bert'"):
        build(byte_level | keyed(model="bert"))


def test_a_pre_tokenizer_must_be_named_by_the_file_the_option_or_the_vocabulary(byte_level, pieces):
    unnamed, text = byte_level | keyed(pre=""), "".join(random_texts(3, 20))
    with refused("does not name its pre-tokenizer.*set pre_tokenizer"):
        build(unnamed)
    expected = build(byte_level | keyed(pre="qwen2")).encode(text)
    assert expected != build(byte_level).encode(text)
    for metadata in (unnamed, byte_level, byte_level | keyed(pre="chameleon")):
        assert build(metadata, pre_tokenizer="qwen2").encode(text) == expected
    assert build(unnamed | keyed(merges=[])).encode("the") == [
        *map(unnamed["tokenizer.ggml.tokens"].index, "the")
    ]
    with refused("pre_tokenizer 'qwen' is not supported.*qwen2"):
        build(byte_level, pre_tokenizer="qwen")
    with refused("pre_tokenizer is for byte-level BPE"):
        build(pieces[1], pre_tokenizer="qwen2")


def test_a_known_vocabulary_implies_its_pre_tokenizer():
    tokens = [f"t{number}" for number in range(128002)]
    tokens[:3], tokens[279], tokens[128000:] = (
        ["1", "11", "1111"],
        "Ġthe",
        ["<|begin_of_text|>", "<|end_of_text|>"],
    )
    tokenizer = build(keyed(model="gpt2", tokens=tokens, merges=["1 1", "11 11"], bos_token_id=128000))
    assert tokenizer.encode_prompt("1111").token_ids == [128000, 1, 0, 0]


@pytest.mark.parametrize("text", ["Málaga", "ĠÃ©", "§"])
def test_a_user_defined_token_is_decoded_as_it_is_spelt(text):
    tokenizer = build(keyed(model="gpt2", pre="gpt-2", tokens=["a", text], token_type=[1, 4]))
    assert tokenizer.decode(tokenizer.encode(f"a{text}")) == f"a{text}"
