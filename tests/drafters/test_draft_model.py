import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor import PredictorError
from tests.internals import block_bytes, is_idle, record_passes, simulate_time
from tests.scripted import PROMPTS, answers, load, load_drafting, total, write_markov_model
from tests.tiny_model import write_tiny_model

WITH_MODEL = ["draft_model", "auto+model"]
FIXED = {"speculate_draft_policy": "fixed", "ignore_eos": True, "batch_size": 3}


@pytest.mark.parametrize("mode", [{"temperature": 0}, {"seed": 1, "temperature": 1, "top_p": 1}], ids=str)
def test_acceptance_follows_how_close_the_draft_model_is(tiny_model, tmp_path, mode):
    def accepted_share(model, **options):
        predictor = load_drafting(tiny_model, "draft_model", model, **FIXED, **mode, **options)
        results = predictor.generate(PROMPTS, max_length=40, speculate_max_draft_token_num=1)
        return total(results, "accepted") / total(results, "drafted")

    assert accepted_share(tiny_model) == 1
    assert accepted_share(tiny_model, draft_model_quant_type="weight_only_int8") > 0.9
    assert 0.4 < accepted_share(tiny_model, draft_model_quant_type="weight_only_int4") < 0.9
    assert accepted_share(write_tiny_model(tmp_path, seed=1)) < 0.2


@pytest.mark.parametrize("mode", [{"temperature": 0}, {"seed": 1, "temperature": 1, "top_p": 1}], ids=str)
def test_auto_gains_from_a_good_draft_model(tiny_model, mode):
    options = {"draft_model_quant_type": "weight_only_int8", "max_length": 60}
    results = load_drafting(tiny_model, "auto+model", tiny_model, **FIXED, **mode, **options).generate(
        PROMPTS
    )
    assert total(results, "steps") < 0.45 * 60 * len(PROMPTS)


@pytest.mark.parametrize("drafter", WITH_MODEL)
def test_a_shorter_context_ends_the_drafting_and_not_the_request(tiny_model, tmp_path, drafter):
    short, shared = write_tiny_model(tmp_path, max_position_embeddings=20), {"seed": 0, "max_length": 40}
    predictor = load_drafting(tiny_model, drafter, short, **FIXED, **shared)
    passes = record_passes(predictor)
    results = predictor.generate(PROMPTS)
    assert answers(results) == answers(load(tiny_model, ignore_eos=True, **shared).generate(PROMPTS))
    assert results[1].stats.accepted > 5
    assert is_idle(predictor)
    if drafter == "draft_model":
        assert max(f.start + len(f.draft) for feeds in passes for f in feeds if f.draft) == 20


@pytest.fixture(scope="module")
def padded(tiny_model, tmp_path_factory):
    """The tiny model with 28 more rows than its tokenizer has tokens, which it sometimes emits."""
    folder = write_tiny_model(tmp_path_factory.mktemp("padded"), vocab_size=288)
    weights = load_file(tiny_model / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.concatenate([weights[name], -weights[name][:28]])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("strategy", ["exact", "rejection"])
@pytest.mark.parametrize("longer", ["target", "draft"])
@pytest.mark.parametrize("drafter", WITH_MODEL)
def test_vocabularies_may_differ_by_padding(tiny_model, padded, drafter, longer, strategy):
    target, draft = (padded, tiny_model) if longer == "target" else (tiny_model, padded)
    predictor = load_drafting(target, drafter, draft, strategy, seed=0, **FIXED)
    for temperature in (0, 1, 0):
        results = predictor.generate(PROMPTS, temperature=temperature)
        plain = load(target, seed=0, ignore_eos=True).generate(PROMPTS, temperature=temperature)
        assert answers(results) == answers(plain) or (strategy, temperature) == ("rejection", 1)
        assert total(results, "accepted") > 0
        assert (max(max(result.token_ids) for result in results) >= 260) == (longer == "target")
    assert is_idle(predictor)


@pytest.mark.parametrize("drafter", WITH_MODEL)
def test_a_vocabulary_with_other_tokens_is_refused(tiny_model, tmp_path, drafter):
    path = write_tiny_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(
        PredictorError, match=r"token 97 is .*'b' in the draft model .* but .*'a' in the target"
    ):
        load_drafting(tiny_model, drafter, tmp_path)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("draft_model", {}, "give draft_model_name_or_path"),
        ("auto", {"draft_model_quant_type": "weight_only_int8"}, "draft_model_quant_type needs"),
        ("auto", {"draft_model_name_or_path": "./absent/model"}, "absent"),
        ("inference_with_reference", {"draft_model_name_or_path": "x"}, "takes no draft_model_name_or_path"),
        ("inference_with_reference", {"draft_memory": "x"}, "keeps no draft_memory"),
        ("draft_model", {"draft_model_name_or_path": "x", "draft_memory": "x"}, "keeps no draft_memory"),
        ("inference_with_reference", {"speculate_draft_policy": "margin"}, "has no margins"),
        ("auto", {"speculate_draft_policy": "cots"}, "did you mean cost"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tiny_model, method, options, message):
    with pytest.raises(PredictorError, match=message):
        load(tiny_model, method, **options)


def test_a_draft_model_alone_means_auto_with_it(tiny_model):
    line = load(tiny_model, None, draft_model_name_or_path=str(tiny_model)).describe()
    assert f"auto with {tiny_model}, sized by cost, verified by exact" in line


def test_cost_rests_a_useless_draft_model_and_wakes_it(tmp_path, monkeypatch):
    def cycle(letters):
        return {last: {letters[(i + 1) % len(letters)]: 1} for i, last in enumerate(letters)}

    target = write_markov_model(tmp_path / "target", cycle("abcde") | cycle("vwxyz"))
    draft = write_markov_model(tmp_path / "draft", cycle("edcba") | cycle("vwxyz"))
    predictor = load_drafting(target, "draft_model", draft, temperature=0, max_length=400)
    clock = simulate_time(
        predictor, monkeypatch, lambda rows: 0.02 + 0.001 * rows, lambda rows: 0.004 + 0.00002 * rows
    )

    def speed_over_plain(prompt):
        before = clock.now
        predictor.predict([prompt])
        return 400 * 0.021 / (clock.now - before)

    assert speed_over_plain("a") > 0.93
    assert speed_over_plain("a") > 0.97
    assert speed_over_plain("v") > 1.2
    assert speed_over_plain("v") > 2


def test_preempted_requests_give_way_in_the_draft_cache(tiny_model):
    prompts, shared = list("abcd"), {"max_length": 300, "seed": 0, "ignore_eos": True}
    baseline = load(tiny_model, **shared)
    options = FIXED | shared | {"batch_size": 4, "kv_cache_memory": 40 * block_bytes(baseline)}
    predictor = load_drafting(tiny_model, "draft_model", tiny_model, **options)
    results = predictor.generate(prompts)
    assert answers(results) == answers(baseline.generate(prompts))
    assert total(results, "accepted") == total(results, "drafted") > 900
    assert is_idle(predictor)
