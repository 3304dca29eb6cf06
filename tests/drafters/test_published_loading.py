"""Finding, loading and refusing published heads."""

import logging
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor import PredictorArgument, PredictorError, create_predictor
from predictor.engine.identity import answer_identity
from predictor.evaluation.internals import engine_of
from predictor.predictor import pipeline_of
from tests.checkpoints.test_hub import NAME, downloaded, hub  # noqa: F401
from tests.drafters.published import few_tokens
from tests.fuzzing import damage_bytes, damage_json, damage_safetensors, fuzz
from tests.gguf_model import write_file
from tests.heads import head_of, logits_along, script_drafts
from tests.models.test_ernie_paddle import fuse
from tests.published_heads.folders import Files, stored_files
from tests.published_heads.layouts import GgufEagle3, gguf_qwen
from tests.scripted import PROMPTS, answers, load, total


def first_logits(predictor):
    seen, head = [], head_of(predictor)
    script_drafts(predictor, lambda request: seen.append(logits_along(head, request, [1, 2])) or [])
    answers(predictor.generate(PROMPTS[:1], temperature=0, max_length=3, ignore_eos=True))
    return seen[0]


def line(predictor):
    return pipeline_of(predictor).describe()


@pytest.mark.parametrize("case", ["mtp_qwen3_5", "mtp_ernie"])
def test_a_models_own_layer_is_used_unasked(heads, case):
    predictor = load(heads.target(case), None)
    assert "auto with the model's MTP layer" in line(predictor)
    np.testing.assert_array_equal(first_logits(predictor), first_logits(heads.load(case, "mtp")))
    for method in ("none", "inference_with_reference"):
        assert engine_of(load(heads.target(case), method)).runner.cache.head is None


def test_an_own_layer_can_be_left_unloaded(heads):
    model, declined = heads.target("mtp_ernie"), {"draft_model_name_or_path": "none"}
    predictor = load(model, "auto", "rejection", temperature=1, **declined)
    assert "; auto, sized by" in line(predictor)
    assert engine_of(predictor).runner.cache.head is None
    assert "draft_model" not in answer_identity(pipeline_of(predictor))
    assert "no speculation" in line(load(model, "none", draft_model_quant_type="weight_only_int8"))
    with pytest.raises(PredictorError, match="mtp needs a head, and draft_model_name_or_path is none"):
        load(model, "mtp", **declined)
    with pytest.raises(PredictorError, match="draft_model_quant_type needs a draft model"):
        load(model, "auto", draft_model_quant_type="weight_only_int8", **declined)


def test_an_own_layer_that_is_damaged_is_left_out_unless_it_is_asked_for(tmp_path, caplog):
    files = stored_files("qwen3_5")
    del files.tensors["mtp.layers.0.mlp.up_proj.weight"]
    model = files.write_with_tokenizer(tmp_path)
    with caplog.at_level(logging.WARNING, "predictor"):
        assert "MTP" not in line(load(model, "auto"))
    assert "drafting without the model's MTP layer" in caplog.text
    with pytest.raises(PredictorError, match=r"lacks the tensor mtp\.layers\.0\.mlp\.up_proj"):
        load(model, "mtp")


