"""Passes and whole answers of Llama-3-8B's shape, and answers of Qwen3.5-9B's, on random weights.

A pass is timed without sampling, and includes the engine's work on the host. In int4 the output layer has
6 bits, as in every such model.
"""

import gc
from functools import partial

from benchmarks.cuda.generation import GREEDY, NGRAMS, per_step
from benchmarks.cuda.models import DELTA_NET, LLAMA_8B, QWEN3_5_9B, TINY, random_model, random_tokens, text_of
from predictor.evaluation.internals import engine_of
from predictor.state.batch import Feed
from predictor.state.draft import Draft

# Rows, and the tokens before them.
DRAFTS = [(1, 128), (16, 128), (64, 128), (1, 8192), (16, 8192), (16, 32768)]
PROMPTS = [(512, 0), (2048, 0), (512, 7680)]


def time_passes(rig, load):
    drafts, prompts = ([(1, 8), (16, 8)], [(20, 0)]) if rig.is_emulated else (DRAFTS, PROMPTS)
    longest, chunk = max(context for _, context in drafts), rig.ops.prefill_chunk_size
    runner = engine_of(
        load(speculate_method="none", total_max_length=longest + 64, kv_cache_memory=5 << 30)
    ).runner
    blocks, tokens = list(range(runner.cache.total_blocks)), random_tokens(0, longest + 64)
    for start in range(0, longest, chunk):
        runner.logits([Feed(tokens[start : start + chunk], start, blocks, scored=0)])
    feeds = {
        f"{rows} rows after {context}": Feed(tokens[:1], context, blocks, Draft(tokens[1:rows]), rows)
        for rows, context in drafts
    } | {
        f"prefill of {rows} after {context}": Feed(tokens[:rows], context, blocks)
        for rows, context in prompts
    }
    milliseconds = {name: rig.milliseconds(partial(runner.logits, [feed])) for name, feed in feeds.items()}
    return {"gigabytes": round(runner.model.bytes_per_pass / 1e9, 2), "milliseconds": milliseconds}


def time_answers(rig, load):
    """The reference is the plain answer itself, so the drafted figures are what perfect copies give."""
    prompts, figures = [text_of(random_tokens(1, 8 if rig.is_emulated else 128))], {}
    options = {"max_length": 4 if rig.is_emulated else 192, "total_max_length": 512}

    def measure(name, predictor, **settings):
        (result,) = results = predictor.generate(prompts, **settings)
        rate = round((len(result.token_ids) - 1) / result.stats.decode_s, 1)
        figures[name] = {"tokens_per_s": rate, "tokens_per_step": per_step(results)}
        return result.text

    plain, sampled = load(speculate_method="none", **options), {"seed": 0, "temperature": 0.7, "top_p": 0.9}
    measure("plain, top_p", plain, **sampled)
    reference = measure("plain, greedy", plain, **GREEDY)
    copying = NGRAMS | options | {"speculate_max_ngram_size": 3, "speculate_max_draft_token_num": 15}
    for verifier in ("top1", "topp_window"):
        measure(verifier, load(**copying, speculate_verify_strategy=verifier), **GREEDY, reference=reference)
    measure("auto", load(**options), **GREEDY, reference=reference)
    return figures


def time_recurrent(rig):
    """A recurrent state can't go back, so its passes can't be repeated as the others' are."""
    gc.collect()
    tiny = TINY | DELTA_NET | {"model_type": QWEN3_5_9B["model_type"]}
    load, length = (
        random_model(rig, tiny if rig.is_emulated else QWEN3_5_9B, "bfloat16"),
        20 if rig.is_emulated else 2048,
    )
    predictor = load(speculate_method="none", max_length=1, total_max_length=length + 64, cache_prompt=False)
    prefill = rig.milliseconds(partial(predictor.generate, [text_of(random_tokens(0, length))]))
    return time_answers(rig, load) | {f"milliseconds to the first token after {length}": prefill}


def checks(rig):
    for storage in ("bfloat16", "int8", "int4"):
        loaded = []

        def load(loaded=loaded, storage=storage, **options):
            if not loaded:
                gc.collect()  # the last format's weights
                loaded.append(random_model(rig, TINY if rig.is_emulated else LLAMA_8B, storage))
            return loaded[0](**options)

        yield f"passes in {storage}", partial(time_passes, rig, load)
        yield f"answers in {storage}", partial(time_answers, rig, load)
        loaded.clear()
    yield "answers of Qwen3.5 in bfloat16", partial(time_recurrent, rig)
