"""`start_from`: where a job begins whose sink has no commit yet."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from streamrec._threads import io_pool
from streamrec.commit._destination import Destination, open_destination
from streamrec.commit._log_thread import final_cursor
from streamrec.pipeline._cursor import Cursor
from streamrec.plan._ledger import LedgerState
from streamrec.plan._reshard import merge_ledgers
from streamrec.storage._urls import Url

Origin = Cursor | str | os.PathLike[str]


class StartFrom:
    """A cursor or an old destination, or one of those for each shard of an old job. Making it does no I/O.

    A destination is reached with `storage_options`, or else with its own or those of the job's `output`.
    """

    def __init__(
        self, given: Origin | Sequence[Origin], storage_options: Mapping[str, Any] | None, output: str | None
    ) -> None:
        origins = list(given) if isinstance(given, list | tuple) else [given]
        if not origins:
            raise ValueError("start_from is an empty list: give the destination of every old shard")
        self._origins: list[Cursor | Destination] = []
        for origin in origins:
            if isinstance(origin, str | os.PathLike):
                reach = storage_options or _options_of(origin) or _options_of(output)
                self._origins.append(open_destination(origin, reach))
            elif isinstance(origin, Cursor):
                self._origins.append(origin)
            else:
                kind = type(origin).__name__
                raise TypeError(f"start_from must be a Cursor, a destination or a list of them, not {kind}")

    async def cursor(self) -> Cursor:
        cursors = [old if isinstance(old, Cursor) else await final_cursor(old) for old in self._origins]
        identity, state, *_ = cursors[0]._bookmark
        if len(cursors) == 1 and not (isinstance(state, LedgerState) and identity.get("shard") == "0 of 1"):
            return cursors[0]
        return Cursor(await io_pool.run(merge_ledgers, [cursor._bookmark for cursor in cursors]))


def _options_of(location: object) -> Mapping[str, Any] | None:
    return location.options if isinstance(location, Url) else None
