"""Prints questions whose answers are known numbers, as a data file: python -m benchmarks.questions [COUNT]

Each states several numbers in like words, so a copied draft often offers the wrong one.
"""

import json
import random
import sys

NAMES = ("the red box", "the blue box", "the green box", "the shop", "the school", "the farm")
THINGS = ("apples", "books", "pens", "eggs", "chairs", "cups", "coins", "stamps")


def look_up(rng):
    (one, other), (thing, spare) = rng.sample(NAMES, 2), rng.sample(THINGS, 2)
    places = [(one, thing), (one, spare), (other, thing)]
    counts = dict(zip(places, rng.sample(range(11, 100), 3), strict=True))
    facts = [f"{name.capitalize()} has {counts[name, kind]} {kind}." for name, kind in rng.sample(places, 3)]
    name, kind = rng.choice(places)
    return f"{' '.join(facts)} How many {kind} does {name} have?", counts[name, kind]


def total(rng):
    (one, other), thing = rng.sample(NAMES, 2), rng.choice(THINGS)
    first, second = rng.randint(11, 59), rng.randint(2, 39)
    facts = f"{one.capitalize()} has {first} {thing}. {other.capitalize()} has {second} {thing}."
    return f"{facts} How many {thing} do they have together?", first + second


def remainder(rng):
    name, thing, had, lost = rng.choice(NAMES), rng.choice(THINGS), rng.randint(20, 60), rng.randint(2, 19)
    return (
        f"{name.capitalize()} has {had} {thing}, and loses {lost}. How many {thing} does it have now?",
        had - lost,
    )


def questions(count):
    rng, kinds = random.Random(0), (look_up, total, remainder)
    for index in range(count):
        kind = kinds[index % len(kinds)]
        text, answer = kind(rng)
        yield {"src": f"{text} Answer in one sentence.", "tgt": str(answer), "task": kind.__name__}


if __name__ == "__main__":
    for question in questions(int(sys.argv[1]) if sys.argv[1:] else 200):
        print(json.dumps(question))
