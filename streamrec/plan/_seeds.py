"""Random choices that no upgrade can change. Stored cursors count on this arithmetic staying as it is."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._options import Options

# SplitMix64's constants.
_STEP, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derived_seed(options: Options, purpose: str, number: int, *, epochs_later: int = 0) -> int:
    """64 bits that depend on the seed, the epoch and the shard."""
    text = f"{options.seed} {options.epoch + epochs_later} {options.shard[0]} {purpose} {number}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def batch_seed(base: int, start: int) -> int:
    """The top half of SplitMix64's output number `start`. Some generators take no more than 32 bits."""
    key = (base + (start + 1) * _STEP) % 2**64
    key = (key ^ key >> 30) * _FIRST_FACTOR % 2**64
    key = (key ^ key >> 27) * _SECOND_FACTOR % 2**64
    return (key ^ key >> 31) >> 32


def input_seed(seed: int, number: int) -> int:
    """The seed of one dataset in a mix."""
    return int.from_bytes(hashlib.sha256(f"{seed} input {number}".encode()).digest()[:8], "little")


def batch_seeds(base: int, starts: NDArray[np.int64]) -> list[int]:
    """`batch_seed` of many at once."""
    seeds: list[int] = (_outputs(starts, base) >> np.uint64(32)).tolist()
    return seeds


def fractions(numbers: NDArray[np.int64], seed: int) -> NDArray[np.float64]:
    """For each number, the top 12 bits of that output of SplitMix64, as a fraction below 1."""
    return (_outputs(numbers, seed) >> np.uint64(52)) / 4096


def _outputs(numbers: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    keys = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(_STEP) + np.uint64(seed)
    for shift, factor in (30, _FIRST_FACTOR), (27, _SECOND_FACTOR), (31, 1):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    """The order that sorts the outputs of SplitMix64.

    Each has its position put in its low bits: they are then distinct, and sorting values beats `argsort`.
    """
    positions = np.arange(count, dtype=np.uint64)
    # In place throughout: fresh memory for each step would cost more than the arithmetic.
    keys, shifted = (_kernel.empty((count,), np.uint64) for _ in range(2))
    np.multiply(positions, np.uint64(_STEP), out=keys)
    keys += np.uint64((seed + _STEP) % 2**64)
    for shift, factor in (30, _FIRST_FACTOR), (27, _SECOND_FACTOR), (31, 1):
        keys ^= np.right_shift(keys, np.uint64(shift), out=shifted)
        keys *= np.uint64(factor)
    low = np.uint64((1 << count.bit_length()) - 1)
    keys &= ~low
    keys |= positions
    keys.sort()
    keys &= low
    order: NDArray[np.int64] = keys.view(np.int64)
    return order
