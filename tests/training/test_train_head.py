import fcntl
import itertools
import json
import os
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor import PredictorError
from predictor.cli import train_head
from predictor.drafters.head.file import WEIGHTS, read_head
from predictor.drafters.head.network import HeadNetwork, output_rows
from predictor.evaluation.internals import engine_of
from predictor.ops.framework import paddle
from predictor.ops.loading import load_ops
from predictor.training import run
from predictor.training.answers import Answers
from predictor.training.features import features, unit_rms
from predictor.training.network import Network
from predictor.training.products import Products
from predictor.training.trainer import Trainer
from tests.cli.conftest import write_records
from tests.heads import hidden_states, summary, train, write_prompts
from tests.scripted import load

BRIEF = ["--answers", 12, "--steps", 8]


def weights_of(folder):
    return (folder / WEIGHTS).read_bytes()


def interrupt_step(patch, at):
    step = Trainer.step

    def interrupted(self, number, total):
        if number == at:
            raise KeyboardInterrupt
        return step(self, number, total)

    patch.setattr(Trainer, "step", interrupted)


def interrupt_answers(patch, after):
    write = Answers.write

    def interrupted(*arguments):
        yield from itertools.islice(write(*arguments), after)
        raise KeyboardInterrupt

    patch.setattr(Answers, "write", interrupted)


@pytest.fixture(scope="module")
def brief(head_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("brief") / "head"
    assert train(head_target, folder, *BRIEF) == 0
    return folder


def test_it_learns(brief, trained_head):
    before, after = (summary(folder)["curve"][-1]["acceptance"] for folder in (brief, trained_head))
    assert before[0] < 0.3 < after[0]
    assert after[0] > 1.5 * before[0]
    assert after[1] > 0.25
    assert [point["steps"] for point in summary(trained_head)["curve"]] == list(range(10, 101, 10))
    assert sorted(path.name for path in brief.iterdir()) == ["draft_head.json", "draft_head.safetensors"]


def test_an_interrupted_run_ends_in_the_same_head(head_target, brief, tmp_path, monkeypatch, capfd):
    folder = tmp_path / "head"
    monkeypatch.setattr(run, "SAVE_SECONDS", 0)
    for interrupt, at in ((interrupt_answers, 9), (interrupt_step, 5)):
        with monkeypatch.context() as patch:
            interrupt(patch, at)
            assert train(head_target, folder, *BRIEF, "--batch_size", 5) == 130
        with (folder / "training/records.bin").open("ab") as records:
            records.write(b"what a kill leaves half written")
    with pytest.raises(PredictorError, match="unfinished"):
        load(head_target, "auto", draft_model_name_or_path=str(folder))
    assert train(head_target, folder, *BRIEF, "--seed", 1) == 1
    assert "began with another seed" in capfd.readouterr().err

    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert train(head_target, folder, *BRIEF) == 1
    assert "another run is training" in capfd.readouterr().err
    os.close(lock)

    assert train(head_target, folder, *BRIEF, "--num_threads", 2) == 0
    log = capfd.readouterr().err
    assert "Resuming after 18 answers and 5 steps" in log
    assert "held-out acceptance by position" in log
    assert weights_of(folder) == weights_of(brief)


def test_a_run_keeps_to_its_minutes_and_its_counts_repeat_it(head_target, tmp_path, monkeypatch):
    ticks = itertools.count()  # a second passes whenever the run looks at the clock
    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    assert train(head_target, tmp_path / "timed", "--minutes", 3) == 0
    done = summary(tmp_path / "timed")
    assert 165 < done["seconds"] <= 180
    assert (
        train(head_target, tmp_path / "counted", "--answers", done["answers"], "--steps", done["steps"]) == 0
    )
    assert weights_of(tmp_path / "timed") == weights_of(tmp_path / "counted")


def test_the_records_stay_within_max_disk(head_target, tmp_path, capfd, monkeypatch):
    assert train(head_target, tmp_path / "head", "--max_disk", 20_000, "--steps", 1) == 1
    assert "raise it" in capfd.readouterr().err
    monkeypatch.setattr(train_head, "run", partial(train_head.run, keep_data=True))
    assert train(head_target, tmp_path / "head", "--max_disk", 200_000, "--steps", 1) == 0
    assert 180_000 < (tmp_path / "head/training/records.bin").stat().st_size <= 200_000


def test_a_prompt_whose_answer_fails_is_left_out(head_target, tmp_path, capfd):
    path = shutil.copytree(head_target, tmp_path / "model") / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][ord("!")] = np.nan
    save_file(weights, path, metadata={"format": "pt"})
    write_records([{"src": src} for src in ("a", "b", "c", "!", "!!")], tmp_path / "few.jsonl")
    flags = ["--data_file", tmp_path / "few.jsonl", "--answers", 4, "--steps", 1]
    assert train(path.parent, tmp_path / "head", *flags) == 0
    assert "is left out" in capfd.readouterr().err


