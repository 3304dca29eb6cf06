"""What a `quantization_config` says about how weights are stored. Anything else is refused by name.

Its patterns of modules, such as `ignore` and `dynamic`, are never matched: a module's tensors show whether it
is quantized, and their shapes by which scheme.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from predictor.checkpoints import files
from predictor.errors import PredictorError

KEY = "quantization_config"
WHOLE = 2**31  # the side of a tile that spans its matrix

Layout = Literal["awq", "gptq", "gptq_v2", "packed", "int8", "fp8"]

_BITS = (2, 3, 4, 8)
_OFF: tuple[object, ...] = (False, {}, [])
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_MEND = "use the model's unquantized weights, or a copy in AWQ (GEMM), GPTQ, compressed-tensors, FP8 or GGUF"
# They say how activations and the KV cache were rounded, which the weights' values don't depend on.
_OTHER_SCALES = r".*\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)"


class Scheme(NamedTuple):
    layout: Layout
    bits: int
    tile: tuple[int, int]  # the outputs and inputs that share a scale
    needs_zeros: bool = False
    needs_groups: bool = False  # each input's group, since they are scattered


class Quantization(NamedTuple):
    schemes: frozenset[Scheme]
    unused: tuple[str, ...] = ()  # patterns for stored tensors that a model may have no place for


def with_quantization(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """config.json, with the settings that older quantizers kept elsewhere."""
    if config.get(KEY):
        return config
    if older := config.get("compression_config"):
        return config | {KEY: older}
    if not (path := files.first_present(folder, files.QUANTIZATION_CONFIGS)):
        return config
    settings = files.read_json(path)
    method = settings.get("quant_method") or settings.get("method")
    return config | {KEY: settings | {"quant_method": method or ("awq" if "w_bit" in settings else "gptq")}}


def read_quantization(config: Mapping[str, Any]) -> Quantization | None:
    if config.get("quantization"):
        raise PredictorError(
            f"config.json has quantization, as MLX writes it, which is not supported; {_MEND}"
        )
    if not config.get(KEY):
        return None
    settings = _Settings(config[KEY], KEY)
    method = settings.choice(("quant_method",), "awq", "gptq", "compressed-tensors", "fp8")
    if method == "awq":
        return Quantization(frozenset(map(_awq, _with_overrides(settings))))
    if method == "gptq":  # AutoGPTQ wrote a bias of zeros for each module that has none
        return Quantization(frozenset(map(_gptq, _with_overrides(settings))), (r".*\.bias",))
    schemes = _fp8(settings) if method == "fp8" else _compressed(settings)
    return Quantization(frozenset(schemes), (_OTHER_SCALES,))


class _Settings:
    """An object of the config. A setting may have several spellings, of which the first one given counts."""

    def __init__(self, raw: object, name: str) -> None:
        if not isinstance(raw, dict):
            raise _invalid(name, raw, "an object")
        self.raw: dict[str, Any] = raw

    def get(self, keys: tuple[str, ...], default: object = None) -> tuple[str, Any]:
        key = next((key for key in keys if self.raw.get(key) is not None), None)
        value = default if key is None else self.raw[key]
        return key or keys[0], value.lower() if isinstance(value, str) else value

    def inner(self, key: str) -> "_Settings":
        return _Settings(self.raw.get(key) or {}, key)

    def choice(self, keys: tuple[str, ...], *values: object, default: object = None) -> Any:
        key, value = self.get(keys, default)
        if value in values:
            return values[values.index(value)]
        if value is None:
            raise PredictorError(f"the model's {KEY} has no {key}, so its kind is unknown; {_MEND}")
        raise PredictorError(
            f"the model's {KEY} sets {key} to {value!r:.60}, which is not supported; {_MEND}"
        )

    def expect(self, key: str, *values: object) -> None:
        """It may be absent."""
        self.choice((key,), None, *values)

    def group(self, *keys: str, default: int | None = None) -> tuple[int, int]:
        key, size = self.get(keys, default)
        if size != -1 and not _is_side(size):
            raise _invalid(key, size, "a positive whole number, or -1")
        return 1, WHOLE if size == -1 else size

    def block(self, key: str, default: list[int] | None = None) -> tuple[int, int]:
        _, sides = self.get((key,), default)
        if isinstance(sides, str) and len(sides) < 20:  # "128x128"
            sides = [int(side) if side.isdecimal() else side for side in sides.split("x")]
        if not isinstance(sides, list) or len(sides) != 2 or not all(map(_is_side, sides)):
            raise _invalid(key, sides, "two positive whole numbers")
        return sides[0], sides[1]


def _with_overrides(settings: _Settings) -> Iterator[_Settings]:
    """The general settings, and those that GPTQModel's `dynamic` gives to some modules."""
    dynamic = settings.inner("dynamic")
    overrides = [dynamic.inner(pattern).raw for pattern in dynamic.raw if not pattern.startswith("-:")]
    for override in ({}, *overrides):
        own = _Settings(settings.raw | override, KEY)
        for key in ("rotation", "adapter", "is_marlin_format"):
            own.expect(key, *_OFF)
        own.expect("pack_dtype", "int32", "torch.int32")
        yield own


