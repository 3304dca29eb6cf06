"""The plain twin, rounding activations as the avx2 kernels do: custom_ops/cpu/kernels/dots_narrow.h."""

from predictor.ops.plain_program import Interpreter
from predictor.ops.plain_rounding import _groups, _reciprocal


class Avx2Interpreter(Interpreter):
    def rounded(self, x, layout):
        return round_activations_in_sets(x, layout) if 1 < layout.bits < 16 else super().rounded(x, layout)


def round_activations_in_sets(x, layout):
    bits = 8 if layout.has_table else layout.bits
    run = 4 if bits == 8 or layout.scale_run == 16 else 8
    sets = _groups(x).reshape([x.shape[0], -1, run, 2, 2])  # a set lies along axes 2 and 4
    most, most_total = sets.abs().max([2, 4], keepdim=True), 32767 // 2 ** (bits - 1) - run
    unit = most.max([1, 3], keepdim=True) * (max(2 * run / most_total, 1 / 127) / 16380)
    if bits == 8:
        most = most.maximum(sets.sum(4, keepdim=True).abs().max(2, keepdim=True))
    steps = (sets.abs().sum([2, 4], keepdim=True) / most_total).maximum(most / 127)
    scale = (steps * _reciprocal(unit) + 0.51).round() * unit
    return ((sets * _reciprocal(scale)).round() * scale).reshape([x.shape[0], -1])[:, : x.shape[1]]
