"""Drafters and models whose behaviour a test dictates. Prompts have no template, so a token is a byte."""

import numpy as np
from safetensors.numpy import load_file, save_file

from predictor import Draft, Drafter, PredictorArgument, create_predictor
from tests.tiny_model import write_tiny_model

VOCABULARY = 260
PROMPTS = ["abcabcabcab", "x", "the cat sat on the mat; " * 5, "0123456789" * 3, "héllo wörld"]
DRAFTERS = ["auto", "auto+model", "draft_model", "inference_with_reference"]
POLICIES = ["cost", "fixed", "margin"]
PAIRS = [(d, p) for d in DRAFTERS for p in POLICIES if (d, p) != ("inference_with_reference", "margin")]


def load(model, drafter="none", strategy=None, **options):
    """Unless `cache_prompt` is True or None no prefix is shared, so these answers can judge those that do."""
    defaults = {"chat_template": "none", "num_threads": 1, "block_size": 16, "max_length": 24}
    defaults["cache_prompt"] = False
    speculation = {"speculate_method": drafter, "speculate_verify_strategy": strategy}
    return create_predictor(
        PredictorArgument(model_name_or_path=str(model), **speculation, **defaults | options)
    )


def answers(results):
    """What speculation under `exact` must keep to the bit."""
    assert not any(result.error for result in results)
    return [(r.token_ids, r.logprobs, r.text, r.finish_reason) for r in results]


def total(results, name):
    return sum(getattr(result.stats, name) for result in results)


def load_drafting(model, drafter, draft_model, strategy=None, **options):
    """`drafter` is one of DRAFTERS. Only those that take a draft model get it."""
    if drafter in ("auto+model", "draft_model"):
        options["draft_model_name_or_path"] = str(draft_model)
    return load(model, drafter.removesuffix("+model"), strategy, **options)


class Oracle(Drafter):
    """Knows each prompt's answer, and drafts `length` tokens of which the first `right` are right."""

    def __init__(self, prompts, results, length=5, right=256):
        self.known = {tuple(p.encode()): r.token_ids for p, r in zip(prompts, results, strict=True)}
        self.length, self.right = length, right

    def propose(self, request, limit):
        rest = self.known[tuple(request.tokens[: request.prompt_length])][request.output_length :]
        tokens = [*rest, *[65] * self.length][: self.length]
        return [token if i < self.right else (token + 1) % VOCABULARY for i, token in enumerate(tokens)]


class TreeOracle(Oracle):
    """Hides the right path among wrong branches, so that accepted nodes have to move in the cache."""

    def propose(self, request, limit):
        tokens, parents, parent = [], [], -1
        for token in super().propose(request, limit):
            tokens += [(token + 1) % VOCABULARY, token, token]
            parents += [parent, len(parents), parent]
            parent = len(parents) - 1
        return Draft(tokens, parents)


class Once(Drafter):
    """Drafts these tokens after an answer's first token, and nothing else."""

    def __init__(self, tokens=()):
        self.tokens = tokens

    def propose(self, request, limit):
        return self.tokens if request.output_length == 1 else []


def write_markov_model(folder, table):
    """A Llama whose next token depends on the last alone: `table[last][next]` is its probability."""
    sizes = {"hidden_size": VOCABULARY, "head_dim": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    path = write_tiny_model(folder, rms_norm_eps=1e-12, **sizes) / "model.safetensors"
    logits = np.full((VOCABULARY, VOCABULARY), -60, np.float32)
    for last, row in table.items():
        for token, probability in row.items():
            logits[_id(token), _id(last)] = np.log(probability)
    weights = {name: np.zeros_like(array) for name, array in load_file(path).items()}
    weights["model.embed_tokens.weight"] = np.eye(VOCABULARY, dtype=np.float32)
    weights["model.norm.weight"] += VOCABULARY**-0.5
    save_file(weights | {"lm_head.weight": logits}, path, metadata={"format": "pt"})
    return path.parent


def write_reciter(folder, tokens):
    """A model that goes through these distinct tokens in order."""
    return write_markov_model(folder, {tokens[i]: {tokens[i + 1]: 1} for i in range(len(tokens) - 1)})


def _id(token):
    return ord(token) if isinstance(token, str) else token
