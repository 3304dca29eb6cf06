"""The plain Paddle twins of the recurrent instructions."""

from collections.abc import Callable

from predictor.ops.framework import paddle
from predictor.ops.operands import NOWHERE, Recurrence, Tensor
from predictor.ops.program import Convolution, DeltaRule

F = paddle.nn.functional


def _scan(
    own: Convolution | DeltaRule,
    recurrence: Recurrence,
    size: int,
    entry_of: Callable[[Tensor, int], Tensor],
    update: Callable[[Tensor, Tensor], Tensor],
    result: Callable[[Tensor, Tensor, int], Tensor],
) -> Tensor:
    """States are flat, of `size`. The three take a state and a row, a state and an entry, and the states
    before and after a row.
    """
    frames, log, steps = recurrence
    in_frame = slice(own.state.frame, own.state.frame + size)
    in_entry = slice(own.state.entry, own.state.entry + own.state_shape.entry)
    levels, results = {NOWHERE: paddle.zeros([size])}, {}
    for _, row, entry, before, after in steps.tolist():
        state = frames[before, in_frame].clone() if before >= 0 else levels[before]
        logged = entry_of(state, row) if row >= 0 else log[entry, in_entry].clone()
        updated = update(state, logged)
        if row >= 0:
            results[row] = result(state, updated, row)
        if entry >= 0:
            log[entry, in_entry] = logged
        if after >= 0:
            frames[after, in_frame] = updated
        elif after != NOWHERE:
            levels[after] = updated
    return paddle.stack([results[row] for row in range(len(results))])


def convolution(own: Convolution, recurrence: Recurrence, x: Tensor) -> Tensor:
    out = _scan(
        own,
        recurrence,
        own.state_shape.frame,
        lambda _, row: x[row],
        lambda state, entry: paddle.concat([state, entry])[own.width :],
        lambda state, _, row: (paddle.concat([state, x[row]]) * own.weight).reshape([own.taps, -1]).sum(0),
    )
    return F.silu(out) if own.has_silu else out


def delta_rule(own: DeltaRule, recurrence: Recurrence, qkv: Tensor, beta_alpha: Tensor) -> Tensor:
    heads, keys, rows = own.value_heads, own.key_heads * own.key_dim, qkv.shape[0]
    numbers = paddle.arange(heads)
    key_head = numbers % own.key_heads if own.is_tiled else numbers // (heads // own.key_heads)

    def unit(x: Tensor) -> Tensor:
        x = x.reshape([rows, own.key_heads, own.key_dim])
        return (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).flatten(1)

    def spread(key: Tensor) -> Tensor:
        """[value heads, key_dim, 1]"""
        return key.reshape([own.key_heads, own.key_dim, 1]).index_select(key_head)

    def read(state: Tensor, key: Tensor) -> Tensor:
        return (state.reshape([heads, own.key_dim, -1]) * spread(key)).sum(1)

    def entry_of(state: Tensor, row: int) -> Tensor:
        remembered = alpha[row].unsqueeze(1) * read(state, k[row])
        correction = beta[row].unsqueeze(1) * (v[row].reshape([heads, -1]) - remembered)
        return paddle.concat([k[row], correction.flatten(), alpha[row]])

    def update(state: Tensor, entry: Tensor) -> Tensor:
        key, correction, decay = entry.split([keys, own.width, heads])
        decayed = state.reshape([heads, own.key_dim, -1]) * decay.reshape([heads, 1, 1])
        return (decayed + spread(key) * correction.reshape([heads, 1, -1])).flatten()

    (q, k, v), (b, a) = qkv.split([keys, keys, own.width], 1), beta_alpha.chunk(2, 1)
    q, k = unit(q) * own.key_dim**-0.5, unit(k)
    alpha, beta = (own.decay * F.softplus(a + own.dt_bias)).exp(), F.sigmoid(b)
    size = own.key_dim * own.width
    return _scan(own, recurrence, size, entry_of, update, lambda _, state, row: read(state, q[row]).flatten())