def _awq(settings: _Settings) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        settings.expect(key, "gemm")
    if settings.raw.get("backend") == "llm-awq":  # the others only name a kernel
        settings.expect("backend")
    bits = settings.choice(("bits", "w_bit"), 4, default=4)
    return Scheme("awq", bits, settings.group("group_size", "q_group_size", default=128), needs_zeros=True)


def _gptq(settings: _Settings) -> Scheme:
    layout = settings.choice(("checkpoint_format", "format"), "gptq", "gptq_v2", default="gptq")
    bits, tile = settings.choice(("bits",), *_BITS), settings.group("group_size", default=128)
    return Scheme(layout, bits, tile, needs_zeros=True, needs_groups=settings.raw.get("desc_act") is True)


def _fp8(settings: _Settings) -> Iterator[Scheme]:
    settings.expect("fmt", "e4m3", "float8_e4m3fn")
    settings.expect("expert_dtype", "fp8")
    settings.expect("weight_scale_semantics")  # GPTQModel's FP8, whose scales of the same name divide
    for tile in (settings.block("weight_block_size", [128, 128]), (1, WHOLE), (WHOLE, WHOLE)):
        yield Scheme("fp8", 8, tile)


def _compressed(settings: _Settings) -> Iterator[Scheme]:
    for key in ("transform_config", "moe_sparsity_config"):
        settings.expect(key, *_OFF)
    settings.inner("sparsity_config").expect("format", "dense")
    groups = settings.inner("config_groups")
    for group in map(groups.inner, groups.raw):
        if not (weights := group.inner("weights")).raw:
            continue
        group.choice(("format",), *_COMPRESSED_FORMATS, default=settings.raw.get("format"))
        weights.expect("dynamic", False)
        tile = _compressed_tile(weights)
        if weights.choice(("type",), "int", "float", default="int") == "float":
            weights.expect("num_bits", 8)
            weights.expect("symmetric", True)
            yield Scheme("fp8", 8, tile)
            continue
        has_zeros = not weights.choice(("symmetric",), True, False, default=True)
        is_scattered = weights.get(("actorder",))[1] in (True, "group", "dynamic")
        yield Scheme(
            "packed", weights.choice(("num_bits",), *_BITS, default=8), tile, has_zeros, is_scattered
        )
        yield Scheme("int8", 8, tile, has_zeros, is_scattered)


def _compressed_tile(weights: _Settings) -> tuple[int, int]:
    implied = "tensor" if weights.raw.get("group_size") is None else "group"
    strategy = weights.choice(("strategy",), "tensor", "channel", "group", "block", default=implied)
    if strategy == "group":
        return weights.group("group_size")
    if strategy == "block":
        return weights.block("block_structure")
    return 1 if strategy == "channel" else WHOLE, WHOLE


def _is_side(value: object) -> bool:
    return type(value) is int and 0 < value <= WHOLE


def _invalid(key: str, value: object, wanted: str) -> PredictorError:
    found = "missing" if value is None else f"{value!r:.60}"
    place = "config.json" if key == KEY else f"the model's {KEY}"
    return PredictorError(f"{key!r:.60} in {place} is {found}; it must be {wanted}")
