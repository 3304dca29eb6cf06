"""A row's logits keep their bits across row counts, batches, prefill chunks and trees."""

from functools import partial

import numpy as np

from benchmarks.cuda.models import STORAGES, TINY, random_model, random_tokens
from predictor.evaluation.internals import engine_of
from predictor.state.batch import Feed
from predictor.state.draft import Draft

# Wide enough for the products to be cut into parts, with Llama 3's heads.
WIDE = TINY | {
    "hidden_size": 2048,
    "intermediate_size": 2304,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
WINDOWED = {
    "model_type": "mistral",
    "sliding_window": 70,
    "layer_types": ["sliding_attention", "full_attention"],
}


def random_tree(seed, count):
    random = np.random.default_rng(seed)
    parents = [node - 1 if random.random() < 0.5 else int(random.integers(-1, node)) for node in range(count)]
    return Draft(random_tokens(seed, count), parents)


def compare(rig, config, storage, length, chunks, trees):
    """`trees` has the context and the node count of each."""
    load = random_model(rig, config, storage)
    # With a prefill chunk of the whole text, sliding layers keep every token, and go by these tables.
    sizes = {"batch_size": 3, "total_max_length": length + 128, "prefill_chunk_size": length}
    runner = engine_of(load(speculate_method="none", **sizes)).runner
    order = np.random.default_rng(0).permutation(runner.cache.total_blocks)
    first, second, third = (blocks.tolist() for blocks in np.split(order, 3))
    tokens, compared = random_tokens(1, length), 0

    def logits(*feeds):
        return runner.logits(feeds).numpy()

    def require_same(ours, expected, what):
        nonlocal compared
        assert np.isfinite(expected).all(), "the logits are not numbers"
        differing = (ours.view(np.uint32) != expected.view(np.uint32)).any(1)
        assert not differing.any(), f"{differing.sum()} of {len(ours)} rows differ {what}"
        compared += len(ours)

    whole, start = logits(Feed(tokens, 0, first, scored=length)), 0
    for index, count in enumerate([length - sum(chunks), *chunks]):
        mates = [Feed(tokens[: index + 1], 0, third, scored=0)] if count > 4 and index % 2 else []
        own = logits(*mates, Feed(tokens[start : start + count], start, second, scored=count))
        require_same(own, whole[start : start + count], f"in a chunk of {count} after {start}")
        start += count
    for context, count in sorted(trees, reverse=True):  # each spoils what follows its context
        tree, last = random_tree(context, count), tokens[context - 1 : context]
        rows = logits(Feed(tokens[:3], 0, third, scored=0), Feed(last, context - 1, second, tree, count + 1))
        for leaf in set(range(count)) - set(tree.parents):
            path = tree.paths[leaf]
            as_prompt = Feed(
                [*last, *(tree.tokens[node] for node in path)], context - 1, first, scored=len(path) + 1
            )
            require_same(
                rows[[0, *(node + 1 for node in path)]], logits(as_prompt), f"in a tree after {context}"
            )
    return {"rows_equal": compared}


def checks(rig):
    if rig.is_emulated:
        chunks, trees = (33, 17, 9, 2, 1), [(126, 7)]
        models = [("int4", TINY, 150), ("bfloat16", TINY | WINDOWED, 150), ("float32", TINY | WINDOWED, 150)]
    else:
        chunks = (2048, 300, 257, 129, 101, 64, 33, 17, 16, 9, 8, 2, 1)
        trees = [(1, 5), (60, 9), (250, 15), (509, 30), (765, 16), (1021, 63), (8188, 13), (8700, 100)]
        models = [(storage, config, 8800) for storage in STORAGES for config in (WIDE, TINY | WINDOWED)]
    for storage, config, length in models:
        name = f"{storage}, {'a window' if 'sliding_window' in config else 'no window'}"
        yield name, partial(compare, rig, config, storage, length, chunks, trees)
