import json
import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.model_loader.loading import open_checkpoint
from tests.checkpoints.faults import refused
from tests.text.folders import tokenizer_in

FRAME = 18  # tokens that the tiny model's template puts around one message from the user


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + messages


def edit_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.real_model
def test_a_real_tokenizer_agrees_with_transformers():
    from transformers import AutoTokenizer

    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    ours, theirs = tokenizer_in(folder), AutoTokenizer.from_pretrained(folder)
    text = "def f(x):\r\n\treturn  x , 12345 # 你好 👩‍👩‍👧 {{ 1 + 1 }}"
    for messages in (chat(text), chat("a", "b", text, system="Be<|im_end|> brief.")):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ours.encode_prompt(messages).token_ids == expected
    assert ours.end_token_ids == {theirs.eos_token_id}
    everything = list(range(len(theirs)))
    assert ours.vocabulary() == theirs.convert_ids_to_tokens(everything)
    random.Random(0).shuffle(everything)
    assert ours.decode(everything) == theirs.decode(everything, skip_special_tokens=True)
    for limit in range(30, 70):
        cut = ours.encode_prompt(text * 5, limit).token_ids
        assert limit - 3 <= len(cut) <= limit
        assert ours.decode(cut).startswith("system\nYou are")


def test_a_string_is_one_message_from_the_user(tokenizer):
    encoded = tokenizer.encode_prompt("hi")
    assert encoded == tokenizer.encode_prompt(chat("hi"))
    assert encoded.token_ids == [257, *b"user\nhi", 258, 257, *b"assistant\n"]
    assert not encoded.was_cut


