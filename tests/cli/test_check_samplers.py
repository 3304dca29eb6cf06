"""`predictor check` takes the command line of a real run, whatever that samples with."""

import pytest

from tests.cli.test_check import Rejection, check, dice, marked  # noqa: F401

# ruff: noqa: F811


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize(
    "flags",
    [
        "--xtc_probability 0.5 --top_p 1 --typical_p 0.9 --dry_multiplier 0.1",
        "--mirostat 2 --mirostat_tau 1 --mirostat_eta 1",
    ],
)
def test_a_sound_verifier_passes(check, dice, flags):
    outcome = check(*flags.split(), model=dice, verifier=Rejection)
    assert (outcome.code, marked(outcome, "FAIL")) == (0, [])
    assert "verifier Rejection, whole sequences" in marked(outcome, "ok")
