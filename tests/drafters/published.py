"""Tiny published heads with random weights, on their targets."""

import functools

from tests.heads import head_of, logits_along, script_drafts
from tests.published_heads.cases import CASES
from tests.published_heads.folders import stored_files
from tests.scripted import load

KINDS = ["eagle3", "dspark", "z_lab_sliding", "mtp_qwen3_5", "z_lab_recurrent", "mtp_ernie"]


class Heads:
    def __init__(self, folder):
        self._folder = folder
        self.target, self.head = functools.cache(self._target), functools.cache(self._head)

    def _target(self, case):
        folder = self._folder / f"for_{CASES[case].target}"
        return folder if folder.exists() else stored_files(CASES[case].target).write_with_tokenizer(folder)

    def _head(self, case):
        return CASES[case].settings and str(stored_files(case).write(self._folder / case))

    def load(self, case, method="draft_head", strategy=None, **options):
        defaults = {"draft_model_name_or_path": self.head(case), "speculate_draft_policy": "fixed"}
        return load(self.target(case), method, strategy, **defaults | {"ignore_eos": True} | options)

    def plain(self, case, **options):
        return load(self.target(case), **{"ignore_eos": True} | options)


def few_tokens(predictor, count=2):
    """Settings under which the answer has so few tokens, all known to the head, that its draws often hit."""
    known = head_of(predictor).network.tokens
    tokens = [token for token in range(97, 128) if known is None or token in known][:count]
    return {"logit_bias": dict.fromkeys(tokens, 100), "temperature": 4.0, "top_p": 1, "seed": 0}


def watch_logits(predictor, answers):
    """Scripts drafts that are right for 0 to 3 tokens. The dict gains the head's logits after each text."""
    seen, head = {}, head_of(predictor)

    def draft(request):
        text, done = tuple(request.tokens), request.output_length
        rest = [*answers[text[: request.prompt_length]][done:], 0, 0, 0]
        tokens = [(token + (depth >= done % 4)) % 256 for depth, token in enumerate(rest[:3])]
        seen.setdefault(text, []).append(logits_along(head, request, tokens))
        return tokens

    script_drafts(predictor, draft)
    return seen