def test_special_tokens_are_added_only_without_a_template(piece_folder):
    bare = tokenizer_in(piece_folder)
    assert bare.encode_prompt("a").token_ids == [257, 262]
    assert bare.encode("a") == [262]
    assert bare.end_token_ids == frozenset()
    (piece_folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert tokenizer_in(piece_folder).encode_prompt("a").token_ids == [262]


def test_stored_truncation_and_padding_are_ignored(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(str(folder / "tokenizer.json"))
    assert tokenizer_in(folder).encode("hello") == [*b"hello"]


def test_special_tokens_and_padding_ids_give_no_text(tokenizer):
    assert tokenizer.decode([257, *b"hi", 258, 260, 2**40, -1]) == "hi"


def test_tokens_named_outside_tokenizer_json_count(folder):
    from transformers import AutoTokenizer

    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    assert tokenizer_in(folder).end_token_ids == {AutoTokenizer.from_pretrained(folder).eos_token_id}
    added = {"261": {"content": "<b>", "special": False}, "260": {"content": "<a>", "special": True}}
    edit_settings(folder, added_tokens_decoder=added, eos_token="<a>")
    ours, theirs = tokenizer_in(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.end_token_ids == {theirs.eos_token_id} == {260}
    assert ours.encode("<a><b>") == theirs.encode("<a><b>") == [260, 261]
    assert ours.decode([260, 261]) == "<b>"


WHOLE = {"content": "<a>", "lstrip": True, "rstrip": False, "normalized": False, "single_word": False}


@pytest.mark.parametrize(
    "contents",
    [
        {"tokenizer_config": {"bos_token": "<a>"}},
        {"tokenizer_config": {"pad_token": "<b>", "eos_token": "<a>", "image_token": "<c>"}},
        {"tokenizer_config": {"eos_token": WHOLE | {"__type": "AddedToken"}}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>", "<a>", "z"]}},
        {"tokenizer_config": {"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<a>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"image_token": "<a>"}}},
        {
            "tokenizer_config": {
                "added_tokens_decoder": {"258": WHOLE | {"content": "<|end|>", "special": True}}
            }
        },
        {"tokenizer_config": {"added_tokens_decoder": {}, "mask_token": "<b>"}, "added_tokens": {"<a>": 260}},
        {"tokenizer_config": {"added_tokens_decoder": {}}, "special_tokens_map": {"sep_token": "<a>"}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"tokenizer_config": {"add_bos_token": True, "add_eos_token": True}},
        {"special_tokens_map": {"eos_token": WHOLE, "additional_special_tokens": ["<b>"]}},
        {"special_tokens_map": {"extra_special_tokens": [WHOLE]}},
        {"added_tokens": {"<b>": 261, "<a>": 260}},
        {"added_tokens": {"<b>": 260}, "tokenizer_config": {"eos_token": "<b>", "bos_token": "<a>"}},
    ],
)
def test_every_file_and_key_counts_as_in_transformers(folder, contents):
    from transformers import AutoTokenizer

    for name, content in contents.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    ours, theirs = tokenizer_in(folder, "none"), AutoTokenizer.from_pretrained(folder)
    text = "x <a> <b> <c> z <|end|> y"
    ids = theirs.encode(text)
    assert ours.encode_prompt(text).token_ids == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.end_token_ids == {theirs.eos_token_id}


def test_the_tokenizer_s_class_names_the_tokens_left_out_as_in_transformers(folder):
    from transformers import AutoTokenizer

    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    expected = AutoTokenizer.from_pretrained(folder).eos_token_id
    assert tokenizer_in(folder).end_token_ids == {expected} == {256}


def test_an_added_token_keeps_its_accents(folder):
    (folder / "added_tokens.json").write_text(json.dumps({"Málaga": 260}))
    tokenizer = tokenizer_in(folder)
    assert (tokenizer.encode("Málaga"), tokenizer.decode([260])) == ([260], "Málaga")


def test_a_field_that_is_null_is_absent(folder):
    edit_settings(folder, chat_template="{{ messages[0].name }}{{ messages[0].content }}")
    message = {"role": "user", "content": "a", "name": None}
    assert tokenizer_in(folder).encode_prompt([message]).token_ids == [*b"a"]


def test_fingerprints_tell_vocabulary_and_template_apart(tokenizer, folder, piece_folder):
    bare = tokenizer_in(folder, "none")
    assert tokenizer.fingerprint() == bare.fingerprint() != tokenizer_in(piece_folder).fingerprint()
    assert tokenizer.template_fingerprint() == tokenizer_in(folder).template_fingerprint()
    edit_settings(folder, chat_template="{{ messages }}")
    assert len({t.template_fingerprint() for t in (tokenizer, bare, tokenizer_in(folder))}) == 3


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(text=st.text("ab \n好😀", max_size=40), room=st.integers(0, 60))
def test_cutting_keeps_the_frame_and_the_longest_ending_that_fits(tokenizer, text, room):
    ending = next(text[i:] for i in range(len(text) + 1) if len(text[i:].encode()) <= room)
    encoded = tokenizer.encode_prompt(text, FRAME + room)
    assert encoded.token_ids == tokenizer.encode_prompt(ending).token_ids
    assert encoded.was_cut == (ending != text)


def test_the_oldest_turns_go_first_and_the_system_message_stays(tokenizer):
    texts = ["q1", "a1", "q2", "a2", "q3", "a3", "question"]
    for kept in (texts[2:], texts[4:], texts[6:], ["tion"]):
        expected = tokenizer.encode_prompt(chat(*kept, system="rules")).token_ids
        encoded = tokenizer.encode_prompt(chat(*texts, system="rules"), len(expected))
        assert (encoded.token_ids, encoded.was_cut) == (expected, True)


def test_a_last_turn_of_several_messages_is_cut_from_its_start(tokenizer):
    expected = tokenizer.encode_prompt(chat("", "wer")).token_ids
    assert tokenizer.encode_prompt(chat("question", "answer"), len(expected)).token_ids == expected


def test_without_a_template_the_start_token_survives_a_cut(piece_folder):
    tokenizer = tokenizer_in(piece_folder)
    encoded = tokenizer.encode_prompt("a b好", 3)
    assert (encoded.token_ids, encoded.was_cut) == ([257, 261, 265], True)
    with refused("src_length is 0"):
        tokenizer.encode_prompt("a", 0)


def test_a_frame_over_the_limit_is_refused(tokenizer):
    with refused(f"template takes {FRAME} tokens"):
        tokenizer.encode_prompt("hi", FRAME - 1)
    with refused("system message"):
        tokenizer.encode_prompt(chat("hi", system="x" * 50), 40)


@pytest.mark.parametrize(
    ("prompt", "pattern"),
    [
        (None, "type NoneType"),
        (b"hi", "type bytes"),
        ({"role": "user", "content": "hi"}, "type dict"),
        ([], "empty list"),
        (["hi"], "message 1 is of type str"),
        ([{"content": "hi"}], "message 1 has no role"),
        (chat("a", "b", None), "message 3 has no text"),
        ("a\ud83d", "lone surrogate .U.D83D"),
    ],
)
def test_a_malformed_prompt_is_refused(tokenizer, prompt, pattern):
    with refused(pattern):
        tokenizer.encode_prompt(prompt)


def test_without_a_template_an_empty_prompt_and_a_conversation_are_refused(folder):
    tokenizer = tokenizer_in(folder, "none")
    with refused("prompt is empty"):
        tokenizer.encode_prompt("")
    with refused("needs a chat template"):
        tokenizer.encode_prompt(chat("a", "b", "c"))


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("tokenizer.json", '{"model": ', "tokenizer.json is damaged"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', "added_tokens_decoder"),
    ],
)
def test_a_damaged_tokenizer_is_refused(folder, name, content, pattern):
    (folder / name).write_text(content)
    with refused(pattern):
        tokenizer_in(folder)
