"""The main job through the real Predictor: n-gram drafts from a reference, under each verifier."""

from functools import cache, partial

from benchmarks.cuda.models import RECURRENT, TINY, random_model, random_tokens, text_of

GREEDY = {"decode_strategy": "greedy_search"}
SAMPLED = {"seed": 3, "temperature": 0.25, "top_p": 0.9, "repetition_penalty": 1.1}
NGRAMS = {"speculate_method": "inference_with_reference"}


def per_step(results):
    return round(sum(len(own.token_ids) for own in results) / sum(own.stats.steps for own in results), 2)


def answers(results):
    return [(own.token_ids, own.logprobs) for own in results]


def checks(rig):
    yield from checks_of(rig, TINY)
    for family, model_type in (("LFM2", "lfm2"), ("Qwen3.5", "qwen3_5_text")):
        own = list(checks_of(rig, TINY | RECURRENT[model_type] | {"model_type": model_type}))
        for name, work in own[-1:] if rig.is_emulated else own:
            yield f"{family}: {name}", work


def checks_of(rig, config):
    count, length = (2, 14) if rig.is_emulated else (8, 128)
    prompts = [text_of(random_tokens(seed, 5 + 20 * seed)) for seed in range(count)]
    model = cache(lambda: random_model(rig, config, "bfloat16"))

    def load(**options):
        return model()(max_length=length, total_max_length=512, **options)

    @cache
    def plain(is_greedy):
        return load(speculate_method="none").generate(prompts, **(GREEDY if is_greedy else SAMPLED))

    def drafted(is_greedy, **options):
        """Each reference is the plain answer with a wrong word in its middle, so some drafts are rejected."""
        each = []
        for result in plain(is_greedy):
            tokens = list(result.token_ids)
            tokens[length // 2] = (tokens[length // 2] + 1) % TINY["vocab_size"]
            each.append({"reference": text_of(tokens)})
        results = load(**options).generate(prompts, each, **(GREEDY if is_greedy else SAMPLED))
        accepted, offered = (
            sum(getattr(own.stats, name) for own in results) for name in ("accepted", "drafted")
        )
        assert 0 < accepted < offered, f"{accepted} of {offered} draft tokens were accepted"
        return results

    def lossless(is_greedy, **options):
        results = drafted(is_greedy, **options)
        assert answers(results) == answers(plain(is_greedy)), "the answers are not those of plain decoding"
        return {"tokens_per_step": per_step(results)}

    def window():
        """It is lossy, even when greedy, so its text is held to itself."""
        options, figures = (
            NGRAMS | {"speculate_verify_strategy": "topp_window", "speculate_max_ngram_size": 3},
            {},
        )
        for name, is_greedy in (("tokens_per_step", True), ("when_sampling", False)):
            alone = drafted(is_greedy, **options)
            together = drafted(is_greedy, **options, batch_size=count, prefill_chunk_size=7)
            assert answers(alone) == answers(together), "a batch and other chunks changed the answers"
            figures[name] = per_step(alone)
        return figures

    yield "n-grams verified by top1", partial(lossless, True, **NGRAMS, speculate_verify_strategy="top1")
    yield "n-grams verified by topp_window", window
    yield "n-grams verified by exact", partial(lossless, False, **NGRAMS, speculate_verify_strategy="exact")
    # The default policy sizes drafts by the clock, and under emulation might verify none.
    fixed = {"speculate_draft_policy": "fixed"} if rig.is_emulated else {}
    yield "auto in a batch", partial(lossless, False, **fixed, batch_size=count, prefill_chunk_size=7)
