"""Putting the pieces of a tensor, or some of its rows, into one array."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from streamrec.checkpoint._catalog import Load, Piece, StoredTensor
from streamrec.checkpoint._slices import box_shape
from streamrec.decode._tensor_proto import Array


def result_shape(tensor: StoredTensor, rows: range | None) -> tuple[int, ...]:
    return tensor.shape if rows is None else (len(rows), *tensor.shape[1:])


def wanted_rows(piece: Piece, rows: range | None) -> range:
    """The rows of the piece, numbered from its own first, that lie in `rows`. A scalar has one row."""
    start, stop = piece.box[0] if piece.box else (0, 1)
    if rows is None:
        return range(stop - start)
    return range(max(rows.start, start) - start, min(rows.stop, stop) - start) or range(0)


def needed_pieces(tensor: StoredTensor, rows: range | None, check_all: bool) -> list[Piece]:
    if rows is None or (check_all and not rows):
        return tensor.pieces
    return [piece for piece in tensor.pieces if wanted_rows(piece, rows)]


def place_in(result: Array, piece: Piece, rows: range | None) -> Array:
    """The view of the result that the piece's wanted rows go to."""
    if not piece.box:
        return result.reshape(1)
    wanted = wanted_rows(piece, rows)
    first = piece.box[0][0] + wanted.start - (rows.start if rows else 0) if wanted else 0
    return result[first : first + len(wanted), *(slice(*span) for span in piece.box[1:])]


def load_by_piece(
    tensor: StoredTensor, rows: range | None, check_all: bool, decode: Callable[[Piece, range], Array]
) -> Load:
    """For elements that vary in size. The result is allocated once the pieces have proved its size.

    `decode` gives a range of a piece's elements, as a flat array.
    """
    decoded: dict[Piece, Array] = {}

    def step(piece: Piece) -> None:
        wanted, row_shape = wanted_rows(piece, rows), box_shape(piece.box)[1:]
        width = math.prod(row_shape)
        values = decode(piece, range(wanted.start * width, wanted.stop * width))
        decoded[piece] = values.reshape(len(wanted), *row_shape)

    def finish() -> Array:
        shape = result_shape(tensor, rows)
        if len(decoded) == 1:
            return decoded.popitem()[1].reshape(shape)
        result = np.empty(shape, tensor.kind.dtype)
        while decoded:
            piece, values = decoded.popitem()
            place_in(result, piece, rows)[...] = values
        return result

    needed = needed_pieces(tensor, rows, check_all)
    return Load([functools.partial(step, piece) for piece in needed], finish)
