import json
import math
from pathlib import Path

import pytest

from predictor import PredictorArgument
from predictor.cli.best_config import config_text
from predictor.cli.main import main
from predictor.engine import loading, strategies
from predictor.evaluation import passes, trial
from tests.cli.conftest import Outcome, with_defaults, write_records
from tests.scripted import write_markov_model

TILT = ("--speculate_verify_strategy", "tilt")
ALWAYS_A = ("--speculate_method", "mine.py:As", "--speculate_max_draft_token_num", 8)
PLUG_INS = """
from predictor import Drafter, Verdict, Verifier

class As(Drafter):
    def propose(self, request, limit):
        return [97] * limit

class First(Verifier):
    def __init__(self, count=0, note=None):
        self.count = count

    def verify(self, draft, rows, request):
        count = min(self.count, len(draft))
        return Verdict(range(count), rows[count].drawn)

def share_of_b(answer, target):
    return answer.count("b") / len(answer)

def picky(answer, target):
    return {"a": 1, "b": 7}[target]
"""


@pytest.fixture(scope="module")
def coin(tmp_path_factory):
    """Writes a with a chance of 0.4, and b otherwise."""
    return write_markov_model(tmp_path_factory.mktemp("coin"), {last: {"a": 0.4, "b": 0.6} for last in "ab"})


@pytest.fixture
def bench(coin, folder, capfd, monkeypatch):
    monkeypatch.setattr(passes, "BANDWIDTH_BYTES", 1 << 20)
    write_records([{"src": "abab", "tgt": "a"}] * 3)
    Path("mine.py").write_text(PLUG_INS)
    Path("tilt.yaml").write_text("speculate_verify_strategy: tilt")
    Path("top1.yaml").write_text("speculate_verify_strategy: top1")
    Path("base.yaml").write_text("temperature: 1\ntop_p: 1\nchat_template: none\nnum_threads: 1")

    def run(*flags):
        """The JSON is in `result`, and the summary over all tasks in `overall`, by side."""
        defaults = {"model_name_or_path": coin, "data_file": "in.jsonl", "max_length": 12, "output_file": "-"}
        words = with_defaults(flags, config="base.yaml", **defaults)
        outcome = Outcome(main(["bench", *words]), *capfd.readouterr())
        if outcome.out.startswith("{"):
            outcome.result = json.loads(outcome.out)
            outcome.overall = {e["side"]: e for e in outcome.result["summary"] if e["task"] is None}
        return outcome

    return run


def test_a_sweep_gives_tables_a_plot_and_advice(bench):
    outcome = bench(*TILT, "--sweep", "strength=0,1", "--metric", "contains", "--output_file", "bench.json")
    sides = json.loads(Path("bench.json").read_text())["sides"]
    assert [(side["name"], side["swept"], side["lossy"]) for side in sides[2:]] == [
        ("auto strength=0", {"strength": "0"}, False),
        ("auto strength=1", {"strength": "1"}, True),
    ]
    assert all(title in outcome.out for title in ("Against plain", "Total variation", "With prefill", "Cut"))
    assert "Fastest with the quality of plain decoding" in outcome.out.split("\n\n")[-1]
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")


def test_an_option_multiplies_only_the_sides_that_have_it(bench):
    outcome = bench("--compare", "tilt.yaml", "top1.yaml", "--sweep", "strength=1,2", "temperature=1,0.5")
    sides = [side for side in outcome.result["sides"] if side["config"]]
    assert [(side["name"], side["baseline"] == "plain") for side in sides] == [
        ("tilt.yaml strength=1 temperature=1", True),
        ("tilt.yaml strength=2 temperature=1", True),
        ("tilt.yaml strength=1 temperature=0.5", False),
        ("tilt.yaml strength=2 temperature=0.5", False),
        ("top1.yaml temperature=1", True),
        ("top1.yaml temperature=0.5", False),
    ]
    assert sides[3]["arguments"]["speculate_verify_options"] == {"strength": 2}


def test_verifiers_and_their_own_flags_are_swept(bench):
    sweeps = ["speculate_verify_window=1,2", "speculate_verify_strategy=topp_window,exact"]
    outcome = bench("--methods", "inference_with_reference", "--sweep", *sweeps)
    assert [list(side["swept"].values()) for side in outcome.result["sides"][2:]] == [
        ["1", "topp_window"],
        ["2", "topp_window"],
        ["exact"],
    ]


