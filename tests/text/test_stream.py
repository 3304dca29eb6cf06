import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from predictor.text.stream import TextStream
from tests.checkpoints.faults import refused
from tests.text.conftest import write_piece_tokenizer
from tests.text.folders import tokenizer_in

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)

characters = st.sampled_from("ab \né好😀").map(lambda char: list(char.encode()))
other_tokens = st.integers(256, 270).map(lambda token: [token])  # pieces, special tokens and padding
stray_bytes = st.sampled_from([[0x80], [0xE5], [0xF0, 0x9F], [0xED, 0xA0], [0xFF]])


def token_lists(*runs):
    return st.lists(st.one_of(*runs), max_size=16).map(lambda lists: [t for run in lists for t in run])


@quick
@given(ids=token_lists(characters, other_tokens))
def test_decoding_equals_the_librarys(both, ids):
    ours, theirs = both
    assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("both", ["byte_level"], indirect=True)
@quick
@given(ids=token_lists(characters, other_tokens, stray_bytes, st.lists(st.integers(0, 255), max_size=4)))
def test_invalid_bytes_decode_as_in_the_library(both, ids):
    ours, theirs = both
    assert ours.decode(ids) == theirs.decode(ids)


def test_a_text_that_continues_a_prompt_keeps_its_first_space(piece_folder):
    tokenizer = tokenizer_in(piece_folder)
    first = tokenizer.encode("a")[0]
    alone, continued = (TextStream(tokenizer, continues=choice).push(first) for choice in (False, True))
    assert continued == " " + alone


def test_an_invalid_fallback_byte_leaves_its_neighbours_alone(piece_folder):
    assert tokenizer_in(piece_folder).decode([*"😀\n".encode(), 0xF0]) == "😀\n\ufffd"


@quick
@given(
    ids=token_lists(characters, other_tokens, stray_bytes),
    stops=st.lists(st.text("ab \n好😀", min_size=1, max_size=3), max_size=3),
)
def test_pieces_join_to_the_text_before_the_earliest_stop(both, ids, stops):
    tokenizer, _ = both
    stream, shown, text = TextStream(tokenizer, stops), "", ""
    for count, token in enumerate(ids, 1):
        shown += stream.push(token)
        text = tokenizer.decode(ids[:count])
        assert stream.stopped == any(stop in text for stop in stops)
        if stream.stopped:
            break
    shown += stream.finish()
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    assert shown == stream.text == text[:end]


def test_text_is_held_only_while_it_may_begin_a_stop_string(tokenizer):
    stream = TextStream(tokenizer, ["aab", "xyz"])
    assert [stream.push(byte) for byte in b"aaacxyaab"] == ["", "", "a", "aac", "", "", "xy", "", ""]
    assert stream.stopped
    assert stream.push(ord("q")) == stream.finish() == ""


def test_a_character_comes_with_its_last_byte(tokenizer):
    stream = TextStream(tokenizer)
    assert [stream.push(byte) for byte in "好😀".encode()] == ["", "", "好", "", "", "", "😀"]


def test_finishing_releases_what_was_held_once(tokenizer):
    stream = TextStream(tokenizer, "end")
    assert [stream.push(byte) for byte in b"en\xe5"] == ["", "", ""]
    assert (stream.finish(), stream.finish(), stream.stopped) == ("en\ufffd", "", False)


@pytest.mark.parametrize("token", [256, 9999, 0x80, 0xF0, ord("a")])
def test_a_long_run_of_one_token_leaves_no_backlog(tokenizer, token):
    stream = TextStream(tokenizer, ["aab"])
    for _ in range(5000):
        stream.push(token)
    state = {**vars(stream), **vars(stream._decoder)}
    del state["_released"], state["_table"]
    assert max(map(sys.getsizeof, state.values())) < 200


def test_an_empty_stop_string_is_refused(tokenizer):
    with refused("stop string is empty"):
        TextStream(tokenizer, [""])


def test_an_unknown_decoder_is_refused_by_name(tmp_path):
    with refused("WordPiece decoder"):
        tokenizer_in(write_piece_tokenizer(tmp_path, [decoders.WordPiece()]))
