"""Each rule as it is published, on a toy model, with every outcome of its dice written out.

A rule maps a chain or tree after `last` to the chance of each (accepted text, bonus token). Nothing here is
shared with the verifiers.
"""

import math
from collections import Counter
from itertools import product

MODEL = {
    "a": {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05},
    "b": {"a": 0.04, "b": 0.06, "c": 0.87, "d": 0.03},
    "c": {"a": 0.28, "b": 0.35, "c": 0.25, "d": 0.12},
    "d": {"a": 0.96, "b": 0.02, "c": 0.012, "d": 0.008},
}


def row_after(text):
    return MODEL[("a" + text)[-1]]


def ranked(row):
    return sorted(row, key=row.get, reverse=True)


def normalised(weights):
    return {token: weight / sum(weights.values()) for token, weight in weights.items() if weight > 0}


def closed(text, weights, chance=1.0):
    return Counter({(text, token): chance * p for token, p in normalised(weights).items()})


def siblings(draft, text):
    """A draft is the text of each of its nodes."""
    return [node[-1] for node in draft if node[:-1] == text]


def walked(draft, choose, text="", chance=1.0):
    """`choose(row, siblings)` gives the chance of going on with each, and the weights to close with."""
    onward, closing = choose(row_after(text), siblings(draft, text))
    outcomes = closed(text, closing, chance * (1 - sum(onward.values())))
    for token, p in onward.items():
        outcomes += walked(draft, choose, text + token, chance * p)
    return outcomes


def without(row, tokens):
    return {token: p for token, p in row.items() if token not in tokens}


def tilt(draft, strength):
    def choose(row, drafted):
        tilted = normalised({t: math.exp(math.log(p) + strength * (t in drafted)) for t, p in row.items()})
        return {token: tilted[token] for token in drafted}, without(tilted, drafted)

    return walked(draft, choose)


def exact(draft):
    return tilt(draft, 0)


rejection = block = exact  # on copied drafts


def top1(draft):
    return walked(draft, lambda row, drafted: ({t: 1 for t in drafted if t == ranked(row)[0]}, row))


def threshold(draft, threshold_single=1.0, threshold_acc=1.0, steps=2000):
    def choose(row, drafted):
        taken = Counter()
        for u in ((step + 0.5) / steps for step in range(steps)):
            for count, token in enumerate(drafted, 1):
                if u <= sum(map(row.get, drafted[:count])) / threshold_acc or row[token] >= threshold_single:
                    taken[token] += 1
                    break
        return {token: count / steps for token, count in taken.items()}, without(row, drafted)

    return walked(draft, choose)


def relaxed(draft, relaxed_topk, relaxed_delta):
    def choose(row, drafted):
        near = [t for t in ranked(row)[:relaxed_topk] if row[t] >= max(row.values()) - relaxed_delta]
        return {token: 1 for token in drafted if token in near}, {ranked(row)[0]: 1}

    return walked(draft, choose)


def typical(draft, posterior_threshold=0.09, posterior_alpha=0.3, fast=True):
    def over_the_bar(text):
        row = row_after(text)
        entropy = -sum(p * math.log(p) for p in row.values())
        return {
            t: p for t, p in row.items() if p > min(posterior_threshold, posterior_alpha * math.exp(-entropy))
        }

    def chance(text):
        return math.prod(over_the_bar(text[:at]).get(token, 0) for at, token in enumerate(text))

    best = max((text for text in ["", *draft] if chance(text)), key=lambda text: (len(text), chance(text)))
    return closed(best, {ranked(row_after(best))[0]: 1} if fast else over_the_bar(best))


def topp_window(draft, window=2, candidates=5):
    text, count = draft[-1], 0
    ranks = [ranked(row_after(text[:at])).index(token) for at, token in enumerate(text)]
    while count < len(text) and ranks[count] < candidates:
        count += 1
    row = row_after(text[:count])
    return closed(text[:count], {token: row[token] for token in ranked(row)[:candidates]})


def fly(draft, entropy_thre, win_len):
    text, outcomes = draft[-1], Counter()
    rows = [row_after(text[:at]) for at in range(len(text) + 1)]
    either = [1 - (1 - row[token]) ** 2 for row, token in zip(rows, text, strict=False)]
    for matches in product([False, True], repeat=len(text)):
        count = 0
        for at, match in enumerate(matches):
            entropy = -sum(rows[at][t] * math.log(rows[at][t]) for t in ranked(rows[at])[:3])
            is_borne_out = at < len(text) - win_len and all(matches[at + 1 : at + win_len])
            if not (match or (entropy >= entropy_thre and is_borne_out)):
                break
            count += 1
        chance = math.prod(p if match else 1 - p for p, match in zip(either, matches, strict=True))
        outcomes += closed(text[:count], without(rows[count], text[count : count + 1]), chance)
    return outcomes


def accepted_from_a_sampled_draft(drafter, length, is_block):
    """The mean count, over every draft that a second Markov model may draw."""
    mean = 0.0
    for tokens in product(MODEL, repeat=length):
        standing = 1.0
        for last, token in zip(("a", *tokens), tokens, strict=False):
            ratio = MODEL[last][token] / drafter[last][token]
            standing = min(1, standing * ratio) if is_block else standing * min(1, ratio)
            mean += standing * math.prod(drafter[x][y] for x, y in zip(("a", *tokens), tokens, strict=False))
    return mean
