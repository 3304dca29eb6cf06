"""Writes a model or an adapter, with scales at which every layer and the whole context count."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.shaped_files.blocks import random_rows, stored_shape
from benchmarks.shaped_files.shapes import Shape, kinds, settings, tensors
from benchmarks.shaped_files.vocabulary import add_vocabulary

_LOGIT_SPREAD = 3.0
_BRANCH_ENDS = ("attn_output.weight", "ssm_out.weight", "ffn_down.weight")
_ADAPTER_SHARE = 0.1  # the spread of an update, against that of its matrix


def write_model(path: Path, shape: Shape, seed: int = 0) -> Path:
    """One tensor is in memory at a time."""
    writer, rng = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(seed)
    writer.add_name("Random weights")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{shape.mix}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings(shape).items():
        own = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, own)
    add_vocabulary(writer, shape.vocabulary, "qwen35" if shape.value_heads else "qwen2")
    stored = [
        (name, sizes, kind) for (name, sizes), kind in zip(tensors(shape), kinds(shape).values(), strict=True)
    ]
    for name, sizes, kind in stored:
        if kind == "F32":
            writer.add_tensor_info(name, sizes, np.dtype(np.float32), 4 * math.prod(sizes))
        else:
            rows = stored_shape(kind, *sizes)
            writer.add_tensor_info(
                name, rows, np.dtype(np.uint8), math.prod(rows), gguf.GGMLQuantizationType[kind]
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, sizes, kind in stored:
        if kind == "F32":
            writer.write_tensor_data(_floats(name, sizes, rng).astype(np.float32))
        else:
            writer.write_tensor_data(random_rows(kind, sizes[0], sizes[1], _spread(name, sizes, shape), rng))
    writer.close()
    return path


def write_adapter(path: Path, shape: Shape, rank: int, seed: int = 1) -> Path:
    """LoRA in float16 for every matrix of every layer."""
    writer, rng = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    shape = shape._replace(mtp_layers=0)
    stored = kinds(shape)
    for name, sizes in tensors(shape):
        if name.startswith("blk.") and stored[name] != "F32":
            (outputs, inputs), spread = sizes, _ADAPTER_SHARE * _spread(name, sizes, shape)
            down = rng.normal(0, inputs**-0.5, (rank, inputs))
            up = rng.normal(0, spread * (inputs / rank) ** 0.5, (outputs, rank))
            writer.add_tensor(f"{name}.lora_a", down.astype(np.float16))
            writer.add_tensor(f"{name}.lora_b", up.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _spread(name: str, sizes: tuple[int, ...], shape: Shape) -> float:
    """A product keeps the spread of its input. All branches together add a few times the embedding's."""
    if name in ("token_embd.weight", "output.weight"):
        return 1.0
    return math.sqrt((4 / shape.layers if name.endswith(_BRANCH_ENDS) else 1) / sizes[1])


def _floats(name: str, sizes: tuple[int, ...], rng: np.random.Generator) -> NDArray[Any]:
    if name == "output_norm.weight":  # its signs keep a tied model from repeating its input
        return np.asarray(rng.choice([-1, 1], sizes) * _LOGIT_SPREAD / math.sqrt(sizes[0]))
    if name.endswith("ssm_a"):  # heads remember from a few tokens to a few hundred
        return -np.exp(rng.uniform(-4, 0, sizes))
    if name.endswith("ssm_dt.bias"):
        return rng.normal(-1, 0.5, sizes)
    return rng.normal(0, 0.5, sizes) if "conv" in name else rng.uniform(0.8, 1.2, sizes)
