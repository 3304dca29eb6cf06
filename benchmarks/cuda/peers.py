"""The card's limits, by torch: a copy, and the same model's bfloat16 matrices alone."""

from functools import partial

import torch

from benchmarks.cuda.models import LLAMA_8B, TINY
from predictor.model_loader.families import record


def time_copy(rig, random):
    source = random(1 << (16 if rig.is_emulated else 30))
    target = torch.empty_like(source)
    return {
        "gigabytes_per_s": round(2 * source.nbytes / rig.milliseconds(lambda: target.copy_(source)) / 1e6)
    }


def time_matrices(rig, random):
    """A prefill scores one row, so it leaves out the output layer."""
    graph = record({"model_type": "llama"} | (TINY if rig.is_emulated else LLAMA_8B)).graph
    weights = [random(own.outputs, own.inputs).mul_(0.02) for own in graph.products]

    def multiply(inputs, matrices):
        for matrix in matrices:
            torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)

    figures = {}
    for rows in (1, 16, 64, 512, 2048):
        inputs = {width: random(rows, width) for width in {matrix.shape[1] for matrix in weights}}
        figures[f"{rows} rows"] = rig.milliseconds(
            partial(multiply, inputs, weights[:-1] if rows > 64 else weights)
        )
    return {"milliseconds": figures}


def checks(rig):
    # torch's default stream is the one that the rig waits for.
    random = partial(torch.randn, dtype=torch.bfloat16, device="cpu" if rig.is_emulated else "cuda")
    yield "a device copy, read plus written", partial(time_copy, rig, random)
    yield "torch's matmul", partial(time_matrices, rig, random)
