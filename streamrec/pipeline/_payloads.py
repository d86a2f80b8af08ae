"""The records of a source as columns of payloads, for copying or surveying them with no object for each."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator
from typing import Any

from streamrec.decode._bytes import Bytes
from streamrec.engine._accept import Trail
from streamrec.engine._bundle import Bundle
from streamrec.pipeline._source_stream import SourceStream
from streamrec.stages import _read


class PayloadStream(SourceStream[tuple[str, Bytes]]):
    """Gives the path of a file and some of its records, as they were loaded. It keeps no cursor.

    A batch has a fixed number of records. These have no more bytes than one read, however large records are.
    """

    def _read(self) -> Coroutine[Any, Any, None]:
        return _read.read_records(self._scheduler, self._plan, keeps_payloads=True)

    def _unpack(self, result: tuple[Bundle, Trail, range]) -> Iterator[tuple[str, Bytes]]:
        bundle, trail, rows = result
        if rows and not rows.start:  # The bundle comes once for each range of its rows.
            self._count(trail, range(len(bundle)))
            payloads, start = bundle.payloads, 0
            for step in bundle.progress:
                if count := len(step.rows):
                    yield step.split.entry.path, payloads[start : start + count]
                    start += count
        if rows.stop == len(bundle):
            self._pass_tail(trail)
