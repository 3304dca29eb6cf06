"""Logprobs agree with the text, and each token has a name of its own."""

import random

import pytest

from predictor.server.logprobs import Aligner, Placed, columns
from predictor.server.messages import Ending, Update, packed_top
from predictor.text.decoding import IncrementalDecoder, TokenBytes, spell_bytes

BYTE_LEVEL = {"type": "ByteLevel"}
STRIPPING = {
    "type": "Sequence",
    "decoders": [BYTE_LEVEL, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
}


class Vocabulary:
    """Stands in for `Texts`, with tokens of several bytes."""

    def __init__(self, tokens, decoder=BYTE_LEVEL):
        self._table = TokenBytes(decoder, lambda token: spell_bytes(tokens[token]))
        self.token_bytes = self.spelt_bytes = tokens.__getitem__

    def decoder(self, continues):
        return IncrementalDecoder(self._table, continues)


def aligned(tokens, texts, cause, decoder=BYTE_LEVEL):
    """Each chunk's text, bytes and offsets, if the engine gives a token and one of `texts` a step."""
    aligner, chunks = Aligner(Vocabulary(tokens, decoder), is_continued=False), []
    for token, text in enumerate(texts):
        ending = Ending(cause, *[None] * 6) if token == len(tokens) - 1 else None
        news = aligner.push(Update(0, 0, text, [token], [0.0], [], ending, None))
        if news.text or news.placed:
            chunks.append((news.text, [one.data for one in news.placed], [one.offset for one in news.placed]))
    return chunks


def test_tokens_that_split_characters():
    data = "世界好".encode()
    tokens = [data[:2], data[2:4], data[4:6], data[6:], b"\xe4", b"a"]
    assert aligned(tokens, ["", "世", "界", "好", "", "\ufffda"], "limit") == [
        ("世界", tokens[:3], [0, 0, 1]),
        ("好", tokens[3:4], [2]),
        ("\ufffda", tokens[4:], [3, 4]),
    ]


def test_tokens_wait_with_their_text_and_end_with_it():
    chunks = aligned([b"a<", b"b", "é<".encode(), b"/"], ["a", "<b", "é", ""], "word")  # the stop is </
    assert chunks == [("a<b", [b"a<", b"b"], [0, 2]), ("é", ["é".encode()], [3])]


def test_tokens_show_only_what_they_add():
    chunks = aligned([b" Hi", b" you", b"."], ["Hi", " you", ""], "eos", STRIPPING)
    assert chunks == [("Hi", [b"Hi"], [0]), (" you", [b" you"], [2]), ("", [b""], [6])]


def test_tokens_that_are_spelt_alike_keep_their_own_logprobs():
    top = packed_top([(0, -1.0), (1, -2.0), (2, -3.0), (3, -4.0)])
    table = columns([Placed(1, -2.0, top, b"a", 0, 1)], Vocabulary([b"a", b"a", b"", b""]))
    assert list(table["top_logprobs"]) == [{"token_id:0": -1, "a": -2, "token_id:2": -3, "token_id:3": -4}]


def test_special_tokens_have_their_own_text(server):
    body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True, "seed": 1, "logprobs": 20}
    logprobs = server.json("/v1/completions", body)["choices"][0]["logprobs"]
    assert all(len(top) >= 20 for top in logprobs["top_logprobs"])
    assert max(sum(name.startswith("<|") for name in top) for top in logprobs["top_logprobs"]) >= 2
    names = [other["token"] for entry in logprobs["content"] for other in entry["top_logprobs"]]
    assert "" not in names


@pytest.mark.parametrize("seed", range(6))
def test_each_chunks_tokens_are_its_text(server, seed):
    bias = dict.fromkeys([*"世ab".encode()], 10_000)
    body = {
        "prompt": "a",
        "max_tokens": 60,
        "seed": seed,
        "temperature": 20,
        "logit_bias": bias,
        "logprobs": 1,
    }
    body["stop"] = ["".join(random.Random(seed).choices("ab", k=3))]
    (whole,) = server.json("/v1/completions", body)["choices"]
    assert whole["text"] == server.json("/v1/completions", body | {"logprobs": None})["choices"][0]["text"]
    chunks = [event["choices"][0] for event in server.json("/v1/completions", body | {"stream": True})]
    entries, offsets = [], []
    for chunk in chunks:
        logprobs = chunk["logprobs"] or {"content": [], "text_offset": []}
        data = bytes(byte for entry in logprobs["content"] for byte in entry["bytes"])
        assert data.decode(errors="replace") == chunk["text"]
        entries += logprobs["content"]
        offsets += logprobs["text_offset"]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert (entries, offsets) == (whole["logprobs"]["content"], whole["logprobs"]["text_offset"])
    for entry, offset in zip(entries, offsets, strict=True):
        character = whole["text"][offset]
        assert entry["bytes"][0] in character.encode() or (character == "\ufffd" and entry["bytes"][0] > 127)
