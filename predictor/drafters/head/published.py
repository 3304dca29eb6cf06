"""A published head, held against the target and loaded as programs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from predictor.drafters.head.opening import StoredHead, naming_the_head
from predictor.errors import PredictorError
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.model_loader.decoder import Decoder
from predictor.model_loader.families import record
from predictor.model_loader.matrices import Part
from predictor.model_loader.tensors import squeezed
from predictor.model_loader.weights import load_graph
from predictor.models.heads import dflash, layouts, mtp
from predictor.models.heads.base import EMBEDDING, OUTPUT, Parts
from predictor.ops.operands import CacheShape
from predictor.ops.program import Attention, Input, Instruction, Program, Value, with_values

MOST_PADDING = 512  # rows by which the tables of one vocabulary may differ
_TABLES = (EMBEDDING, OUTPUT, *dflash.MARKOV_TABLES)


class PublishedHead:
    def __init__(self, stored: StoredHead, target: Decoder, quant_type: str = "") -> None:
        self.name, self.kind, self.files = stored.name, stored.kind, stored.files
        self.tokens = stored.tokens
        """The target's token for each column of the logits, unless that is the column's number."""
        self.ops = target.ops
        with naming_the_head(stored.name):
            self._load(stored, target, quant_type)

    def _load(self, stored: StoredHead, target: Decoder, quant_type: str) -> None:
        is_mtp, graph = stored.kind == layouts.MTP, Graph()
        layout = (
            _mtp_layout(stored, target)
            if is_mtp
            else layouts.read_layout(stored.config, target.config.num_layers)
        )
        tables = {EMBEDDING: target.embedding, OUTPUT: target.products[-1].matrix}
        shared = {
            name: own for name, own in tables.items() if is_mtp or f"{name}.weight" not in stored.weights
        }
        parts = _fit(layout, stored, target, [*shared])
        network = layout.build(graph, parts, Weights())
        if not is_mtp:
            layout.config.refuse_unread()
        graph.taps = [value for values in network.programs.values() for value in values]
        sources = _find_tensors(graph, stored, [*shared], target.parts if is_mtp else None)
        loaded = load_graph(stored.name, graph, sources, self.ops, quant_type or None, _TABLES, None, shared)
        self.depths, self.block = layout.depths, network.block
        self.shift = 0 if network.block else 1
        self.inputs, self.outputs = parts.inputs, parts.outputs
        (shape,) = graph.cache_shapes(0, loaded.working_type)
        self._shape = shape._replace(layers=shape.layers // 2)
        instructions = [
            own._replace(layer=own.layer % self._shape.layers) if isinstance(own, Attention) else own
            for own in loaded.program.instructions
        ]
        taps = iter(loaded.taps)
        self.programs = {
            name: _cut(instructions, [next(taps) for _ in values])
            for name, values in network.programs.items()
        }

    def cache_shapes(self, block_size: int) -> list[CacheShape]:
        return [self._shape._replace(block_size=block_size)]

    @property
    def bytes_per_pass(self) -> int:
        """The weights that a draft's first step, or its block, reads."""
        programs = (own for name, own in self.programs.items() if name != "further")
        read = (pair for own in programs for pair in own.matrices_per_pass())
        return round(sum(self.ops.matrix_bytes(matrix.shape) * share for matrix, share in read))


def _mtp_layout(stored: StoredHead, target: Decoder) -> layouts.Layout:
    family, config, _ = record(stored.config)
    if family.model_type != target.family.model_type:
        raise layouts.misfit("family", family.name, target.family.name)
    if not mtp.is_in(family.model_type, stored.weights):
        raise PredictorError(f"it is no MTP layer that is known for {family.name}; use another head")
    if config.num_layers != target.config.num_layers:
        raise layouts.misfit("num_hidden_layers", config.num_layers, target.config.num_layers)
    build = partial(mtp.build, model_type=family.model_type)
    return layouts.Layout(layouts.MTP, build, config, [config.num_layers])


