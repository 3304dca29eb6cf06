"""Tables, templates, a line's own settings, OpenAI's batches, and shared preambles."""

import csv
import json
from pathlib import Path

import pytest

from predictor import PredictorError
from predictor.data.reading import read_data_file
from predictor.evaluation.accuracy import target_of
from predictor.predictor import answers, pipeline_of
from tests import scripted
from tests.cli.conftest import read_records, write_records

ROWS = [{"id": "007", "text": 'a, "b"\nc; é'}, {"id": "-8", "text": "=1+1"}]
TABLE = 'id,text\n007,"a, ""b""\nc; é"\n-8,=1+1\n'
TEMPLATE = ("--prompt_template", r"Say {text}\n{id}")


def read(content, name="in.csv", template="{text}", encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data_file(name, template, encoding)


def read_table(path="out.csv", **dialect):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


@pytest.mark.usefixtures("folder")
class TestReading:
    @pytest.mark.parametrize(
        ("name", "content"),
        [
            ("in.csv", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
            ("in.CSV", TABLE.replace("\n", "\r") + "\x1a"),
            ("in.csv", 'sep=;\nid;text;;\n007;"a, ""b""\nc; é";;\n;;;\n-8;=1+1\n'),
            ("in.csv", f"```csv\n{TABLE}```\n"),
            ("in.csv", f"Sales of 2026\n,\n{TABLE}\n\n"),
            ("in.csv", 'id, text\n007, "a, ""b""\nc; é"\n-8, =1+1'),
            ("in.txt", 'id\ttext\r\n007\t"a, ""b""\nc; é"\r\n-8\t=1+1\r\n'.encode("utf-16")),
            ("in.csv", "".join(json.dumps(row) + "\n" for row in ROWS)),
        ],
    )
    def test_tables_as_they_are_saved(self, name, content):
        assert [example.record for example in read(content, name)] == ROWS

    def test_odd_but_clear_tables(self):
        assert read("Prompt \nYes, or; no?\n", template=None)[0].prompt == "Yes, or; no?"
        assert read('a\tsrc\n1\t"Hi" she said\n', "in.tsv", None)[0].prompt == '"Hi" she said'
        assert read(f",Text\n0,{'x' * 200000}\n")[0].record == {"": "0", "Text": "x" * 200000}
        assert read('"a, b",Bob\'s\n1,  x\n', template="{Bob's}")[0].prompt == "  x"
        cells = '"[{""role"": ""user"", ""content"": ""a""}]","{""top_k"": 2}",7'
        (example,) = read(f"messages,settings,seed\n{cells}", template=None)
        assert (example.prompt[0]["content"], example.settings) == ("a", {"seed": 7, "top_k": 2})

    @pytest.mark.parametrize(
        ("content", "template", "complaint"),
        [
            ("id,text\n1,a\n2,b,c\n", "{text}", "line 3: this row has 3 cells"),
            ('id,text\n1,"a\n2,b\n', "{text}", "line 2: not valid CSV"),
            ("text,a,a\n1,2,3\n", "{text}", "2 columns are named 'a'"),
            (TABLE, None, "no column is named prompt.*'id', 'text'"),
            (TABLE, "{id} {txt}", r"has \{txt\}, but the columns are"),
            (TABLE, "{{ text }}", "names no column"),
            ("id,kind\n1,reply\n2,prompt\n3,reply\n", None, "no column is named prompt"),
            ("Text\n\nid,text\n1,good\n", "{text}", "line 1: this or line 3 may be the header"),
            ('id\ttext\n1\t"Stop\n2\tno\n3\t5 11"\n', "{text}", "line 2: a quote here may be text"),
            ('id\ttext\n1\t"a\nb"\n2\t"c" d\n', "{text}", "line 4: not valid CSV"),
            ("id,text\n", "{text}", "holds no prompts"),
            ('{"text": 1}', "{txt}", "did you mean text"),
            ('{"prompt": "a", "settings": {"max_tokens": 3}}', None, "did you mean max_length"),
            ('{"prompt": "a", "settings": {"top_p": 3}}', None, "line 1: top_p must be"),
            ('{"prompt": "a", "settings": {"speculate_verify_strategy": "a.py:A"}}', None, "must be"),
            ('{"prompt": "a", "settings": "{a"}', None, '"settings" is not valid JSON'),
            ('{"messages": "a"}', None, "must be a list"),
            ('{"custom_id": 1, "body": {}}', None, "a string as custom_id"),
            ('{"custom_id": "a", "body": {}}\n' * 2, None, "line 2: custom_id 'a' is also on line 1"),
            ('{"custom_id": "a", "body": {}}\n{"src": "a"}', None, "line 2: a prompt is among"),
            ("text\nnaïve café über\n".encode() + b"\xe9\n", "{text}", "line 3: not valid UTF-8"),
        ],
    )
    def test_what_is_unclear_is_refused(self, content, template, complaint):
        with pytest.raises(PredictorError, match=complaint):
            read(content, template=template)

    @pytest.mark.parametrize(
        ("template", "prompt"),
        [
            ("{a}{b}{ C }", '{b}[1.10, "é"]'),
            ('{{"x": {{"y": "{a}"}}}}', '{"x": {"y": "{b}"}}'),
            ('{"x": {"y": "{a}"}}', '{"x": {"y": "{b}"}}'),
        ],
    )
    def test_a_template_is_filled_once(self, template, prompt):
        assert read('{"a": "{b}", "b": null, "c": [1.10, "é"]}', template=template)[0].prompt == prompt

    TEXTS = (
        ("gbk", "你好|谢谢|学校|张三|北京在哪里？|这个产品质量很好，物流也很快。"),
        ("big5", "你好嗎|這個產品品質很好，物流也很快。"),
        ("cp932", "東京|この文を英語に翻訳してください。"),
        ("cp949", "안녕|이 문장을 영어로 번역하세요."),
        ("cp1251", "Да|Где находится библиотека?"),
        ("cp1250", "Łódź|Dvořák|Gdzie jest najbliższa stacja? Dziękuję"),
        (
            "cp1252",
            "£5|café|naïve|Müller|It’s “great” – €5|Blåbær|São Paulo não é|"
            "Où est la gare ? Très bien, merci à vous.",
        ),
    )

    @pytest.mark.parametrize(("encoding", "texts"), TEXTS)
    def test_a_legacy_encoding_is_read_or_refused_and_never_misread(self, encoding, texts):
        for text in texts.split("|"):
            content = f"id,text\r\n1,{text}\r\n".replace(text, f'"{text}"').encode(encoding)
            assert read(content, encoding=encoding)[0].prompt == text
            try:
                prompt = read(content)[0].prompt
            except PredictorError as error:
                prompt = text if "give --encoding" in str(error) else error
            assert prompt == text
        rows = "".join(f'"{text}"\r\n' for text in texts.split("|"))
        assert [example.prompt for example in read(f"text\r\n{rows}".encode(encoding))] == texts.split("|")


def test_a_workbook_is_refused_as_such(folder):
    with pytest.raises(PredictorError, match=r"in\.XLSX is not CSV, TSV or JSON; save it as CSV"):
        read(b"PK\x03\x04\x14\0\0\0\x08\0\xa3\x9c", "in.XLSX")


def test_known_columns_are_found_in_any_case_and_empty_prompts_are_pointed_out(folder, caplog):
    first, *_ = read("Prompt,SEED,Tgt ,Reference\nHi,7,Hello,A-17\n,x,,\n ,9,,\n", template=None)
    assert (first.settings, target_of(first)) == ({"seed": 7}, "Hello")
    assert caplog.messages == [
        "in.csv, line 3: seed is not an integer, so it seeds nothing",
        "in.csv: 2 prompt(s) are empty, and are answered as such; the first is line 3",
    ]


def test_resuming_answers_again_once_a_capitalised_column_of_settings_is_gone(answer_file):
    write_records([{"src": "a"}, {"src": "b", "Settings": {"choices": ["stale"]}}])
    assert "Nothing to resume in out.jsonl" in answer_file("--resume").err
    assert read_records()[1]["output"] == "stale"
    write_records([{"src": "a"}, {"src": "b"}])
    assert "1 of 2 lines are finished" in answer_file("--resume").err
    assert read_records()[1]["output"] != "stale"


def test_a_schema_without_a_type_and_an_output_named_as_a_workbook_are_pointed_out(answer_file):
    err = answer_file("--json_schema", '{"name": "string"}', "--output_file", "out.xlsx").err
    assert 'warning: json_schema has no "type"' in err
    assert "warning: out.xlsx will hold JSON Lines" in err
    assert "warning" not in answer_file("--json_schema", '{"enum": [1]}').err


def test_a_table_is_answered_as_its_json_is(answer_file):
    Path("in.csv").write_text(TABLE, encoding="utf-8")
    Path("system.txt").write_bytes("Be brief.\r\n".encode("utf-8-sig"))
    flags = (
        "--data_file",
        "in.csv",
        *TEMPLATE,
        "--system_prompt_file",
        "system.txt",
        "--regex",
        "[=a-z][a-z]{5}",
    )
    assert answer_file(*flags, "--output_file", "out.csv").code == 0
    system = {"role": "system", "content": "Be brief."}
    write_records(
        {"messages": [system, {"role": "user", "content": f"Say {r['text']}\n{r['id']}"}]} for r in ROWS
    )
    assert answer_file(*flags[-2:]).code == 0
    outputs = [line["output"] for line in read_records()]
    rows = read_table()
    assert [row.pop("output").removeprefix("'") for row in rows] == outputs
    assert rows == [ROWS[0], ROWS[1] | {"text": "'=1+1"}]


def test_a_table_resumes_whatever_was_done_to_it(answer_file, command):
    Path("in.csv").write_text(TABLE, encoding="utf-8")
    flags = ("--data_file", "in.csv", "--output_file", "out.tsv")
    answer_file(*flags, *TEMPLATE)
    first = read_table("out.tsv", delimiter="\t")
    assert "2 of 2 lines are finished" in command(*flags, "--resume").err
    assert not Path("out.tsv.bak").exists()
    Path("out.tsv").write_text("my notes")
    Path("in.csv").write_text(TABLE.replace("text\n", "text\n1,new\n"), encoding="utf-8")
    assert "2 of 3 lines are finished" in command(*flags, "--resume").err
    assert (read_table("out.tsv", delimiter="\t")[1:], Path("out.tsv.bak").read_text()) == (first, "my notes")
    assert "prompt_template was" in command(*flags, "--resume", "--prompt_template", "{id}").err
    assert "would overwrite" in answer_file("--data_file", "in.csv", "--output_file", "in.csv", *TEMPLATE).err


def test_resuming_knows_columns_that_moved_aside_and_the_order_of_a_schema(answer_file):
    rows, schema = [{"error": "e", "output": str(n)} for n in range(3)], {"properties": {"a": {}, "b": {}}}
    write_records(rows[1:])
    answer_file("--prompt_template", "{error} {output}", "--json_schema", json.dumps(schema))
    write_records(rows)
    assert "2 of 3 lines are finished" in answer_file("--resume").err
    assert (
        "json_schema was"
        in answer_file("--resume", "--json_schema", '{"properties": {"b": {}, "a": {}}}').err
    )


def test_a_run_that_began_as_json_lines_goes_on_so(answer_file):
    answer_file()
    lines = Path("out.jsonl").read_bytes()
    Path("out.csv").write_bytes(lines.partition(b"\n")[0] + b"\n")
    Path("out.jsonl.resume").rename("out.csv.resume")
    assert answer_file("--output_file", "out.csv", "--resume").code == 0
    assert Path("out.csv").read_bytes() == lines


def test_a_line_has_its_own_settings(answer_file):
    call = {"tool_choice": "f", "max_length": 99}
    lines = [{"prompt": "a", "settings": own} for own in ({"choices": ["x"]}, {"min_length": 99}, "mine")]
    write_records(
        [*lines, {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "f"}], "settings": call}]
    )
    assert "1 of 4 prompts failed" in answer_file().err
    first, second, third, fourth = read_records()
    assert (first["output"], "min_length 99" in second["error"], third["settings"]) == ("x", True, "mine")
    assert fourth["output_tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
    write_records([{"prompt": "a", "settings": {"choices": ["y"]}}, lines[2]])
    assert "1 of 2 lines are finished" in answer_file("--resume").err
    assert read_records()[0]["output"] == "y"


def test_a_last_message_of_the_assistant_is_continued_only_if_asked(answer_file):
    write_records([{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}])
    assert "line 1: the last message is the assistant's" in answer_file().err
    assert answer_file("--continue_final_message").code == 0


def test_flags_from_files(command):
    Path("p.txt").write_bytes("héllo\r\n".encode("utf-16"))
    Path("s.json").write_text('{"enum": [[1, 2]]}\n')
    assert command("--prompt_file", "p.txt", "--seed", 1).out == command("--prompt", "héllo", "--seed", 1).out
    assert command("--prompt", "a", "--json_schema_file", "s.json").out == "[1, 2]\n"
    assert "both prompt and prompt_file" in command("--prompt", "a", "--prompt_file", "p.txt").err
    assert command("--prompt_file", "p.txt", "--output_file", "p.txt").code == 1
    assert "is for a data file" in command("--prompt", "a", *TEMPLATE).err
    called = command("--prompt", "a", "--tools", '[{"name": "f"}]', "--tool_choice", "f", "--max_length", 99)
    assert called.out == '{"name": "f", "arguments": {}}\n'


def request(name, url="/v1/chat/completions", **body):
    asked = {"messages": [{"role": "user", "content": name}]} if "chat" in url else {}
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **asked, **body}}


