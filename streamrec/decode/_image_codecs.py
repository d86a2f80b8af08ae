"""One JPEG or PNG file to the pixels that TensorFlow gives for it. Both libraries release the GIL."""

from __future__ import annotations

import functools
import importlib
import logging
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._extras import needs_extra
from streamrec.decode._image_headers import BrokenImage, Header, has_all_scans, tidied_jpeg

# libjpeg warns of these and goes on, and the pixels are whole. Its other warnings mean that some are lost.
_HARMLESS = re.compile("extraneous bytes|unknown JFIF revision|Invalid SOS parameters")
_END_OF_JPEG = b"\xff\xd9"
_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # Of red, green and blue, in 2^15ths, as in libpng.

# libpng remarks on every file that is interlaced or has a flawed colour profile. Other callers still hear it.
logging.getLogger("imagecodecs").addFilter(lambda record: record.pathname != __file__)


@functools.cache
def _library(name: str) -> Any:
    with needs_extra("images", "Decoding images"):
        return importlib.import_module(name)


def decode_file(file: memoryview, header: Header, out: NDArray[Any]) -> None:
    """Fill `out`, which has the image's height and width, and the wanted channels and dtype."""
    if out.dtype == np.float32:
        if (header.format, header.channels, header.bits, header.has_palette) != ("png", 4, 8, False):
            raise BrokenImage("expected the bytes of float32 values in an RGBA PNG; for others use uint8")
        out = out.view(np.uint8)
    pixels = _jpeg(file, header, out) if header.format == "jpeg" else _png(file, header, out)
    if pixels is not out:
        _convert(pixels, header, out)


def _jpeg(file: memoryview, header: Header, out: NDArray[Any]) -> NDArray[Any]:
    decode = _library("simplejpeg").decode_jpeg
    colours, channels = ("CMYK", 4) if header.inks else ("GRAY", 1) if out.shape[2] < 3 else ("RGB", 3)
    shape = header.height, header.width, channels
    fits = out.shape == shape and out.dtype == np.uint8 and not header.inks
    pixels = out if fits else np.empty(shape, np.uint8)
    # Some writers leave the end marker out. If the last scan is cut too, the decoder still says so.
    is_ended = file[-2:] == _END_OF_JPEG or not has_all_scans(file)
    ended = file if is_ended else memoryview(b"".join([file, _END_OF_JPEG]))
    try:
        try:
            # TensorFlow uses the fast transform by default. The accurate one differs from it by many levels.
            found = decode(ended, colours, fastdct=True, buffer=pixels, strict=True)
        except ValueError as warning:
            if not _HARMLESS.search(str(warning)):
                raise
            found = _despite_flaws(tidied_jpeg(file), colours, pixels)
    except ValueError as error:
        raise BrokenImage(f"the JPEG cannot be decoded: {error}") from None
    if found.shape != shape:
        raise BrokenImage("the JPEG states two different sizes")
    if not header.inks:
        return pixels
    light = (pixels if header.inks == "inverted" else ~pixels).astype(np.uint16)
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)


def _despite_flaws(tidied: bytes, colours: str, pixels: NDArray[Any]) -> Any:
    """Only the first warning is told, so one that is harmless may hide that the file is also cut short."""
    decode = functools.partial(
        _library("simplejpeg").decode_jpeg, tidied, colours, fastdct=True, buffer=pixels
    )
    try:
        return decode(strict=True)
    except ValueError as warning:
        if not _HARMLESS.search(str(warning)) or tidied.rfind(_END_OF_JPEG) < tidied.rfind(b"\xff\xda"):
            raise
    return decode(strict=False)


def _png(file: memoryview, header: Header, out: NDArray[Any]) -> NDArray[Any]:
    imagecodecs = _library("imagecodecs")
    stored = header.channels, 2 if header.bits > 8 else 1
    try:
        if (out.shape[2], out.itemsize) == stored and not header.has_clear_colours:
            imagecodecs.png_decode(file, out=out[..., 0] if header.channels == 1 else out)
            return out
        pixels: NDArray[Any] = imagecodecs.png_decode(file)
    except (imagecodecs.PngError, ValueError) as error:
        raise BrokenImage(f"the PNG cannot be decoded: {error}") from None
    return pixels.reshape(header.height, header.width, -1)


def _convert(pixels: NDArray[Any], header: Header, out: NDArray[Any]) -> None:
    """Copy pixels into another number of channels or of bits."""
    has, wants = pixels.shape[2], out.shape[2]
    if has != wants:
        colour = pixels[..., : 1 if has < 3 else 3]
        if has >= 3 > wants:
            colour = _grey(colour, header.gamma)[..., np.newaxis]
        converted = np.empty(out.shape, pixels.dtype)
        converted[..., : 1 if wants < 3 else 3] = colour
        if wants % 2 == 0:
            converted[..., -1] = pixels[..., -1] if has % 2 == 0 else np.iinfo(pixels.dtype).max
        pixels = converted
    if pixels.dtype == out.dtype:
        out[...] = pixels
    elif out.dtype == np.uint8:
        out[...] = pixels >> 8
    else:
        out[...] = pixels.astype(np.uint16) * (256 if header.format == "jpeg" else 257)


def _grey(colour: NDArray[Any], gamma: float) -> Any:
    """libpng's arithmetic, which weighs the colours in linear light if the file says how to get there."""
    if 0.95 <= gamma <= 1.05:
        return (colour @ _GREY_WEIGHTS + (1 << 14 if colour.dtype == np.uint16 else 0)) >> 15
    white = np.iinfo(colour.dtype).max
    to_linear, from_linear = (
        (white * (np.arange(white + 1) / white) ** power + 0.5).astype(colour.dtype)
        for power in (1 / gamma, gamma)
    )
    grey = from_linear[(to_linear[colour] @ _GREY_WEIGHTS + (1 << 14)) >> 15]
    return np.where((colour == colour[..., :1]).all(-1), colour[..., 0], grey)