def test_a_plug_in_takes_any_option_and_need_not_state_chances(bench):
    sweeps = ["--sweep", "count=2", "--sweep", 'note=[1,2],"a,b",NaN']
    outcome = bench(*ALWAYS_A, "--speculate_verify_strategy", "mine.py:First", *sweeps, "--top_k", 1)
    options = [side["arguments"]["speculate_verify_options"] for side in outcome.result["sides"][2:]]
    assert options == [{"count": 2, "note": note} for note in ([1, 2], "a,b", "NaN")]
    last = outcome.result["summary"][-1]
    assert (last["total_variation"]["value"], last["kl"]["value"]) == (None, None)
    assert last["undrawable_share"]["value"] == 7 / 12


def test_sides_share_one_draft_model(bench, coin, monkeypatch):
    loads, load = [], strategies.load_drafter
    monkeypatch.setattr(strategies, "load_drafter", lambda *given: loads.append(1) or load(*given))
    sweeps = ["speculate_method=draft_model,inference_with_reference", "speculate_max_draft_token_num=1,2,3"]
    outcome = bench(
        "--draft_model_name_or_path", coin, "--speculate_draft_policy", "fixed", "--sweep", *sweeps
    )
    assert (len(loads), len(outcome.overall)) == (1, 8)
    assert [entry["equal_to_plain"] for entry in outcome.result["summary"][2:]] == [3] * 6


def test_distances_agree_with_the_closed_forms(bench, monkeypatch):
    monkeypatch.setattr(trial, "score_answer", None)  # no second pass
    write_records([{"src": "a"}] * 8)
    outcome = bench(*ALWAYS_A, *TILT, "--sweep", "strength=0,1.5", "--max_length", 250, "--batch_size", 3)
    plain, _, untilted, tilted = outcome.overall.values()
    r = 0.4 * math.exp(1.5) / (0.4 * math.exp(1.5) + 0.6)
    kl = r * math.log(r / 0.4) + (1 - r) * math.log((1 - r) / 0.6)
    answers = [answer for answer in outcome.result["answers"] if answer["side"] == tilted["side"]]
    # Only tokens in the place of a guess are tilted: not the first, nor one after a whole draft.
    share = sum(tilted["counts"].values()) / 2000
    assert tilted["counts"]["drawn"] + tilted["counts"]["tilted"] == sum(a["accepted"] for a in answers)
    assert tilted["total_variation"]["value"] == pytest.approx(share * (r - 0.4), abs=0.015)
    assert tilted["kl"]["value"] == pytest.approx(share * kl, abs=0.045)
    for answer in answers:
        assert answer["total_variation"] == pytest.approx(answer["accepted"] * (1 - 0.4 / r), rel=1e-3)
        assert answer["logprob"] == pytest.approx(
            sum(math.log(0.4 if letter == "a" else 0.6) for letter in answer["text"]), rel=1e-3
        )
    for entry in (plain, untilted):
        assert [entry[key]["value"] for key in ("total_variation", "kl", "undrawable_share")] == [0, 0, 0]
    assert (plain["cut_by_limit"], plain["counts"]) == (8, {})
    assert plain["repetition"]["value"] == pytest.approx(1 - 16 / 247, abs=0.005)


def test_a_lossy_side_brings_quality_unasked_and_the_window_is_counted(bench):
    assert "total_variation" not in bench(*ALWAYS_A).overall["plain"]
    assert "total_variation" in bench(*ALWAYS_A, *TILT).overall["plain"]
    write_records([{"src": "b"}] * 3)
    table = {"a": {"b": 0.9, "a": 0.1}, "b": {"a": 1}}
    Path("mine.py").write_text(PLUG_INS.replace("[97] * limit", "[97, 98, 97, 98][:limit]"))
    model = ["--model_name_or_path", write_markov_model(Path("window"), table), "--top_p", 0.5]
    outcome = bench(*ALWAYS_A, *model, "--speculate_verify_strategy", "topp_window", "--seed", 1)
    entry = outcome.result["summary"][-1]
    assert entry["counts"]["window"] / 36 == entry["undrawable_share"]["value"] > 0
    assert entry["kl"]["value"] is None
    assert "window: " in outcome.err


def test_blocks_are_scored_in_a_second_pass(bench):
    blocks = ["--decode_strategy", "block_confidence", "--mask_token_id", 97, "--confidence_threshold", 0]
    last = bench(*blocks).result["summary"][-1]
    assert (last["total_variation"]["value"], last["undrawable_share"]["value"]) == (None, 0)
    assert math.log(0.4) <= last["mean_logprob"]["value"] <= math.log(0.6)