def test_a_batch_is_answered_as_the_server_would_and_resumes(answer_file, tiny_model):
    fine = [
        request("a", seed=5),
        request("b", n=2, logprobs=True),
        request("c", "/v1/responses", input="c", regex="ok"),
    ]
    write_records([*fine, request("d", stream=True), request("e", "/v1/embeddings")])
    assert "2 of 5 prompts failed" in answer_file("--batch_size", 2).err
    lines = read_records()
    assert [
        (line["custom_id"], line["response"]["status_code"], line["error"] is None) for line in lines
    ] == [
        *((name, 200, True) for name in "abc"),
        ("d", 400, False),
        ("e", 404, False),
    ]
    first, second, third = (line["response"]["body"] for line in lines[:3])
    solo = scripted.load(tiny_model, chat_template=None, temperature=1, top_p=1, max_length=12, min_length=0)
    assert [first["choices"][0]["message"]["content"]] == solo.predict(["a"], seed=5)
    assert (len(second["choices"]), third["output"][0]["content"][0]["text"]) == (2, "ok")
    Path("out.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines[::2]))
    write_records([*fine, request("d")])
    assert "2 of 4 lines are finished" in answer_file("--resume").err
    resumed = read_records()
    assert (resumed[0], resumed[2], resumed[1]["response"]["body"]["choices"]) == (
        lines[0],
        lines[2],
        second["choices"],
    )
    assert "takes no table" in answer_file("--output_file", "out.csv").err


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_preamble_is_prefilled_once_and_nothing_else_is_kept(tiny_model, batch_size):
    prompts = [f"{'A shared preamble. ' * 8}{chr(65 + index) * 60}" for index in range(12)]
    options = {"batch_size": batch_size, "prefill_chunk_size": 32, "temperature": 0}
    predictor = scripted.load(tiny_model, cache_prompt=None, **options)
    expected, pipeline, reused = predictor.generate(prompts, cache_prompt=False), pipeline_of(predictor), {}
    pipeline.share_preambles()
    pipeline.engine.listeners.append(lambda job, *_: reused.update({job.index: job.reused}))
    results = dict(answers(pipeline, ((index, prompt, {}) for index, prompt in enumerate(prompts))))
    assert scripted.answers([results[index] for index in range(12)]) == scripted.answers(expected)
    assert sorted(reused.values())[1] >= 144
    assert pipeline.engine.runner.cache.kept_blocks <= 14 + batch_size
