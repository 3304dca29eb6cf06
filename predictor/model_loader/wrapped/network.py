"""Builds one of PaddleNLP's networks and fills it from our own reader, so PaddleNLP opens no file."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from predictor.checkpoints.base import Checkpoint, float_type
from predictor.checkpoints.paddlenlp import PaddleNLPWeights
from predictor.checkpoints.paddlenlp_package import import_paddlenlp
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError, one_line
from predictor.model_loader.wrapped.families import WrappedFamily, context_length
from predictor.ops.framework import paddle, share

_SLAB_WEIGHTS = 8 << 20
_LAYER_COUNTS = ("num_hidden_layers", "n_layer")


def load_network(checkpoint: Checkpoint, family: WrappedFamily, free_memory: int) -> Any:
    """In float32 and in evaluation mode. Every size is checked before any weight is allocated."""
    if not isinstance(checkpoint.weights, PaddleNLPWeights):
        raise PredictorError(
            f"{checkpoint.name} has weights in transformers' layout, and {family.architecture} runs only "
            "from PaddleNLP's; load and save the model with PaddleNLP first"
        )
    stored = checkpoint.weights.stored
    transformers = import_paddlenlp("transformers")
    network_class = getattr(transformers, family.architecture)
    try:
        settings = _safe_settings(checkpoint.config, network_class.config_class, transformers)
        config = network_class.config_class.from_dict(settings)
        _check_sizes(checkpoint.name, vars(config), family, stored, free_memory)
        with transformers.model_utils.no_init_weights(), paddle.LazyGuard():
            network = network_class(config)
    except PredictorError:
        raise
    except Exception as error:  # its constructors check a config by assertion, or by failing on it
        raise PredictorError(
            f"PaddleNLP cannot build {family.architecture} from the config.json of {checkpoint.name} "
            f"({one_line(error)}); use the config.json that came with these weights"
        ) from error
    for tensor, array in _pair_up(checkpoint.name, network, stored):
        values = np.empty(array.shape, np.float32)
        step = max(_SLAB_WEIGHTS * len(values) // values.size, 1)
        for start in range(0, len(values), step):
            values[start : start + step] = array.read(start, start + step)
        filled = share(values)  # named, since get_tensor does not keep its owner alive
        tensor.get_tensor()._share_data_with(filled.get_tensor())
    network.eval()
    return network


def _safe_settings(raw: Mapping[str, Any], config_class: Any, transformers: Any) -> dict[str, Any]:
    """PaddleNLP sets every key as an attribute, so none may replace a method."""
    dropped = {"torch_dtype", *transformers.configuration_utils.LlmMetaConfig._get_defaults()}
    kept = {
        key: copy.deepcopy(value)
        for key, value in raw.items()
        if not (key in dropped or key.startswith("_") or hasattr(config_class, key))
    }
    return kept | {"dtype": "float32", "output_attentions": False, "output_hidden_states": False}


def _check_sizes(
    name: str,
    settings: Mapping[str, Any],
    family: WrappedFamily,
    stored: Mapping[str, StoredArray],
    free: int,
) -> None:
    """Even without weights, a network takes memory for each layer, and for its tables and masks."""
    layers = max(settings.get(key) or 1 for key in _LAYER_COUNTS)
    width = settings.get("hidden_size") or settings.get("n_embd")
    widths = {size for array in stored.values() for size in array.shape}
    if layers > len(stored) or width not in widths or settings.get("head_dim", 0) > max(widths):
        raise PredictorError(
            f"the sizes in the config.json of {name} do not fit its {len(stored)} tensors; "
            "use the config.json that came with these weights"
        )
    masks = 16 * context_length(settings) ** 2 * family.square_masks
    needed = masks + sum(array.nbytes // array.dtype.itemsize * 4 for array in set(stored.values()))
    if needed > free:
        raise PredictorError(
            f"{name} needs {needed / 1e9:.2f} GB in float32, but {free / 1e9:.2f} GB is free; "
            "use a smaller model"
        )


def _pair_up(model: str, network: Any, stored: Mapping[str, StoredArray]) -> list[tuple[Any, StoredArray]]:
    """Each parameter with its array. A tied one has several names, of which the files need one."""
    names: dict[int, list[str]] = {}
    state = network.state_dict()
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    parameters = {id(tensor) for tensor in network.parameters()}
    pairs = []
    for identity, own in names.items():
        # A model that was saved without its output layer has no prefix on its names.
        bare = [name.removeprefix(f"{network.base_model_prefix}.") for name in own]
        found = next((name for name in own + bare if name in stored), None)
        if identity not in parameters:  # a mask or a table that the network works out itself
            continue
        if found is None:
            raise PredictorError(
                f"the weights of {model} have no tensor {own[0]}; check that they belong with its config.json"
            )
        tensor, array = state[own[0]], stored[found]
        if list(array.shape) != list(tensor.shape) or not array.nbytes:
            raise PredictorError(
                f"{found} in {model} has shape {list(array.shape)}, but config.json implies "
                f"{list(tensor.shape)}; use the config.json that came with these weights"
            )
        float_type(found, array)
        pairs.append((tensor, array))
    return pairs
