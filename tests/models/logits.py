"""Every row of logits over one prompt: ours, and those of a PyTorch model."""

import torch

from predictor.evaluation.internals import engine_of
from predictor.state.batch import Feed
from tests.scripted import load

PROMPT = b"the cat sat on the mat"


def ours(base, adapter=None, **options):
    runner, blocks = engine_of(load(base, lora_path=adapter, **options)).runner, []
    runner.cache.resize(blocks, len(PROMPT))
    return runner.logits([Feed(list(PROMPT), 0, blocks, scored=len(PROMPT))]).numpy()


def theirs(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([list(PROMPT)])).logits[0].numpy()
