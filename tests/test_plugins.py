import importlib
import sys

import numpy as np
import pytest

from predictor import Draft, Drafter, DraftPolicy, PredictorError, Verdict, Verifier
from tests.internals import is_idle
from tests.scripted import Once, load, write_reciter

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from predictor import Drafter, DraftPolicy, Verdict, Verifier

class One(DraftPolicy):
    def size(self, draft):
        return 1

class Zeds(Drafter):
    def propose(self, request, limit):
        return [ord("z")] * 3

@dataclass
class Takes(Verifier):
    count: int = 1

    def verify(self, draft, rows, request):
        return Verdict(range(min(self.count, len(draft))), ord("!"))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), "abcdefghijklmnopqrstuvwxyz!")


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """A working folder that holds the module `my_plugins`, and is not on the path."""
    (tmp_path / "my_plugins.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    sys.modules.pop("my_plugins", None)


def install(folder):
    info = folder / "my_plugins-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my_plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[predictor.drafters]\nzeds = my_plugins:Zeds\n[predictor.verifiers]\ntakes = my_plugins:Takes\n"
        "[predictor.policies]\none = my_plugins:One\n"
    )
    sys.path.append(str(folder))
    return importlib.import_module("my_plugins")


@pytest.mark.parametrize("form", ["object", "class", "module", "file", "entry point"])
def test_plugins_load_from_outside_the_package(model, outside, form):
    options = {} if form == "object" else {"count": 2}
    if form in ("module", "file"):
        source = "my_plugins" if form == "module" else outside / "my_plugins.py"
        choices = f"{source}:Zeds", f"{source}:Takes"
    else:
        mine = install(outside)
        forms = {"object": (mine.Zeds(), mine.Takes(2)), "class": (mine.Zeds, mine.Takes)}
        choices = forms.get(form, ("zeds", "takes"))
    predictor = load(model, *choices, speculate_verify_options=options, max_length=7)
    assert predictor.predict(["a"]) == ["bzz!zz!"]
    assert "takes (lossy" in predictor.describe().lower()


@pytest.mark.parametrize("form", ["object", "my_plugins:One", "my_plugins.py:One", "one"])
def test_a_policy_loads_from_outside_the_package(model, outside, form):
    mine = install(outside)
    predictor = load(
        model, mine.Zeds(), mine.Takes(3), speculate_draft_policy=mine.One() if form == "object" else form
    )
    assert predictor.predict(["a"], max_length=7) == ["bz!z!z!"]
    assert "one," in predictor.describe().lower()


def test_a_module_keeps_what_it_adds_to_the_path(model, outside):
    (outside / "my_plugins.py").write_text(SOURCE + "import sys\nsys.path.append('its/own')\n")
    before = list(sys.path)
    load(model, "my_plugins:Zeds")
    assert sys.path == [*before, "its/own"]


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("exactt", {}, "did you mean exact"),
        ("absent:Takes", {}, "No module named 'absent'"),
        ("absent.py:Takes", {}, "absent.py"),
        ("my_plugins:Absent", {}, "my_plugins has no 'Absent'"),
        ("my_plugins:Zeds", {}, "Zeds is not a Verifier"),
        ("my_plugins:Takes", {"cuont": 1}, "Takes could not be constructed.*cuont"),
        ("predictor:Verifier", {}, "abstract"),
        ("top1", {"count": 1}, "top1 takes no.*count"),
        ("crashes.py:Takes", {}, r"ZeroDivisionError.*crashes.py, line 2"),
        ("garbled.py:Takes", {}, r"SyntaxError.*garbled.py, line 1"),
    ],
)
def test_a_plugin_that_does_not_load_gets_one_line(model, outside, strategy, options, message):
    (outside / "crashes.py").write_text("\n1 / 0\n")
    (outside / "garbled.py").write_text("class\n")
    with pytest.raises(PredictorError, match=message) as caught:
        load(model, Once(), strategy, speculate_verify_options=options)
    assert "\n" not in str(caught.value)


def custom(base, **members):
    defaults = {"propose": lambda *_: b"cde", "verify": lambda *_: Verdict([], 99), "size": lambda *_: 1}
    return type("Mine", (base,), defaults | members)()


