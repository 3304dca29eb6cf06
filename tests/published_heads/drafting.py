"""Takes one of our heads through the recorded steps, and measures how far it is from the recording."""

from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
from safetensors.numpy import load_file
from scipy.special import log_softmax

from predictor import Draft, Verdict, Verifier
from predictor.drafters.head.guesses import Chooser
from predictor.evaluation.internals import engine_of, submit
from tests.heads import head_of
from tests.published_heads.cases import ACCEPTED, BONUS, DEPTH, PROMPT, RECORDED, TOP
from tests.scripted import load

STEPS = len(ACCEPTED)
ROUNDING = 5e-4  # in log-probability


class Recording(NamedTuple):
    """By step, chain and depth."""

    tokens: np.ndarray
    logprobs: np.ndarray
    confidences: np.ndarray

    def chain(self, step, rank=0):
        return (self.tokens[step, rank, 0, rank], *self.tokens[step, rank, 1:, 0])


@cache
def recording(case):
    arrays = load_file(RECORDED)
    return Recording(*(arrays[f"{case}.{field}"] for field in Recording._fields))


class Seen(NamedTuple):
    """A step's draft, and the logits of each pass that made it."""

    draft: Draft
    passes: list

    def paths(self):
        return [tuple(self.draft.tokens[node] for node in path) for path in self.draft.paths]

    def distance(self, recorded, place):
        """From the nearest of its rows, in log-probability and in any confidence."""
        logits = np.concatenate([own.values.numpy() for own in self.passes])
        tops = -np.sort(-log_softmax(logits, -1))[:, :TOP]
        distances = np.abs(tops - recorded.logprobs[place]).max(1)
        if not np.isnan(confidence := recorded.confidences[place]):
            ours = np.concatenate([own.confidences.numpy().ravel() for own in self.passes])
            distances = np.maximum(distances, np.abs(ours - confidence))
        return distances.min()


class Script(Verifier):
    """Accepts the recorded number of tokens of the likeliest chain, and adds the recorded bonus token."""

    sees_empty_drafts = takes_random_drafts = True

    def __init__(self, takes_trees):
        self.takes_trees, self.passes, self.seen = takes_trees, [], []

    def verify(self, draft, rows, request):
        if not request.output_length:
            return Verdict((), BONUS[0])
        path, step = [-1], len(self.seen)
        self.seen.append(Seen(draft, self.passes))
        self.passes = []
        while len(path) <= ACCEPTED[step] and (children := draft.children(path[-1])):
            path.append(next(iter(children.values())))
        return Verdict(path[1:], BONUS[step + 1])


def load_scripted(target, head, nodes=DEPTH, waits_once=False, **options):
    """A function that answers the prompt, and gives what was seen in each step. No `head` means MTP."""
    script = Script(takes_trees=nodes > DEPTH)
    settings = {"speculate_draft_policy": "fixed", "speculate_max_draft_token_num": nodes, "temperature": 0}
    settings |= {"draft_model_name_or_path": head and str(head), "ignore_eos": True, "min_length": 0}
    predictor = load(target, "draft_head" if head else "mtp", script, max_length=128, **settings | options)
    head_of(predictor).waits_once |= waits_once

    def watching(chooser, logits, top=Chooser.top):
        script.passes.append(logits)
        return top(chooser, logits)

    def answer(steps=STEPS):
        engine, job = engine_of(predictor), submit(predictor, PROMPT, {})
        script.seen = []
        with mock.patch.object(Chooser, "top", watching):
            while len(script.seen) < steps and not job.has_ended:
                engine.step()
        assert not job.has_ended, job.fault
        engine.cancel(job)
        return script.seen

    return answer


def assert_as_recorded(steps, case):
    recorded = recording(case)
    for step, seen in enumerate(steps):
        assert seen.draft.tokens == recorded.chain(step), f"step {step}"
        distances = [seen.distance(recorded, (step, 0, depth)) for depth in range(DEPTH)]
        assert max(distances) < ROUNDING, f"step {step}: {distances}"
