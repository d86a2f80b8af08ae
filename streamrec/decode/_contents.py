"""What the values of a bytes feature turn out to be: images, tensors, or neither."""

from __future__ import annotations

from collections.abc import Iterable

from streamrec.decode._identify import tensor_in
from streamrec.decode._image import MAX_PIXELS, Image
from streamrec.decode._image_headers import BrokenImage, Header, read_header
from streamrec.decode._specs import Serialized

_MOST_SHAPES = 2  # To tell one from several.


def image_header(value: bytes | memoryview) -> Header | None:
    """The header of a JPEG or PNG file that is within the limit, and None for any other bytes."""
    try:
        header = read_header(memoryview(value))
    except BrokenImage:
        return None
    return header if header.height * header.width <= MAX_PIXELS else None


class Contents:
    """Looks at the values of one feature, for as long as they are all images or all tensors of one dtype."""

    def __init__(self) -> None:
        self._is_plain = False
        self._sizes: set[tuple[int, ...]] = set()  # Of images.
        self._channels: set[int] = set()
        self._bits = 0
        self._dtype: str | None = None  # Of tensors.
        self._shapes: set[tuple[int, ...]] = set()

    def add(self, values: Iterable[bytes | memoryview]) -> None:
        self._is_plain = self._is_plain or not all(self._add_image(v) or self._add_tensor(v) for v in values)

    def _add_image(self, value: bytes | memoryview) -> bool:
        if self._shapes or (header := image_header(value)) is None:
            return False
        if len(self._sizes) < _MOST_SHAPES:
            self._sizes.add((header.height, header.width))
        self._channels.add(header.channels)
        self._bits = max(self._bits, header.bits)
        return True

    def _add_tensor(self, value: bytes | memoryview) -> bool:
        if self._sizes or (array := tensor_in(bytes(value))) is None:
            return False
        dtype = "bytes" if array.dtype == object else array.dtype.name
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(array.shape)
        self._dtype = self._dtype or dtype
        return dtype == self._dtype

    def spec(self) -> Image | Serialized | None:
        """The spec that decodes each of the values, if there is one."""
        if self._is_plain or not (self._sizes or self._shapes):
            return None
        if self._shapes:
            return Serialized(self._dtype, min(self._shapes) if len(self._shapes) == 1 else None)
        size = min(self._sizes) if len(self._sizes) == 1 else (None, None)
        channels = min(self._channels) if len(self._channels) == 1 else 3
        return Image((*size, channels), "uint16" if self._bits > 8 else "uint8")