def test_a_separate_mtp_file_is_found_beside_the_model_or_given(heads, tmp_path):
    whole = gguf_qwen(stored_files("qwen3_5"), tmp_path / "whole")
    reader = gguf.GGUFReader(whole)
    metadata = {key: own.contents() for key, own in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {own.name: np.array(own.data) for own in reader.tensors}
    trunk = {name: own for name, own in tensors.items() if not name.startswith("blk.4.")}
    layer = {name: own for name, own in tensors.items() if name not in trunk or not name.startswith("blk.")}
    without = metadata | {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 0}
    model, head = (
        write_file(tmp_path / "m.gguf", without, trunk),
        write_file(tmp_path / "h.gguf", metadata, layer),
    )
    expected = first_logits(load(whole, "auto"))
    assert "MTP" not in line(load(model, "auto"))
    np.testing.assert_array_equal(
        first_logits(load(model, "auto", draft_model_name_or_path=str(head))), expected
    )
    with pytest.raises(PredictorError, match=r"family is Qwen3\.5, not Llama"):
        load(heads.target("eagle3"), "auto", draft_model_name_or_path=str(head))
    head.rename(tmp_path / "mtp-m.gguf")
    np.testing.assert_array_equal(first_logits(load(model, "auto")), expected)


def test_fastdeploys_mtp_takes_ernies_layer_from_its_own_folder(heads, tmp_path):
    files = stored_files("ernie")
    layer = {name: files.tensors.pop(name) for name in [*files.tensors] if ".mtp_" in name}
    layer = {name: np.ascontiguousarray(own.T) for name, own in fuse(layer, 1).items()}
    head = Files({"architectures": ["Ernie4_5_MTPForCausalLM"]}, layer).write(tmp_path / "mtp")
    arguments = PredictorArgument(
        model_name_or_path=str(files.write_with_tokenizer(tmp_path / "model")),
        speculative_config={"method": "mtp", "model": str(head), "num_speculative_tokens": 3},
        **{"chat_template": "none", "num_threads": 1},
    )
    np.testing.assert_array_equal(
        first_logits(create_predictor(arguments)), first_logits(heads.load("mtp_ernie"))
    )
    with pytest.raises(PredictorError, match="no MTP layer that is known for Llama"):
        heads.load("eagle3", draft_model_name_or_path=str(head))


def test_paddlenlps_eagle_command_works(heads):
    predictor = heads.load("eagle3", "eagle", return_full_hidden_states=True, speculate_max_draft_token_num=2)
    assert "(EAGLE-3)" in line(predictor)
    assert total(predictor.generate(PROMPTS, **few_tokens(predictor)), "accepted")


def test_a_whole_model_with_an_mtp_layer_is_a_draft_model_unless_a_head_is_asked_for(heads):
    model = str(heads.target("mtp_ernie"))
    assert "(MTP)" not in line(load(model, "auto", draft_model_name_or_path=model))
    assert "(MTP)" in line(load(model, "mtp", draft_model_name_or_path=model))


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_head_comes_from_the_hub(heads, hub, is_gguf):  # noqa: F811
    shutil.rmtree(hub.folder)
    head = stored_files("eagle3")
    (head.write(hub.folder) / "training_state.pt").write_bytes(b"large")
    GgufEagle3(head, stored_files("llama")).write(hub.folder / "eagle3-F32")
    predictor = heads.load("eagle3", "auto", draft_model_name_or_path=NAME + "/eagle3-F32.gguf" * is_gguf)
    np.testing.assert_allclose(first_logits(predictor), first_logits(heads.load("eagle3")), atol=1e-4)
    assert downloaded(hub) == ({"eagle3-F32.gguf"} if is_gguf else {"config.json", "model.safetensors"})


@pytest.mark.parametrize("case", ["eagle3", "dspark_whole", "mtp_qwen3_5"])
def test_a_head_is_quantized_at_load(heads, case):
    loaded = [
        heads.load(case, draft_model_quant_type=own) for own in ("", "weight_only_int8", "weight_only_int4")
    ]
    sizes = [head_of(one).network.head.bytes_per_pass for one in loaded]
    assert sizes[0] > sizes[1] > sizes[2]
    stored, in_int8, _ = map(first_logits, loaded)
    assert 0 < np.abs(in_int8 - stored).mean() < 0.1 * stored.std()


@pytest.mark.parametrize("rows", [256, 288])
@pytest.mark.parametrize("case", ["eagle3_qwen3", "dspark_whole"])
def test_vocabularies_may_differ_by_padding(heads, tmp_path, case, rows):
    config, tensors = stored_files(case)
    config["transformer_layer_config"]["vocab_size"] = config["draft_vocab_size"] = rows
    config["mask_token_id"] = 255
    tensors = {
        name: np.resize(own, (rows, own.shape[1])) * 3 if own.shape[0] == 260 else own
        for name, own in tensors.items()
    }
    if case == "dspark_whole":
        tensors["lm_head.weight"] = np.resize(tensors["fc.weight"], (rows, 64))
    predictor = heads.load(case, draft_model_name_or_path=str(Files(config, tensors).write(tmp_path)), seed=0)
    for settings in ({"temperature": 0}, {"temperature": 2, "logit_bias": {259: 8}}):
        results = predictor.generate(PROMPTS[:2], **settings)
        assert answers(results) == answers(heads.plain(case, seed=0).generate(PROMPTS[:2], **settings))
        assert total(results, "drafted")


LAYER = "transformer_layer_config"


@pytest.mark.parametrize(
    ("case", "changes", "tensors", "cause"),
    [
        ("eagle3", {"target_hidden_size": 128}, {}, "whose hidden_size is 128, not 64"),
        ("z_lab", {"hidden_size": 128, "target_hidden_size": 64}, {}, "whose hidden_size is 128, not 64"),
        ("z_lab", {"num_target_layers": 36}, {}, "whose num_hidden_layers is 36, not 9"),
        ("z_lab", {"vocab_size": 32000}, {}, "whose vocab_size is 32000, not 260"),
        ("dspark", {"aux_hidden_state_layer_ids": [1, 4, 10]}, {}, r"after \[1, 4, 10\] layers.*has 9"),
        ("dspark", {"aux_hidden_state_layer_ids": [1, 4]}, {}, r"fc.weight has shape \[64, 192\]"),
        ("dspark", {"aux_hidden_state_layer_ids": "1"}, {}, "must be a list of 1 to 64 layer numbers"),
        ("dspark", {"markov_head_type": "gated"}, {}, "markov_head_type to 'gated'"),
        ("dspark", {"speculators_model_type": "dflash2"}, {}, "speculators_model_type to 'dflash2'"),
        ("dspark", {"mask_token_id": 260}, {}, "mask_token_id"),
        ("z_lab", {"architectures": ["DFlash2DraftModel"]}, {}, "DFlash2DraftModel.* is not supported"),
        ("z_lab", {"dflash_config": {"projector_type": "domino"}}, {}, "projector_type to 'domino'"),
        ("z_lab", {"dflash_config": {"final_logit_softcapping": 30}}, {}, "final_logit_softcapping"),
        (
            "z_lab",
            {"dflash_config": None, "architectures": ["EagleLlama"]},
            {},
            "EagleLlama.* is not supported",
        ),
        ("z_lab", {"model_type": "gemma4_text"}, {}, "model_type to 'gemma4_text'"),
        ("z_lab", {}, {"log_snr.weight": np.ones(4, "f")}, "log_snr.weight.*variant is not supported"),
        ("eagle3", {LAYER: {"num_hidden_layers": 2}}, {}, "num_hidden_layers to 2"),
        ("eagle3", {LAYER: {"sliding_window": 8}}, {}, "sliding_window to 8"),
        ("eagle3", {}, {"d2t": np.full(96, 200)}, "d2t repeats tokens, or has some that the model lacks"),
        ("eagle3", {}, {"d2t": np.zeros(96, "f")}, "d2t is not a list of whole numbers"),
        ("eagle3", {}, {"d2t": None}, "but no d2t"),
        ("eagle3", {}, {"lm_head.weight": None}, "has d2t, but no lm_head"),
        ("eagle3", {}, {"norm.weight": None}, "lacks the tensor norm.weight"),
    ],
)
def test_a_misfit_or_other_maths_is_refused_by_name(heads, tmp_path, case, changes, tensors, cause):
    files = stored_files(case)
    for key, value in changes.items():
        files.config[key] = files.config[key] | value if isinstance(value, dict) else value
    tensors = {name: own for name, own in (files.tensors | tensors).items() if own is not None}
    with pytest.raises(PredictorError, match=f"^cannot draft with the head [^ ]+: .*{cause}"):
        heads.load(case, "auto", draft_model_name_or_path=str(Files(files.config, tensors).write(tmp_path)))


def test_misfitting_flags_and_files_are_refused(heads, tmp_path):
    with pytest.raises(PredictorError, match="is a head; use speculate_method draft_head or auto"):
        heads.load("eagle3", "draft_model")
    with pytest.raises(PredictorError, match=r"mtp needs a head, and .* has no MTP layer"):
        load(heads.target("eagle3"), "mtp")
    with pytest.raises(PredictorError, match="draft_model_quant_type needs a draft model"):
        load(heads.target("eagle3"), "auto", draft_model_quant_type="weight_only_int8")
    (stored_files("eagle3").write(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(PredictorError, match=r"only \.bin weights.*safetensors"):
        heads.load("eagle3", draft_model_name_or_path=str(tmp_path))


def test_a_run_whose_text_depends_on_the_head_knows_it_by_its_weights(heads, tmp_path):
    def identity():
        options = {"strategy": "rejection", "temperature": 1, "draft_model_name_or_path": str(tmp_path)}
        return answer_identity(pipeline_of(heads.load("eagle3", **options)))

    path = stored_files("eagle3").write(tmp_path) / "model.safetensors"
    before = identity()
    assert identity() == before
    save_file(load_file(path) | {"norm.weight": np.ones(64, "f")}, path)
    assert identity() != before


@pytest.mark.no_cover
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "file", "damage"),
    [
        ("eagle3_1", "config.json", damage_json),
        ("dspark", "config.json", damage_json),
        ("z_lab_sliding", "config.json", damage_json),
        ("dspark", "model.safetensors", damage_safetensors),
        ("eagle3", "head.gguf", lambda data, rng: damage_bytes(data, rng, 1700)),
    ],
)
def test_damaged_files_give_one_line(heads, tmp_path, case, file, damage):
    head = stored_files(case).write(tmp_path)
    if file.endswith(".gguf"):
        head = GgufEagle3(stored_files(case), stored_files("llama")).write(tmp_path / file)

    def use():
        predictor = heads.load(case, draft_model_name_or_path=str(head), temperature=0)
        answers(predictor.generate(["ab"], max_length=3))

    fuzz(tmp_path / file, damage, use, 60)
