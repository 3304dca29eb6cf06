"""Has each format's own package write and read small weights, and records both for the tests.

It then has them quantize a tiny model, and compares our log-probabilities with those of transformers on the
packages' dequantized weights. CI runs neither, since the packages are large. Beside the test extra:

    pip install --no-deps --no-build-isolation --target SITE autoawq auto-gptq gptqmodel compressed-tensors \
        loguru logbar threadpoolctl device-smi
    PYTHONPATH=SITE python -m tests.quantized.record
"""

import importlib
import importlib.metadata
import importlib.util
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.models.saved import distance
from tests.quantized.files import RECORDED, SIZES, digest
from tests.reference import load_reference
from tests.scripted import load
from tests.tiny_model import write_tiny_model

PACKAGES = ("autoawq", "auto-gptq", "gptqmodel", "compressed-tensors", "transformers")


def import_alone(name, *parents):
    """Without running these packages' __init__.py, which import every model and GPU kernel."""
    for parent in parents:
        if parent not in sys.modules:
            sys.modules[parent] = importlib.util.module_from_spec(importlib.util.find_spec(parent))
    return importlib.import_module(name)


def on_a_grid(weight, bits, size, is_symmetric=False, is_scattered=False, least_zero=0):
    """A Linear of the weight's nearest levels, its scales and zeros as [outputs, groups], and g_idx."""
    (outputs, inputs), top = weight.shape, 2**bits - 1
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if size == -1 else size)
    if is_scattered:  # modules of one width share an order, as those that read one input do
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    shape = (outputs, int(groups.max()) + 1)
    scales = (weight.std() * (4 + torch.rand(shape)) / top).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if is_symmetric else torch.randint(least_zero, top + 1, shape)
    own_scales, own_zeros = scales[:, groups.long()], zeros[:, groups.long()]
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (((weight / own_scales).round() + own_zeros).clamp(0, top) - own_zeros) * own_scales
    return linear, scales, zeros.float(), groups


# Each of these gives a config, a module's tensors and their values, computed in float32 to be exact.


def autoawq(weight, size):
    gemm = import_alone("awq.modules.linear.gemm", "awq", "awq.modules.linear")
    linear, scales, zeros, _ = on_a_grid(weight, 4, size)
    own = gemm.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
    values = gemm.dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, size).T
    assert torch.equal(values, linear.weight)
    config = import_alone("awq.models._config", "awq.models").AwqConfig(q_group_size=size)
    return config.to_transformers_dict(), own.state_dict(), values


def auto_gptq(weight, bits, size, sym=False, desc_act=False):
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq", "auto_gptq.nn_modules")
    # It writes a zero of 0 over its neighbours.
    linear, scales, zeros, groups = on_a_grid(weight, bits, size, sym, desc_act, least_zero=1)
    own = module.QuantLinear(bits, size, *weight.shape[::-1], True, weight_dtype=torch.float32)
    own.pack(linear, scales, zeros, groups)
    values = own(torch.eye(weight.shape[1])).T
    assert torch.equal(values, linear.weight)
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return config, own.state_dict() | {"scales": own.scales.half(), "bias": own.bias.half()}, values


