"""Architectures that PaddleNLP's own layers run, behind our engine."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from predictor.evaluation.checks import Checks
from predictor.evaluation.internals import engine_of, tokenizer_of
from predictor.evaluation.passes import measure_passes
from predictor.model_loader.loading import load_target, open_target
from predictor.model_loader.wrapped.families import WRAPPED_FAMILIES
from predictor.ops.framework import paddle
from predictor.ops.plain import PlainOps
from predictor.runtime.runner import runners_on_one_cache
from predictor.state.batch import Feed
from tests.checkpoints.faults import refused
from tests.checkpoints.paddlenlp_files import change_config
from tests.checkpoints.test_pdparams import Call
from tests.paddlenlp.real import (
    PROMPT,
    build,
    our_logits,
    ours,
    random_tokens,
    save,
    their_greedy,
    their_logits,
)
from tests.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    built = {family: build(family) for family in ("GPTJ", "Gemma")}
    return {family: (model, save(model, tmp_path_factory.mktemp(family))) for family, model in built.items()}


@pytest.fixture(params=["GPTJ", "Gemma"])
def either(request, models):
    return models[request.param]


@pytest.fixture
def gptj_copy(models, tmp_path):
    return shutil.copytree(models["GPTJ"][1], tmp_path / "copy")


def expected_tokens(model, predictor, prompt, count=12):
    return their_greedy(model, tokenizer_of(predictor).encode_prompt(prompt).token_ids, count)


@pytest.mark.parametrize("family", [family.name for family in WRAPPED_FAMILIES])
def test_logits_through_our_cache_equal_paddlenlp_s_single_pass(tmp_path, monkeypatch, recwarn, family):
    model, tokens = build(family), random_tokens(40)
    layout = {"safe_serialization": True, "dtype": "bfloat16", "max_shard_size": "60KB"}
    save(model, tmp_path, **layout if family in ("Gemma", "OPT") else {})
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (paddle, "load")]:
        monkeypatch.delattr(module, name)
    recwarn.clear()
    logits = our_logits(ours(tmp_path, block_size=16), tokens, chunks=(5, 1, 14))
    assert not recwarn.list
    np.testing.assert_allclose(logits, their_logits(model, tokens), atol=5e-4)


def test_the_plain_ops_cache_serves_too(models):
    (model, folder), tokens = models["GPTJ"], random_tokens(20)
    (runner,) = runners_on_one_cache(
        [load_target(open_target(str(folder)), PlainOps(1), None, "", None)], 64, 1, 16, None
    )
    runner.logits([Feed(tokens[:-1], 0, [3, 1], scored=0)])
    logits = runner.logits([Feed(tokens[-1:], 19, [3, 1])]).numpy()
    np.testing.assert_allclose(logits, their_logits(model, tokens)[-1:], atol=5e-4)


def test_speculation_is_off_unless_asked_for_and_the_line_says_what_is_lost(models):
    folder = models["GPTJ"][1]
    predictor = ours(folder)
    assert engine_of(predictor).speculation.drafter is None
    assert "slower, and without bit-equality" in predictor.describe()
    assert "lossless up to rounding" in ours(folder, speculate_method="auto").describe()


@pytest.mark.parametrize("verifier", ["exact", "top1", "rejection", "topp_window"])
@pytest.mark.parametrize("method", ["inference_with_reference", "auto", "draft_model"])
def test_each_drafter_and_verifier_gives_paddlenlp_s_greedy_tokens(either, draft_model, method, verifier):
    model, folder = either
    settings = {"speculate_max_draft_token_num": 3, "speculate_draft_policy": "fixed"}
    settings |= {"draft_model_name_or_path": str(draft_model)} if method == "draft_model" else {}
    settings |= {"speculate_max_candidate_len": 1} if verifier == "topp_window" else {}
    predictor = ours(folder, speculate_method=method, speculate_verify_strategy=verifier, **settings)
    expected = expected_tokens(model, predictor, PROMPT)
    reference = (
        {} if method == "draft_model" else {"reference": PROMPT + tokenizer_of(predictor).decode(expected)}
    )
    (result,) = predictor.generate([PROMPT], **reference)
    assert result.token_ids == expected
    assert result.stats.drafted > 0


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    return save(build("Llama"), tmp_path_factory.mktemp("draft"))


def results_of(monkeypatch, owner, name):
    method, results = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *arguments: results.append(method(*arguments)) or results[-1])
    return results


def test_batches_chunks_preemption_and_shared_prefixes(either, monkeypatch):
    model, folder = either
    prompts = [PROMPT * 2 + " there", "in the rain", PROMPT * 2 + " here", "you ran", PROMPT * 2]
    block_bytes = engine_of(ours(folder, block_size=16)).runner.cache.block_bytes
    assert block_bytes == 16 * 2 * 2 * 4 * (64 if hasattr(model, "transformer") else 32)
    settings = {"batch_size": 3, "prefill_chunk_size": 7, "block_size": 16, "max_length": 40}
    settings["cache_prompt"] = True
    predictor = ours(folder, kv_cache_memory=7 * block_bytes, speculate_method="auto", **settings)
    engine = engine_of(predictor)
    hidden = results_of(monkeypatch, engine.runner.model, "_run")
    passes = results_of(monkeypatch, engine.runner.model, "forward")
    preemptions = results_of(monkeypatch, engine.scheduler, "_preempt")
    reused = []
    engine.listeners.append(lambda job, *_: reused.append(job.reused))
    tokens = predictor.predict(prompts, return_tokens=True)[1]
    assert tokens == [expected_tokens(model, predictor, prompt, 40) for prompt in prompts]
    assert len(hidden) > len(passes)
    assert preemptions
    assert max(reused) >= 16


def test_check_passes_and_bench_can_time_it(models, monkeypatch):
    monkeypatch.setattr("predictor.evaluation.passes.BANDWIDTH_BYTES", 2**20)
    values = {"model_name_or_path": str(models["Gemma"][1]), "max_length": 12, "num_threads": 1}
    checks = Checks(values | {"speculate_method": "auto"}, PROMPT)
    findings = dict(checks.run())
    assert findings.pop("rows of a tree") == ("skip", "the model takes chains only")
    assert "FAIL" not in [finding[0] for finding in findings.values()], findings
    for name in ("rows of a chain", "greedy text, scripted drafts", "seeded text, scripted drafts"):
        assert findings[name][0] == "ok"
        assert "up to rounding" in findings[name][1]
    assert set(measure_passes(engine_of(checks.predictor).runner, (1, 4), repeats=1).seconds) == {1, 4}


def test_the_command_prints_none_of_paddlenlp_s_noise(models):
    flags = ["--model_name_or_path", str(models["Gemma"][1]), "--prompt", "a", "--max_length", "2"]
    run = subprocess.run([sys.executable, "-m", "predictor", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    first, *rest = run.stderr.splitlines()
    assert "PaddleNLP's own layers" in first
    assert len(rest) <= 1, rest


@pytest.mark.parametrize(
    "option", [{"dtype": "bfloat16"}, {"quant_type": "weight_only_int8"}, {"lora_path": "."}]
)
def test_options_that_it_cannot_honour_are_refused(models, option, tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with refused(f"{next(iter(option))}.* is not supported for GPTJForCausalLM"):
        ours(models["GPTJ"][1], **option)


def test_a_gpu_is_refused(models):
    ops = PlainOps(1)
    ops.device = "gpu"
    with refused("device gpu is not supported"):
        load_target(open_target(str(models["GPTJ"][1])), ops, None, "", None)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"n_inner": 2**30}, r"has shape \[64, 256\], but config.json implies \[64, 1073741824\]"),
        ({"n_layer": 3}, "have no tensor transformer.h.2"),
        ({"n_layer": 10**6}, "do not fit its .* tensors"),
        ({"n_positions": 2**20}, "needs .* GB"),
        ({"n_head": 5}, "PaddleNLP cannot build GPTJForCausalLM"),
        ({"hidden_activation": "__loader__"}, "sets hidden_activation"),
        ({"quantization_config": {"weight_quantize_algo": "nf4"}}, "sets quantization_config"),
        ({"architectures": ["os.system"]}, "'os.system'.* is not supported"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(gptj_copy, changes, pattern):
    change_config(gptj_copy, **changes)
    with refused(pattern):
        ours(gptj_copy)


def test_settings_for_training_are_left_out(models, gptj_copy):
    change_config(gptj_copy, tensor_parallel_degree=2, use_flash_attention=True, to_dict=1, dtype="float16")
    assert ours(gptj_copy).predict([PROMPT]) == ours(models["GPTJ"][1]).predict([PROMPT])


def test_a_window_that_paddlenlp_would_ignore_limits_the_context(tmp_path):
    assert "context 48" in ours(save(build("Gemma", sliding_window=48), tmp_path)).describe()


def test_weights_in_transformers_layout_are_refused(tmp_path):
    write_tiny_model(tmp_path, architectures=["GemmaForCausalLM"], model_type="gemma")
    with refused("'GemmaForCausalLM'.* is not supported"):
        ours(tmp_path)
    change_config(tmp_path, paddlenlp_version=None)
    with refused("has weights in transformers' layout"):
        ours(tmp_path)


def test_a_pickle_runs_no_code(gptj_copy):
    (gptj_copy / "model_state.pdparams").write_bytes(pickle.dumps(Call(os.mkdir, (str(gptj_copy / "ran"),))))
    with refused("could run code"):
        ours(gptj_copy)
    assert not (gptj_copy / "ran").exists()
