"""Cutting a stream of bytes into checked frames. It does no I/O, and is fed by its caller."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from streamrec import _kernel
from streamrec._errors import CorruptError, Error, LimitError, TruncatedError, printable
from streamrec._kernel import ScanStatus
from streamrec.records import _detect
from streamrec.records._codecs import PLAIN, normalize_compression
from streamrec.records._frames import Break, Frames, Position, Signal, Skip
from streamrec.records._header import (
    FRAME_OVERHEAD,
    HEADER_SIZE,
    claimed_length,
    payload_length,
    repaired_length,
)
from streamrec.records._inflater import CUT_HINT, Inflater
from streamrec.records._search import find_frame
from streamrec.records._window import ByteSource, Steps, Window

if TYPE_CHECKING:
    from streamrec.records._index import Index

DEFAULT_MAX_RECORD_SIZE = 1 << 30

_WALK_SIZE = 1 << 20
_WALK_SIZE_AFTER_SEEK = 1 << 10
_WALK_STEPS_A_CALL = 16
# Frames from this size on are cheaper to seek over than to read: on quick storage, and on slow.
_SEEK_OVER = 64 << 10
_SEEK_OVER_WHEN_SLOW = 8 << 20
_FILE_START = Position()


def record_too_large(length: int, limit: int, **place: Any) -> LimitError:
    reason = f"a record of {length:,} bytes is over the limit of {limit:,} that max_record_size sets"
    return LimitError(reason, limit=limit, option="max_record_size", **place)


class FrameReader:
    """Reads the frames of one file, from `start`.

    Every good frame before damage is given first. Then a call raises, or with `salvage` gives a `Skip`.
    Skips and positions do not depend on chunking or on the sizes asked for. A start exactly at damage in
    compressed data cannot tell whether that was reported, so it may repeat it as an empty `Skip`.

    With `growing`, the end of the input is a pause. `on_member` gets the stored and the inflated offset
    of each compressed member.
    """

    def __init__(
        self,
        input: ByteSource,
        path: str,
        *,
        compression: str | None = "auto",
        verify: bool = True,
        salvage: bool = False,
        max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
        growing: bool = False,
        start: Position = _FILE_START,
        index: Index | None = None,
        on_member: Callable[[int, int], None] | None = None,
    ) -> None:
        self.path = path
        self.position = self._start = start
        self.codec: str | None = None
        self._compression = normalize_compression(compression)
        self._verify = verify
        self._salvage = salvage
        self._max_record_size = min(max_record_size, 1 << 62)
        self._index = index
        self._on_member = on_member
        self._raw = self._window = Window(input, growing=growing)
        self._next_size = 0  # Of the next frame, once its header has been checked.
        self._announced: Position | None = None
        self._walk_size = _WALK_SIZE
        self._task: Steps[Skip | None] | None = None  # Slow work that has paused.
        self._failure: BaseException | None = None

    @property
    def input(self) -> ByteSource:
        """The source of stored bytes. A growing file's may be replaced by one at the same position."""
        return self._raw.source

    @input.setter
    def input(self, input: ByteSource) -> None:
        self._raw.source = input

    @property
    def pending_size(self) -> int:
        """The size of the frame being assembled, or 0 until its header has been read."""
        return self._next_size

    @property
    def consumed(self) -> int:
        """How far into the uncompressed data bytes have been taken in, delivered or not."""
        return self._window.base + self._window.hi if self.codec else 0

    def read(self, size: int) -> Frames | Skip | Signal:
        """About `size` bytes of frames, or fewer if the input has no more yet.

        A larger frame comes alone, after an AGAIN that lets the caller make room for `pending_size`.
        """
        while True:
            if (self._task or not self.codec or self._failure) and (answer := self._resume(size)):
                return answer
            if self._next_size > size and self._announced is not self.position:
                self._announced = self.position
                return Signal.AGAIN
            result = self._scan(size, self._verify, -1)
            if isinstance(result, Frames) and self._window.borrows and not self._window.held:
                # A frame across two borrowed pieces has a buffer to itself, and takes the next piece along.
                more = self._scan(size, self._verify, -1) if result.stop - result.start < size // 2 else None
                return result.joined(more) if isinstance(more, Frames) else result
            if result is not None:
                return result

    def pass_over(self, *, records: int | None = None, offset: int | None = None) -> Skip | Signal:
        """Go forward, checking headers only, to the first frame at which either count is reached."""
        for _ in range(_WALK_STEPS_A_CALL):
            if answer := self._resume(_detect.PROBE_SIZE):
                return answer
            here = self.position
            if (records is not None and here.records >= records) or (
                offset is not None and here.offset >= offset
            ):
                return Signal.REACHED
            self._task = self._shortcut(records, offset)
            if self._task:
                continue
            # A scan takes the frames that end within its size, or the next one alone.
            size = self._walk_size if offset is None else min(self._walk_size, offset - here.offset)
            self._walk_size = min(2 * self._walk_size, _WALK_SIZE)
            result = self._scan(size, False, -1 if records is None else min(records - here.records, size))
            if isinstance(result, Signal):
                return result
        return Signal.AGAIN

    def _scan(self, size: int, verify: bool, max_records: int) -> Frames | Signal | None:
        """Take frames from the window. None means that there is more to do at once."""
        window, next_size = self._window, self._next_size
        # If frames are alike, this ends just after a header, which leaves next to nothing to carry over.
        wanted = (
            max((size - HEADER_SIZE) // next_size, 1) * next_size + HEADER_SIZE
            if next_size
            else max(size, HEADER_SIZE)
        )
        stall = window.fill(next_size or HEADER_SIZE, wanted)
        lo = window.lo
        end = min(window.hi, lo + wanted)
        if end - lo < max(next_size, HEADER_SIZE):
            return self._starved(stall)
        spans, footers, stop, status = _kernel.scan_frames(
            window.buffer,
            lo,
            end,
            verify=verify,
            max_record_size=self._max_record_size,
            max_records=max_records,
            base=window.base,
        )
        window.lo = stop
        has_header = status == ScanStatus.INCOMPLETE and end - stop >= HEADER_SIZE
        self._next_size = claimed_length(window.peek(HEADER_SIZE)) + FRAME_OVERHEAD if has_header else 0
        if stop > lo:
            start = self.position
            self.position = Position(window.base + stop, start.records + len(spans), start.numbered)
            return Frames((window.buffer,), spans, footers, start.offset)
        if status != ScanStatus.INCOMPLETE:
            self._task = self._bad_frame(status)
        return None

    def _starved(self, stall: Signal | Break | None) -> Signal | None:
        window = self._window
        if stall is Signal.END and not window.held:
            if window.growing:
                window.restart(window.offset)  # A quiet file holds no buffer.
            return stall
        if window.barrier is not None:
            self._task = self._cut_frame(window.held)
            return None
        assert not isinstance(stall, Break)
        return Signal.UNFINISHED if stall is Signal.END else stall

    def _resume(self, size: int) -> Skip | Signal | None:
        """Go on with slow work. None when there is none left."""
        if self._failure:
            raise self._failure
        if not self._task:
            if self.codec:
                return None
            self._task = self._open(size)
        try:
            return next(self._task)
        except StopIteration as finished:
            self._task = None
            skip: Skip | None = finished.value
            return skip
        except BaseException as error:
            self._failure = error
            raise

    def _open(self, size: int) -> Steps[Skip | None]:
        raw, start = self._raw, self._start
        if self._index and start.offset:  # It has been checked against the file, so this saves a read.
            found = self._index.codec
        else:
            found = yield from self._sniff(
                _detect.PROBE_SIZE if start.offset else max(size, _detect.PROBE_SIZE)
            )
        codec = self._compression
        if codec == "auto":
            codec = PLAIN if found == _detect.UNKNOWN else found
        self.codec = codec
        if found not in (codec, _detect.UNKNOWN):
            state = "not compressed" if found == PLAIN else f"compressed with {found}"
            reason = f"the data is {state}, but compression is {codec!r}. Use {found!r} or 'auto'"
            error = self._damage(CorruptError, reason)
            raw.restart(start.offset)
            raw.barrier = Signal.END
            return Skip(self.path, start.offset, None, reason, error)
        if codec != PLAIN:
            self._window = Window(Inflater(raw, codec, self._on_member), growing=raw.growing)
        if self._index and (self._index.codec != codec or not raw.source.seekable):
            self._index = None
        if start.offset:
            yield from self._go_to_start()
        return None

    def _sniff(self, wanted: int) -> Steps[str]:
        raw = self._raw
        while True:
            stall = raw.fill(wanted, wanted)
            head = bytes(raw.peek(_detect.PROBE_SIZE))
            if raw.barrier is not None:
                return _detect.sniff_whole(head, self.path)
            if found := _detect.sniff(head, final=False):
                return found
            if stall is Signal.END and head and not _detect.is_empty_stream(head):
                yield Signal.UNFINISHED
            elif isinstance(stall, Signal):
                yield stall

    def _go_to_start(self) -> Steps[None]:
        start, window = self._start, self._window
        self._jump_to_member(start.offset)
        while not (yield from window.advance(start.offset, patient=False)):
            if not isinstance(window.barrier, Break):
                reason = f"the data ends at byte {window.offset}, before this offset"
                raise TruncatedError(reason, path=self.path, offset=start.offset)
            self._damage(*window.barrier)
            window.barrier = None

    def _jump_to_member(self, offset: int) -> None:
        """With an index of compressed data, go to the member that holds `offset`, if that saves work."""
        window = self._window
        if self._index and window is not self._raw:
            stored, inflated = self._index.member_at(offset)
            if not window.offset <= offset or inflated > window.base + window.hi:
                self._restart_at_member(stored, inflated)

    def _restart_at_member(self, stored: int, inflated: int) -> None:
        self._raw.jump(stored)
        self._window.source.seek(inflated)
        self._window.restart(inflated)

    def _shortcut(self, records: int | None, offset: int | None) -> Steps[Skip | None] | None:
        """A way forward that is quicker than scanning, if there is one."""
        here, index, window = self.position, self._index, self._window
        if index and (current := index.number_at(here.offset)) is not None:
            target = len(index) if offset is None else index.first_from(offset)
            if records is not None:
                target = min(target, current + records - here.records)
            if target - 1 > current:
                return self._seek_record(index, current, target - 1)
        threshold = _SEEK_OVER_WHEN_SLOW if getattr(self.input, "slow", False) else _SEEK_OVER
        if self._next_size - window.held >= threshold and not window.growing:
            return self._pass_frame()
        return None

    def _seek_record(self, index: Index, current: int, target: int) -> Steps[None]:
        window, here = self._window, self.position
        offset, size = index.frame(target)
        self._next_size = 0
        self._jump_to_member(offset)
        arrived = (yield from window.advance(offset, patient=False)) and (yield from window.hold(HEADER_SIZE))
        if arrived and payload_length(window.peek(HEADER_SIZE)) == size - FRAME_OVERHEAD:
            self.position = Position(offset, here.records + target - current, here.numbered)
            self._next_size = size if size - FRAME_OVERHEAD <= self._max_record_size else 0
            return
        logging.getLogger("streamrec").warning(
            "%s: the index does not match record %d, so it is not used", printable(self.path), target
        )
        self._index = None
        if window is self._raw:
            window.jump(here.offset)
            return
        self._restart_at_member(0, 0)
        while not (yield from window.advance(here.offset)) and isinstance(window.barrier, Break):
            window.barrier = None

    def _pass_frame(self) -> Steps[Skip | None]:
        window, start = self._window, self.position.offset
        if not (yield from window.advance(start + self._next_size)):
            return (yield from self._cut_frame(window.offset - start))
        self._count_frame()
        self._walk_size = _WALK_SIZE_AFTER_SEEK
        return None

    def _count_frame(self) -> None:
        here = self.position
        self.position = Position(self._window.offset, here.records + 1, here.numbered)
        self._next_size = 0

    def _cut_frame(self, held: int) -> Steps[Skip]:
        """The data ends or breaks `held` bytes into a frame."""
        window, size = self._window, self._next_size
        if isinstance(window.barrier, Break):
            error = self._damage(*window.barrier)
        elif size:
            reason = f"the data ends {held} bytes into a frame of {size}. {CUT_HINT}"
            error = self._damage(TruncatedError, reason)
        elif not self.position.offset and (foreign := _detect.foreign_format(bytes(window.peek(held)))):
            error = self._damage(TruncatedError, f"too short for a TFRecord file: it appears to be {foreign}")
        else:
            error = self._damage(TruncatedError, f"the data ends {held} bytes into a header. {CUT_HINT}")
        window.take(window.held)
        return (yield from self._skip_to_frame(error))

    def _bad_frame(self, status: ScanStatus) -> Steps[Skip]:
        window = self._window
        header = window.peek(HEADER_SIZE)
        length = repaired_length(header) if status == ScanStatus.BAD_HEADER else claimed_length(header)
        if status == ScanStatus.BAD_PAYLOAD:
            error = self._damage(CorruptError, "the payload does not match its CRC")
        elif status == ScanStatus.TOO_LARGE:
            error = self._damage(record_too_large, length, self._max_record_size)
        elif length is None:
            error = self._damage(CorruptError, (yield from self._explain_bad_header()))
        else:
            error = self._damage(CorruptError, "the header does not match its CRC: one byte of it is wrong")
        start = window.offset
        if length is None:
            window.take(1)
        elif (yield from window.advance(start + length + FRAME_OVERHEAD)):
            self._count_frame()
            return Skip(self.path, start, window.offset, error.reason, error)
        return (yield from self._skip_to_frame(error))

    def _explain_bad_header(self) -> Steps[str]:
        window, reason = self._window, "the header does not match its CRC"
        if window.offset == 0:
            if not window.growing:
                yield from window.hold(_detect.PROBE_SIZE)
            subject = "it" if self.codec == PLAIN else f"the content of this {self.codec} file"
            if foreign := _detect.foreign_format(bytes(window.peek(_detect.PROBE_SIZE))):
                return f"not a TFRecord file: {subject} appears to be {foreign}"
            return f"not a TFRecord file, or its start is damaged: {reason}"
        if not any(window.peek(HEADER_SIZE)):
            return f"{reason}: it is all zeros, as in a file that was not written to its end"
        if self.position == Position(self._start.offset, 0, False):
            return f"{reason}. Is this offset the start of a frame?"
        return reason

    def _skip_to_frame(self, error: Error) -> Steps[Skip]:
        start, records, _ = self.position
        self._next_size = 0
        yield from find_frame(self._window, self._max_record_size)
        self.position = Position(self._window.offset, records, False)
        return Skip(self.path, start, self._window.offset, error.reason, error)

    def _damage(self, make_error: Callable[..., Error], *details: object) -> Error:
        """The error for the frame at the current position. It is raised unless we are salvaging."""
        offset, records, numbered = self.position
        error = make_error(*details, path=self.path, offset=offset, index=records if numbered else None)
        if not self._salvage:
            raise error
        return error