def gptqmodel(weight, bits, size, format, desc_act=False):
    # Its pcre has to be compiled, and packing matches no patterns.
    sys.modules.setdefault("pcre", SimpleNamespace(**vars(re), Flag=re.RegexFlag))
    import_alone("gptqmodel", "gptqmodel").DEBUG_ON = False
    kernels = import_alone("gptqmodel.nn_modules.qlinear.torch", "gptqmodel.models")
    formats = importlib.import_module("gptqmodel.utils.model")
    settings = {"bits": bits, "group_size": size, "sym": False, "desc_act": desc_act}
    config = importlib.import_module("gptqmodel.quantization").QuantizeConfig(
        **settings, format=format, offload_to_disk=False
    )
    linear, scales, zeros, groups = on_a_grid(weight, bits, size, is_scattered=desc_act)
    own = kernels.TorchLinear(**settings, in_features=weight.shape[1], out_features=weight.shape[0])
    own.pack_original(linear, scales, zeros, groups)
    if format == "gptq":
        formats.convert_gptq_v2_to_v1_format_module(own, config)
    tensors = {name: getattr(own, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
    if format == "gptq":
        formats.convert_gptq_v1_to_v2_format_module(own, bits, torch.int32)
    own.scales = own.scales.float()
    values = kernels.PackableQuantLinear.dequantize_weight(own).T
    assert torch.equal(values, linear.weight)
    return {key: value for key, value in config.to_dict().items() if key != "meta"}, tensors, values


def compressed(weight, format, scale_type=torch.bfloat16, **settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    args = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=format)
    *stack, outputs, inputs = weight.shape
    height, width = args.block_structure or (1, args.group_size or inputs)
    grid = (1,) if args.strategy == "tensor" else (*stack, -(-outputs // height), -(-inputs // width))
    top = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
    state = {"weight": weight, "weight_scale": (weight.std() * (2 + torch.rand(grid)) / top).to(scale_type)}
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-top // 2, top // 2, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    values = compressor.decompress(tensors | {"weight_scale": state["weight_scale"].float()}, scheme)[
        "weight"
    ]
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, ignore=["lm_head"])
    return config.model_dump(mode="json"), tensors, values


def fp8(weight, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    codes, scales = Fp8Quantize(quantizer)._quantize_one("module.weight", weight).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return quantizer.quantization_config.to_dict(), {"weight": codes, "weight_scale_inv": scales}, values


packed = partial(compressed, format="pack-quantized")
CASES = {
    "awq 128": ((32, 128), partial(autoawq, size=128)),
    "awq 64": ((32, 128), partial(autoawq, size=64)),
    "gptq 4, scattered": ((32, 96), partial(auto_gptq, bits=4, size=64, desc_act=True)),
    "gptq 3": ((32, 64), partial(auto_gptq, bits=3, size=32)),
    "gptq 2, one group": ((32, 128), partial(auto_gptq, bits=2, size=-1)),
    "gptq 8": ((32, 32), partial(auto_gptq, bits=8, size=32, sym=True)),
    "gptqmodel 4": ((32, 64), partial(gptqmodel, bits=4, size=32, format="gptq")),
    "gptqmodel 3": ((32, 32), partial(gptqmodel, bits=3, size=32, format="gptq")),
    "gptqmodel 2, v2": ((32, 64), partial(gptqmodel, bits=2, size=32, format="gptq_v2", desc_act=True)),
    "packed 4": ((3, 512), partial(packed, num_bits=4, group_size=256)),
    "packed 4, zeros": ((11, 64), partial(packed, num_bits=4, group_size=32, symmetric=False)),
    "packed 3, groups of 16": ((5, 48), partial(packed, num_bits=3, group_size=16, symmetric=False)),
    "packed 8": ((4, 64), partial(packed, num_bits=8, strategy="channel", scale_type=torch.float16)),
    "int8": ((4, 64), partial(compressed, format="int-quantized", strategy="tensor")),
    "int8, zeros": (
        (4, 64),
        partial(compressed, format="int-quantized", strategy="channel", symmetric=False),
    ),
    "float8": ((4, 64), partial(compressed, format="float-quantized", type="float", strategy="channel")),
    "float8, partial blocks": (
        (6, 40),
        partial(
            compressed, format="float-quantized", type="float", strategy="block", block_structure=[4, 32]
        ),
    ),
    "fp8": ((8, 64), partial(fp8, weight_block_size=(4, 32))),
    "fp8, stacked": ((2, 8, 32), partial(fp8, weight_block_size=(4, 16), scale_fmt="ue8m0")),
    "fp8, one scale": ((4, 32), partial(fp8, weight_block_size=None)),
}


def record():
    cases, stored = {}, {}
    for case, (shape, quantize) in CASES.items():
        torch.manual_seed(0)
        config, tensors, values = quantize(torch.randn(shape) / 8)
        cases[case] = {"config": config, "shape": shape, "values": digest(values.detach().numpy())}
        stored |= {f"{case}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    save_file(stored, RECORDED, {"cases": json.dumps(cases), "versions": json.dumps(versions)})


def compare_with_transformers(case, folder):
    floats, ours = (write_tiny_model(folder / name, **SIZES) for name in ("floats", "ours"))
    weights, stored = load_file(floats / "model.safetensors"), {}
    for name, weight in weights.items():
        if not name.endswith("proj.weight"):
            stored[name] = weight
            continue
        config, tensors, weights[name] = CASES[case][1](weight)
        stored |= {name.removesuffix("weight") + own: tensor for own, tensor in tensors.items()}
    for own, tensors in ((floats, weights), (ours, stored)):
        tensors = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, own / "model.safetensors", {"format": "pt"})
    path, reference = ours / "config.json", load_reference(floats)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    exact = distance(load(ours, dtype="float32", max_length=8), reference)
    held = distance(load(ours, max_length=8), reference, reduce=np.mean)
    print(f"{case}: at most {exact:.1e} in float32, and {held:.3f} on average as stored")
    assert exact < 1e-4
    assert held < 0.1


if __name__ == "__main__":
    record()
    for case in ("awq 128", "gptq 4, scattered", "gptq 8", "gptqmodel 4", "packed 4, zeros", "int8", "fp8"):
        with tempfile.TemporaryDirectory() as folder:
            compare_with_transformers(case, Path(folder))
