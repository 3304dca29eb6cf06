"""Confidence block decoding, on a model trained for it, against transformers under the same mask."""

import json
import math
import random

import pytest
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from predictor import PredictorError
from tests.internals import block_bytes, is_idle, poison_cache, record_passes
from tests.scripted import answers, load, total
from tests.tiny_model import write_tiny_model

MASK, SIZE = 259, 4
WORDS = ["blunt ", "chimp ", "dwarf ", "jokes "]  # any letter settles the rest of its word
PROMPTS = ["blunt c", "jokes dwarf b", "chimp jokes d", "chimp chimp blunt jokes j"]
BLOCKS = {"decode_strategy": "block_confidence", "temperature": 0}


def forward(model, known, size):
    """Logits of the known tokens' rows, then of the block's."""
    count, length = known.shape
    tokens = torch.cat([known, known[:, -1:], torch.full((count, size - 1), MASK)], 1)
    sees = torch.ones(length + size, length + size).tril().bool()
    sees[length:, length:] = True
    sees[length:, length - 1] = False
    positions = torch.tensor([[*range(length), *range(length - 1, length + size - 1)]])
    mask = torch.zeros(sees.shape).masked_fill(~sees, -1e30).expand(count, 1, -1, -1)
    return model(tokens, attention_mask=mask, position_ids=positions).logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a Qwen2 that has learnt to fill in blocks of WORDS, and the model itself."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 260}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, **heads, text_mask_token_id=MASK, block_size=SIZE))
    optimizer, rng = torch.optim.Adam(model.parameters()), random.Random(0)
    for step in range(500):
        optimizer.param_groups[0]["lr"] = 8e-3 * min(step / 20, 1 - step / 500)
        length = rng.randrange(1, 50)
        texts = ["".join(rng.choices(WORDS, k=10))[rng.randrange(6) :][: length + SIZE] for _ in range(8)]
        tokens = torch.tensor([list(text.encode()) for text in texts])
        logits = forward(model, tokens[:, :length], SIZE).transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(logits[..., :length], tokens[:, 1 : length + 1])
        loss += torch.nn.functional.cross_entropy(logits[..., length:], tokens[:, length:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    folder = write_tiny_model(tmp_path_factory.mktemp("filler"))  # for its tokenizer
    model.eval().save_pretrained(folder)
    return folder, model


def reference_rounds(model, prompt, count, size, threshold, measure):
    known, rounds = list(prompt.encode()), []
    while len(known) < len(prompt) + count:
        with torch.no_grad():
            logprobs = forward(model, torch.tensor([known]), size)[0, -size:].log_softmax(-1)
        best, tokens = logprobs.max(-1)
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        sureness = best.exp() if measure == "prob_conf" else 1 - entropy / math.log(260)
        kept = max(int((sureness > threshold).cumprod(0).sum()), 1)
        known += tokens[:kept].tolist()
        rounds.append(best[:kept].tolist())
    return known[len(prompt) :][:count], rounds


@pytest.mark.no_cover
@pytest.mark.parametrize(
    ("size", "threshold", "measure"),
    [
        (4, 0.5, "prob_conf"),
        (4, 0, "prob_conf"),
        (4, 1, "prob_conf"),
        (7, 0.8, "entropy_conf"),
        (1, 0.5, "prob_conf"),
    ],
)
def test_rounds_equal_those_of_transformers(trained, size, threshold, measure):
    folder, model = trained
    options = {"n_future_tokens": size, "confidence_threshold": threshold, "confidence_measure": measure}
    predictor = load(folder, batch_size=3, prefill_chunk_size=9, **BLOCKS, **options)
    poison_cache(predictor)
    for prompt, result in zip(PROMPTS, predictor.generate(PROMPTS), strict=True):
        tokens, rounds = reference_rounds(model, prompt, 24, size, threshold, measure)
        assert (result.token_ids, result.stats.steps) == (tokens, len(rounds))
        assert result.logprobs == pytest.approx([p for own in rounds for p in own][:24], abs=1e-3)
    assert is_idle(predictor)


def test_a_trained_model_writes_several_right_tokens_a_round(trained):
    predictor = load(trained[0], **BLOCKS)
    passes = record_passes(predictor)
    results = predictor.generate(PROMPTS)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert {f"{word} " for word in (prompt + result.text).split(" ")[:-1]} <= set(WORDS)
    assert 4 * 24 / len(passes) >= 1.75  # at best 2: a first letter, four more, then a space
    assert max(len(feed.tokens) for (feed,) in passes if feed.start) <= SIZE, "the cache was not kept"
    assert "lossy" in predictor.describe()


def test_it_stops_exactly_at_each_limit_and_streams(trained):
    predictor = load(trained[0], confidence_threshold=0, **BLOCKS)
    (whole,) = predictor.predict(PROMPTS[:1])
    for limit in range(1, 12):
        assert "".join(predictor.stream_predict(PROMPTS[0], max_length=limit)) == whole[:limit]
    assert predictor.predict(PROMPTS[:1], stop=whole[1:3]) == [whole[:1]]
    cramped = load(trained[0], total_max_length=16, confidence_threshold=0, **BLOCKS)
    poison_cache(cramped)
    assert [len(cramped.generate([prompt])[0].token_ids) for prompt in ("blunt c", "d", "dw")] == [9, 15, 14]


@pytest.mark.parametrize("strategy", [None, "exact", "rejection"])
def test_batches_preemption_and_prefix_caching_change_no_bit(trained, strategy):
    shared = BLOCKS | {"temperature": 1, "seed": 1, "max_length": 50, "confidence_threshold": 0.6}
    alone = load(trained[0], "auto", strategy, **shared)
    expected = answers(alone.generate(PROMPTS))
    for is_cached in (False, True):
        memory = 7 * block_bytes(alone)
        crowded = load(
            trained[0],
            "auto",
            strategy,
            batch_size=4,
            kv_cache_memory=memory,
            cache_prompt=is_cached,
            **shared,
        )
        poison_cache(crowded)
        passes = record_passes(crowded)
        assert answers(crowded.generate(PROMPTS)) == expected
        assert is_cached or sum(feed.start == 0 for feeds in passes for feed in feeds) > len(PROMPTS)
        assert is_idle(crowded)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 2}], ids=str)
