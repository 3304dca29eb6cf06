"""Each family in the product's table against transformers in float32, on a tiny random model."""

import copy
import re
from functools import cache, partial

import numpy as np
import torch
import transformers

from benchmarks.cuda.check_products import packed, stored
from benchmarks.cuda.models import RECURRENT, STORAGES, TINY, random_tokens, text_of, write_tokenizer
from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits
from predictor.model_loader.families import all_families
from predictor.model_loader.storage import QUANTIZED_FORMATS

# Of a row of logits, over its length.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2, "int8": 6e-2, "int4": 6e-2}
# A family takes those of these that its config has.
VARIED = {"sliding_window": 40, "use_sliding_window": True, "max_window_layers": 1, "head_dim": 40}
VARIED |= {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 56, "query_pre_attn_scalar": 70}
VARIED |= {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "attention_multiplier": 0.2}


@cache
def saved(folder, model_type, is_exact):
    """Biases and norms are random too: initialisation leaves them at 0 and 1, which would hide mistakes.

    Rounding could change a row's choice of experts, so it chooses all unless the arithmetic `is_exact`.
    """
    torch.manual_seed(0)
    usual = transformers.AutoConfig.for_model(model_type)
    wanted = VARIED if is_exact else VARIED | {"num_experts_per_tok": 3}
    varied = {
        usual.attribute_map.get(key, key): value for key, value in wanted.items() if hasattr(usual, key)
    }
    sizes = {key: value for key, value in TINY.items() if hasattr(usual, key)}
    varied |= RECURRENT.get(model_type, {})
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(model_type, **sizes, **varied, **special)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    for name, weight in model.named_parameters():
        if "norm" in name or ".ln_" in name:
            weight.data.uniform_(0.6, 1.6)
        else:
            weight.data.normal_(std=1.1 / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 0.5)
    model.save_pretrained(folder)
    write_tokenizer(folder, TINY["vocab_size"])
    return model


def as_stored(ops, model, quant_type):
    """With its matrices rounded as ours are, so that only the arithmetic differs."""
    if not quant_type:
        return model
    model, (in_layers, in_tables) = copy.deepcopy(model), QUANTIZED_FORMATS[quant_type]
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not re.search(r"(gate|router|wpe|conv|conv1d)\.weight|bias", name):
            view = weight.data.T if ".c_" in name else weight.data  # GPT-2's are [inputs, outputs]
            rows = view.reshape(-1, view.shape[-1]).contiguous().numpy()
            matrix = packed(ops, rows, in_layers if re.search(r"\.\d+\.", name) else in_tables)
            view.copy_(torch.from_numpy(stored(ops, matrix)).reshape(view.shape))
    return model


def compare(rig, family, storage):
    is_exact = storage == "float32"
    folder = rig.folder / f"{family.model_type}-{is_exact}"
    reference, prompt = (
        saved(folder, family.model_type, is_exact),
        random_tokens(0, 44 if rig.is_emulated else 700),
    )
    reference = as_stored(rig.ops, reference, STORAGES[storage].get("quant_type"))
    predictor = rig.predictor(folder, **STORAGES[storage], speculate_method="none", total_max_length=1024)
    count = 3 if rig.is_emulated else 32
    (result,) = predictor.generate([text_of(prompt)], max_length=count, seed=0, temperature=1.5, top_p=1)
    tokens = prompt + result.token_ids
    with torch.no_grad():
        theirs = reference(torch.tensor([tokens])).logits[0, :-1]
    ours = np.concatenate(
        [rows.numpy()[:-1] for _, rows in forced_logits(engine_of(predictor).runner, tokens, 1)]
    )
    error = float(np.max(np.linalg.norm(ours - theirs.numpy(), axis=1) / theirs.norm(dim=1).numpy()))
    logprobs = theirs[-count:].log_softmax(1)[range(count), result.token_ids].numpy()
    gap = float(np.abs(logprobs - result.logprobs).max())
    assert error <= TOLERANCES[storage], f"a row of logits is {error:.2g} off"
    assert gap <= 4 * TOLERANCES[storage], f"a drawn token's logprob is {gap:.2g} off"
    return {"logits_error": float(f"{error:.2g}"), "logprob_gap": float(f"{gap:.2g}")}


def checks(rig):
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for family in all_families():
        for storage in ("float32", "int4") if rig.is_emulated else STORAGES:
            yield f"{family.name} in {storage}", partial(compare, rig, family, storage)