def test_refusals_leave_files_alone(head_target, brief, tmp_path, capfd):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("mine")
    before, one = weights_of(brief), write_prompts(tmp_path / "one.jsonl", 1)
    long = write_prompts(tmp_path / "long.jsonl")
    long.write_text(long.read_text() + json.dumps({"src": "a" * 600}))
    for folder, flags, cause in [
        (brief, [], "already holds a head"),
        (tmp_path / "mine", [], "not an empty folder"),
        (tmp_path / "new", ["--output_dir", tmp_path / "mine/notes"], "not an empty folder"),
        (tmp_path / "new", ["--output_dir", tmp_path / "mine/notes/head"], "cannot write"),
        (tmp_path / "new", ["--data_file", one], "2 different prompts"),
        (tmp_path / "new", ["--data_file", long, "--src_length", 1000], "the prompt is too long"),
        (tmp_path / "new", ["--speculate_method", "auto"], "unknown flag"),
    ]:
        assert train(head_target, folder, *BRIEF, *flags) == 1
        assert cause in capfd.readouterr().err
    assert weights_of(brief) == before
    assert (tmp_path / "mine/notes").read_text() == "mine"
    assert not (tmp_path / "new").exists()


def test_our_products_have_paddles_gradients():
    rng, products = np.random.default_rng(0), Products(load_ops(1))
    for _ in range(2):  # the second round reuses the buffers
        arrays = [rng.standard_normal(shape, np.float32) for shape in ((37, 64), (45, 64), (37, 45))]
        results = []
        for linear in (products.linear, lambda x, weight: x @ weight.T):
            x, weight, slope = (paddle.to_tensor(array, stop_gradient=False) for array in arrays)
            y = linear(x, weight)
            (y * slope).sum().backward()
            results.append([y.numpy(), x.grad.numpy(), weight.grad.numpy()])
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=0.15)


@pytest.mark.parametrize("kernels", [None, "plain"])
def test_the_engine_runs_the_network_that_was_trained(head_target, trained_head, kernels, monkeypatch):
    if kernels:
        monkeypatch.setenv("PREDICTOR_KERNELS", kernels)
    target = engine_of(load(head_target)).runner.model
    file, tokens = read_head(str(trained_head), target), [3, 50, 259]
    hidden = np.random.default_rng(0).standard_normal((3, len(file.depths), 64), np.float32)
    weights = {k: v for k, v in load_file(trained_head / WEIGHTS).items() if not k.startswith("target")}
    previous = output_rows(weights["vocabulary"], 260)[tokens]
    trained = Network(weights, load_ops(1, "plain")).logits(
        features(unit_rms(hidden), np.array(tokens), target), [previous] * 6
    )
    network = HeadNetwork(file.weights, target.embedding, target.ops)
    places = [(index, position, token) for position in range(6) for index, token in enumerate(tokens)]
    guesses = network.guesses(network.states([hidden_states(target.ops, hidden)], tokens), places)[:, 1:]
    theirs = paddle.nn.functional.log_softmax(trained).numpy()
    rows = output_rows(weights["vocabulary"], 260)[guesses[..., 0].astype(int)]
    for expected in (np.take_along_axis(theirs, rows, 1), -np.sort(-theirs[:, :-1])[:, :8]):
        assert np.abs(guesses[..., 2] - expected).max() < 0.1 * trained.numpy().std()
