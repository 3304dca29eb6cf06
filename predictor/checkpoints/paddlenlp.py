"""PaddleNLP's checkpoints, under transformers' names and in its layout."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files
from predictor.checkpoints.base import EMBEDDING, OUTPUT, float_type
from predictor.checkpoints.fingerprint import weights_fingerprint
from predictor.checkpoints.pdparams import index_pdparams
from predictor.checkpoints.safetensors import describe_safetensors, index_safetensors
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError

VERSION_KEY = "paddlenlp_version"

_EMBEDDING, _OUTPUT = f"{EMBEDDING}.weight", f"{OUTPUT}.weight"
_BAND_BYTES = 32 << 20


def holds_its_weights(folder: Path, model_types: Collection[str]) -> bool:
    """Whether a folder's weights are PaddleNLP's. A damaged file is reported when it is read."""
    first = files.first_present(folder, files.WEIGHT_FILES)
    if first is None or ".pdparams" in first.name:
        return first is not None
    try:
        names, saved_as = describe_safetensors(files.weight_files(first)[0])
    except PredictorError:
        return False
    if any(name.startswith("model.") for name in names):  # other programs write "np" too
        return False
    return saved_as in ("np", "pd") or any(_standard_name(name, model_types) != name for name in names)


def _standard_name(name: str, model_types: Collection[str]) -> str:
    """PaddleNLP begins a tensor's name with the model_type, where transformers has "model"."""
    first, dot, rest = name.partition(".")
    return f"model.{rest}" if dot and first in model_types else name


def standard_config(raw: Mapping[str, Any], is_paddlenlp: bool = False) -> dict[str, Any]:
    """config.json without PaddleNLP's quirks. A config of PaddleNLP's always gets VERSION_KEY."""
    config = dict(raw)
    if not is_paddlenlp and VERSION_KEY not in config:
        return config
    config.setdefault(VERSION_KEY, None)
    quantization = config.get("quantization_config")  # older versions save it even when it is off
    if isinstance(quantization, dict) and not any(
        quantization.get(key) for key in ("weight_quantize_algo", "quant_type", "quant_method")
    ):
        del config["quantization_config"]
    if isinstance(config.get("architectures"), list):  # pipeline training saves the same tensors
        config["architectures"] = [str(name).removesuffix("Pipe") for name in config["architectures"]]
    return config


class _View(NamedTuple):
    """Some rows of a stored array: `length` of them from `first` on, in each group of `period`."""

    array: StoredArray
    first: int
    length: int
    period: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.array.shape[0] // self.period * self.length, *self.array.shape[1:])

    def runs(self, start: int, stop: int) -> Iterator[range]:
        """The array's rows behind these rows of the view."""
        for group in range(start // self.length, -(-stop // self.length)):
            skipped, base = group * self.length, group * self.period + self.first
            yield range(base, base + self.length)[max(start - skipped, 0) : stop - skipped]


class PaddleNLPWeights:
    """Reads slices straight from the files, whether pdparams or safetensors."""

    def __init__(
        self, paths: Sequence[Path], config: Mapping[str, Any], model_types: Collection[str] = ()
    ) -> None:
        """Tensors of these `model_types` are renamed. The others are for PaddleNLP's own code to run."""
        self._folder = paths[0].parent
        self.stored: dict[str, StoredArray] = {}  # under PaddleNLP's own names
        for path in paths:
            self.stored |= index_pdparams(path) if path.suffix == ".pdparams" else index_safetensors(path)
        arrays = {
            _standard_name(name, model_types): array
            for name, array in self.stored.items()
            if array.shape and array.nbytes
        }
        # A tied output layer is the embedding, [vocabulary, hidden]. Some families ignore the setting.
        output, embedding = arrays.get(_OUTPUT), arrays.get(_EMBEDDING)
        self.has_own_output_layer = bool(output and embedding and output.shape != embedding.shape)
        is_tied = bool(config.get("tie_word_embeddings")) and not self.has_own_output_layer
        self._views: dict[str, _View] = {}
        for name, array in arrays.items():
            if name != _EMBEDDING and not (name == _OUTPUT and is_tied):
                array = array.transposed() if len(array.shape) == 2 else array
            self._views |= _unfuse(name, array, config)
        self._prefix = next(
            (first for name in self.stored if (first := name.partition(".")[0]) in model_types), "model"
        )
        self._bands: dict[tuple[StoredArray, int], NDArray[Any]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def stored_name(self, name: str) -> str:
        return self._prefix + name.removeprefix("model") if name.startswith("model.") else name

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def dtype(self, name: str) -> str:
        return float_type(name, self._find(name).array)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        view, dtype = self._find(name), self.dtype(name)
        start, stop, _ = slice(start, stop).indices(view.shape[0])
        if start >= stop:
            return np.empty((0, *view.shape[1:]), dtype)
        runs = view.runs(start, stop)
        return np.concatenate([rows for run in runs for rows in self._read_rows(view.array, run)])

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self.read(name, start, stop).view(np.uint8)

    def fingerprint(self) -> str:
        return weights_fingerprint(self.stored)

    def _read_rows(self, array: StoredArray, rows: range) -> Iterator[NDArray[Any]]:
        """Rows of a transposed array take a read for each column, so a wide band of them is read at once."""
        if not array.column_major:
            yield array.read(rows.start, rows.stop)
            return
        height = max(_BAND_BYTES * array.shape[0] // array.nbytes, 1)
        for top in range(rows.start - rows.start % height, rows.stop, height):
            band = self._bands.pop((array, top), None)
            self._bands = dict(list(self._bands.items())[-1:])  # gate and up are read in turn, so two stay
            band = array.read(top, top + height) if band is None else band
            if rows.stop < top + len(band):
                self._bands[array, top] = band
            yield band[max(rows.start - top, 0) : rows.stop - top]

    def _find(self, name: str) -> _View:
        if name not in self._views:
            raise PredictorError(
                f"the weights in {self._folder} have no tensor {name}, under PaddleNLP's name for it; "
                "check that they belong with its config.json"
            )
        return self._views[name]


def _unfuse(name: str, array: StoredArray, config: Mapping[str, Any]) -> dict[str, _View]:
    rows = array.shape[0]
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads") or heads
    if not name.startswith("model."):  # the output layer, or an architecture that PaddleNLP itself runs
        return {name: _View(array, 0, rows, rows)}
    if ".gate_up_fused_proj." in name:
        fused, groups, shares = "gate_up_fused_proj", 1, {"gate_proj": 1, "up_proj": 1}
    elif ".qkv_proj." in name and isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads > 0:
        # For each key/value head: its query heads, its key, its value.
        fused, groups, shares = "qkv_proj", kv_heads, {"q_proj": heads // kv_heads, "k_proj": 1, "v_proj": 1}
    else:
        return {name: _View(array, 0, rows, rows)}
    unit, rest = divmod(rows, groups * max(sum(shares.values()), 1))
    if rest:
        raise PredictorError(
            f"{name} in {array.file} has {rows} outputs, which do not divide as config.json implies; "
            "use the config.json that came with these weights"
        )
    views, first = {}, 0
    for part, share in shares.items():
        views[name.replace(fused, part)] = _View(array, first, share * unit, rows // groups)
        first += share * unit
    return views
