"""Runs the examples in the README and the manual, and recomputes what their figures show."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from predictor import Draft, ModelArgument, PredictorArgument, Request, Step
from predictor.arguments import request_settings
from predictor.checkpoints import hub
from predictor.cli.main import COMMANDS, main
from predictor.decoding.block_confidence import BlockConfidence
from predictor.evaluation.internals import engine_of
from predictor.options.built_in import built_in_entry
from predictor.options.declaration import options_of
from predictor.options.paddlenlp_flags import LACKING, NO_EFFECT
from tests.heads import hidden_states, write_constant_head
from tests.promises.surface import options_of_command, python_lines
from tests.scripted import Once, load, write_markov_model
from tests.tiny_model import write_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRANSLATIONS = sorted((ROOT / "docs/zh").rglob("*.md"))
BLOCK = re.compile(r"^(?:<!-- (not run|file): ([^\n]+) -->\n)?```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^cat .*<<'END'\n(?s:.*?)^END$|^.+$", re.MULTILINE)  # a here-document, or a line
SHELL = ("cat", "echo", "printf", "true")


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [block for block in found if block[2] in languages and block[0] != "not run"]


def examples(kind):
    found = [(page, yaml.safe_load(block[3])) for page in PAGES for block in blocks(page, "{example}")]
    return [pytest.param(example, id=page.stem) for page, example in found if kind in example]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A token is a byte here, so the built-in example needs a longer context than usual."""
    return write_tiny_model(tmp_path_factory.mktemp("stand_in"), max_position_embeddings=2048)


@pytest.mark.no_cover
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in TRANSLATIONS and blocks(p, "python", "bash")], ids=lambda p: p.stem
)
def test_a_page_runs(page, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch_model", lambda *_: stand_in)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    shutil.copytree(ROOT / "configs", "configs")
    for name in ("in.jsonl", "prompts.jsonl"):
        Path(name).write_text('{"src": "one two one two", "tgt": "one"}\n', encoding="utf-8")
    for mark, name, language, code in blocks(page, "python", "bash"):
        if mark == "file":
            Path(name).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
        else:
            for line in COMMAND.findall(code.replace("\\\n", " ")):
                run_line(line)


def run_line(line):
    program, *words = shlex.split(line.splitlines()[0], comments=True) or ["true"]
    if program == "predictor":
        brief = [] if words[:1] in (["check"], ["trace"]) else ["--max_length", "24", "--num_threads", "1"]
        assert main([*words, *brief]) == 0, line
    else:
        assert program in SHELL, f"mark the block with <!-- not run: REASON -->: {line}"
        subprocess.run(["bash", "-ec", line], check=True)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/_scripts")
    return importlib.import_module


def test_the_generated_reference_is_current(script):
    regenerated, texts = script("reference").regenerated, {p: p.read_text(encoding="utf-8") for p in PAGES}
    stale = [page.name for page, text in texts.items() if regenerated(text) != text]
    assert not stale, "run python docs/_scripts/reference.py"
    flags = texts[ROOT / "docs/flags.md"]
    assert regenerated(flags.replace("| `--top_k` |", "| `--top_q` |", 1)) == flags


def test_the_api_page_has_each_promised_name_and_no_other():
    entries = re.split(r"(?m)^### ", (ROOT / "docs/api.md").read_text(encoding="utf-8"))[1:]
    found = {"PredictorArgument.greedy"}  # which it inherits
    for entry in entries:
        name = entry.split()[0]
        found |= {name, *re.findall(r"(?m)^#### (\S+)", entry)}
        found |= {f"{name}.{member}" for member in re.findall(r"(?m)^- `(\w+)", entry)}
    promised = {re.match(r"[\w.]+", line)[0] for line in python_lines()}
    assert found == {name for name in promised if ".__" not in name}


def test_the_flags_page_has_each_flag_of_each_command():
    page = (ROOT / "docs/flags.md").read_text(encoding="utf-8")
    taken = {name for run in COMMANDS.values() for name in options_of_command(run)}
    assert set(re.findall(r"(?m)^\| `--(\w+)` \|", page)) == taken


class Unexplained:
    """A class."""

    size: int


class Leaky:
    """A class."""

    place: Path
    """A member."""


@pytest.mark.parametrize(
    ("cls", "complaint"),
    [(Unexplained, "Unexplained.size is public"), (Leaky, "names Path, which is private")],
)
def test_the_api_page_refuses_a_member_that_a_reader_could_not_use(script, cls, complaint):
    with pytest.raises(ValueError, match=complaint):
        script("api_entries").class_entry(cls)


def test_the_picture_shows_each_pass_of_a_run(script, tmp_path):
    picture = script("picture")
    model = write_markov_model(tmp_path, {a: {b: 1} for a, b in pairwise("<abc&e<")})
    steps = picture.traced_steps("abcx <", model_name_or_path=model, chat_template="none", max_length=5)
    svg = ElementTree.fromstring(picture.drawn("abcx <", steps))
    boxes = [(box.get("class"), box[1].text) for box in svg.iterfind("{*}g")]
    assert boxes[:5] == [("own", "a"), ("right", "b"), ("right", "c"), ("wrong", "x"), ("own", "&")]
    assert svg.find("{*}title").text.startswith("5 tokens in 3 passes")


def test_the_readme_is_short_and_its_figures_are_the_benchmarks():
    readme, benchmarks = (
        page.read_text(encoding="utf-8") for page in (PAGES[0], ROOT / "docs/benchmarks.md")
    )
    assert len(readme.splitlines()) < 100
    table = readme[readme.index("## Speed") : readme.index("## Limits")]
    figures = re.findall(r" \| \**(\d[\d.]*)", table)
    assert len(figures) >= 9
    assert set(figures) <= set(re.findall(r"\d+(?:\.\d+)?", benchmarks))


def test_the_readme_links_to_every_page():
    links = re.findall(r"\]\((docs/[^)#]+\.md)", PAGES[0].read_text(encoding="utf-8"))
    assert {ROOT / link for link in links} == set(PAGES[1:]) - {
        ROOT / "docs/index.md",
        ROOT / "docs/changelog.md",
    }


def outline(page):
    """What a translation must keep of each section: its code, names, numbers, list items and table rows."""
    sections = []
    for section in page.read_text(encoding="utf-8").split("\n## ")[1:]:
        prose = re.sub(r"(?s)```.*?```|\]\(.*?\)", "", section)
        sections.append(
            {
                "commands": re.findall(r"(?s)```(?:bash|python)\n.*?```", section),
                "figures": section.count("```{example}"),
                "names": set(re.findall(r"`(.+?)`", prose)),
                "numbers": sorted(re.findall(r"\d+(?:\.\d+)?", prose)),
                "items": re.findall(r"(?m)^(?:\d\.|-|\|)", prose),
                "links": [Path(link).name for link in re.findall(r"\]\((.*?)\)", section)],
            }
        )
    return sections


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda p: p.stem)
def test_a_translation_is_in_step_with_its_original(page):
    name = page.relative_to(ROOT / "docs/zh").as_posix()
    original, text = ROOT / "docs" / name, page.read_text(encoding="utf-8")
    assert outline(page) == outline(original) != []
    english, up = original.read_text(encoding="utf-8"), "../" * name.count("/")
    assert (f"```{{example}} {up}../{name}\n```" in text) == ("```{example}" in english)
    assert f"[English]({up}../{name})" in text
    assert f"[中文]({up}zh/{name})" in english


