"""A branch, tag or commit of a model on the stand-in hub."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from predictor.arguments import PredictorArgument
from predictor.checkpoints import files, paddlenlp_zoo
from predictor.cli.main import main
from predictor.evaluation.internals import model_key
from predictor.model_loader.loading import open_checkpoint, open_target
from predictor.model_loader.opening import open_model
from tests.checkpoints import test_hub
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import COMMIT, NAME, downloaded
from tests.tiny_model import write_tiny_model

OTHER = "d1" * 20
plain_hub = test_hub.hub


@pytest.fixture
def hub(plain_hub, tmp_path):
    plain_hub.other_commits[OTHER] = write_tiny_model(tmp_path / "other", seed=1)
    plain_hub.branches |= {"v1.0": OTHER, "refs/pr/1": OTHER}
    return plain_hub


def commit_of(**options):
    return open_model(PredictorArgument(model_name_or_path=NAME, **options)).checkpoint.folder.name


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", OTHER])
def test_a_revision_is_cached_beside_main(hub, revision):
    for _ in range(2):
        hub.requests.clear()
        assert (commit_of(revision=revision), commit_of()) == (OTHER, COMMIT)
    assert hub.requests == []
    expected = open_checkpoint(str(hub.other_commits[OTHER])).fingerprint()
    assert open_target(NAME, revision).fingerprint() == expected


def test_offline_main_does_not_stand_in_for_a_revision(hub, monkeypatch):
    commit_of(), commit_of(revision="v1.0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert commit_of(revision="v1.0") == commit_of(revision=OTHER) == OTHER
    with refused("at revision v2 .* not cached, and HF_HUB_OFFLINE"), ThreadPoolExecutor(1) as pool:
        pool.submit(commit_of, revision="v2").result()  # clients before 1.0 read it once in each thread


def test_a_partly_cached_commit_is_completed_after_its_branch_has_moved(hub):
    for path in open_checkpoint(NAME).folder.glob("model*"):
        path.unlink()
    hub.branches["main"] = OTHER  # whose weights are not in shards
    assert commit_of() == COMMIT


def test_a_revision_that_cannot_take_effect_is_refused(hub, monkeypatch):
    with refused("revision is for a name on the hub, and .* is a local path"):
        open_target(str(hub.folder), "v1.0")
    monkeypatch.setattr(paddlenlp_zoo, "is_installed", lambda: True)
    monkeypatch.setattr(paddlenlp_zoo, "find_cached", lambda name: hub.folder)
    with refused(f"^{NAME} has no revision v2; give one of its branches, tags or commits$"):
        commit_of(revision="v2")
    hub.refusal = "RepoNotFound"
    with refused("model zoo has no revisions; for it, leave out revision"):
        commit_of(revision="v1.0")


@pytest.mark.parametrize("revision", ["", "a b", "../x", "/etc/x", "a//b", "a\n", "x" * 300, 1])
def test_what_git_would_not_take_is_no_revision(revision):
    with refused("revision must be a branch, a tag or a commit"):
        PredictorArgument(revision=revision)


def test_a_config_s_revision_goes_with_its_model(tmp_path):
    config = tmp_path / "a.yaml"
    config.write_text(f"model_name_or_path: {NAME}\nrevision: 1.10")
    assert PredictorArgument(config=config).revision == "1.10"
    assert PredictorArgument(config=config, model_name_or_path=NAME).revision == "1.10"
    assert PredictorArgument(config=config, model_name_or_path="other/model").revision is None


def test_compared_revisions_do_not_share_their_weights():
    assert model_key(PredictorArgument(revision="v1.0")) != model_key(PredictorArgument())


def test_an_adapter_comes_from_main(hub):
    for name in (files.PEFT_CONFIG, files.PEFT_WEIGHTS):
        (hub.folder / name).write_text("{}")
    assert commit_of(revision="v1.0", lora_path=NAME) == OTHER
    assert files.PEFT_CONFIG in downloaded(hub)


def test_a_run_drafts_from_main_and_resumes_at_its_revision(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text("\n".join(json.dumps({"src": text}) for text in "ab"))
    run, output = ["--data_file", "in.jsonl", "--output_file", "out.jsonl"], Path("out.jsonl")
    first = f"--model_name_or_path {NAME} --revision v1.0 --draft_model_name_or_path {NAME} --max_length 4"
    assert main([*run, *first.split(), "--seed", "1", "--speculate_method", "draft_model"]) == 0
    assert downloaded(hub) >= {files.WEIGHTS, files.WEIGHTS_INDEX}
    unbroken = output.read_bytes()
    for model in ([], ["--model_name_or_path", "other"]):  # the latter is a copy on disk
        output.write_bytes(unbroken.splitlines(keepends=True)[0])
        assert main([*run, *model, "--resume"]) == 0
        assert output.read_bytes() == unbroken
