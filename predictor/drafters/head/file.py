"""A draft head's folder: its weights, and a config that says which model it was trained for."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from predictor.errors import PredictorError, one_line
from predictor.files.reading import read_text
from predictor.files.writing import replace_file
from predictor.model_loader.decoder import Decoder
from predictor.ops.program import Permute

FORMAT, VERSION = "predictor-draft-head", 1
CONFIG, WEIGHTS, TRAINING = "draft_head.json", "draft_head.safetensors", "training"
SIZES = ("vocab_size", "hidden_size", "num_layers")
NORM_TOLERANCE = 2**-7  # twice the rounding of bfloat16; no quantization touches the norms
LEAST_COSINE = 0.9  # between a matrix and a quantized copy of it
RETRAIN = "train one for this model with `predictor train-head`"


class HeadFile(NamedTuple):
    depths: list[int]  # the head reads the target's hidden states after this many layers
    weights: dict[str, NDArray[Any]]


def is_head(path: str) -> bool:
    """Whether the path is a head's folder, finished or not."""
    return any(os.path.exists(Path(path) / name) for name in (CONFIG, WEIGHTS, f"{TRAINING}/run.json"))


def write_head(folder: Path, head: HeadFile, target: Decoder, name: str, training: dict[str, Any]) -> None:
    """The config comes last, so a folder that has one is whole."""
    replace_file(folder / WEIGHTS, save(head.weights | _samples(target)))
    sizes = {size: getattr(target.config, size) for size in SIZES}
    config = {
        "format": FORMAT,
        "version": VERSION,
        "target": {"name": name, **sizes, "adapter": target.adapter_fingerprint},
        "depths": head.depths,
        "training": training,
    }
    replace_file(folder / CONFIG, json.dumps(config, indent=1).encode() + b"\n")


def read_head(path: str, target: Decoder) -> HeadFile:
    folder = Path(path)
    if not os.path.isfile(folder / CONFIG):
        if os.path.isdir(folder / TRAINING):
            raise PredictorError(f"the head {path} is unfinished; run its `predictor train-head` again")
        raise PredictorError(f"{path} is not a draft head's folder, as it has no {CONFIG}; {RETRAIN}")
    try:
        config = json.loads(read_text(str(folder / CONFIG), "head config", 1))
        if (config["format"], config["version"]) != (FORMAT, VERSION):
            raise PredictorError(
                f"the head {path} is {config['format']!r:.40} version {config['version']!r:.20}, and this "
                f"release reads {FORMAT} version {VERSION}; {RETRAIN}"
            )
        head = HeadFile(config["depths"], load_file(folder / WEIGHTS))
        if difference := _difference(config["target"], head.weights, target):
            raise PredictorError(
                f"the head {path} was trained for {config['target']['name']!s:.200}, {difference}; {RETRAIN}"
            )
        _check(head, target)
    except PredictorError:
        raise
    except (
        OSError,
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise PredictorError(
            f"the head {path} is damaged ({cause:.200}); copy it again, or {RETRAIN}"
        ) from None
    return head


def _samples(target: Decoder) -> dict[str, NDArray[Any]]:
    """Some of the target's weights, to know it by in any type or file format."""
    in_layers = (f"model.layers.{n}.post_attention_layernorm.weight" for n in range(target.config.num_layers))
    norms, last = target.stored_vectors(["model.norm.weight", *in_layers]), target.products[-2]
    rows = target.ops.embed(range(min(8, last.matrix.outputs)), last.matrix).numpy()
    if isinstance(feed := target.instructions[last.x.place], Permute):
        rows = rows[:, np.argsort(feed.columns.numpy())]
    return {"target_norms": np.array(norms, np.float32), "target_rows": rows}


def _difference(recorded: dict[str, Any], weights: dict[str, NDArray[Any]], target: Decoder) -> str | None:
    # A GGUF file may lack the rows that pad the vocabulary, which a head has no use for.
    has_its_tokens = weights["vocabulary"].max() < target.config.vocab_size
    for size in SIZES:
        own = getattr(target.config, size)
        if recorded[size] != own and not (size == "vocab_size" and has_its_tokens):
            return f"whose {size} is {recorded[size]!r:.20}, not {own}"
    if recorded["adapter"] != target.adapter_fingerprint:
        if not recorded["adapter"]:
            return "without a LoRA adapter"
        return f"with {'another' if target.adapter_fingerprint else 'a'} LoRA adapter"
    samples = _samples(target)
    if not np.allclose(weights["target_norms"], samples["target_norms"], rtol=NORM_TOLERANCE, atol=1e-6):
        return "whose norm weights differ from this model's"
    theirs, ours = weights["target_rows"], samples["target_rows"]
    least = LEAST_COSINE * np.linalg.norm(theirs) * np.linalg.norm(ours)
    if theirs.shape != ours.shape or np.vdot(theirs, ours) < least:
        return "whose last layer's weights differ from this model's"
    return None


def _check(head: HeadFile, target: Decoder) -> None:
    config, weights, depths = target.config, head.weights, head.depths
    if any(type(depth) is not int for depth in depths) or depths != sorted(set(depths)):
        raise ValueError("its depths are not rising whole numbers")
    if depths[0] < 1 or depths[-1] != config.num_layers:
        raise ValueError("its depths are not the model's")
    (length, width), (rows, rank) = weights["slot_bias"].shape, weights["bias_down"].shape
    layers, inputs = len(weights["down"]), (len(depths) + 1) * config.hidden_size
    shapes = {
        "mean": (inputs,),
        "scale": (inputs,),
        "input": (width, inputs),
        "gate_up": (layers, 2, width, width),
        "down": (layers, width, width),
        "slots": (length, width, width),
        "slot_bias": (length, width),
        "bias_down": (rows, rank),
        "bias_up": (width, rank),
        "output": (rows, width),
    }
    for name, shape in shapes.items():
        array = weights[name]
        if array.shape != shape or array.dtype != np.float32 or not array.size or width % 32:
            raise ValueError(f"{name} has the wrong shape or type")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
    tokens = weights["vocabulary"]
    if tokens.shape != (rows - 1,) or tokens.dtype != np.int32:
        raise ValueError("vocabulary has the wrong shape or type")
    if tokens.min() < 0 or tokens.max() >= config.vocab_size:
        raise ValueError("vocabulary has tokens that the model lacks")
