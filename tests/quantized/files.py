"""Tiny quantized models, each with a twin that holds the same values as floats."""

import hashlib
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.tiny_model import write_tiny_model

RECORDED = Path(__file__).with_name("recorded.safetensors")  # by record.py
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8", "weight_block_size": [48, 48], "activation_scheme": "static"}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}}


def digest(values):
    """Of float32 values, in which -0 is 0."""
    assert values.dtype == np.float32
    return hashlib.sha256((values + np.float32(0)).tobytes()).hexdigest()[:16]


def pack(codes, bits):
    """Along the last axis, into int32."""
    stream = (codes[..., None].astype(np.uint8) >> np.arange(bits, dtype=np.uint8)) & 1
    packed = np.packbits(stream.reshape(len(codes), -1), axis=1, bitorder="little")
    return np.ascontiguousarray(packed).view(np.int32)


def quantize(weight, layout, bits=4, size=32, order=None, scale_type=np.float16, is_symmetric=False):
    """A module's tensors, and their values. `order` seeds the scattering of its groups."""
    random, (outputs, inputs) = np.random.default_rng(weight.size), weight.shape
    if layout == "fp8":
        scales = (weight.std() / 64 * random.uniform(1, 2, -(-np.array(weight.shape) // 48))).astype("f4")
        spread = scales.repeat(48, 0).repeat(48, 1)[:outputs, :inputs]
        codes = (weight / spread).astype(ml_dtypes.float8_e4m3fn)
        tensors = {"weight": codes, "weight_scale_inv": scales, "input_scale": np.ones((), np.float32)}
        return tensors, codes.astype(np.float32) * spread
    groups, middle = np.arange(inputs, dtype=np.int32) // size, 2 ** (bits - 1)
    shape = (outputs, groups[-1] + 1)
    if order is not None:
        groups = np.random.default_rng(order).permutation(groups)
    scales = (weight.std() * random.uniform(2, 3, shape) / middle).astype(scale_type)
    zeros = np.full(shape, middle) if is_symmetric else middle + random.integers(-1, 2, shape)
    spread = scales.astype(np.float32)[:, groups]
    codes = np.clip(np.round(weight / spread) + zeros[:, groups], 0, 2 * middle - 1)
    if layout == "awq":
        mixed = np.arange(outputs).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
        tensors = {"qweight": pack(codes[mixed].T, 4), "qzeros": pack(zeros[mixed].T, 4), "scales": scales.T}
    elif layout == "gptq":
        tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - 1, bits), "scales": scales.T}
        tensors |= {"g_idx": groups, "bias": np.zeros(outputs, np.float16)}
    else:
        tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales}
        tensors |= {"weight_shape": np.array(weight.shape)}
        tensors |= {} if is_symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
        tensors |= {} if order is None else {"weight_g_idx": groups}
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return tensors, np.ascontiguousarray((codes - zeros[:, groups]) * spread, np.float32)


def write_pair(folder, config, schemes, change=lambda weights: weights, **settings):
    """The quantized model and its twin. A module takes the scheme of the first pattern that it ends in."""
    ours, twin = (write_tiny_model(folder / name, **SIZES | settings) for name in ("quantized", "twin"))
    weights, stored = change(load_file(twin / "model.safetensors")), {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        scheme = next((own for end, own in schemes.items() if re.search(f"({end})$", module)), None)
        if scheme is None:
            stored[name] = weight
            continue
        tensors, weights[name] = quantize(weight, **scheme)
        stored = {f"{module}.{own}": tensor for own, tensor in tensors.items()} | stored
    save_file(weights, twin / "model.safetensors")
    save_file(stored, ours / "model.safetensors")
    change_config(ours, quantization_config=config)
    return ours, twin


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, changes):
    """None removes one."""
    path = folder / "model.safetensors"
    save_file({name: own for name, own in (load_file(path) | changes).items() if own is not None}, path)
