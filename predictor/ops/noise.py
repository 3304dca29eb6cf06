"""Counter-based noise: every draw is a pure function of (seed, output position, stream, token).

Stream 0 is the sampler's. `uniforms` must stay equal to NoiseBits in custom_ops/common/sampling.h.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MASK = 2**64 - 1


def derive(seed: int, index: int) -> int:
    """64 well-mixed bits from the two, by the SplitMix64 finaliser."""
    word = seed
    for addend in (0, index + 1):
        word = (word + (addend + 1) * 0x9E3779B97F4A7C15) & _MASK
        word = ((word ^ word >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        word = ((word ^ word >> 27) * 0x94D049BB133111EB) & _MASK
        word ^= word >> 31
    return word


def noise_key(seed: int, position: int, stream: int = 0) -> tuple[int, int]:
    """The low and high 32 bits of a key."""
    key = derive(seed, position + (stream << 32))
    return key & 0xFFFFFFFF, key >> 32


def uniforms(key: tuple[int, int], tokens: ArrayLike) -> NDArray[np.float64]:
    """A number in (0, 1) for each token."""
    word = np.array(tokens, np.uint32, ndmin=1)
    for half in key:
        word ^= np.uint32(half)
        word = (word ^ word >> 16) * np.uint32(0x7FEB352D)
        word = (word ^ word >> 15) * np.uint32(0x846CA68B)
        word ^= word >> 16
    return (word.astype(np.float64) + 0.5) * 2.0**-32


def race_times(key: tuple[int, int], tokens: ArrayLike) -> NDArray[np.float64]:
    """Exponential noise. The token with the largest weight / time is the Gumbel-max draw."""
    return -np.log1p(-uniforms(key, tokens))
