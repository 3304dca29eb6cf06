"""The programs of benchmarks/published_head, at tiny sizes. Their times mean nothing here."""

import re

import pytest

from benchmarks.published_head import speed
from benchmarks.published_head.acceptance import outside_steps
from benchmarks.published_head.costs import PUBLISHED, acceptance_rate, accepted_shares
from benchmarks.published_head.random_heads import LONGEST_CHAIN
from predictor.evaluation import passes
from tests.published_heads.folders import stored_files


def test_scripted_acceptance_gives_the_published_tokens_a_step():
    for tokens in (own for rates in PUBLISHED.values() for own in rates.values()):
        shares = accepted_shares(acceptance_rate(tokens), LONGEST_CHAIN)
        assert shares.sum() == pytest.approx(1)
        assert shares @ range(1, LONGEST_CHAIN + 2) == pytest.approx(tokens, abs=1e-4)


def test_outside_steps_skip_the_places_that_accepted_tokens_cover():
    assert outside_steps([2, 1, 0, 0, 1, 0, 0]) == [2, 0, 1]


@pytest.mark.slow
def test_speed_measures_each_kind_of_head(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(passes, "BANDWIDTH_BYTES", 1 << 20)
    model, mtp = (
        str(stored_files(name).write_with_tokenizer(tmp_path / name)) for name in ("qwen3", "qwen3_5")
    )
    speed.main(["--model", model, "--mtp_model", mtp, "--rounds=1", "--answer_tokens=8", "--threads=1"])
    printed = capsys.readouterr().out
    assert re.findall(r"^(\S+): plain", printed, re.MULTILINE) == list(PUBLISHED)
    assert [printed.count(own) for own in ("over reading", "projected", "never helping")] == [6, 12, 8]
