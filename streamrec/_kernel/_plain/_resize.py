"""Bilinear scaling of a part of an image, in numpy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_HALF = np.float32(0.5)


def resize(
    image: NDArray[Any], top: int, left: int, height: int, width: int, flip: bool, out: NDArray[Any]
) -> None:
    values = image[top : top + height, left : left + width]
    if (
        min(top, left, height - 1, width - 1) < 0
        or values.shape != (height, width, out.shape[2])
        or not 0 < out.shape[2] <= 4
    ):
        raise ValueError(
            "the window must lie inside the image, and both arrays have the same 1 to 4 channels"
        )
    for axis, size in enumerate((height, width)):
        low, high, weights = _taps(size, out.shape[axis])
        low, high = values.take(low, axis), values.take(high, axis)
        weights = weights.reshape(-1, *[1] * (2 - axis))
        values = _blend_bytes(low, high, weights, axis) if out.itemsize == 1 else _blend(low, high, weights)
    out[:, :: -1 if flip else 1] = values + _HALF if out.dtype == np.uint16 else values


def _taps(size: int, new_size: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For each new position, the stored ones on both sides of it, and how far it is from the first."""
    places = (np.arange(new_size, dtype=np.float32) + _HALF) * (
        np.float32(size) / np.float32(new_size)
    ) - _HALF
    low, high = (rounded(places).astype(np.int64).clip(0, size - 1) for rounded in (np.floor, np.ceil))
    return low, high, places - np.floor(places)


def _blend(low: NDArray[Any], high: NDArray[Any], weights: NDArray[Any]) -> Any:
    low, high = low.astype(np.float32), high.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return low + (high - low) * weights


def _blend_bytes(low: NDArray[Any], high: NDArray[Any], weights: NDArray[Any], axis: int) -> Any:
    """In integers. Blending rows adds 7 bits behind the point, and blending pixels rounds them away."""
    bits, dropped = (14, 21) if axis else (15, 8)
    whole = np.minimum((weights * (1 << bits)).astype(np.int32), (1 << bits) - 1)
    return (low * ((1 << bits) - whole) + high * whole + (1 << dropped - 1)) >> dropped
