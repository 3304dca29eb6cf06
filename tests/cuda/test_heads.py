"""Published heads on the emulated kernels, against the recordings of outside code."""

import pytest

from predictor.ops import loading
from tests.published_heads.cases import CASES
from tests.published_heads.drafting import assert_as_recorded, load_scripted
from tests.published_heads.folders import stored_files

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", ["eagle3_1", "z_lab_sliding", "dspark", "mtp_qwen3_5_moe"])
def test_chains_have_the_recorded_logits(gpu_paddle, tmp_path, monkeypatch, name):
    """The third step follows a draft that was accepted whole."""
    monkeypatch.setattr(loading, "check_against", lambda gpu, cpu: None)  # it takes seconds under emulation
    target = stored_files(CASES[name].target).write_with_tokenizer(tmp_path / "target")
    head = CASES[name].settings and stored_files(name).write(tmp_path / "head")
    assert_as_recorded(load_scripted(target, head, device="gpu")(steps=3), name)
