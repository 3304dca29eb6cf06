"""What says what to ask, damaged at random, gives a result or a one-line error. Also a model's answer."""

import json
import random
from pathlib import Path

import pytest

from predictor import PredictorError
from predictor.checkpoints.gguf import tags
from predictor.checkpoints.hub_name import parse_hub_name
from predictor.cli.finished import read_finished
from predictor.cli.main import COMMANDS
from predictor.cli.output_lines import encode_line
from predictor.data.reading import read_data_file
from predictor.evaluation.sweeps import Config, expand, parse_sweeps
from tests.chat.parrot import TOOLS, say
from tests.chat.test_chat import ANSWERS, family  # noqa: F401
from tests.fuzzing import ROUNDS, damage_bytes, damage_json, damage_json_lines, fuzz
from tests.test_fuzz import in_a_copy_of_the_samples, parse  # noqa: F401

TABLE = 'Questions\nid;prompt;seed;city\n1;"Say ""hi"";\nthen stop";7;Zürich\n2;Größe?;;=1+1\n'
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 2},
        "day": {"anyOf": [{"$ref": "#/$defs/day"}, {"type": "null"}]},
    },
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}},
}
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "No."},
]


def fuzz_text(text, use, count):
    """As a flag's value, which may hold any bytes but zeros."""
    (path := Path("text")).write_text(text, encoding="utf-8")
    fuzz(
        path,
        damage_bytes,
        lambda: use(path.read_bytes().replace(b"\0", b"").decode(errors="surrogateescape")),
        count,
    )


def fuzz_json(value, use, count):
    def read():
        try:
            damaged = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return None
        return use(damaged)

    (path := Path("value.json")).write_text(json.dumps(value))
    fuzz(path, damage_json, read, count)


def read(path, template=None):
    return [encode_line(example.record) for example in read_data_file(str(path), template)]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", TABLE, "utf-8-sig"),
        (
            "a.csv",
            f"sep=;\n{TABLE}" + "3;Wie heißt die größte Brücke, und wäre sie schön?\n" * 3,
            "cp1252",
        ),
        ("a.tsv", TABLE.replace(";", "\t"), "utf-16"),
    ],
    ids=["utf-8", "cp1252", "utf-16"],
)
def test_a_table(name, text, encoding):
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    fuzz(Path(name), damage_bytes, lambda: read(name), 100)


def test_a_prompt_template():
    Path("a.csv").write_text(TABLE, encoding="utf-8")
    fuzz_text('{prompt} in { City }, as {{"a": 1}}', lambda template: read("a.csv", template), 200)


def test_a_json_array():
    records = [{"messages": MESSAGES, "tools": TOOLS[1:]}, {"prompt": "a", "settings": {"top_k": 2}}]
    Path("a.json").write_text(json.dumps(records))
    fuzz(Path("a.json"), damage_json, lambda: read("a.json"), 300)


def test_a_batch():
    bodies = {
        "completions": {"prompt": "ab", "max_tokens": 2},
        "responses": {"input": [{"role": "user", "content": "ab"}], "max_output_tokens": 2},
    }
    lines = [{"custom_id": n, "method": "POST", "url": f"/v1/{n}", "body": b} for n, b in bodies.items()]
    Path("batch.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    words = "--model_name_or_path model --data_file batch.jsonl --output_file /dev/null --max_length 2"
    fuzz(Path("batch.jsonl"), damage_json_lines, lambda: COMMANDS["predict"](words.split()), 25)


def test_pending_lines():
    def resume():
        if not read_finished("output.jsonl", examples, details=True).waiting:
            raise PredictorError("the line is dropped")

    def damage(data, rng):
        index, line = data.split(b" ", 1)
        return (
            damage_bytes(data, rng) if rng.random() < 0.3 else index + b" " + damage_json(line, rng) + b"\n"
        )

    examples = read_data_file("data.jsonl")
    fuzz(Path("output.jsonl.pending"), damage, resume, 200)


def test_a_speculative_config():
    config = {"method": "ngram", "num_speculative_tokens": 3, "verify_strategy": "topp", "verify_window": 2}
    fuzz_json(config, lambda damaged: parse(["--speculative_config", json.dumps(damaged)]), 100)


def test_sweeps():
    def use(text):
        return expand([Config("", {})], parse_sweeps(text.split("|"), {}))

    fuzz_text('speculate_verify_strategy=tilt,fly|strength=0,1.5|logit_bias={"1": 2, "3": 4},{}', use, 200)


def test_a_hub_name_and_its_tag():
    def use(text):
        name, *files = text[:400].split("|")  # an error quotes a name whole
        if hub_name := parse_hub_name(name):
            tags.choose("a/b", tags.models_among(files), hub_name.tag)

    fuzz_text("hf.co/a/b:Q4_K_M|m-UD-Q4_K_M.gguf|Q8_0/m-00001-of-00002.gguf|mmproj-f16.gguf", use, 300)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("regex", r"(?i)[a-cé]{1,3}(x|\d+)?\."),
        ("grammar", 'root ::= item ("," item){0,2} # a list\nitem ::= [a-c]+ | "\\x41"\n'),
        ("grammar", 'start: ITEM ("," ITEM)* | object\nITEM: /[a-c]+/\nobject: %json {"type": "null"}\n'),
    ],
    ids=["regex", "gbnf", "lark"],
)
def test_a_grammar(family, name, text):  # noqa: F811
    fuzz_text(text, lambda damaged: family("described").predict(["a"], max_length=3, **{name: damaged}), 80)


def test_a_schema(family):  # noqa: F811
    fuzz_json(SCHEMA, lambda own: family("described").predict(["a"], max_length=3, json_schema=own), 150)


@pytest.mark.parametrize("name", ["described", "qwen3.5", "mistral"])
def test_tools_and_past_calls(family, name):  # noqa: F811
    def use(tools, messages):
        return family(name).predict([messages], max_length=2, tools=tools, tool_choice="required")

    tools = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": SCHEMA}}]
    fuzz_json(tools, lambda damaged: use(damaged, MESSAGES), 40)
    fuzz_json(MESSAGES, lambda damaged: use(tools, damaged), 40)


@pytest.mark.slow
@pytest.mark.no_cover
def test_what_a_model_writes_is_parted_into_whole_calls(family):  # noqa: F811
    """The model is made to say a damaged answer, which fails only where the grammar forbids it."""
    rng, parted = random.Random(0), 0
    for name, written, *_ in ANSWERS * ROUNDS:
        said = [damage_bytes(written.encode(), rng)[:250].decode(errors="ignore") for _ in range(2)]
        for result in family(name).generate(list(map(say, said)), tools=TOOLS, max_length=260):
            assert result.error is None or "grammar" in result.error
            if result.finish_reason == "stop":
                parted += 1
                for call in result.tool_calls:
                    assert call.name in ("weather", "weather_alert")
                    assert isinstance(json.loads(call.arguments), dict)
    assert parted > 5
