"""The recorded heads under other projects' keys and tensor names, which follow those projects' source.

A layout makes its files from a case's and its target's, and must draft what that case was recorded to.
"""

import re

import gguf
import numpy as np

from tests.gguf_model import GGUF_NAMES, write_file, write_gguf
from tests.published_heads.folders import VOCABULARY, Files

MARKOV_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
NEXTN_NAMES = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
NEXTN_NAMES |= {"fc": "eh_proj", "norm": "shared_head_norm"}


def _flat(head, architecture, **keys):
    """As transformers 4 writes it."""
    layer = dict(head.config["transformer_layer_config"])
    rope = {"rope_theta": layer.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    return layer | rope | {"architectures": [architecture], "torch_dtype": "float32", **keys}


def _outputs_of(head):
    """The ids of the layers whose outputs the head reads, which are one under those that they enter."""
    ids = head.config.get("eagle_aux_hidden_state_layer_ids") or head.config["aux_hidden_state_layer_ids"]
    return [entered - 1 for entered in ids]


def _midlayer(head, **keys):
    config = _flat(head, "LlamaForCausalLMEagle3", draft_vocab_size=head.config["draft_vocab_size"], **keys)
    return Files(config, {name.replace("layers.0.", "midlayer."): own for name, own in head.tensors.items()})


def original_eagle3(head, target):
    """It has no class of its own, no `head_dim`, and takes the default layers."""
    config, tensors = _midlayer(head)
    del config["head_dim"]
    return Files(config | {"architectures": ["LlamaForCausalLM"]}, tensors)


def specforge_eagle3(head, target):
    ids = {"eagle_aux_hidden_state_layer_ids": _outputs_of(head), "use_aux_hidden_state": True}
    return _midlayer(head, eagle_config=ids, target_hidden_size=target.config["hidden_size"])


def deepspec_eagle3(head, target):
    keys = {"target_layer_ids": _outputs_of(head), "num_target_layers": target.config["num_hidden_layers"]}
    return Files(_flat(head, "Qwen3Eagle3Model", ttt_length=7, step_loss_decay=0.8, **keys), head.tensors)


def _block_keys(head):
    keys = {key: head.config[key] for key in ("mask_token_id", *MARKOV_KEYS) if key in head.config}
    return {"markov_rank": 0, "enable_confidence_head": False, "target_layer_ids": _outputs_of(head)} | keys


def _block_sizes(head, target):
    return {"block_size": head.config["block_size"], "num_target_layers": target.config["num_hidden_layers"]}


def deepspec_block(head, target):
    """DSpark and DFlash alike, with their own copies of the target's tied embedding."""
    config = _flat(
        head, "Qwen3DSparkModel", num_anchors=512, **_block_keys(head), **_block_sizes(head, target)
    )
    table = target.tensors["model.embed_tokens.weight"]
    return Files(config, head.tensors | {"embed_tokens.weight": table, "lm_head.weight": table.copy()})


def specforge_dspark(head, target):
    nested = _block_keys(head) | {"projector_type": "dspark"}
    return Files(
        _flat(head, "DSparkDraftModel", dflash_config=nested, **_block_sizes(head, target)), head.tensors
    )


class GgufEagle3:
    """As llama.cpp's converter writes it, but for the tokenizer."""

    def __init__(self, head, target):
        layer = head.config["transformer_layer_config"]
        count, width = target.config["num_hidden_layers"], layer["head_dim"]
        settings = {
            "block_count": 1,
            "context_length": layer["max_position_embeddings"],
            "embedding_length": layer["hidden_size"],
            "feed_forward_length": layer["intermediate_size"],
            "attention.head_count": layer["num_attention_heads"],
            "attention.head_count_kv": layer["num_key_value_heads"],
            "attention.layer_norm_rms_epsilon": layer["rms_norm_eps"],
            "rope.freq_base": layer["rope_parameters"]["rope_theta"],
            "vocab_size": VOCABULARY,
            "target_layers": head.config["eagle_aux_hidden_state_layer_ids"] or [2, count // 2, count - 3],
            "target_hidden_size": target.config["hidden_size"],
            "norm_before_residual": head.config["norm_before_residual"],
        }
        settings |= dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), width
        )
        self._metadata = {f"eagle3.{key}": value for key, value in settings.items()}
        self._tensors, names = {}, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
        offsets = head.tensors["d2t"]
        own = {"fc.weight": "fc.weight", "layers.0.hidden_norm.weight": "blk.0.attn_norm_2.weight"}
        for name, weight in head.tensors.items():
            if re.search(r"[qk]_proj", name):
                weight = (
                    weight.reshape(-1, 2, width // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
                )
            if name not in ("d2t", "t2d"):
                usual = name if name.startswith("lm_head") else f"model.{name}"
                self._tensors[own.get(name) or names.get_name(usual, try_suffixes=(".weight",))] = weight
        self._tensors["d2t"] = offsets + np.arange(len(offsets))

    def write(self, path):
        metadata = {"general.architecture": "eagle3", **self._metadata}
        return write_file(path.with_suffix(".gguf"), metadata, self._tensors)


# Each with the case that it is made from.
LAYOUTS = {
    "original_eagle3": (original_eagle3, "eagle3"),
    "specforge_eagle3": (specforge_eagle3, "eagle3_recurrent"),
    "deepspec_eagle3": (deepspec_eagle3, "eagle3_qwen3"),
    "gguf_eagle3": (GgufEagle3, "eagle3"),
    "deepspec_dflash": (deepspec_block, "dflash_from_anchor"),
    "deepspec_dspark": (deepspec_block, "dspark_whole"),
    "specforge_dspark": (specforge_dspark, "dspark_whole"),
}


def multimodal_qwen(target, folder):
    """As Qwen publishes it, with the language model nested, and the MTP layer beside that."""
    model_type = target.config["model_type"].removesuffix("_text")
    config = {"model_type": model_type, "text_config": target.config, "tie_word_embeddings": False}
    config["architectures"] = [target.config["architectures"][0].replace("CausalLM", "ConditionalGeneration")]
    tensors = {
        re.sub(r"^model\.", "model.language_model.", name): own for name, own in target.tensors.items()
    }
    return Files(config, tensors).write_with_tokenizer(folder)


def fused_experts(target, folder):
    """As Qwen3.6 stores those of the MTP layer."""
    prefix, tensors = "mtp.layers.0.mlp.experts", dict(target.tensors)
    gate, up, down = (
        np.stack(
            [tensors.pop(f"{prefix}.{n}.{part}_proj.weight") for n in range(target.config["num_experts"])]
        )
        for part in ("gate", "up", "down")
    )
    tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    return multimodal_qwen(Files(target.config, tensors), folder)


def gguf_qwen(target, folder):
    """The MTP layer is one more block."""
    last, tensors = target.config["num_hidden_layers"], {}
    for name, weight in target.tensors.items():
        own = NEXTN_NAMES.get(name.removeprefix("mtp.").removesuffix(".weight"))
        name = (
            f"blk.{last}.nextn.{own}.weight" if own else name.replace("mtp.layers.0", f"model.layers.{last}")
        )
        tensors[name] = weight
    Files(target.config | {"num_hidden_layers": last + 1}, tensors).write_with_tokenizer(folder)
    count = {f"{GGUF_NAMES[target.config['model_type']]}.nextn_predict_layers": 1}
    return write_gguf(folder / "model.gguf", folder, metadata=count)


# Of a checkpoint that holds its own head. Each writes the files, and gives their path.
MTP_LAYOUTS = {
    "multimodal": (multimodal_qwen, "mtp_qwen3_5"),
    "fused_experts": (fused_experts, "mtp_qwen3_5_moe"),
    "gguf": (gguf_qwen, "mtp_qwen3_5"),
    "gguf_experts": (gguf_qwen, "mtp_qwen3_5_moe"),
}