MIGRATING = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
OPTIONS = options_of(PredictorArgument, ModelArgument)


def test_each_flag_that_a_migrating_user_is_given_exists():
    ours, llama = MIGRATING.split("## From llama.cpp")
    ours += re.sub(r"(?m)^\|.*?\||```text[^`]*", "", llama)  # llama.cpp's own column and commands
    flags = set(re.findall(r"(?<![\w-])--([a-z][\w-]*)", ours))
    assert len(flags) > 30
    assert flags <= options_of_command(COMMANDS["serve"]).keys()


def test_the_lists_of_paddlenlp_flags_are_right():
    def listed(outcome):
        return set(re.findall(r"`(\w+)`", re.search(rf"(?m)^\| {outcome}, .*", MIGRATING)[0]))

    for outcome, group in (("Accepted", NO_EFFECT), ("Refused", LACKING)):
        assert listed(outcome) == {name for name, option in OPTIONS.items() if option.group == group.title}


class Words(dict):
    """Gives each word an ASCII character's token, so that text can be sent to a tiny model."""

    def __missing__(self, word):
        return self.setdefault(word, ord("A") + len(self))

    def ids(self, text):
        return [self[word] for word in text.split()]

    def text(self, text):
        return bytes(self.ids(text)).decode()


def chain_model(folder, words, chain, rows):
    """Goes through `chain`'s tokens with these rows. The prompt ">" leads to the first."""
    table = {last: {words[w]: p for w, p in row.items()} for last, row in zip(chain, rows, strict=False)}
    return write_markov_model(folder, table | {">": {chain[0]: 1}})


