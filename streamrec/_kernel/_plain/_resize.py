"""Bilinear scaling of a part of an image, in numpy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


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
    half = np.float32(0.5)
    for axis, size in enumerate((height, width)):
        new_size = out.shape[axis]
        places = (np.arange(new_size, dtype=np.float32) + half) * (
            np.float32(size) / np.float32(new_size)
        ) - half
        low, high = (
            values.take(rounded(places).astype(np.int64), axis, mode="clip").astype(np.float32)
            for rounded in (np.floor, np.ceil)
        )
        with np.errstate(invalid="ignore", over="ignore"):
            values = low + (high - low) * (places - np.floor(places)).reshape(-1, *[1] * (2 - axis))
    out[:, :: -1 if flip else 1] = values if out.dtype.kind == "f" else values + half
