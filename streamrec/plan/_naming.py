"""Fitting a ledger to the sources of this run, which may have been added to, narrowed or moved."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from streamrec._options import Options
from streamrec._threads import io_pool
from streamrec.discovery._source import Source
from streamrec.discovery._steps import Steps, collect, patiently
from streamrec.plan._ledger import DISPLACED, Ledger, LedgerState, name_in
from streamrec.plan._line import Line
from streamrec.plan._names import Names, folders_up_from, shared_folder
from streamrec.plan._probe import Probe
from streamrec.storage._backends import backend_for
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Policy
from streamrec.storage._urls import beside

_T = TypeVar("_T")

_SAMPLES = 16
_SOURCES_TRIED = 8


class Naming:
    """Gives a source's files the names that the ledger has for them."""

    def __init__(
        self, source: Source, options: Options, policy: Policy, probe: Callable[[Entry], Probe]
    ) -> None:
        self._source = source
        self._options = options
        self._policy = policy
        self._probe = probe
        self._parts = {part.own_folder(): part for part in source.paths}

    async def fitted(self, ledger: Ledger, *, is_merged: bool) -> Ledger:
        """The ledger to go on with. One that `is_merged` from other shards keeps only this shard's lines."""
        state, is_sharded = ledger.state, self._options.shard[1] > 1
        anchor, sources = await self._anchor(), tuple(sorted(self._parts))
        if state.names is not None:
            names = await self._after_any_move(state, state.names, anchor, sources)
        elif not state.serial:
            names = Names(anchor, anchor, sources)
        else:  # Version 1 sharded by the whole name.
            base = await self._base_of_version_1(state, anchor, sources)
            names = Names(base, anchor, sources, (base,))
        before = names._replace(roots=()) if is_merged else names
        names = before.with_sources(anchor, sources, is_sharded=is_sharded)
        if names.base != before.base or (is_merged and is_sharded):
            ledger = Ledger(await io_pool.run(self._rewritten, state, before, names))
        ledger.set_names(names)
        for part in self._source.paths:
            part.name_from(names.base)
        self._source_of = names.source_finder()
        self.names = names
        return ledger

    def covers(self, name: str) -> bool:
        """Whether the file would lie in one of this run's sources."""
        return self._source_of(name) is not None

    def location_of(self, name: str) -> tuple[str, str]:
        """Where a file that `covers` accepts is, and the source that it lies in."""
        return self._location(self.names, name, self._source_of(name) or "")

    def _location(self, names: Names, name: str, source: str) -> tuple[str, str]:
        text, path = self._parts[source].text, names.path_of(name)
        if path + "/" == source:
            return text, source
        # A URL as it was given may have a login, which the ledger must not store.
        part = self._parts[source]
        root = text if part.folder_of(text) == source else part.fixed_root
        return beside(text, f"{root.rstrip('/')}/{path[len(source) :]}" if "://" in source else path), source

    async def _anchor(self) -> str:
        """The folder from which a new ledger names the files."""
        parts = self._source.paths
        if len(parts) > 1:
            return shared_folder("/".join([*part.root_components(), ""]) for part in parts)
        (part,) = parts
        found = await self._ask(part.resolve)
        if isinstance(found, Entry):
            return shared_folder([part.folder_of(part.text)[:-1]])
        if part.is_pattern and found.root == part.text:  # A folder whose name only looks like a pattern.
            self._parts = {part.folder_of(part.text): part}
        return part.folder_of(found.root)

    async def _ask(self, request: Callable[[], _T]) -> _T:
        def steps() -> Steps[list[_T]]:
            yield [(yield from patiently(request))]

        answers: list[list[_T]] = await collect(
            steps, self._policy, self._source.paths[0].path, restart=False
        )
        return answers[0][0]

    async def _after_any_move(
        self, state: LedgerState, names: Names, anchor: str, sources: tuple[str, ...]
    ) -> Names:
        if names.sources == sources == (names.base,) and anchor != names.base:
            return names._replace(base=anchor)  # It was absent then, and has turned out to be a file.
        moved = names.moved_to(anchor, sources)
        if moved is not None and self._options.files == "immutable":
            same, other, _ = await self._evidence(state, moved)
            if other and not same:  # Another folder, whose files have the same names.
                return names
        return moved or names

    async def _base_of_version_1(self, state: LedgerState, anchor: str, sources: tuple[str, ...]) -> str:
        """Such a ledger does not say. It is `anchor`, unless the sources have changed since."""
        own = [part.own_folder() for part in self._source.paths[:_SOURCES_TRIED]]
        plausible = None
        for base in dict.fromkeys([anchor, *itertools.chain(*map(folders_up_from, own))]):
            same, _, covered = await self._evidence(state, Names(base, anchor, sources))
            if same:
                return base
            plausible = base if covered and plausible is None else plausible
        return anchor if plausible is None else plausible

    async def _evidence(self, state: LedgerState, names: Names) -> tuple[int, int, int]:
        """Of some recent lines: how many lead to the same file, to another, and into the sources at all."""
        same = other = covered = 0
        source_of = names.source_finder()
        for name, line in await io_pool.run(_samples, state):
            if (source := source_of(name)) is None:
                continue
            covered += 1
            location, _ = self._location(names, name, source)
            if entry := await self._ask(lambda: backend_for(location).file(location, name)):  # noqa: B023
                async with self._probe(entry) as probe:
                    is_same = await probe.head() == line.place.head
                same, other = same + is_same, other + (not is_same)
            if same:
                break
        return same, other, covered

    def _rewritten(self, state: LedgerState, before: Names, names: Names) -> LedgerState:
        """Blocking. Every shard keeps the lines of absent sources, whose shards are not known yet."""
        rename, source_of = before.renamer(names), names.source_finder()
        is_mine = names.shard_test(*self._options.shard)
        lines = ((rename(key), row) for key, row in state.packed())
        return state.rebuilt(
            (key, row) for key, row in lines if is_mine(name_in(key)) or not source_of(name_in(key))
        )


def _samples(state: LedgerState) -> list[tuple[str, Line]]:
    lines = state.where(lambda rows: np.not_equal(rows["head"], 0), lambda name: DISPLACED not in name)
    return list(itertools.islice(lines, _SAMPLES))
