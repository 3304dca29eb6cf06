"""Trains heads for a tiny model."""

import json

import numpy as np

from predictor.cli.main import main
from predictor.drafters.draft_head import DraftHead
from predictor.drafters.head.file import HeadFile, write_head
from predictor.evaluation.internals import engine_of
from predictor.runtime.hidden_states import HiddenStates
from tests.cli.conftest import with_defaults
from tests.scripted import load

SMALL = ["--head_width", "64", "--head_layers", "1", "--head_vocabulary", "192", "--max_length", "32"]


def write_prompts(path, count=60):
    path.write_text("".join(json.dumps({"src": f"{n * 7919} abc"}) + "\n" for n in range(count)))
    return path


def train(model, folder, *flags):
    """The exit code. The prompts go beside the head's folder."""
    prompts = write_prompts(folder.with_name("prompts.jsonl"))
    files = {"model_name_or_path": model, "data_file": prompts, "output_dir": folder}
    return main(
        ["train-head", *with_defaults([*SMALL, *flags], **files, chat_template="none", num_threads=1)]
    )


def summary(folder):
    return json.loads((folder / "draft_head.json").read_text())["training"]


def write_constant_head(folder, model, rows):
    """Whatever it reads, position k has the probabilities `rows[k]`, by token."""
    target, width = engine_of(load(model)).runner.model, 32
    vocabulary = sorted({token for row in rows for token in row})
    inputs, outputs = 2 * target.config.hidden_size, len(vocabulary) + 1
    weights = {
        "mean": np.zeros(inputs),
        "scale": np.ones(inputs),
        "input": np.zeros((width, inputs)),
        "gate_up": np.zeros((1, 2, width, width)),
        "down": np.zeros((1, width, width)),
        "slots": np.zeros((len(rows), width, width)),
        "slot_bias": np.eye(len(rows), width),
        "bias_down": np.zeros((outputs, 1)),
        "bias_up": np.zeros((width, 1)),
        "output": np.zeros((outputs, width)),
    }
    for position, row in enumerate(rows):
        weights["output"][:, position] = np.log([row.get(token, 1e-4) for token in (*vocabulary, None)])
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    head = HeadFile([target.config.num_layers], weights | {"vocabulary": np.array(vocabulary, np.int32)})
    write_head(folder, head, target, "constant", {})
    return folder


def hidden_states(ops, array):
    """From [rows, depths, hidden_size]."""
    return HiddenStates(ops.tensor(array.reshape(len(array), -1)), array.shape[1], range(len(array)))


def steps_of(predictor):
    steps = []
    engine_of(predictor).listeners.append(lambda job, step, timing: steps.append((job.request, step)))
    return steps


def head_of(predictor):
    drafter = engine_of(predictor).speculation.drafter
    return drafter if isinstance(drafter, DraftHead) else drafter.sources[0]


def script_drafts(predictor, draft):
    """`draft(request)` gives each chain, in place of the drafter."""
    drafter = engine_of(predictor).speculation.drafter
    drafter.propose_batch = lambda orders: [draft(order.request) for order in orders]


def _outputs_along(head, request, tokens):
    network = head.network
    assert network.prepare(request)
    yield network.begin([request])
    for count in range(1, len(tokens) + 1):
        place = (request, tuple(tokens[:count]))
        assert network.admits(place)
        yield network.extend([place])


def logits_along(head, request, tokens):
    """While drafting: a published head's logits after the request's text, and then after each token."""
    return np.concatenate([output.values.numpy() for output in _outputs_along(head, request, tokens)])


def confidences_along(head, request, tokens):
    return np.concatenate([output.confidences.numpy()[0] for output in _outputs_along(head, request, tokens)])
