"""PaddleNLP's checkpoints, under transformers' names and in its layout."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files
from predictor.checkpoints.base import EMBEDDING, OUTPUT, float_type
from predictor.checkpoints.fingerprint import weights_fingerprint
from predictor.checkpoints.naming import Naming, own_module
from predictor.checkpoints.paddlenlp_naming import PaddleNaming
from predictor.checkpoints.pdparams import index_pdparams
from predictor.checkpoints.safetensors import describe_safetensors, index_safetensors
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError

VERSION_KEY = "paddlenlp_version"
_FORMERS_KEY = "paddleformers_version"  # PaddleFormers succeeds PaddleNLP, and ERNIEKit saves through it
_QUANTIZED_KEYS = ("weight_quantize_algo", "quant_type", "quant_method", "quantization", "dense_quant_type")

_EMBEDDING, _OUTPUT = f"{EMBEDDING}.weight", f"{OUTPUT}.weight"
_BAND_BYTES = 32 << 20


def holds_its_weights(folder: Path, config: Mapping[str, Any], model_types: Collection[str]) -> bool:
    """Whether a folder's weights are PaddleNLP's. A damaged file is reported when it is read."""
    first = files.first_present(folder, files.WEIGHT_FILES)
    if first is None or ".pdparams" in first.name:
        return first is not None
    try:
        names, saved_as = describe_safetensors(files.weight_files(first)[0])
    except PredictorError:
        return False
    if any(name.startswith("model.") for name in names):
        # Other programs write "np" too, and PaddleFormers adds torch_dtype to what it saves for PyTorch.
        return saved_as == "np" and _FORMERS_KEY in config and "torch_dtype" not in config
    starts = tuple(f"{model_type}." for model_type in model_types)
    return saved_as in ("np", "pd") or any(name.startswith(starts) for name in names)


def standard_config(raw: Mapping[str, Any], is_paddlenlp: bool = False) -> dict[str, Any]:
    """config.json without PaddleNLP's quirks. A config of PaddleNLP's always gets VERSION_KEY."""
    config = dict(raw)
    if is_paddlenlp:
        config.setdefault(VERSION_KEY, None)
    if VERSION_KEY not in config and _FORMERS_KEY not in config:
        return config
    quantization = config.get("quantization_config")  # older versions save it even when it is off
    if isinstance(quantization, dict) and not any(map(quantization.get, _QUANTIZED_KEYS)):
        del config["quantization_config"]
    if isinstance(config.get("architectures"), list):  # pipeline training saves the same tensors
        config["architectures"] = [str(name).removesuffix("Pipe") for name in config["architectures"]]
    return config


def family_config(config: dict[str, Any], families: Sequence[Naming]) -> dict[str, Any]:
    """One from `standard_config` as transformers would have it, with the defaults of its own writer."""
    is_paddle = VERSION_KEY in config or _FORMERS_KEY in config
    for family in families:
        is_read = is_paddle or own_module(config) in family.paddle.config_also_in
        if is_read and family.describes_for_paddle(config):
            classes = [family.architecture] if config.get("architectures") else None
            names = {"model_type": family.model_type, "architectures": classes}
            quantized = {key: config[key] for key in ("quantization_config", "quantization") if key in config}
            return names | family.paddle.read_config(config | names) | quantized
    return config


class _View(NamedTuple):
    """Some rows of a stored array: `length` of them from `first` on, in each group of `period`."""

    name: str  # PaddleNLP's, as if no modules were fused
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
        self,
        paths: Sequence[Path],
        config: Mapping[str, Any],
        naming: PaddleNaming | None = None,
        model_types: Collection[str] = (),
    ) -> None:
        """Without a `naming` there is only `stored`, for PaddleNLP's own code to run."""
        self._folder = paths[0].parent
        self.stored: dict[str, StoredArray] = {}  # under PaddleNLP's own names
        for path in paths:
            self.stored |= index_pdparams(path) if path.suffix == ".pdparams" else index_safetensors(path)
        self._views: dict[str, _View] = {}
        self._bands: dict[tuple[StoredArray, int], NDArray[Any]] = {}
        self.has_own_output_layer = False
        if naming is None:
            return
        names = {
            naming.rename(name, model_types): name
            for name, array in self.stored.items()
            if array.shape and array.nbytes
        }
        # A tied output layer is the embedding, [vocabulary, hidden]. Some families ignore the setting.
        # PaddleFormers gives an untied one that shape too.
        output, embedding = (
            self.stored[names[name]].shape if name in names else () for name in (_OUTPUT, _EMBEDDING)
        )
        self.has_own_output_layer = bool(output and embedding and output != embedding)
        is_tied = bool(config.get("tie_word_embeddings")) and not self.has_own_output_layer
        tables = [*naming.tables, *([OUTPUT] if is_tied or output == embedding != embedding[::-1] else [])]
        for name, stored in names.items():
            array, (module, _, last) = self.stored[stored], name.rpartition(".")
            if len(array.shape) == 2 and last == "weight" and module not in tables:
                array = array.transposed()
            for view in _unfuse(stored, array, config, naming):
                self._views[naming.rename(view.name, model_types)] = view

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def stored_name(self, name: str) -> str:
        return self._views[name].name if name in self._views else name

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


def _unfuse(name: str, array: StoredArray, config: Mapping[str, Any], naming: PaddleNaming) -> list[_View]:
    rows, heads = array.shape[0], config.get("num_attention_heads")
    fusion = naming.fusion(name, heads, config.get("num_key_value_heads") or heads)
    if fusion is None:
        return [_View(name, array, 0, rows, rows)]
    if not fusion.divides(rows):
        raise PredictorError(
            f"{name} in {array.file} has {rows} outputs, which do not divide as config.json implies; "
            "use the config.json that came with these weights"
        )
    period = rows // fusion.groups
    return [_View(part, array, own.start, len(own), period) for part, own in fusion.parts(name, rows)]