def test_accuracy_is_paired_and_a_harmful_side_is_not_recommended(bench):
    write_records([{"src": "a", "tgt": "b"}] * 40 + [{"src": "a"}])
    flags = ["--sweep", "strength=0,9", "--metric", "mine.py:share_of_b", "--best_config", "best.yaml"]
    outcome = bench(*ALWAYS_A, *TILT, *flags, "--batch_size", 8)
    plain, _, untilted, tilted = outcome.overall.values()
    assert "1 of 41 lines have no tgt" in outcome.err
    assert (plain["scored_prompts"], plain["accuracy"]["value"]) == (40, pytest.approx(0.6, abs=0.08))
    assert (untilted["accuracy_difference"]["value"], tilted["accuracy_difference"]["high"] < 0) == (0, True)
    advice = outcome.result["recommendation"]
    assert list(advice["verdicts"].values()) == ["lossless", "lossless", "worse"]
    best = PredictorArgument(config="best.yaml")
    (side,) = [side for side in outcome.result["sides"] if side["name"] == advice["side"]]
    for name in ("speculate_method", "speculate_verify_options", "top_p", "model_name_or_path"):
        assert getattr(best, name) == side["arguments"][name]
    assert main(["--config", "best.yaml", "--prompt", "a"]) == 0


def test_a_written_config_reads_back_the_same(folder):
    values = {
        "stop": ["\\n", "\n", "no", ' "é\x85😀] '],
        "logit_bias": {5: -1e-6},
        "quant_type": "",
        "ignore_eos": True,
        "speculate_verify_options": {"a": [1, None], "b": "1"},
    }
    Path("best.yaml").write_text(config_text(PredictorArgument(**values)), encoding="utf-8")
    assert PredictorArgument(config="best.yaml") == PredictorArgument(config="best.yaml", **values)


def test_a_metric_that_fails_costs_only_its_line(bench):
    write_records([{"src": "a", "tgt": target} for target in "abc"])
    outcome = bench("--metric", "mine.py:picky")
    assert (outcome.code, len(outcome.result["answers"])) == (1, 9)
    assert [entry["scored_prompts"] for entry in outcome.overall.values()] == [1] * 3
    assert all(
        words in outcome.err for words in ("returned 7", "KeyError", "2 of 3 prompts could not be scored")
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--sweep", "strength"], "is not NAME=V1,V2"),
        (["--sweep", "strength=1,2"], "give --speculate_verify_strategy tilt"),
        ([*TILT, "--sweep", "strenght=1,2"], "did you mean strength?"),
        ([*TILT, "--sweep", "strength=1,x"], "strength must be a number"),
        ([*TILT, "--sweep", "strength=1,1"], "lists a value twice"),
        ([*TILT, "--sweep", "speculate_verify_window=1,2"], "not an option of tilt"),
        (["--sweep", "top_k=1", "top_k=2"], "swept twice"),
        (["--sweep", "top_k=1,-2"], "--sweep top_k must be"),
        (["--sweep", "top_k=1,2", "--top_k", 3], "leave one out"),
        (["--sweep", "speculate_method=auto", "--methods", "auto"], "leave one out"),
        (["--sweep", "data_file=a,b"], "can't be swept"),
        (["--sweep", "trace=a,b"], "does not take trace"),
        (["--sweep", "speculate_verify_strategy=exact,tlit"], "did you mean tilt?"),
        (["--speculate_verify_strategy", "mine.py:First", "--sweep", "cuont=1"], "cuont"),
        (["--sweep", "top_k=" + ",".join(map(str, range(129)))], "over 128 sides"),
        (["--metric", "numbr"], "did you mean number?"),
        (["--metric", "number"], "line 1 holds no number"),
        (["--metric", "mine.py:absent"], "has no function"),
        (["--metric", "absent.py:f"], "could not be loaded"),
        (["--metric", "exact", "--data_file", "bare.jsonl"], "no line has one"),
        (["--best_config", "base.yaml"], "give best_config another file"),
        (["--best_config", "mine.py", *ALWAYS_A], "give best_config another file"),
        (["--best_config", "mine.py", "--metric", "mine.py:picky"], "give best_config another file"),
        (["--best_config", "b.png", "--output_file", "b.json"], "give best_config another file"),
        (["--best_config", "."], "is not a file"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(bench, monkeypatch, flags, complaint):
    monkeypatch.setattr(loading, "open_model", None)
    write_records([{"src": "a"}], "bare.jsonl")
    outcome = bench(*flags)
    assert (outcome.code, len(outcome.err.splitlines())) == (1, 1)
    assert complaint in outcome.err
