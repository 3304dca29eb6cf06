import json

import pytest

from predictor import PredictorError
from predictor.cli.main import main
from predictor.text.references import MOST_CHARACTERS
from tests.scripted import answers, load, write_reciter

TEXT = "abcdef\nghijklmnopqrstuvw"
OPTIONS = {"speculate_draft_policy": "fixed", "speculate_max_draft_token_num": 30, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), ">" + TEXT)


@pytest.mark.parametrize("drafter", ["auto", "inference_with_reference"])
@pytest.mark.parametrize(
    "reference", [TEXT, TEXT.replace("\n", "\r\n"), "\ufeff" + TEXT, ["", TEXT, "0123"], ["0123", TEXT]]
)
def test_a_reference_saves_steps_and_costs_no_prefill(model, drafter, reference):
    (result,) = load(model, drafter, **OPTIONS).generate([">"], reference=reference)
    assert answers([result]) == answers(load(model, temperature=0).generate([">"]))
    assert (result.text, result.stats.prompt_tokens) == (TEXT, 1)
    assert result.stats.steps <= len(TEXT) / 3


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_reference_matches_an_answer_with_crlf(tmp_path, newline):
    text = TEXT.replace("\n", "\r\n")
    predictor = load(write_reciter(tmp_path, ">" + text), "inference_with_reference", **OPTIONS)
    (result,) = predictor.generate(["1\r\n2>"], reference=TEXT.replace("\n", newline), max_length=len(text))
    assert (result.text, result.stats.steps) == (text, 2)


@pytest.mark.parametrize("reference", [None, "", " \r\n", [], [""], "\ufeff"])
def test_an_empty_reference_is_none(model, reference):
    (result,) = load(model, "auto", **OPTIONS).generate([">"], reference=reference)
    (without,) = load(model, "auto", **OPTIONS).generate([">"])
    assert (result.stats.steps, result.stats.drafted) == (len(TEXT), without.stats.drafted)


def test_a_reference_serves_its_own_request_only(model):
    predictor = load(model, "auto", draft_memory="none", batch_size=2, **OPTIONS)
    results = predictor.generate([">"] * 3, [{"reference": TEXT}, {}, {}])
    assert [result.stats.accepted > 0 for result in results] == [True, False, False]


def steps_by_command(model, folder, records, *flags):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = ["--data_file", str(folder / "in.jsonl"), "--output_file", str(folder / "out.jsonl")]
    options = OPTIONS | {"chat_template": "none", "max_length": 24, "draft_memory": "none", "num_threads": 1}
    words = [f"--{name}={value}" for name, value in options.items()]
    assert main(["--model_name_or_path", str(model), "--output_details", *files, *words, *flags]) == 0
    lines = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    assert [line["output"] for line in lines] == [TEXT] * len(records)
    return [line["stats"]["steps"] for line in lines]


def test_a_data_line_gives_references(model, tmp_path):
    records = [{"src": ">", "reference": one} for one in (TEXT, ["0123", TEXT], "", None)]
    steps = steps_by_command(model, tmp_path, [*records, {"src": ">", "tgt": TEXT}])
    assert max(steps[:2]) <= len(TEXT) / 3
    assert steps[2:] == [len(TEXT)] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_flag_gives_every_request_a_reference(model, tmp_path, encoding):
    (path := tmp_path / "old.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert (
        max(steps_by_command(model, tmp_path, [{"src": ">"}] * 2, "--reference", str(path))) <= len(TEXT) / 3
    )


def test_an_empty_file_is_none_and_a_missing_one_is_named(model, tmp_path):
    with pytest.raises(PredictorError, match=r"old\.txt"):
        load(model, "auto", reference=str(tmp_path / "old.txt"))
    (tmp_path / "old.txt").touch()
    assert steps_by_command(model, tmp_path, [{"src": ">"}], "--reference", str(tmp_path / "old.txt")) == [24]


def test_a_bad_reference_is_refused(model):
    predictor = load(model, "auto")
    for reference in (3, [["a"]], {"a": "b"}, b"a", "\ud83d", "a" * (MOST_CHARACTERS + 1)):
        with pytest.raises(PredictorError, match=r"^reference "):
            predictor.generate([">"], reference=reference)