def verify_example(example, folder):
    """What the example's verifier is shown by the engine, and what it answers."""
    words, seen = Words(), {}
    draft = words.ids(example["draft"])
    model = chain_model(folder, words, [*words.ids(example["answer"])[-1:], *draft], example["rows"])
    settings = {"temperature": 1, "top_p": 1, "max_length": len(draft) + 2} | example["settings"]
    verifier = built_in_entry("verifiers", example["verifier"]).create(PredictorArgument(**settings))
    verify, names = verifier.verify, {token: word for word, token in words.items()}

    def record(draft, rows, request):
        verdict = verify(draft, rows, request)
        seen.update(accepted=len(verdict.path), bonus=names[verdict.token])
        seen["drawn"] = [names[row.drawn] for row in rows]
        seen["uniforms"] = [round(row.uniform(), 2) for row in rows[: len(verdict.path) + 1]]
        return verdict

    verifier.verify = record
    load(model, Once(draft), verifier, **settings | {"speculate_verify_options": None}).predict([">"])
    return seen


@pytest.mark.parametrize("example", examples("verifier"))
def test_a_verifier_figure(example, tmp_path):
    seen = verify_example(example, tmp_path)
    shown = {"accepted", "bonus"} | (example.keys() & {"drawn", "uniforms"})
    assert {key: seen[key] for key in shown} == {key: example[key] for key in shown}


@pytest.mark.parametrize("example", examples("policy"))
def test_a_policy_figure(example):
    policy = built_in_entry("policies", example["policy"]).create(
        PredictorArgument(**example.get("settings", {}))
    )
    tokens = Words().ids(example["draft"])
    draft = Draft(tokens, confidences=example.get("confidences"), margins=example.get("margins"))
    if costs := example.get("costs"):
        policy.curve = SimpleNamespace(seconds=lambda rows: [1, *costs][rows - 1], is_measured=True)
        assert (1 + np.cumsum(draft.chances(0))) / costs == pytest.approx(example["rates"], abs=0.005)
    assert list(policy.size_batch([draft], 1, 0.0)) == [example["verified"]]


@pytest.mark.parametrize("example", examples("blocks"))
def test_a_block_figure(example):
    rows = [SimpleNamespace(drawn=0, probability=lambda _, p=p: p) for p in example["confidences"]]
    request = Request([0], 1, PredictorArgument(**example["blocks"]), 0)
    verdict = BlockConfidence().verify(Draft([0] * (len(rows) - 1)), rows, request)
    assert len(verdict.path) + 1 == example["accepted"]


def draft_example(example, folder):
    """The words and parents of the draft that follows the example's answer."""
    words = Words()
    answer = words.ids(example["answer"])
    settings = {"temperature": 0, "speculate_draft_policy": "fixed"} | example["settings"]
    target = write_tiny_model(folder / "target")
    if example["drafter"] == "draft_head":
        rows = [{words[word]: share for word, share in row.items()} for row in example["rows"]]
        settings["draft_model_name_or_path"] = write_constant_head(folder, target, rows)
    elif "rows" in example:
        chain = [answer[-1], *words.ids(example["draft"])]
        settings["draft_model_name_or_path"] = chain_model(folder / "draft", words, chain, example["rows"])
    engine = engine_of(load(target, example["drafter"], **settings))
    prompt, drafter = words.ids(example.get("prompt", ">")), engine.speculation.drafter
    references = [words.ids(example["reference"])] if "reference" in example else []
    own = request_settings(PredictorArgument(**settings), {})
    # auto reads an answer step by step, so it is given this one as the end of its prompt.
    prompt_length = len(prompt) + (len(answer) if example["drafter"] == "auto" else 0)
    request = Request(prompt + answer, prompt_length, own, 0, references)
    engine.runner.cache.resize(engine.runner.cache.tables.setdefault(request, []), len(request.tokens))
    drafter.start(request, True)
    if example["drafter"] == "draft_head":
        rows = SimpleNamespace(hidden=hidden_states(engine.runner.ops, np.ones((1, 1, 64), np.float32)))
        drafter.observe(request, Step(draft=Draft(), path=(), tokens=answer[-1:], rows=rows))
    draft = drafter.propose(request, own.speculate_max_draft_token_num)
    names = {token: word for word, token in words.items()}
    return " ".join(names[token] for token in draft.tokens), list(draft.parents)


@pytest.mark.parametrize("example", examples("drafter"))
def test_a_drafter_figure(example, tmp_path):
    chain = list(range(-1, len(example["draft"].split()) - 1))
    assert draft_example(example, tmp_path) == (example["draft"], example.get("parents", chain))