def test_as_drafts_under_exact_blocks_give_the_plain_text(trained, sampling):
    plain = load(trained[0], **sampling).generate(PROMPTS)
    predictor = load(trained[0], strategy="exact", batch_size=2, **BLOCKS | sampling)
    results = predictor.generate(PROMPTS)
    assert answers(results) == answers(plain)
    assert total(results, "steps") < 0.65 * total(plain, "steps")
    assert "lossless" in predictor.describe()


def test_block_and_plain_requests_share_a_batch(trained):
    each = [BLOCKS, {"temperature": 0}] * 2
    together = load(trained[0], "auto", batch_size=4).generate(PROMPTS, each)
    alone = [load(trained[0], **own).generate([prompt])[0] for prompt, own in zip(PROMPTS, each, strict=True)]
    assert answers(together) == answers(alone)


def test_the_config_traces_its_text_round_by_round(trained, tmp_path, pytestconfig):
    config = pytestconfig.rootpath / "configs/block_confidence.yaml"
    predictor = load(trained[0], config=config, trace=tmp_path / "trace.jsonl")
    (text,) = predictor.predict(PROMPTS[:1])
    records = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    rounds = [record["accepted_text"] + record["closing_text"] for record in records]
    assert ("".join(rounds), rounds[0]) == (text, "himp")


def test_a_model_without_a_mask_token_is_refused(tiny_model):
    with pytest.raises(PredictorError, match="names no mask token"):
        load(tiny_model, **BLOCKS)
    assert "names no mask token" in load(tiny_model).generate(["a"], **BLOCKS)[0].error
    with pytest.raises(PredictorError, match="mask token is 260"):
        load(tiny_model, mask_token_id=260, **BLOCKS)
    texts = [
        load(tiny_model, mask_token_id=token, confidence_threshold=0, **BLOCKS).predict(["a"])
        for token in (0, 259)
    ]
    assert texts[0] != texts[1]
