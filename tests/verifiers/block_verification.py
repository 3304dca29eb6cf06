"""Block verification (Sun et al., arXiv 2403.10444): a lossless rule that looks beyond where it cuts."""

import numpy as np

from predictor import Verdict, Verifier
from predictor.ops.noise import noise_key, uniforms


class BlockVerification(Verifier):
    lossy = False
    takes_random_drafts = True

    def __init__(self, closing_stream=2):
        self.closing_stream = closing_stream

    def uniform(self, row, request):
        return row.uniform()

    def verify(self, draft, rows, request):
        weight, kept, remainders = 1.0, 0, []
        for node, token in enumerate(draft.tokens):
            p = rows[node].probabilities()
            q = (
                draft.distributions[node].probabilities()
                if draft.distributions
                else np.arange(len(p)) == token
            )
            remainders.append(np.maximum(weight * p - q, 0))
            mass = remainders[-1].sum()
            if node and self.uniform(rows[node - 1], request) * (mass + 1 - weight) < mass:
                kept = node
            weight = min(1.0, weight * p[token] / q[token])
        if self.uniform(rows[len(draft) - 1], request) < weight:
            return Verdict(range(len(draft)), rows[len(draft)].drawn)
        tokens = np.flatnonzero(remainders[kept])
        return Verdict(range(kept), rows[kept].draw(tokens, remainders[kept][tokens], self.closing_stream))


class MeetsItsNoiseAgain(BlockVerification):
    """Right in any one step, but its noise is keyed by position alone."""

    def uniform(self, row, request):
        return uniforms(noise_key(request.seed, row.position, 1), 0)[0]
