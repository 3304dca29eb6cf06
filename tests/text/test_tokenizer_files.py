"""Tokenizers without a tokenizer.json. tests/paddlenlp compares them with PaddleNLP's as well."""

import codecs
import json
import sys

import pytest

from tests.checkpoints.faults import refused
from tests.text.folders import tokenizer_in
from tests.text.older_tokenizers import TEXTS, random_texts, write_merges, write_ranks, write_sentencepiece


def load(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer_in(folder)


def pieces(tokenizer, text):
    return [tokenizer.vocabulary()[token] for token in tokenizer.encode(text)]


@pytest.fixture
def sentencepiece():
    return pytest.importorskip("sentencepiece")


@pytest.mark.parametrize(
    "options",
    [{}, {"add_dummy_prefix": False}, {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc"}],
)
def test_sentencepiece_ids_and_text_are_the_library_s(tmp_path, sentencepiece, options):
    path = write_sentencepiece(tmp_path / "tokenizer.model", **options)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(path))
    ours = load(tmp_path, tokenizer_class="LlamaTokenizer")
    assert ours.end_token_ids == {theirs.eos_id()}
    for text in random_texts(60):
        ids = theirs.encode(text)
        assert ours.encode_prompt(text).token_ids == [theirs.bos_id(), *ids]
        assert ours.decode([theirs.bos_id(), *ids, theirs.eos_id(), 10**6]) == theirs.decode(ids)


def test_sentencepiece_with_added_tokens(tmp_path, sentencepiece):
    path = write_sentencepiece(tmp_path / "sentencepiece.bpe.model")
    size = sentencepiece.SentencePieceProcessor(model_file=str(path)).get_piece_size()
    (tmp_path / "config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<a>": size}))
    kept = {"content": "<a>b", "lstrip": False, "rstrip": False, "special": True}
    settings = {"added_tokens_decoder": {size + 1: kept}, "add_bos_token": False, "add_eos_token": True}
    tokenizer = load(tmp_path, **settings)
    assert pieces(tokenizer, "the <a>\n the <a>b the") == ["▁the", "<a>", "▁the", "▁", "<a>b", "▁", "▁the"]
    assert tokenizer.encode_prompt("<a><a>b").token_ids == [size, size + 1]
    assert tokenizer.decode([size, size + 1]) == "<a>"
    assert pieces(load(tmp_path, **settings, legacy=False), "the<a>b the") == ["▁the", "<a>b", "▁the"]
    with refused(f"give '<a>b' the id 9999, but its vocabulary implies {size + 1}"):
        load(tmp_path, added_tokens_decoder={9999: kept})