def crash(*_):
    raise RuntimeError("two\nlines")


def test_an_object_takes_no_options(model):
    with pytest.raises(PredictorError, match="Mine is already constructed"):
        load(model, Once(), custom(Verifier), speculate_verify_options={"count": 1})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"verify": lambda *_: Verdict([1], 0)}, "not a path"),
        ({"verify": lambda *_: Verdict([0, 0], 0)}, "not a path"),
        ({"verify": lambda *_: Verdict([-3], 0)}, "not a path"),
        ({"verify": lambda *_: Verdict(range(4), 0)}, "not a path"),
        ({"verify": lambda *_: Verdict([], 260)}, "closed with token 260"),
        ({"verify": lambda *_: Verdict([], -1)}, "closed with token -1"),
        ({"verify": lambda *_: Verdict([], 1.5)}, "must return Verdict"),
        ({"verify": lambda *_: Verdict(2, 1)}, "must return Verdict"),
        ({"verify": lambda *_: None}, "must return Verdict"),
        ({"verify": crash}, r"RuntimeError: two lines \(test_plugins.py, line"),
        ({"matches_plain": crash}, "two lines"),
        ({"top_count": 0}, "top_count"),
    ],
)
def test_a_faulty_verifier_is_named(model, members, message):
    with pytest.raises(PredictorError, match=f"Mine.*{message}"):
        load(model, Once(b"cde"), custom(Verifier, **members)).predict(["a"])


def test_a_verifier_that_fails_at_start_up_is_named(model):
    with pytest.raises(PredictorError, match=r"Mine.*two lines"):
        load(model, Once(b"cde"), custom(Verifier, matches_plain=crash)).describe()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"propose": lambda *_: [260]}, "unknown token"),
        ({"propose": lambda *_: [-1]}, "unknown token"),
        ({"propose": lambda *_: None}, "must return a Draft"),
        ({"propose": lambda *_: "text"}, "must return a Draft"),
        ({"propose": lambda *_: Draft([1, 2], [1, -1])}, "parent"),
        ({"propose": crash}, "two lines"),
        ({"observe": crash}, "observe"),
        ({"release": crash}, "release"),
        ({"max_step_tokens": "8"}, "max_step_tokens"),
        ({"max_step_tokens": -1}, "max_step_tokens"),
    ],
)
def test_a_faulty_drafter_is_named(model, members, message):
    with pytest.raises(PredictorError, match=f"Mine.*{message}"):
        load(model, custom(Drafter, **members)).predict(["a"])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"size": lambda *_: 4}, "chose 4 nodes of 3"),
        ({"size": lambda *_: -1}, "chose -1 nodes"),
        ({"size": lambda *_: 1.5}, "whole number"),
        ({"size_batch": lambda *_: []}, "for each draft"),
        ({"size": crash}, "two lines"),
        ({"terms": crash}, "terms"),
        ({"observe": crash}, "observe"),
    ],
)
def test_a_faulty_policy_is_named(model, members, message):
    with pytest.raises(PredictorError, match=f"policy Mine.*{message}"):
        load(model, Once(b"cde"), speculate_draft_policy=custom(DraftPolicy, **members)).predict(["a"])


@pytest.mark.parametrize("method", ["propose", "observe", "release"])
def test_a_fault_leaves_the_predictor_usable(model, method):
    drafter = custom(Drafter)
    predictor = load(model, drafter, batch_size=2, max_length=4)
    setattr(drafter, method, crash)
    with pytest.raises(PredictorError, match="two lines"):
        predictor.predict(["a", "b", "c", "d"])
    assert is_idle(predictor)
    delattr(drafter, method)
    assert predictor.predict(["a"]) == ["bcde"]


def test_numpy_results_are_taken_and_a_long_draft_is_cut(model):
    drafter = custom(Drafter, propose=lambda *_: np.full(1000, 122))
    verifier = custom(Verifier, verify=lambda _, draft, *__: (np.arange(len(draft)), np.int64(33)))
    predictor = load(model, drafter, verifier, speculate_max_draft_token_num=3, max_length=8)
    assert predictor.predict(["a"]) == ["bzzz!zz!"]
