"""The spec of an image, and the part of the image that it keeps."""

from __future__ import annotations

import hashlib
import math
import struct
from typing import Any, Literal, NamedTuple

import numpy as np

from streamrec.decode._columns import Column, Ragged
from streamrec.decode._encoded_images import EncodedImages
from streamrec.decode._specs import Encoded

MAX_PIXELS = 1 << 27
"""Height times width of one image, as it is stored or resized."""

# The random crop of Inception's training, which most image models have kept.
_LEAST_AREA = 0.08
_WIDEST_RATIO = 4 / 3
_TRIES = 10
_DRAWS = struct.Struct("<32H")


class Window(NamedTuple):
    """A part of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int
    is_flipped: bool = False


class Image(Encoded):
    """A JPEG or PNG file inside a bytes feature, as `tf.io.decode_image` reads it. Needs the `images` extra.

    `shape` is the stored height and width, and the number of channels to give. None takes what the file has.
    The column is one array `(rows, height, width, channels)` if those are known, and otherwise `Arrays`.

    `dtype` is uint8 or uint16. It may also be float32 for one channel whose four bytes are stored as an RGBA
    PNG, as TensorFlow Datasets stores depth.

    `resize=(height, width)` scales each image bilinearly, as `tf.image.resize` does. With `crop="center"` it
    scales the largest central part that has those proportions. With `crop="random"` it scales a random part,
    and mirrors half of the rows. Those choices follow from the read's `seed` and `epoch`, and from the row.
    """

    shape: tuple[int | None, int | None, int | None]
    resize: tuple[int, int] | None
    crop: Literal["center", "random"] | None

    def __init__(
        self,
        shape: Any = (None, None, 3),
        dtype: Any = "uint8",
        resize: Any = None,
        crop: Literal["center", "random"] | None = None,
    ) -> None:
        self._set(_kind="bytes", dtype=_checked_dtype(dtype), crop=crop)
        self._set(shape=_checked_sizes(shape, "shape", ("height", "width", "channels")))
        self._set(resize=None if resize is None else _checked_sizes(resize, "resize", ("height", "width")))
        channels = self.shape[2]
        if channels not in (None, 1, 2, 3, 4):
            raise ValueError(f"an image has 1 to 4 channels, which come last in its shape, not {channels}")
        if self.dtype == "float32" and channels != 1:
            raise ValueError(
                "float32 is for one channel that is stored as the four bytes of an RGBA PNG."
                " For other images, read uint8 and convert it in a transform or in the model"
            )
        if self.resize is not None and None in self._output_shape:
            raise ValueError("resize needs a height and a width, and the number of channels in shape")
        if crop not in (None, "center", "random"):
            raise ValueError(f"crop must be None, 'center' or 'random', not {crop!r}")
        if crop is not None and resize is None:
            raise ValueError("crop needs resize=(height, width), the size of the result")

    @property
    def _output_shape(self) -> tuple[int | None, ...]:
        return self.shape if self.resize is None else (*self.resize, self.shape[2])

    @property
    def _shares_limit(self) -> bool:
        return True

    def _decode_values(self, cells: Ragged, *others: Any) -> Column:
        return EncodedImages(cells.values, (self,))

    def _window(self, height: int, width: int, seed: int) -> Window:
        """The part to resize, of an image of that size."""
        if self.crop == "random":
            return _random_window(height, width, seed)
        if self.crop == "center" and self.resize is not None:
            return _central_window(height, width, self.resize[1] / self.resize[0])
        return Window(0, 0, height, width)


def _central_window(height: int, width: int, ratio: float) -> Window:
    kept_height = max(1, min(height, round(width / ratio)))
    kept_width = max(1, min(width, round(height * ratio)))
    return Window((height - kept_height) // 2, (width - kept_width) // 2, kept_height, kept_width)


def _random_window(height: int, width: int, seed: int) -> Window:
    # A hash, because its numbers are the same under every version of numpy and Python.
    draws = _DRAWS.unpack(hashlib.blake2b(seed.to_bytes(8, "little")).digest())
    is_flipped = bool(draws[-1] & 1)
    for attempt in range(_TRIES):
        area = height * width * (_LEAST_AREA + (1 - _LEAST_AREA) * draws[2 * attempt] / 0xFFFF)
        ratio = _WIDEST_RATIO ** (2 * draws[2 * attempt + 1] / 0xFFFF - 1)
        kept_height, kept_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < kept_height <= height and 0 < kept_width <= width:
            top = (height - kept_height + 1) * draws[-2] >> 16
            left = (width - kept_width + 1) * draws[-3] >> 16
            return Window(top, left, kept_height, kept_width, is_flipped)
    ratio = min(max(width / height, 1 / _WIDEST_RATIO), _WIDEST_RATIO)
    return _central_window(height, width, ratio)._replace(is_flipped=is_flipped)


def _checked_dtype(dtype: Any) -> str:
    try:
        name: str = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = ""
    if name not in ("uint8", "uint16", "float32"):
        raise ValueError(f"the dtype of an image is uint8, uint16 or float32, not {dtype!r}")
    return name


def _checked_sizes(sizes: Any, what: str, names: tuple[str, ...]) -> tuple[int | None, ...]:
    """The sizes as a tuple, with None for -1."""
    if not (
        isinstance(sizes, list | tuple)
        and len(sizes) == len(names)
        and all(size is None or type(size) is int or isinstance(size, np.integer) for size in sizes)
    ):
        raise TypeError(f"{what} must be ({', '.join(names)}), not {sizes!r}")
    checked = tuple(None if size in (None, -1) else int(size) for size in sizes)
    known = [size for size in checked[:2] if size is not None]
    if min(known, default=1) < 1 or math.prod(known) > MAX_PIXELS:
        raise ValueError(f"{what} {sizes!r} must have at least one pixel, and at most {MAX_PIXELS}")
    return checked
