import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.data.examples import MAX_RECORD_DEPTH
from predictor.data.reading import read_data_file
from predictor.errors import PredictorError

RECORDS = [{"src": "Grüße\u2028你好 🙂", "tgt": "a", "id": [1, {"k": None}]}, {"src": "two\r\nlines"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "in.jsonl"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_data_file(str(path))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n\x1a",
        "\r".join(LINES),
        "\n \n" + "\n\n\t".join(LINES) + "\n\n",
        "\n\ufeff".join(LINES),
        ",\n".join(LINES) + ",\n",
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        f"[{LINES[0]},{LINES[1]},]",
    ],
    ids=["plain", "crlf", "cr", "blank", "joined", "commas", "indented", "array", "long array", "last comma"],
)
def test_every_way_of_saving_gives_the_same_records(read, text, encoding):
    examples = read(text.encode(encoding))
    assert [example.record for example in examples] == RECORDS
    assert [example.prompt for example in examples] == [record["src"] for record in RECORDS]


def test_records_know_their_line(read):
    assert [example.line for example in read("\n" + "\r\n\r\n".join(LINES))] == [2, 4]
    assert [example.line for example in read("[\n" + ",\n".join(LINES) + "\n]")] == [2, 3]


def test_turns_become_messages_without_the_last_target(read):
    (example,) = read('{"src": ["q1", "q2"], "tgt": ["a1", "secret"]}')
    assert example.prompt == [
        {"role": "user", "content": "q1"},
        {"role": "assistant", "content": "a1"},
        {"role": "user", "content": "q2"},
    ]
    assert read('{"src": ["q"], "tgt": ["secret"]}')[0].prompt == "q"


def test_messages_pass_through(read):
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    assert read(json.dumps({"src": messages, "tgt": "secret"}))[0].prompt == messages


@pytest.mark.parametrize("spelling", ["7", "7.0", '"7"'])
def test_a_seed_is_a_setting(read, spelling):
    assert read(f'{{"src": "a", "seed": {spelling}}}')[0].settings == {"seed": 7}


def test_messages_and_seeds_are_read_as_on_the_server(read, caplog):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    src = [{"role": "assistant", "content": None}, {"role": "user", "content": parts}]
    (example,) = read(json.dumps({"src": src, "seed": -1}))
    assert [message["content"] for message in example.prompt] == ["", "a\nb"]
    assert (example.record["src"], example.settings, caplog.messages) == (src, {}, [])
    assert read('{"src": "a", "seed": -2}')[0].seed == 2**63 - 2


def test_a_seed_that_is_no_integer_is_data_and_warns_once(read, caplog):
    examples = read('{"src": "a", "seed": null}\n{"src": "a", "seed": "oak"}\n{"src": "a", "seed": true}')
    assert [example.settings for example in examples] == [{}, {}, {}]
    assert len(caplog.messages) == 1
    assert "line 2: seed is not an integer" in caplog.messages[0]


def test_numbers_that_json_lacks_become_null(read):
    assert read('{"src": "a", "x": [NaN, -Infinity, 0.5]}')[0].record["x"] == [None, None, 0.5]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"src": "a"', "not valid JSON"),
        ('{"src": "a', "not valid JSON"),
        ("{'src': 'a'}", "column 2"),
        ("// a note", "no comments"),
        ("just text", "not valid JSON"),
        ('"text"', "not a JSON object"),
        ('{"text": "a"}', "no \"src\" among the keys ['text']"),
        ('{"src": 3}', '"src" must be'),
        ('{"src": []}', '"src" must be'),
        ('{"src": [{"role": "user"}]}', "message 1 has no text"),
        ('{"src": ["a", "b"]}', '"tgt" must be a list of 2'),
        ('{"src": ["a", "b"], "tgt": ["whose?"]}', '"tgt" must be a list of 2'),
        ('{"src": "a", "src": "b"}', "has two values"),
        ('{"src": "\\ud83d"}', "surrogate"),
        ('{"src": "a", "reference": [1]}', "reference must be"),
        ('{"src": "a", "seed": 1e30}', '"seed" must be'),
        ('{"src": "a", "x": 1, "x": true}', "has two values"),
        pytest.param('{"src": "a", "seed": ' + "9" * 5000 + "}", '"seed" must be', id="long number"),
        pytest.param("[" * 100_000, "levels deep", id="deep"),
    ],
)
def test_a_malformed_line_is_named(read, line, complaint):
    with pytest.raises(PredictorError, match=", line 3: ") as caught:
        read(f"{LINES[0]}\n\n{line}\n{LINES[1]}\n")
    assert complaint in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "holds no prompts"),
        ("[]", "holds no prompts"),
        ('[{"src": "a"}\n{"src": "b"}]', "line 2: not valid JSON"),
        ('[{"src": "a"}', "closing ]"),
        ('[{"src": "a"}]\n{"src": "b"}', "line 2: text follows the array"),
        ('{"src": "a"}\n{"src": "é"}'.encode("cp1252"), "line 2: not valid UTF-8"),
    ],
)
def test_a_malformed_file_is_refused(read, content, complaint):
    with pytest.raises(PredictorError, match=complaint):
        read(content)


def test_the_depth_limit_is_the_stated_one(read):
    def nested(levels):
        return '{"src": "a", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert len(read(nested(MAX_RECORD_DEPTH))) == 1
    with pytest.raises(PredictorError, match="levels deep"):
        read(nested(MAX_RECORD_DEPTH + 1))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PredictorError, match=r"cannot read data file .*absent\.jsonl: No such file"):
        read_data_file(str(tmp_path / "absent.jsonl"))


@pytest.mark.no_cover
@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.text(), min_size=1, max_size=4), st.booleans(), st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_comes_back_unchanged(read, prompts, escaped, encoding):
    text = "\r\n".join(json.dumps({"src": prompt}, ensure_ascii=escaped) for prompt in prompts)
    assert [example.prompt for example in read(text.encode(encoding))] == prompts
