"""How fast the matrix product reads the weights of a 7B-shaped layer."""

import ctypes
import time

import numpy as np
from probe import BLOCK_BYTES, EPSILON, DeviceArray

LAYER = ((12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008))  # outputs, inputs
ROWS = (1, 2, 4, 8, 16, 32, 64)
LAYERS = 2  # taken in turn, so that weights of 4 bits or more leave the GPU's cache before their next use
LEAST_SHARE_OF_COPY, MOST_COST_OF_16 = 0.75, 1.15


def seconds(calls, wait, repeats):
    """For one go through `calls`: the median of five timings, after one to warm up."""
    timings = []
    for _ in range(6):
        wait()
        started = time.perf_counter()
        for call in calls * repeats:
            call()
        wait()
        timings.append((time.perf_counter() - started) / repeats)
    return float(np.median(timings[1:]))


def our_rates(probe, format, weights, repeats):
    matrices = [probe.pack(array, format) for array in weights * LAYERS]
    widest = max(max(array.shape) for array in weights)
    x = probe.upload(np.random.default_rng(0).standard_normal((max(ROWS), widest), np.float32))
    out = DeviceArray(probe, x.shape)
    size = sum(matrix.memory.bytes for matrix in matrices)
    for rows in ROWS:
        calls = [
            probe.bind(
                "linear", x, rows, m.inputs, None, EPSILON, m, None, False, out, m.outputs, None, None, None
            )
            for m in matrices
        ]
        yield size / seconds(calls, probe.bind("wait"), repeats) / 1e9


def torch_rates(weights, repeats):
    """None without a CUDA build of PyTorch."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    matrices = [torch.from_numpy(array).to("cuda", torch.bfloat16) for array in weights * LAYERS]
    rates = []
    for rows in ROWS:
        pairs = [(torch.randn(rows, m.shape[1], device="cuda", dtype=m.dtype), m) for m in matrices]
        calls = [lambda pair=pair: torch.nn.functional.linear(*pair) for pair in pairs]
        rates.append(
            sum(2 * m.numel() for m in matrices) / seconds(calls, torch.cuda.synchronize, repeats) / 1e9
        )
    return rates


def report_speed(probe, layer=LAYER, copy_bytes=1 << 29, repeats=20):
    def line(label, values):
        print(f"{label:<18}" + "".join(f"{value:8.0f}" for value in values), flush=True)

    probe.call("use_tight_scratch", False)
    source, target = (DeviceArray(probe, (copy_bytes,), np.uint8) for _ in range(2))
    copy = probe.bind("copy", target, source, ctypes.c_size_t(copy_bytes))
    copy_rate = 2 * copy_bytes / seconds([copy], probe.bind("wait"), repeats) / 1e9
    print(f"device copy: {copy_rate:.0f} GB/s, read plus written")
    weights = [np.random.default_rng(1).standard_normal(shape, np.float32) for shape in layer]
    line("GB/s at rows", ROWS)
    rates = {}
    for format in BLOCK_BYTES:
        rates[format] = dict(zip(ROWS, our_rates(probe, format, weights, repeats), strict=True))
        line(format, rates[format].values())
    if theirs := torch_rates(weights, repeats):
        line("PyTorch bfloat16", theirs)
    else:
        print("PyTorch: no CUDA build of it can be used")
    ours = rates["bfloat16"]
    share, cost = min(ours[rows] for rows in ROWS if rows <= 16) / copy_rate, ours[1] / ours[16]
    print(
        f"bfloat16, 1 to 16 rows: at least {share:.0%} of the copy (H100 target: {LEAST_SHARE_OF_COPY:.0%})"
    )
    print(f"bfloat16, 16 rows: {cost:.2f}x the cost of one (H100 target: at most {MOST_COST_OF_16}x)")
