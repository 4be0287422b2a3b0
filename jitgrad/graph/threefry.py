"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011): 64 random bits from a key and a counter.

It needs only 32-bit additions, rotations and exclusive ors, which every vector unit, every GPU and NumPy do at full
width. The key, the counter and the result are each an int64, whose low half is the paper's first word.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

CHUNK = 1 << 15  # elements whose temporaries stay in cache

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 0xFFFFFFFF


def rounds(low: Any, high: Any, key_low: Any, key_high: Any, rotated: Callable[[Any, int], Any]) -> tuple[Any, Any]:
    """On 32-bit words: arrays, which change in place, or a kernel's values."""
    keys = key_low, key_high, key_low ^ key_high ^ _PARITY
    low += keys[0]
    high += keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            low += high
            high = rotated(high, distance)
            high ^= low
        low += keys[group % 3]
        high += keys[(group + 1) % 3] + group
    return low, high


def on_integers(key: int, counter: int) -> int:
    """For one key and counter, Python's integers are several times as quick as arrays."""

    def rotated(x: int, distance: int) -> int:
        return (x << distance & _WORD) | (x & _WORD) >> (32 - distance)

    low, high = rounds(counter & _WORD, counter >> 32 & _WORD, key & _WORD, key >> 32 & _WORD, rotated)
    return ((high + (1 << 31) & _WORD) - (1 << 31)) << 32 | low & _WORD


def _rotated(x: np.ndarray, distance: int) -> np.ndarray:
    lost = x >> (32 - distance)
    x <<= distance
    x |= lost
    return x


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def threefry(key: Any, counter: Any) -> np.ndarray:
    """On int64 arrays, which broadcast."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([key, counter, None], flags, op_dtypes=[np.int64] * 3, buffersize=CHUNK, order="C") as chunks:
        for keys, counters, bits in chunks:
            low, high = rounds(*_halves(counters), *_halves(keys if keys.strides[0] else keys[:1]), _rotated)
            bits[...] = high.astype(np.int64) << 32 | low
        return chunks.operands[2]
