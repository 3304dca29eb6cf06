"""Choosing a GGUF model in a repository of the stand-in hub, and checking it before it is downloaded."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from predictor.checkpoints.gguf import remote, tags
from predictor.checkpoints.hub_name import parse_hub_name
from predictor.errors import PredictorError
from predictor.model_loader.loading import open_checkpoint, open_target
from tests.checkpoints import test_hub
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, downloaded
from tests.gguf_model import write_gguf

ONES = np.ones(64, np.float32)
CHOSEN = {
    "Q4_K": "M-Q4_K.gguf",
    "q4_k_m": "M-Q4_K_M.gguf",
    "UD-Q4_K_M": "M-UD-Q4_K_M.gguf",
    "Q4_K_XL": "M-UD-Q4_K_XL.gguf",
    "Q4_0": "m.q4_0.GGUF",
    "Q4_0_4_4": "M-Q4_0_4_4.gguf",
    "BF16": "BF16/M-BF16-00001-of-00002.gguf",
    "Q8_0": "Q8_0/model.gguf",
    "Q5_K_S": "M-Q5_K_S-imatrix.gguf",
    "Q5_1": "m_f16_q5_1.gguf",
    "Q6_K": None,
    "i1-Q6_K": "M.i1-Q6_K.gguf",
    "m.Q6_K.gguf": "M.Q6_K.gguf",
    "TQ1_0": "M-TQ1_0.gguf",
    "IQ2_M": "M-IQ2_M.gguf",
    **dict.fromkeys(["F16", "Q1_0", "Q2_M", "K_M", "Q4", "Q4_K_.", "Q3_K_S"]),
}
COMPANIONS = ["mmproj-M-F16.gguf", "M-mmproj-Q4_K_M.gguf", "mtp-M-Q4_K_M.gguf", "imatrix_unsloth.gguf"]
LISTING = [*filter(None, CHOSEN.values()), *COMPANIONS, "BF16/M-BF16-00002-of-00002.gguf", "M-Q3_K_S.txt"]

folder_hub = test_hub.hub


@pytest.fixture
def hub(folder_hub, tiny_model):
    """Its repository has no weights, and the stub of a config that many do."""

    def add(name, **options):
        (folder_hub.folder / name).parent.mkdir(exist_ok=True)
        return write_gguf(folder_hub.folder / name, tiny_model, **options)

    shutil.rmtree(folder_hub.folder)
    folder_hub.folder.mkdir()
    (folder_hub.folder / "config.json").write_text('{"model_type": "llama"}')
    folder_hub.add = add
    return folder_hub


def file_of(name, revision=None):
    return open_target(name, revision).weight_files[0].name


def test_a_tag_names_one_file_or_none():
    models = tags.models_among(LISTING)
    assert set(models) == set(CHOSEN.values()) - {None}
    found = {tag: tags.matches(models, tag) for tag in CHOSEN}
    assert {tag: own[0] if len(own) == 1 else None for tag, own in found.items()} == CHOSEN


def test_each_choice_that_an_error_lists_picks_its_own_model():
    models = tags.models_among([*LISTING, "old/M-IQ2_M.gguf", "unlabelled.gguf"])
    with pytest.raises(
        PredictorError, match=f"several GGUF models; choose one, as in {NAME}:Q8_0, from: "
    ) as caught:
        tags.choose(NAME, models, None)
    listed = str(caught.value).partition("from: ")[2].split(", ")
    assert [tags.choose(NAME, models, tag) for tag in listed] == models
    with refused("several GGUF models for 'Q6_K'; .* from: M.Q6_K.gguf, M.i1-Q6_K.gguf$"):
        tags.choose(NAME, models, "Q6_K")
    with refused("no GGUF model for 'F16'; .* from: BF16, "):
        tags.choose(NAME, models, "F16")


def test_a_tagged_model_is_fetched_alone_and_once(hub):
    hub.add("m-Q8_0.gguf")
    hub.add("Q4_K_M/m-Q4_K_M.gguf", split_max_tensors=12)
    parts = [f"m-Q4_K_M-0000{index}-of-00002.gguf" for index in (1, 2)]
    assert file_of(f"{NAME}:Q4_K_M") == parts[0]
    assert downloaded(hub) == {f"Q4_K_M/{part}" for part in parts}
    hub.requests.clear()
    for name in (f"hf.co/{NAME}:q4_k_m", f"HuggingFace.co/{NAME}/Q4_K_M/{parts[0]}", f"{NAME}:{parts[0]}"):
        assert file_of(name) == parts[0]
    assert hub.requests == []
    open_checkpoint(f"{NAME}:Q4_K_M").weight_files[1].unlink()
    assert len(open_checkpoint(f"{NAME}:Q4_K_M").weight_files) == 2


@pytest.mark.parametrize(
    ("link", "name"),
    [("a/b", "a/b"), ("a/b/tree/main", "a/b"), ("a/b/blob/main/c/d.gguf", "a/b/c/d.gguf")],
)
def test_a_link_is_its_name(link, name):
    assert parse_hub_name(f"https://huggingface.co/{link}") == parse_hub_name(name)


@pytest.mark.parametrize("name", [NAME, f"hf.co/{NAME}", f"{NAME}:latest", f"{NAME}:Q4_K_XL"])
def test_the_only_model_needs_no_choice_and_then_no_request(hub, name):
    hub.add("m-UD-Q4_K_XL.gguf")
    (hub.folder / "mmproj-F16.gguf").touch()
    for _ in range(2):
        hub.requests.clear()
        assert file_of(name) == "m-UD-Q4_K_XL.gguf"
    assert hub.requests == []


@pytest.mark.parametrize("by_another_program", [False, True])
def test_what_happens_to_be_cached_does_not_choose(hub, by_another_program):
    for name in ("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"):
        hub.add(name)
    if by_another_program:
        huggingface_hub.hf_hub_download(NAME, "m-UD-Q4_K_M.gguf")
        hub.requests.clear()
    assert file_of(f"{NAME}:UD-Q4_K_M") == "m-UD-Q4_K_M.gguf"
    assert bool(hub.requests) != by_another_program
    with refused("several GGUF models; .* from: Q4_K_M, UD-Q4_K_M$"):
        file_of(NAME)
    assert file_of(f"{NAME}:Q4_K_M") == "m-Q4_K_M.gguf"


def test_offline_the_cache_is_taken_as_it_is(hub, monkeypatch):
    hub.add("m-Q8_0.gguf")
    huggingface_hub.hf_hub_download(NAME, "m-Q8_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert file_of(NAME) == "m-Q8_0.gguf"
    with refused("Q4_0 file is not cached, and HF_HUB_OFFLINE"), ThreadPoolExecutor(1) as pool:
        pool.submit(file_of, f"{NAME}:Q4_0").result()  # clients before 1.0 read it once in each thread


def test_safetensors_come_before_gguf_files_unless_a_tag_is_given(folder_hub, tiny_model):
    with refused("holds no GGUF model; leave out :Q8_0"):
        file_of(f"{NAME}:Q8_0")
    write_gguf(folder_hub.folder / "m-Q8_0.gguf", tiny_model)
    assert file_of(f"{NAME}:Q8_0") == "m-Q8_0.gguf"
    assert file_of(NAME).endswith(".safetensors")


def test_a_revision_has_its_own_files(hub, tiny_model, tmp_path):
    hub.add("new-Q8_0.gguf")
    hub.branches["v1"], hub.other_commits["d1" * 20] = "d1" * 20, tmp_path / "old"
    (tmp_path / "old").mkdir()
    write_gguf(tmp_path / "old" / "old-Q8_0.gguf", tiny_model)
    for name in (f"{NAME}/old-Q8_0.gguf", f"{NAME}:Q8_0", NAME):
        assert (file_of(name, "v1"), file_of(NAME)) == ("old-Q8_0.gguf", "new-Q8_0.gguf")
    assert ("RANGE", "old-Q8_0.gguf") in hub.requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"general.architecture": "unheard"}}, f"^{NAME}/m.gguf has the architecture 'unheard'"),
        ({"metadata": {"llama.unheard": 1}}, "'llama.unheard' to 1"),
        ({"metadata": {"llama.rope.freq_base": -1.0}}, f"rope_theta in {NAME}/m.gguf"),
        ({"tensors": {"rope_freqs.weight": -ONES[:8]}}, "divisors"),
        ({"tensors": {"blk.0.unheard.weight": ONES}}, "'blk.0.unheard.weight'"),
        ({"tensors": {"blk.2.attn_norm.weight": ONES}}, f"layers.2.*which {NAME}/m.gguf has no place for"),
        ({"tensors": {"output.weight": np.ones((260, 64), np.int8)}}, "output.weight .* I8"),
        ({"tensors": {"blk.1.unheard.weight": ONES}, "split_max_tensors": 12}, "'blk.1.unheard.weight'"),
    ],
)
def test_what_cannot_run_is_refused_from_its_header(hub, monkeypatch, options, message):
    monkeypatch.setattr(remote, "_HEADER_STEP", 4096)
    hub.add("m.gguf", **options)
    with refused(message):
        open_target(NAME)
    assert downloaded(hub) == set()
    assert hub.bytes_in_ranges < sum(path.stat().st_size for path in hub.folder.iterdir()) / 10


def test_the_small_tensors_that_a_config_holds_come_by_range_too(hub):
    divisors = np.arange(1, 9, dtype=np.float32)
    hub.add("m.gguf", tensors={"rope_freqs.weight": divisors})
    hub.faults["m.gguf"] = [503]
    seen = []
    open_checkpoint(
        NAME, lambda config: seen.append((config["rope_parameters"]["divisors"], downloaded(hub)))
    )
    assert seen == [(divisors.tolist(), set()), (divisors.tolist(), {"m.gguf"})]


def test_a_mirror_without_ranges_still_serves_the_model(hub):
    hub.takes_ranges = False
    hub.add("m.gguf")
    assert file_of(NAME) == "m.gguf"
