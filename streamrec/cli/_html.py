"""The page of `head --html`: records as tables, with their images. It has no script and loads nothing."""

from __future__ import annotations

import base64
import html
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import printable
from streamrec.cli._output import WRONG_CALL, counted, fail
from streamrec.cli._render import Row
from streamrec.decode._contents import image_header
from streamrec.storage._replace import replace_file

_MOST_IMAGES = 8  # Of one feature in one record. They are spread evenly, as a video's frames should be.
_LONGEST_SIDE = 512  # Pixels that were decoded are thinned out to this.
_SHORTEST_SIDE = 4  # Anything smaller is more likely a table of numbers.
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By the number of channels.
_START = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>streamrec head</title>
<style>
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
h2 { font-size: 1em; margin: 2em 0 0.5em; overflow-wrap: anywhere }
table { border-collapse: collapse; font-family: ui-monospace, monospace }
th, td { border-top: 1px solid #8884; padding: 0.3em 1em 0.3em 0; text-align: left; vertical-align: top }
figure { display: inline-block; margin: 0 0.5em 0.5em 0 }
img { display: block; height: 160px; max-width: 480px; object-fit: contain; image-orientation: none }
figcaption { opacity: 0.7 }
</style>
"""  # noqa: E501


def write_page(path: str, records: Iterable[tuple[str, list[Row], Mapping[str, Any]]]) -> None:
    """Each record is a title, its rows, and the whole values of its features."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            start = file.read(1024)
        if start and b"<html" not in start.lower().partition(b"\0")[0]:
            fail(f"{path} is not an HTML page, so it is kept; --html takes the file to write", WRONG_CALL)
    replace_file(path, [part.encode() for part in _page(records)], durable=False)


def _page(records: Iterable[tuple[str, list[Row], Mapping[str, Any]]]) -> Iterator[str]:
    yield _START
    for title, rows, values in records:
        yield f"<h2>{_text(title)}</h2>\n<table>\n"
        unshown = dict(values)
        for name, dtype, brief in rows:
            shown = _figures(unshown.pop(name, None)) or _text(brief)
            yield f"<tr><th>{_text(name)}</th><td>{_text(dtype)}</td><td>{shown}</td></tr>\n"
        yield "</table>\n"
    yield "</html>\n"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _figures(value: Any) -> str:
    images = list(_images_in(value))
    chosen = np.linspace(0, len(images) - 1, min(len(images), _MOST_IMAGES)).round().astype(int).tolist()
    figures = []
    for number in chosen:
        file = images[number] if isinstance(images[number], bytes) else _as_png(images[number])
        header = image_header(file)
        assert header is not None
        height, width = getattr(images[number], "shape", (header.height, header.width))[:2]
        caption = f"{number}: " * (len(images) > 1) + f"{height} high, {width} wide"
        source = f"data:image/{header.format};base64,{base64.b64encode(file).decode()}"
        figures.append(f'<figure><img src="{source}" alt=""><figcaption>{caption}</figcaption></figure>')
    rest = f"<div>{len(chosen)} of {counted(len(images), 'image')}</div>" if len(chosen) < len(images) else ""
    return "".join(figures) + rest


def _images_in(value: Any) -> Iterator[Any]:
    """The image files, and the arrays that look like pixels."""
    if isinstance(value, bytes):
        if image_header(value):
            yield value
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value if isinstance(value, list) else value.flat:
            yield from _images_in(item)
    elif isinstance(value, np.ndarray) and value.dtype in (np.uint8, np.uint16) and value.ndim >= 3:
        height, width, channels = value.shape[-3:]
        if min(height, width) >= _SHORTEST_SIDE and channels in _PNG_COLOUR_TYPES:
            yield from value.reshape(-1, height, width, channels)


def _as_png(pixels: NDArray[Any]) -> bytes:
    """Written here so that `Raw` pixels show without the `images` extra."""
    step = -(-max(pixels.shape[:2]) // _LONGEST_SIDE)
    pixels = pixels[::step, ::step].astype(pixels.dtype.newbyteorder(">"))
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBxxx", width, height, 8 * pixels.itemsize, _PNG_COLOUR_TYPES[channels])
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
