"""Our heads against what outside code drafted with the same files. `record.py` makes the recordings."""

import itertools
import operator
from functools import reduce

import numpy as np
import pytest

from predictor.model_loader.decoder import Decoder
from tests.published_heads.cases import ACCEPTED, CASES, DEPTH, TOP
from tests.published_heads.drafting import ROUNDING, assert_as_recorded, load_scripted, recording
from tests.published_heads.folders import stored_files
from tests.published_heads.layouts import LAYOUTS, MTP_LAYOUTS

WRONG = 0.05  # in log-probability
EACH_KIND = ["eagle3", "z_lab_recurrent", "dspark", "mtp_qwen3_5", "mtp_ernie"]


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    names = {case.target for case in CASES.values()}
    return {name: stored_files(name).write_with_tokenizer(folder / name) for name in names}


@pytest.fixture
def answerer(targets, tmp_path):
    def load(name, files=None, **options):
        files = files or (CASES[name].settings and stored_files(name))
        return load_scripted(targets[CASES[name].target], files and files.write(tmp_path / "head"), **options)

    return load


@pytest.mark.no_cover
@pytest.mark.parametrize("name", CASES)
def test_chains_have_the_recorded_logits_after_accepted_and_rejected_drafts(answerer, name):
    assert_as_recorded(answerer(name)(), name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_of_a_head_draft_the_same(answerer, layout):
    rename, name = LAYOUTS[layout]
    assert_as_recorded(answerer(name, rename(stored_files(name), stored_files(CASES[name].target)))(), name)


@pytest.mark.parametrize("layout", MTP_LAYOUTS)
def test_other_layouts_of_a_checkpoint_s_own_head_draft_the_same(tmp_path, layout):
    write, name = MTP_LAYOUTS[layout]
    assert_as_recorded(load_scripted(write(stored_files(CASES[name].target), tmp_path), None)(), name)


@pytest.mark.parametrize("name", EACH_KIND)
def test_small_chunks_and_a_prefix_hit_keep_the_recorded_logits(answerer, name):
    answer = answerer(name, prefill_chunk_size=5, cache_prompt=True)
    assert_as_recorded(answer(), name)
    assert_as_recorded(answer(), name)


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_gpu_s_way_of_drafting_gives_the_recorded_chains(answerer, name):
    assert_as_recorded(answerer(name, waits_once=True)(), name)


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_sampled_draft_says_that_it_was_drawn_from_the_recorded_distribution(answerer, name):
    drawn_from = answerer(name, temperature=1, top_p=1, top_k=0)()[0].draft.distributions[0]
    tokens, logprobs, _ = (own[0, 0, 0] for own in recording(name))
    assert np.log(drawn_from.probabilities()[tokens]) == pytest.approx(logprobs, abs=ROUNDING)


def test_dspark_s_confidences_reach_the_draft(answerer):
    recorded = recording("dspark").confidences[0, 0]
    assert answerer("dspark")()[0].draft.confidences == pytest.approx(recorded, abs=ROUNDING)


@pytest.mark.parametrize("waits_once", [False, True])
@pytest.mark.parametrize("name", EACH_KIND)
def test_a_tree_s_branches_have_the_recorded_logits(answerer, name, waits_once):
    recorded, branches = recording(name), 0
    for step, seen in enumerate(answerer(name, nodes=63, waits_once=waits_once)()):
        paths = seen.paths()
        for rank, depth in itertools.product(range(2), range(DEPTH)):
            path = recorded.chain(step, rank)[:depth]
            if children := [own[-1] for own in paths if own[:-1] == path]:
                assert children[:TOP] == list(recorded.tokens[step, rank, depth, : len(children)])
                assert seen.distance(recorded, (step, rank, depth)) < ROUNDING
                branches += bool(rank and depth)
        if recorded.chain(step)[: ACCEPTED[step]] not in [(), *paths]:
            break  # the text leaves the recorded one
    assert branches


@pytest.mark.parametrize("change", [-1, 1])
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("eagle3_normed", ["eagle_aux_hidden_state_layer_ids"]),
        ("z_lab", ["dflash_config", "target_layer_ids"]),
        ("dspark", ["aux_hidden_state_layer_ids"]),
    ],
)
def test_the_recordings_tell_one_wrong_layer(answerer, name, keys, change):
    files = stored_files(name)
    reduce(operator.getitem, keys, files.config)[1] += change
    assert first_distance(answerer(name, files), name) > WRONG


@pytest.mark.parametrize("name", EACH_KIND)
def test_the_recordings_tell_features_that_are_one_token_late(answerer, name, monkeypatch):
    def late(self, *arguments, forward=Decoder.forward):
        logits, tapped = forward(self, *arguments)
        return logits, self.ops.tensor(np.roll(tapped.numpy(), 1, 0))

    monkeypatch.setattr(Decoder, "forward", late)
    assert first_distance(answerer(name), name) > WRONG


def test_the_recordings_tell_a_block_that_is_read_one_row_off(answerer):
    files = stored_files("dflash")
    files.config["sample_from_anchor"] = True
    assert answerer("dflash", files)()[0].draft.tokens[1:] == recording("dflash").chain(0)[:-1]


def first_distance(answer, name):
    """Of the very first guess, before a wrong token can have changed the text."""
    return answer()[0].distance(recording(name), (0, 0, 0))
