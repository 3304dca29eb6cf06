"""Zoo names, through PaddleNLP's downloader. Both the zoo and the hub are stand-ins on loopback."""

import json
import shutil

import pytest
from huggingface_hub import constants

from predictor.checkpoints import paddlenlp_package, paddlenlp_zoo
from predictor.checkpoints.paddlenlp_package import import_paddlenlp
from predictor.model_loader.loading import open_target
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, hub  # noqa: F401 (a fixture)
from tests.paddlenlp.real import PROMPT, build, ours, save


@pytest.fixture
def zoo(zoo_server, hub, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr(paddlenlp_zoo, "is_installed", paddlenlp_package.is_installed)
    monkeypatch.setenv("PPNLP_HOME", str(tmp_path / "home"))
    shutil.rmtree(zoo_server.root / "models", ignore_errors=True)
    zoo_server.requests, zoo_server.fault, zoo_server.hub = [], None, hub
    zoo_server.folder = zoo_server.root / "models" / "community" / NAME
    hub.refusal = "RepoNotFound"
    return zoo_server


def test_a_name_that_the_hub_lacks_is_downloaded_once(zoo):
    save(build("Llama"), zoo.folder, max_shard_size="200KB")
    (zoo.folder / "chat_template.json").write_text('{"query": "the {{ query }}"}')
    expected = ours(zoo.folder).predict([PROMPT])
    assert ours(NAME).predict([PROMPT]) == expected
    zoo.requests.clear()
    zoo.hub.requests.clear()
    assert ours(NAME).predict([PROMPT]) == expected
    assert zoo.requests == zoo.hub.requests == []


def test_what_paddlenlp_cached_needs_no_request(zoo, tmp_path):
    save(build("Llama"), zoo.folder)
    transformers, cache = import_paddlenlp("transformers"), tmp_path / "home" / "models"
    transformers.LlamaForCausalLM.from_pretrained(NAME, cache_dir=str(cache))
    transformers.GPTTokenizer.from_pretrained(NAME, cache_dir=str(cache))
    zoo.requests.clear()
    assert open_target(NAME).folder == cache / NAME
    assert zoo.requests == zoo.hub.requests == []


def test_the_hub_comes_first_even_if_its_copy_cannot_run(zoo):
    save(build("Gemma"), zoo.folder, safe_serialization=True)
    zoo.hub.refusal = None
    config = open_target(NAME).folder / "config.json"
    config.write_text(json.dumps({"architectures": ["GemmaForCausalLM"], "transformers_version": "4.36"}))
    with refused("GemmaForCausalLM"):
        open_target(NAME)
    assert zoo.requests == []


def test_gpt_2_s_tokenizer_comes_from_an_address_of_its_own(zoo):
    folder = save(build("GPT"), zoo.root / "models" / "community" / "gpt2-en")
    expected, shared = ours(folder).predict([PROMPT]), zoo.root / "models" / "transformers" / "gpt"
    shared.mkdir(parents=True)
    for name in ("vocab.json", "merges.txt"):
        (folder / name).rename(shared / f"gpt-en-{name}")
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).unlink()
    assert ours("gpt2-en").predict([PROMPT]) == expected


def test_a_misspelt_name_costs_one_request(zoo, tmp_path):
    with refused("check the spelling.*model zoo has no such name"):
        open_target(NAME)
    assert zoo.requests == [("HEAD", f"/models/community/{NAME}/config.json")]
    assert not (tmp_path / "home" / "models" / NAME).exists()


def test_faults_of_the_zoo_are_one_line(zoo):
    save(build("Llama"), zoo.folder)
    zoo.fault = 503
    with refused("check the spelling.*could not be downloaded from PaddleNLP's model zoo .503"):
        open_target(NAME)
    zoo.fault = None
    (zoo.folder / "model_state.pdparams").unlink()
    with refused("model zoo has no model.safetensors or model_state.pdparams"):
        open_target(NAME)


def test_offline_or_with_an_impossible_name_the_zoo_is_not_asked(zoo, monkeypatch):
    with refused("valid hub name"):
        open_target("my model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused(NAME):
        open_target(NAME)
    assert zoo.requests == []
