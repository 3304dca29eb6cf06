"""Tokenizers and chat templates that PaddleNLP saved."""

import json

import pytest

from predictor.checkpoints.paddlenlp_package import import_paddlenlp
from tests.text.folders import tokenizer_in
from tests.text.older_tokenizers import random_texts, write_merges, write_ranks, write_sentencepiece

FRAGMENTS = {
    "system": "{% if not is_training %}\n{{ system | default('Be brief.') }}{{ bos_token }}\n{% endif %}",
    "conversation": [
        "<s>[{{ index }}{{ '^' if is_first }}{{ '$' if is_last }}] {{ user }}\n",
        " {{ bot }} </s>",
    ],
    "query": "<s> [{{ index }}/{{ length }}] {{ query }} [/INST]\n",
}


def saved(tmp_path, name, change=lambda tokenizer: None, **options):
    """PaddleNLP's tokenizer and ours, both read from what PaddleNLP saved."""
    tokenizer_class = getattr(import_paddlenlp("transformers"), name)
    if name in ("LlamaTokenizer", "GemmaTokenizer"):
        pieces = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "add_dummy_prefix": False}
        paths = [write_sentencepiece(tmp_path / "model", **pieces if name == "GemmaTokenizer" else {})]
    else:
        paths = [write_ranks(tmp_path)] if name == "Llama3Tokenizer" else write_merges(tmp_path)
    tokenizer = tokenizer_class(*map(str, paths), **options)
    change(tokenizer)
    tokenizer.save_pretrained(str(tmp_path / "saved"))
    return tokenizer_class.from_pretrained(str(tmp_path / "saved")), tokenizer_in(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "options", "special"),
    [
        ("LlamaTokenizer", {}, ["<s>", "</s>"]),
        ("LlamaTokenizer", {"add_bos_token": False, "add_eos_token": True}, []),
        ("GemmaTokenizer", {}, ["<bos>", "<eos>"]),
        ("Llama3Tokenizer", {}, ["<|eot_id|>", "<|start_header_id|>", "<|reserved_special_token_250|>"]),
        ("GPTTokenizer", {}, ["<|endoftext|>"]),
        ("GPTTokenizer", {"add_bos_token": True}, []),
        ("Qwen2Tokenizer", {"eos_token": "<|im_end|>"}, ["<|im_end|>", "<|endoftext|>"]),
    ],
)
def test_ids_equal_paddlenlp_s(tmp_path, name, options, special):
    theirs, ours = saved(tmp_path, name, lambda tokenizer: tokenizer.sanitize_special_tokens(), **options)
    assert ours.end_token_ids == {theirs.eos_token_id}
    for text in random_texts(200, special):
        ids = theirs(text)["input_ids"]
        ids = ids[:-1] if options.get("add_eos_token") and len(ids) > 1 else ids  # we add no end token
        assert ours.encode_prompt(text).token_ids == ids, text


def test_added_tokens_keep_their_ids_and_the_whitespace_beside_them(tmp_path):
    size, added = len(json.loads(write_merges(tmp_path)[0].read_bytes())), ["<|im_start|>", "<|im_end|>"]
    token = import_paddlenlp("transformers").AddedToken
    listed = {size + number: token(text, special=True) for number, text in enumerate(added)}
    theirs, ours = saved(
        tmp_path,
        "Qwen2Tokenizer",
        lambda tokenizer: tokenizer.added_tokens_decoder.update(listed),
        additional_special_tokens=added,
    )
    text = "<|im_start|>user\nthe rain<|im_end|><|im_start|>"
    assert ours.encode(text) == theirs(text)["input_ids"]
    # PaddleNLP drops this line break, against the flags that it saved and the way Qwen2 was trained.
    end, start = theirs("<|im_end|>\n<|im_start|>")["input_ids"]
    assert ours.encode("<|im_end|>\n<|im_start|>") == [end, *ours.encode("\n"), start]


@pytest.mark.parametrize("system", [None, "Answer in French."])
def test_its_chat_template_gives_its_ids(tmp_path, system):
    theirs, ours = saved(
        tmp_path,
        "LlamaTokenizer",
        lambda tokenizer: tokenizer.init_chat_template(FRAGMENTS),
        chat_template="x",
    )
    assert (tmp_path / "saved" / "chat_template.json").is_file()
    for texts in (["你好"], ["a", "b", "c"], ["a", "b", "c", "d", " e\n"]):
        turns = [texts[start : start + 2] for start in range(0, len(texts), 2)]
        expected = theirs.apply_chat_template(turns, context_data={"system": system} if system else {})
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        assert ours.encode_prompt(messages).token_ids == expected["input_ids"]
