"""Returning to a place in a file, and checking on the way that it is still the same file."""

from __future__ import annotations

from streamrec import _kernel
from streamrec.pipeline._open_file import Gap, OpenFile, damaged_at
from streamrec.pipeline._place import Place
from streamrec.pipeline._steps import Chunk, before_last_frame

_SEAL_BYTES = 4096


async def catch_up(file: OpenFile, place: Place, *, thorough: bool = False) -> bool:
    """Go to a place reached earlier, and tell whether the file still holds what was read then.

    That is judged by the frame before the place, or if `thorough` by all frames up to it.
    """
    try:
        if await _replay(file, place, thorough):
            return True
        await file.reopen()
        verdict = await _replay(file, place, thorough)
        if verdict is None and thorough and place.last_size:
            verdict = await _replay(file, place, False)  # Records that rotted after use prove nothing.
        return bool(verdict)
    finally:
        file.release()


async def _replay(file: OpenFile, place: Place, thorough: bool) -> bool | None:
    """None where new damage is in the way."""
    if not thorough and not place.last_size:
        file.start_at(place)
        return True
    reached = file.origin if thorough else before_last_frame(place)
    file.start_at(reached, salvage=thorough and place.gaps)
    while reached.offset < place.offset:
        item = await file.advance(file.read)
        if isinstance(item, Chunk):
            rows = item.rows_before(place.offset)
            reached = item.place_after(rows - 1)
            if rows < len(item):
                file.ahead.append(item.cut(rows, len(item)))
        elif isinstance(item, Gap) and place.gaps:
            reached = file.place = item.place
        else:
            return None if damaged_at(item) is not None else False
    same_frame = not place.last_size or reached.last_crc == place.last_crc
    return same_frame and (reached.offset, reached.digest) == (place.offset, place.digest)


async def seal(file: OpenFile, stored_position: int) -> int:
    """A checksum of the stored bytes that lead up to a position."""
    return _kernel.crc32c(await file.stored_bytes(max(0, stored_position - _SEAL_BYTES), stored_position))
