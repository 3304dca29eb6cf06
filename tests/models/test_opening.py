"""All of a model's and an adapter's files count."""

import json
import shutil

import pytest

from predictor.arguments import MAX_TOKENS, PredictorArgument
from predictor.model_loader.opening import open_model
from tests.checkpoints.faults import refused
from tests.gguf_model import write_gguf
from tests.models.adapters import CONFIG, WEIGHTS, change_settings, run, save_adapter
from tests.scripted import load
from tests.tiny_model import write_tiny_model


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model")


def opened(model, **options):
    return open_model(PredictorArgument(model_name_or_path=str(model), **options))


def write(folder, **contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def test_an_adapter_in_the_model_s_folder_is_applied_unless_another_is_given(folder, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", folder)
    plain, adapted = run(folder, None), run(folder, adapter)
    for name in (CONFIG, WEIGHTS):
        shutil.copy(adapter / name, folder)
    assert run(folder, None) == adapted != plain
    assert opened(folder, lora_path=str(adapter), lora_scale=0.5).adapter == (str(adapter), 0.5)
    assert opened(write_gguf(folder / "a.gguf", folder)).adapter is None


@pytest.mark.parametrize("is_gguf", [False, True])
@pytest.mark.parametrize("has_vocabulary", [False, True])
def test_an_adapter_s_template_end_tokens_and_sampling_come_first(folder, tmp_path, is_gguf, has_vocabulary):
    model, adapter = write_gguf(tmp_path / "a.gguf", folder) if is_gguf else folder, tmp_path / "adapter"
    path = write(adapter, adapter_config={})
    if has_vocabulary:
        shutil.copy(folder / "tokenizer.json", adapter)
    base, bare = opened(model), opened(model, lora_path=path)
    assert bare.tokenizer.template_fingerprint() == base.tokenizer.template_fingerprint()
    assert bare.end_tokens == base.end_tokens
    settings = {"eos_token": "<|pad|>", "chat_template": "{{ messages[0].content }}{{ eos_token }}"}
    write(adapter, tokenizer_config=settings)
    assert opened(model, lora_path=path).tokenizer.encode_prompt("a").token_ids == [*b"a", 259]
    assert opened(model, lora_path=path).end_tokens == base.end_tokens | {259}
    assert not opened(model, lora_path=path, chat_template="none").tokenizer.has_template
    write(adapter, generation_config={"eos_token_id": 7, "top_k": 3.0})
    assert opened(model, lora_path=path)[3:] == ({7, 259}, {"top_k": 3})


def test_an_adapter_s_end_token_that_the_vocabulary_lacks_is_refused(folder, tmp_path):
    path = write(tmp_path / "adapter", adapter_config={}, tokenizer_config={"eos_token": "<new>"})
    with refused("end token '<new>' is not in the vocabulary"):
        opened(folder, lora_path=path)


@pytest.mark.parametrize(
    "generation",
    [
        None,
        {"eos_token_id": 256},
        {"eos_token_id": [256, 3], "do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"eos_token_id": 3, "do_sample": True, "min_p": 0.05, "temperature": None},
        {"eos_token_id": 3, "do_sample": False, "repetition_penalty": 1.1},
    ],
)
def test_end_tokens_and_sampling_are_those_of_transformers(tmp_path, generation):
    from tests.reference import load_reference

    folder = write_tiny_model(tmp_path, eos_token_id=65, do_sample=True, temperature=0.3)
    (folder / "generation_config.json").unlink()
    if generation:
        write(folder, generation_config=generation)
    ours, theirs = opened(folder), load_reference(folder).generation_config
    ends = theirs.eos_token_id
    assert ours.checkpoint.end_token_ids == set(ends if isinstance(ends, list) else [ends])
    expected = {name: getattr(theirs, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    expected["repetition_penalty"] = theirs.repetition_penalty
    expected["decode_strategy"] = {True: "sampling", False: "greedy_search"}.get(theirs.do_sample)
    assert ours.sampling == {name: value for name, value in expected.items() if value is not None}


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"top_k": "many"}, {"do_sample": "no"}, {"top_p": [1]}]
)
def test_a_bad_sampling_setting_is_refused_by_name(folder, setting):
    write(folder, generation_config=setting)
    with refused(f"(?=.*generation_config.json).*{next(iter(setting))}"):
        opened(folder)


def test_a_gguf_file_s_sampling_settings_count_and_its_neighbours_do_not(folder):
    write(folder, generation_config={"min_p": 0.5})
    own = {"temp": 0.7, "top_k": -1, "top_p": 0.9, "penalty_repeat": 1.1, "penalty_last_n": -1}
    path = write_gguf(
        folder / "a.gguf", folder, metadata={f"general.sampling.{k}": v for k, v in own.items()}
    )
    expected = {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1}
    assert opened(path).sampling == expected | {"penalty_window": MAX_TOKENS}


def test_a_gguf_file_is_known_by_its_first_bytes(folder, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", folder)
    blob = shutil.copy(path, tmp_path / "sha256-0123")
    assert opened(blob).checkpoint.fingerprint() == opened(path).checkpoint.fingerprint()


def test_pre_tokenizer_is_for_gguf_files(folder, tmp_path):
    with refused("pre_tokenizer is for GGUF files"):
        opened(folder, pre_tokenizer="qwen2")
    path = write_gguf(tmp_path / "a.gguf", folder, metadata={"tokenizer.ggml.pre": "unheard-of"})
    assert (
        opened(path, pre_tokenizer="llama-bpe").tokenizer.without_template().encode_prompt("a").token_ids[0]
        == 257
    )


def test_linear_scaling_runs_past_the_positions_that_the_config_gives(folder):
    change_settings(
        folder / "config.json", max_position_embeddings=64, rope_scaling={"type": "linear", "factor": 2}
    )
    [answer] = load(folder, total_max_length=128, max_length=4, ignore_eos=True).generate(["a" * 100])
    assert len(answer.token_ids) == 4
