import json
import os
import re
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import pytest

from predictor.cli.main import main
from predictor.evaluation import trace_file
from predictor.evaluation.trace_file import FIELDS
from tests.cli.conftest import Outcome, read_records, write_records
from tests.scripted import write_reciter

STEP = {
    **{"version": 1, "request": 0, "run": "a", "answer": 0, "step": 1, "position": 1, "path": [1]},
    **{"draft_text": ["x", " y", "z"], "parents": [-1, -1, 0], "sources": ["prompt", "memory", "model"]},
    **{"confidences": [0.5, 0.25, None], "margins": [1.5, None, 3], "closing_token": 5},
    **{"accepted_text": " y", "closing_text": "!", "finish_reason": None, "step_s": 0.01, "drafting_s": 0},
}


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path("trace.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def draw(folder, capfd):
    return lambda *flags: Outcome(main(["trace", "t.jsonl", *flags]), *capfd.readouterr())


@pytest.fixture
def recite(command, folder):
    model = write_reciter(folder / "reciter", "abcdefghijklmnop")
    flags = ["--chat_template", "none", "--speculate_method", "inference_with_reference", "--temperature", 0]
    return lambda *more: command("--model_name_or_path", model, "--prompt", "bcd a", *flags, *more)


def test_color_marks_just_the_drafted_text(recite, answer_file):
    plain, colored = recite().out, recite("--color", "--trace", "t.jsonl").out
    green = r"\x1b\[32m(.*?)\x1b\[39m"
    assert re.sub(green, r"\1", colored) == plain == "bcdefghijklm\n"
    drafted = "".join(step["accepted_text"] for step in read_records("t.jsonl"))
    assert "".join(re.findall(green, colored)) == drafted == "c"
    assert "color is for the streamed answer" in answer_file("--color").err


def test_verbose_lines_keep_clear_of_the_text_and_the_bar(recite, answer_file, monkeypatch):
    assert not re.search(r"[^\r\n]request \d+ step", (outcome := answer_file("--verbose")).err)
    assert "request 3 step 0" in outcome.err
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", sys.stdout)
        assert "\nbcdefghijklm\n" in recite("--verbose").out


@pytest.mark.parametrize("name", ["output_file", "data_file", "reference", "draft_memory"])
def test_a_trace_shares_no_file(answer_file, name):
    path = "in.jsonl" if name == "data_file" else "new"
    os.symlink(path, "link")
    outcome = answer_file(f"--{name}", path, "--trace", "link")
    assert (outcome.code, len(outcome.err.splitlines())) == (1, 1)
    assert f"trace and {name} are both" in outcome.err
    assert sorted(os.listdir()) == ["in.jsonl", "link"]


def test_a_page_holds_each_request_of_each_run(answer_file, draw):
    for _ in range(2):
        assert answer_file("--trace", "t.jsonl", "--batch_size", 3).code == 0
    assert draw().code == 0
    names = [text for text in Page().texts if re.match(r"Run \d, ", text)]
    assert names == [f"Run {run}, request {request}" for run in (1, 2) for request in range(4)]


def test_a_tree_shows_sources_and_margins_with_the_emitted_path_on_top(draw):
    write_records([STEP], "t.jsonl")
    assert draw().code == 0
    assert {"memory", "25%", "50%, margin 1.5", "margin 3.0"} <= set(Page().texts)
    places = re.findall(
        r'node ?(\w*)" style="grid-area:(\S+)"><code>(.*?)<', Path("trace.html").read_text("utf-8")
    )
    assert places == [("kept", "1/2", "·y"), ("own", "1/3", "!"), ("", "2/2", "x"), ("", "2/3", "z")]


def test_text_stays_text(draw):
    pages = []
    for text in ("x", '</script><img src="x">&amp;'):
        fields = dict.fromkeys(("accepted_text", "closing_text", "finish_reason", "run"), text)
        write_records(
            [STEP | fields | {"draft_text": [text, "\ud83d", "\x1b"], "sources": [text] * 3}], "t.jsonl"
        )
        assert draw().code == 0
        pages.append(Page())
    assert pages[0].tags == pages[1].tags
    assert {text, r"\ud83d", r"\x1b"} <= set(pages[1].texts)
    assert not {"src", "href"} & {name for _, names in pages[1].tags for name in names}


def test_saved_and_torn_traces_give_the_same_page(draw):
    line, pages = json.dumps(STEP), []
    for text, encoding in (
        (f"{line}\n{line}\n", "utf-8"),
        (f"{line}\r\n\r\n{line}", "utf-8-sig"),
        (f"{line}\r\n{line}\r\n", "utf-16"),
        (f"{line}\n{line[:50]}\n{line}\n{line[:4]}", "utf-8"),
    ):
        Path("t.jsonl").write_bytes(text.encode(encoding))
        pages.append((outcome := draw("--output_file", "-")).out)
    assert pages[0].startswith("<!doctype")
    assert len(set(pages)) == 1
    assert "2 unfinished line(s), the first being line 2" in outcome.err


def test_the_page_grows_in_proportion_to_the_trace(draw):
    sizes = []
    for count in (150, 1500):
        chain = {"draft_text": ["x"] * count, "parents": list(range(-1, count - 1))}
        chain |= dict.fromkeys(("sources", "confidences", "margins"))
        write_records([STEP] * count + [STEP | chain], "t.jsonl")
        sizes.append(len(draw("--output_file", "-").out))
    assert 8 < sizes[1] / sizes[0] < 10.5


@pytest.mark.parametrize("steps_each", [1, 1000])
def test_the_trace_is_not_held_in_memory(draw, steps_each):
    write_records([STEP], "t.jsonl")
    draw()  # for its imports
    step = STEP | {"closing_text": "x" * 5000}
    write_records([step | {"answer": n // steps_each} for n in range(400)], "t.jsonl")
    tracemalloc.start()
    code, peak = draw().code, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert code == 0
    assert peak < os.path.getsize("t.jsonl") / 3 < os.path.getsize("trace.html")


def test_the_limits_are_refused_by_name(draw, monkeypatch):
    write_records([STEP, STEP | {"closing_text": "x" * trace_file.LONGEST_LINE}], "t.jsonl")
    assert "line 2: over the limit of 1048576 characters" in draw().err
    monkeypatch.setattr(trace_file, "MOST_MIB", 1)
    assert "over the limit of 1 MiB" in draw().err
    Path("t.jsonl").write_bytes(b'{"version": "\xff')
    assert "save the file as UTF-8" in draw().err
    with monkeypatch.context() as patch:  # pytest needs temporary files too
        patch.setattr("tempfile.tempdir", "missing")
        assert "set TMPDIR" in draw().err


@pytest.mark.parametrize(
    ("records", "complaint"),
    [
        ([], "holds no step"),
        ([{"src": "x"}], "line 1: not a step of a trace"),
        ([STEP, STEP | {"version": 2}], "line 2: the trace has version 2"),
        ([STEP | {"parents": [-1, 1, 0]}], '"parents"'),
        ([STEP | {"margins": [1]}], '"margins"'),
        ([STEP | {"path": [3]}], '"path"'),
        *[([STEP | {name: {}}], f'"{name}"') for name in FIELDS],
    ],
)
def test_a_bad_trace_gets_one_line(draw, records, complaint):
    write_records(records, "t.jsonl")
    outcome = draw()
    assert (outcome.code, len(outcome.err.splitlines()), Path("trace.html").exists()) == (1, 1, False)
    assert complaint in outcome.err


def test_the_command_needs_a_trace_and_spares_it(draw):
    assert main(["trace"]) == 1
    Path("t.jsonl").write_text("some notes")
    assert "not a step of a trace" in draw().err
    assert "overwrite the input" in draw("--output_file", "t.jsonl").err


def strategy(verifier, **options):
    return {"drafter": "auto", "policy": "cost", "verifier": verifier, "verifier_options": options}


def test_the_page_explains_in_inert_text(draw):
    tag = "<img src=x>"
    explained = STEP | {
        **{"target_probs": [0.5, 1e-9, None], "target_ranks": [1, None, 2], "plain_probs": [1, 0, 0]},
        **{"reasons": [tag, None, None], "prompt": tag + "?", "strategy": strategy("tilt", strength=tag)},
    }
    other = explained | {"run": "b"}
    write_records([explained, other, other | {"answer": 1, "strategy": strategy("exact")}], "t.jsonl")
    assert draw().code == 0
    page = Page()
    assert "img" not in dict(page.tags)
    assert {
        *(tag, tag + "?", "p 50.0%, rank 1", "p <0.1%, rank >100", "plain decoding 0.0%"),
        f"Run 1: auto, sized by cost, verified by tilt (strength {tag})",
        *("Run 2: 2 strategies", "Run 2, request 0: auto, sized by cost, verified by exact"),
    } <= set(page.texts)


@pytest.mark.parametrize("name", trace_file.OPTIONAL_FIELDS)
@pytest.mark.parametrize("value", [[], [[]] * 3, {"drafter": 1}, -1])
def test_a_damaged_optional_field_is_named(draw, name, value):
    write_records([STEP | {name: value}], "t.jsonl")
    assert f'line 1: "{name}" is missing or damaged' in draw().err
