"""Holding a first listing against a large ledger: which files are as they were left, and which are absent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from streamrec import _pages
from streamrec.discovery._versions import (
    IGNORED,
    UNKNOWN,
    Keys,
    Numbers,
    keys_of,
    number_of,
    place_of,
    places_of,
)
from streamrec.plan._ledger import LedgerState
from streamrec.plan._line import STATES, Line
from streamrec.plan._table import Rows
from streamrec.storage._entry import Entry


class Roll:
    """A roll call of the lines in a state's table. The few in its journal are left to the plan. It blocks."""

    def __init__(self, state: LedgerState, is_mine: Callable[[str], bool] | None) -> None:
        self._state, self._is_mine = state, is_mine
        count = sum(len(block.rows) for block in state.table.blocks)
        keys, versions = _pages.zeros(count, np.int64), _pages.zeros(count, np.uint64)
        self._spans, start = {}, 0
        for block in state.table.blocks:
            rows = block.rows
            span = self._spans[block] = slice(start, start := start + len(rows))
            is_finished = (rows["state"] == STATES.index("done")) & (rows["gone"] == 0)
            keys[span], versions[span] = (
                keys_of(block.names()) * block.is_live(),
                rows["version"] * is_finished,
            )
        self._rows = keys.argsort().astype(np.uint32)
        keys[:] = keys[self._rows]
        versions[:] = versions[self._rows]
        self._keys, self._versions = keys, versions
        self._versions[places_of(keys_of(list(state.changes())), self._keys)[0]] = UNKNOWN
        self._is_present = np.zeros(len(keys), bool)

    def recall(self, names: Sequence[str], keys: Keys) -> Numbers:
        """Note that these files are there, and give the versions in which they were finished."""
        places, is_known = places_of(keys, self._keys)
        versions = np.zeros(len(names), np.uint64)
        versions[is_known], self._is_present[self._rows[places]] = self._versions[places], True
        if self._is_mine is not None:
            for row in np.flatnonzero(~is_known).tolist():
                versions[row] = UNKNOWN if self._is_mine(names[row]) else IGNORED
        return versions

    def may_have_news(self, entry: Entry) -> bool:
        """Note that a file is there, and tell whether the plan needs to see it."""
        if (place := place_of(entry.name, self._keys.data)) is None:
            return self._is_mine is None or self._is_mine(entry.name)
        self._is_present[self._rows[place]] = True
        return bool(self._versions.item(place) != number_of(entry.version))

    def has_met(self, name: str) -> bool:
        place = place_of(name, self._keys.data)
        return place is not None and bool(self._is_present[self._rows[place]])

    def unmet(
        self, choose: Callable[[Rows], Any], is_wanted: Callable[[str], bool]
    ) -> Iterator[tuple[str, Line]]:
        """As `LedgerState.where`, but without the lines whose files have been noted."""
        return self._state.where(choose, is_wanted, lambda block: ~self._is_present[self._spans[block]])