def _fit(layout: layouts.Layout, stored: StoredHead, target: Decoder, shared: Sequence[str]) -> Parts:
    config, vocabulary, hidden = layout.config, target.config.vocab_size, target.config.hidden_size
    made_for = config.size("target_hidden_size", config.hidden_size)
    if made_for != hidden or (shared and config.hidden_size != hidden):
        raise layouts.misfit("hidden_size", config.hidden_size if made_for == hidden else made_for, hidden)
    if abs(config.vocab_size - vocabulary) > MOST_PADDING:
        raise layouts.misfit("vocab_size", config.vocab_size, vocabulary)
    common, tokens = min(config.vocab_size, vocabulary), stored.tokens
    inputs, outputs = (vocabulary if name in shared else common for name in (EMBEDDING, OUTPUT))
    if tokens is not None:
        is_known = len(tokens) and 0 <= tokens.min() <= tokens.max() < vocabulary
        if not is_known or len(np.unique(tokens)) < len(tokens):
            raise PredictorError(
                "its d2t repeats tokens, or has some that the model lacks; download it again"
            )
        if OUTPUT in shared and not np.array_equal(tokens, np.arange(vocabulary)):
            raise PredictorError(f"it has d2t, but no {OUTPUT}; download it again")
        outputs = len(tokens)
    elif config.size("draft_vocab_size", config.vocab_size) != config.vocab_size:
        raise PredictorError("it has a draft_vocab_size of its own, but no d2t; download it again")
    return Parts(config, stored.weights, len(layout.depths), hidden, inputs, outputs)


def _find_tensors(
    graph: Graph, stored: StoredHead, shared: Sequence[str], of_target: dict[str, Part] | None
) -> dict[str, Part]:
    """An MTP layer lies among a model's tensors, and also reads some `of_target`."""
    tensors, shapes, parts = stored.weights, graph.tensor_shapes(), {}
    for name in () if of_target else tensors:
        if name not in shapes and not re.fullmatch(layouts.UNUSED, name):
            raise PredictorError(
                f"it has the tensor {tensors.stored_name(name)!r:.100}, for which {stored.kind} has no "
                "place; this variant is not supported, so use another head"
            )
    for name, shape in shapes.items():
        if (module := name.removesuffix(".weight")) in shared:
            continue
        parts[name] = part = (of_target or {}).get(name) or Part(tensors, name)
        if part.name not in part.tensors:
            raise PredictorError(f"it lacks the tensor {tensors.stored_name(name)}; download it again")
        found = squeezed(part.shape)
        if module in _TABLES and len(found) == 2 and 0 < found[0] - shape[0] <= MOST_PADDING:
            is_cut = stored.tokens is not None and module in (OUTPUT, dflash.MARKOV_TABLES[1])
            found = found if is_cut else (shape[0], found[1])
        if found != squeezed(shape):
            raise PredictorError(
                f"{tensors.stored_name(name)} has shape {list(part.shape)}, but its config and the target "
                f"imply {list(shape)}; use a head that was made for this model"
            )
    return parts


def _cut(instructions: Sequence[Instruction], values: Sequence[Value]) -> Program:
    """The program of just what these values need. The first two are its results."""
    needed = {value.place for value in values}

    def need(value: Value) -> Value:
        needed.add(value.place)
        return value

    for place in reversed(range(len(instructions))):
        if place in needed:
            with_values(instructions[place], need)
    places = {place: new for new, place in enumerate(sorted(needed))}

    def moved(value: Value) -> Value:
        return Value(places[value.place], value.width)

    kept: list[Instruction] = []
    for place in places:
        own = with_values(instructions[place], moved)
        inputs = sum(isinstance(earlier, Input) for earlier in kept)
        kept.append(own._replace(number=inputs) if isinstance(own, Input) else own)
    program = Program(kept, moved(values[0]))
    return replace(program, tapped=moved(values[1])) if values[1:] else program
