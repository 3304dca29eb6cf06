"""Which stored tensors make up one weight."""

from collections.abc import Collection

# Beside a module's `weight` whose groups are scattered: the same with each group's inputs side by side, and
# for each of its columns, the input that it takes.
SORTED_WEIGHT, INPUT_ORDER = "sorted_weight", "input_order"
SORTED_NAMES = rf".*\.({SORTED_WEIGHT}|{INPUT_ORDER})"

_AFTER_MODULE = {"codes": ".qweight", "scales": ".scales", "zeros": ".qzeros", "groups": ".g_idx"}
_AFTER_WEIGHT = {"scales": "_scale", "zeros": "_zero_point", "groups": "_g_idx", "shape": "_shape"}


def quantized_weights(names: Collection[str]) -> dict[str, dict[str, str]]:
    """By each one's unquantized name, its stored tensors by their roles."""
    found = {}
    for name in names:
        if name.endswith(".qweight"):
            stem, endings = name.removesuffix(".qweight"), _AFTER_MODULE
            weight = f"{stem}.weight"
        elif name.endswith(".weight_packed"):
            weight = stem = name.removesuffix("_packed")
            endings = _AFTER_WEIGHT | {"codes": "_packed"}
        elif scales := next((end for end in ("_scale", "_scale_inv") if name + end in names), None):
            weight = stem = name
            endings = _AFTER_WEIGHT | {"codes": "", "scales": scales}
        else:
            continue
        found[weight] = {role: stem + end for role, end in endings.items() if stem + end in names}
    return found


def unquantized_names(names: Collection[str]) -> list[str]:
    """Those that the same model would have without quantization."""
    weights = quantized_weights(names)
    parts = {name for roles in weights.values() for name in roles.values()}
    return [*weights, *(name for name in names if name not in parts)]
