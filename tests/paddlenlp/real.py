"""Tiny random models that PaddleNLP builds, saves and runs."""

import contextlib
from unittest import mock

import numpy as np

from predictor import PredictorArgument, create_predictor
from predictor.checkpoints.paddlenlp_package import import_paddlenlp
from predictor.evaluation.internals import engine_of
from predictor.ops.framework import paddle
from predictor.state.batch import Feed
from tests.text.older_tokenizers import write_merges

VOCABULARY = 384
PROMPT = "the other brother ran there in the rain, the other brother ran"
_USUAL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_LLAMA = _USUAL | {"intermediate_size": 96, "num_key_value_heads": 2}
_GPTJ = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "rotary_dim": 8}
SIZES = {
    "Llama": _LLAMA,
    "Mistral": _LLAMA,
    "Qwen2": _LLAMA,
    "GPT": _USUAL | {"intermediate_size": 192},
    "Mixtral": _LLAMA | {"num_local_experts": 4},
    "Qwen2Moe": _LLAMA
    | {"num_experts": 5, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 72},
    "Gemma": _LLAMA | {"head_dim": 16},
    "GPTJ": _GPTJ,
    "CodeGen": _GPTJ | {"n_ctx": 256},
    "OPT": _USUAL | {"intermediate_size": 96, "word_embed_proj_dim": 64},
    "Bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
}


def build(family, **settings):
    """Its weights are exact in bfloat16, and large enough for the context to matter."""
    transformers = import_paddlenlp("transformers")
    model_class = getattr(transformers, f"{family}ForCausalLM")
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    model = model_class(model_class.config_class(**SIZES[family] | tokens | settings))
    randomize(model.named_parameters())
    model.eval()
    return model


def randomize(parameters, seed=0):
    rng = np.random.default_rng(seed)
    for name, parameter in parameters:
        values = rng.normal(0, 0.17, list(parameter.shape)) + (parameter.ndim == 1 and "bias" not in name)
        parameter.set_value(paddle.to_tensor(values, "float32").astype("bfloat16").astype("float32"))


def save(model, folder, dtype="float32", **options):
    state = {name: tensor.astype(dtype) for name, tensor in model.state_dict().items()}
    model.save_pretrained(str(folder), state_dict=None if dtype == "float32" else state, **options)
    source = folder / "trained"
    source.mkdir()
    tokenizer = import_paddlenlp("transformers").GPTTokenizer(*map(str, write_merges(source)))
    tokenizer.save_pretrained(str(folder))
    return folder


@contextlib.contextmanager
def _older_paddle():
    """PaddleNLP's routing needs Paddle 3.0's ways: `where` gave columns, and `cumsum` kept the type."""
    where, cumsum = paddle.where, paddle.cumsum

    def older_where(condition, *values, **keywords):
        result = where(condition, *values, **keywords)
        return result if values or keywords else [index.unsqueeze(1) for index in result]

    def older_cumsum(x, axis=None, dtype=None):
        return cumsum(x, axis, dtype).astype(dtype or x.dtype)

    with mock.patch.multiple(paddle, where=older_where, cumsum=older_cumsum):
        yield


@_older_paddle()
def their_logits(model, tokens):
    ids = paddle.to_tensor([tokens])
    with paddle.no_grad():
        return model(input_ids=ids, attention_mask=paddle.ones_like(ids), return_dict=True).logits[0].numpy()


@_older_paddle()
def their_greedy(model, tokens, count):
    ids = paddle.to_tensor([tokens])
    options = {"decode_strategy": "greedy_search", "max_new_tokens": count, "use_cache": True}
    return model.generate(ids, attention_mask=paddle.ones_like(ids), **options)[0][0].tolist()


def ours(folder, **settings):
    usual = {"decode_strategy": "greedy_search", "max_length": 12, "num_threads": 1, "device": "cpu"}
    return create_predictor(PredictorArgument(model_name_or_path=str(folder), **usual | settings))


def our_logits(predictor, tokens, chunks=(5, 1)):
    """From passes of these sizes and then of the rest, so that the cache is used."""
    runner, blocks, rows, start = engine_of(predictor).runner, [], [], 0
    runner.cache.resize(blocks, len(tokens))
    for size in (*chunks, len(tokens) - sum(chunks)):
        rows.append(runner.logits([Feed(tokens[start : start + size], start, blocks, scored=size)]).numpy())
        start += size
    runner.cache.resize(blocks, 0)
    return np.concatenate(rows)


def random_tokens(count):
    return np.random.default_rng(1).integers(2, VOCABULARY - 1, count).tolist()
