"""What the header of a JPEG or PNG file says. It is read before any memory is set aside for the pixels."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # By colour type.
_PNG_PALETTE = 3
_SRGB_GAMMA = 0.45455
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_MARKERS = (0xC0, 0xC1, 0xC9)
# A scan's header: its length, the number of components, two bytes for each, and a range of coefficients.
_SCAN = re.compile(rb"(?s)\xff\xda\0(?:\x08\x01.{5}|\x0a\x02.{7}|\x0c\x03.{9}|\x0e\x04.{11})")
_BARE_MARKERS = frozenset([0x00, 0x01, *range(0xD0, 0xD9)])  # No length follows these.
_JFIF_MARKER, _ADOBE_MARKER, _SCAN_MARKER = 0xE0, 0xEE, 0xDA
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_DAMAGED = "the image's header is damaged or cut short"
_MOST_SEGMENTS = 1 << 16  # Before the pixels. A file of nothing but tiny segments would take long to walk.
_FIRST_ARITHMETIC_MARKER = 0xC9
# Twice what the formats allow. With Huffman codes, 64 pixels take a bit; deflate shrinks 1,032 times at best.
_MOST_JPEG_PIXELS_A_BYTE, _MOST_PNG_BITS_A_BYTE = 2 * 64 * 8, 2 * 1032 * 8
_OTHER_FORMATS = {b"GIF8": "a GIF", b"RIFF": "a WebP", b"BM": "a BMP", b"II*\0": "a TIFF", b"MM\0*": "a TIFF"}


class BrokenImage(Exception):
    """The file cannot be decoded, does not fit its spec, or goes past `limit`."""

    def __init__(self, reason: str, limit: int | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.limit = limit


class Header(NamedTuple):
    format: Literal["jpeg", "png"]
    height: int
    width: int
    channels: int  # What TensorFlow gives when it is not asked for a number.
    bits: int
    most_pixels_a_byte: float  # A file with more cannot be whole.
    has_palette: bool = False
    has_clear_colours: bool = False  # Of a PNG, whose decoder then adds an alpha channel.
    gamma: float = 1.0  # Of a PNG that states one.
    inks: Literal["cmyk", "inverted"] | None = None  # Of a JPEG for print. Adobe's programs invert them.


def read_header(file: memoryview) -> Header:
    """Raises BrokenImage."""
    try:
        if bytes(file[:3]) == b"\xff\xd8\xff":
            header = _jpeg_header(file)
        elif file[:8] == _PNG_SIGNATURE:
            header = _png_header(file)
        else:
            start = bytes(file[:8])
            found = next((name for magic, name in _OTHER_FORMATS.items() if start.startswith(magic)), None)
            found = f"{found} file" if found else f"bytes that start with {start!r}" if start else "no bytes"
            raise BrokenImage(f"expected a JPEG or PNG file, found {found}")
    except (struct.error, IndexError, KeyError):
        raise BrokenImage(_DAMAGED) from None
    if not header.height or not header.width:
        raise BrokenImage("the image has no pixels")
    return header


def _jpeg_header(file: memoryview) -> Header:
    marker, start, _ = next(_jpeg_segments(file, _FRAME_MARKERS))
    if marker == _SCAN_MARKER:
        raise BrokenImage("the JPEG does not state its size")
    bits, height, width, components = _FRAME.unpack_from(file, start)
    density = _MOST_JPEG_PIXELS_A_BYTE if marker < _FIRST_ARITHMETIC_MARKER else math.inf
    header = Header("jpeg", height, width, 1 if components == 1 else 3, bits, density)
    if components != 4:
        return header
    starts = (start for marker, start, _ in _jpeg_segments(file, [_ADOBE_MARKER]) if marker == _ADOBE_MARKER)
    is_inverted = any(bytes(file[start : start + 5]) == b"Adobe" for start in starts)
    return header._replace(inks="inverted" if is_inverted else "cmyk")


def tidied_jpeg(file: memoryview) -> bytes:
    """The same picture, without the flaws in its header that libjpeg warns of and then ignores."""
    parts, is_sequential = [bytes(file[:2])], False
    for marker, start, stop in _jpeg_segments(file, range(256)):
        segment = bytes(file[start - 4 : stop])
        is_sequential |= marker in _SEQUENTIAL_MARKERS
        if marker == _JFIF_MARKER and segment[4:9] == b"JFIF\0":
            segment = segment[:9] + b"\1" + segment[10:]  # The only version.
        elif marker == _SCAN_MARKER and is_sequential and (scan := _SCAN.match(segment)):
            segment = segment[: scan.end() - 3] + b"\0\x3f\0" + segment[scan.end() :]  # All coefficients.
        parts.append(segment)
    return b"".join(parts)


def has_all_scans(file: memoryview) -> bool:
    """Whether a JPEG's scans promise every bit of every coefficient. A cut between them breaks that."""
    (marker, start, _), *_, (_, first_scan, _) = _jpeg_segments(file, _FRAME_MARKERS)
    promised = 0
    for scan in _SCAN.finditer(file, first_scan - 4):
        first, last, bits = scan[0][-3:]
        promised += scan[0][4] * (
            64 if marker in _SEQUENTIAL_MARKERS else (last - first + 1) * (not bits & 15)
        )
    return promised >= 64 * file[start + _FRAME.size - 1]


def _jpeg_segments(file: memoryview, wanted: Container[int]) -> Iterator[tuple[int, int, int]]:
    """The marker of each wanted segment, and where its content starts and stops. Last come the pixels."""
    position = 2
    for _ in range(_MOST_SEGMENTS):
        if position + _SEGMENT.size > len(file):
            raise BrokenImage(_DAMAGED)
        lead, marker, length = _SEGMENT.unpack_from(file, position)
        if lead != 0xFF or marker == 0xFF:  # Decoders step over padding and stray bytes.
            position += 1
        elif marker == _SCAN_MARKER:
            yield marker, position + 4, len(file)
            return
        elif marker in _BARE_MARKERS:
            position += 2
        else:
            if marker in wanted:
                yield marker, position + 4, position + 2 + max(2, length)
            position += 2 + length
    raise BrokenImage(f"the JPEG has more than {_MOST_SEGMENTS} segments before its pixels")


def _png_header(file: memoryview) -> Header:
    name, width, height, bits, colour_type = struct.unpack_from(">4sIIBB", file, 12)
    if name != b"IHDR":
        raise BrokenImage("the PNG does not state its size")
    channels, has_palette = _PNG_CHANNELS[colour_type], colour_type == _PNG_PALETTE
    position, gamma, is_clear = len(_PNG_SIGNATURE), None, False
    density = _MOST_PNG_BITS_A_BYTE / max(bits, 1)
    for _ in range(_MOST_SEGMENTS):
        length, name = struct.unpack_from(">I4s", file, position)
        if name == b"IDAT":
            return Header("png", height, width, channels, bits, density, has_palette, is_clear, gamma or 1.0)
        if name == b"tRNS":
            channels, is_clear = 4 if has_palette else channels, True
        elif name == b"sRGB":
            gamma = _SRGB_GAMMA
        elif name == b"gAMA":
            gamma = gamma or struct.unpack_from(">I", file, position + 8)[0] / 1e5
        position += 12 + length
    raise BrokenImage(f"the PNG has more than {_MOST_SEGMENTS} chunks before its pixels")
