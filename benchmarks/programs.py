"""Small programs on given tensors, for checking and timing single instructions."""

from typing import NamedTuple

from predictor.ops.program import SILU, Attention, Call, Group, Input, Linear, Program, RmsNorm, Value


def _norm(weight, epsilon):
    return None if weight is None else RmsNorm(weight, epsilon)


def run_linear(
    ops, x, matrix, *, norm=None, epsilon=0.0, residual=None, swiglu=False, adapter=None, bias=None
):
    width, inputs = matrix.outputs // (1 + swiglu), [x] if residual is None else [x, residual]
    given = [Input(tensor.shape[1], number) for number, tensor in enumerate(inputs)]
    add = None if residual is None else Value(1, width)
    product = Linear(
        width,
        Value(0, matrix.inputs),
        matrix,
        _norm(norm, epsilon),
        adapter,
        SILU if swiglu else None,
        add,
        bias,
    )
    return ops.run(Program.of(*given, product), Call(inputs=inputs))[0]


def run_attention(ops, qkv, frequencies, plan, cache, layer, heads, window=0, **variant):
    width = heads * 2 * frequencies.shape[0]
    attention = Attention(
        width, Value(0, qkv.shape[1]), frequencies, heads, Group(0), layer, window=window, **variant
    )
    return ops.run(Program.of(Input(qkv.shape[1], 0), attention), Call((), [qkv], plan, [cache]))[0]


class LayerWeights(NamedTuple):
    """Of a layer like Llama's, with every option that its instructions have."""

    attention_norm: object
    qkv: object
    attention_out: object
    mlp_norm: object
    gate_up: object
    down: object
    qkv_bias: object = None
    query_norm: object = None
    key_norm: object = None
    window: int = 0
    adapters: tuple = (None,) * 4  # of the four matrices


def run_layers(ops, hidden, layers, heads, frequencies, epsilon, plan, cache):
    size = hidden.shape[1]
    instructions, x = [Input(size, 0)], Value(0, size)

    def add(instruction):
        instructions.append(instruction)
        return Value(len(instructions) - 1, instruction.width)

    for index, own in enumerate(layers):
        norms = (own.attention_norm, own.query_norm, own.key_norm, own.mlp_norm)
        first, query, key, second = (_norm(weight, epsilon) for weight in norms)
        qkv = add(Linear(own.qkv.outputs, x, own.qkv, first, own.adapters[0], bias=own.qkv_bias))
        mixed = add(
            Attention(
                own.attention_out.inputs, qkv, frequencies, heads, Group(0), index, query, key, own.window
            )
        )
        x = add(Linear(size, mixed, own.attention_out, None, own.adapters[1], add=x))
        inner = add(Linear(own.down.inputs, x, own.gate_up, second, own.adapters[2], SILU))
        x = add(Linear(size, inner, own.down, None, own.adapters[3], add=x))
    return ops.run(Program.of(*instructions), Call((), [hidden], plan, [cache]))[0]