@pytest.mark.parametrize("name", ["GemmaTokenizer", "LlamaTokenizer"])
def test_sentencepiece_without_a_first_space_gives_the_ids_of_transformers(tmp_path, sentencepiece, name):
    import transformers

    added = [
        "<start_of_turn>",
        "<end_of_turn>",
        "\n",
        "\n\n",
        *("▁" * count for count in range(2, 32)),
        "<b>",
    ]
    gemma = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "add_dummy_prefix": False}
    options, settings = (gemma, {}) if name == "GemmaTokenizer" else ({}, {"add_prefix_space": False})
    path = write_sentencepiece(
        tmp_path / "tokenizer.model", user_defined_symbols=added, vocab_size=400, **options
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    flags = {"lstrip": False, "rstrip": False, "normalized": False}
    listed = {
        token: {"content": text, "special": token < 3 or "turn" in text, **flags}
        for token, text in enumerate(model.id_to_piece(list(range(model.piece_to_id(added[-1]) + 1))))
    }
    ours = load(tmp_path, tokenizer_class=name, added_tokens_decoder=listed, add_bos_token=True, **settings)
    theirs = getattr(transformers, name).from_pretrained(tmp_path, vocab_file=str(path))
    for text in random_texts(100, [*added[:4], "<b>"]):
        ids = theirs.encode(text)
        assert ours.encode_prompt(text).token_ids == ids
        assert ours.decode(ids) == text.replace(added[0], "").replace(added[1], "")


@pytest.mark.parametrize("name", ["Ernie4_5_Tokenizer", "Ernie4_5Tokenizer", "ErnieBotTokenizer"])
def test_ernie_keeps_the_whitespace_beside_its_tokens_and_adds_none(tmp_path, sentencepiece, name):
    frame = ["<|begin_of_sentence|>", "<|end_of_sentence|>"]
    path = write_sentencepiece(
        tmp_path / "tokenizer.model",
        add_dummy_prefix=False,
        control_symbols=frame,
        user_defined_symbols=list("0123456789"),
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    (begin, end), size = model.piece_to_id(frame), model.get_piece_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|LOC_0|>": size}))
    template = "{{ cls_token }}{% for m in messages %} {{ m.content }} {{ sep_token }}{% endfor %}\n\nA: "
    tokenizer = load(tmp_path, tokenizer_class=name, chat_template=template)
    text = f"the 12 {frame[1]}"
    assert tokenizer.encode_prompt(text).token_ids == [
        begin,
        *model.encode(f" {text} "),
        end,
        *model.encode("\nA: "),
    ]
    bare = tokenizer.without_template().encode_prompt("a <|LOC_0|> b").token_ids
    assert bare == [*model.encode("a "), size, *model.encode(" b")]
    assert tokenizer.end_token_ids == {model.eos_id()}


def test_the_tokenizer_puts_no_end_token_after_a_prompt(tmp_path):
    write_merges(tmp_path)
    tokenizer = load(tmp_path, tokenizer_class="GPT2Tokenizer", add_eos_token=True)
    for text in ("a", "a<|endoftext|>"):
        assert tokenizer.encode_prompt(text).token_ids == tokenizer.encode(text)


def test_src_length_cuts_a_sentencepiece_prompt_between_characters(tmp_path, sentencepiece):
    write_sentencepiece(tmp_path / "tokenizer.model")
    template = "<s>[{{ messages[0].content }}]"
    tokenizer, text = load(tmp_path, tokenizer_class="LlamaTokenizer", chat_template=template), TEXTS[3]
    for limit in range(12, 60, 4):
        ids = tokenizer.encode_prompt("</s> " + text, limit).token_ids
        assert limit - 5 < len(ids) <= limit
        assert text.endswith(tokenizer.decode(ids)[1:-1])


def test_a_sentencepiece_model_that_cannot_be_used(tmp_path, sentencepiece, monkeypatch):
    path = write_sentencepiece(tmp_path / "tokenizer.model")
    with refused("class 'ChatGLMv2Tokenizer', whose rules are not supported"):
        load(tmp_path, tokenizer_class="ChatGLMv2Tokenizer")
    for content in (path.read_bytes()[:1000], b""):
        path.write_bytes(content)
        with refused("truncated, damaged or not a SentencePiece model"):
            load(tmp_path, tokenizer_class="LlamaTokenizer")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with refused("pip install .*sentencepiece"):
        tokenizer_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPT2Tokenizer", {}),
        ("GPT2Tokenizer", {"add_prefix_space": True}),
        ("Qwen2Tokenizer", {}),
        ("Qwen3_5Tokenizer", {}),
    ],
)
def test_vocabulary_and_merges_give_the_ids_of_transformers(tmp_path, name, options):
    import transformers

    vocabulary, merges = write_merges(tmp_path, ["कि"] * 50)  # a letter and a mark
    ours = load(tmp_path, tokenizer_class=name, **options)
    # Qwen3.5's class does not look for these files by itself.
    paths = {"vocab_file": str(vocabulary), "merges_file": str(merges)}
    theirs = getattr(transformers, name).from_pretrained(tmp_path, **paths)
    assert ours.end_token_ids == {theirs.eos_token_id}
    for text in random_texts(60, ["<|endoftext|>", "कि"]):
        ids = theirs.encode(text)
        assert ours.encode_prompt(text).token_ids == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_merges_with_a_bom_and_crlf_and_a_start_token(tmp_path):
    _, merges = write_merges(tmp_path)
    clean = load(tmp_path, tokenizer_class="GPTTokenizer")
    merges.write_bytes(codecs.BOM_UTF8 + merges.read_bytes().replace(b"\n", b"\r\n"))
    saved = load(tmp_path, tokenizer_class="GPTTokenizer", add_bos_token=True, bos_token="$A:1")
    start = saved.vocabulary().index("$A:1")
    assert saved.encode_prompt(TEXTS[0]).token_ids == [start, *clean.encode(TEXTS[0])]


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("merges.txt", None, "merges.txt is missing"),
        ("merges.txt", "a b c", "damaged or do not match"),
        ("merges.txt", "q q", "damaged or do not match"),
        ("vocab.json", '{"a": "1"}', "damaged or do not match"),
        ("added_tokens.json", '{"<a>": "1"}', "must map each token to its id"),
        ("added_tokens.json", '{"<a>": 9999}', "give '<a>' the id 9999"),
    ],
)
def test_damaged_merges_are_refused(tmp_path, name, content, pattern):
    write_merges(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)
    with refused(pattern):
        load(tmp_path, tokenizer_class="Qwen2Tokenizer")


def test_llama_3_ranks(tmp_path):
    path = write_ranks(tmp_path)
    size, tokenizer = len(path.read_bytes().splitlines()), load(tmp_path)
    assert tokenizer.encode_prompt("<|eot_id|>").token_ids == [size, size + 9]
    assert pieces(tokenizer, " the river") == ["Ġthe", "Ġriver"]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS[:3]] == TEXTS[:3]
    path.write_bytes(path.read_bytes()[:-3])
    with refused("truncated or damaged"):
        load(tmp_path)


def test_paddlenlp_s_template_file_overrides_the_settings(tmp_path):
    write_merges(tmp_path)
    settings = {"tokenizer_class": "GPTTokenizer", "chat_template": {"query": "({{ query }})"}}
    for expected in ("(a)", "[a]"):
        tokenizer = load(tmp_path, **settings)
        assert tokenizer.decode(tokenizer.encode_prompt("a").token_ids) == expected
        (tmp_path / "chat_template.json").write_text('{"system": null, "query": "[{{ query }}]"}')
