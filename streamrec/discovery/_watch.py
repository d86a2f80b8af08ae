"""Polling a source for changes, at a cost that does not grow with the number of quiet files."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

import anyio

from streamrec.discovery import _left_out
from streamrec.discovery._overlap import overlapped
from streamrec.discovery._paths import strays_among_logs
from streamrec.discovery._sets import refuse_several_splits
from streamrec.discovery._source import Source
from streamrec.discovery._steps import Steps, collect
from streamrec.discovery._versions import DOUBTED, IGNORED, UNKNOWN, Recall, names_in, number_of
from streamrec.discovery._watch_nodes import Findings, Listed, Node, Repacked, Seen, SourceNode, find_among
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Calls, Policy

_T = TypeVar("_T")

ACTIVE_SECONDS = 300
MAX_GROWING_FILES = 1024
MAX_NEW_FILES = 128
MAX_ACTIVE_FOLDERS = 16
SMALL_FOLDER = 1000
# An idle bucket waits this share of the time that it has been idle between listings, up to the bound.
IDLE_SHARE = 0.1
MAX_IDLE_WAIT_SECONDS = 30

# Shares of one core.
_FILE_SWEEP = 0.01
_MTIME_SWEEP = 0.005
_LISTING_SWEEP = 0.005

_REST_PER_NAME = 1e-5  # Seconds between listings of a big folder that keeps changing.
_USUAL_INTERVAL = 0.25
_SWEEP_WAIT_SECONDS = 0.05  # On a slow mount waiting runs out before the processor time does.
_ACTIVE_WAIT_SECONDS = 0.5
_CATCH_UP_SECONDS = 0.2  # Of each poll, until every recalled file has been looked at.
_APPLIED_AT_ONCE = 1024
_LONGEST_CHARGE = 0.5
_POLLS_PER_PAGE = 4  # Object stores charge for each page of a listing.
_PAGE = 1000
_RETRIES_IN_A_POLL = 3  # Of one request to a server.


class Changes(NamedTuple):
    changed: list[Entry]
    vanished: list[str]
    added: Container[str] = ()  # The names of those changed files that were not there before.
    recalled: int = 0  # How many more files are there, and are taken to be as an earlier run left them.


class _Stray(NamedTuple):
    name: str
    account: _left_out.LeftOut


class _Checked(NamedTuple):
    """The last so many chunks of recalled files have been looked at."""

    chunks: int


_Finding = Seen | Listed | Repacked | _Stray | _Checked


class _Recent(Generic[_T]):
    """The latest few things that were active."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._times: dict[_T, float] = {}

    def touch(self, item: _T) -> None:
        self._times.pop(item, None)
        self._times[item] = time.monotonic()
        if len(self._times) > self._limit:
            del self._times[next(iter(self._times))]

    def newest_first(self) -> list[_T]:
        since = time.monotonic() - ACTIVE_SECONDS
        self._times = {item: touched for item, touched in self._times.items() if touched > since}
        return list(reversed(self._times))


class _Sweep(Generic[_T]):
    """Goes round things in turn, at most once a poll, for `allowance` seconds of processor time a poll."""

    def __init__(self, everything: Callable[[], Iterable[_T]], allowance: float) -> None:
        self._everything = everything
        self._allowance = allowance
        self._credit = 0.0
        self._waiting: Iterator[_T] = iter(())

    def turn(self) -> Iterator[_T]:
        self._credit = min(self._credit, 0.0) + self._allowance  # A costly item is paid off in later polls.
        deadline = time.monotonic() + _SWEEP_WAIT_SECONDS
        for taken in itertools.count():
            if self._credit <= 0 or (started := time.monotonic()) >= deadline:
                return
            thread, spent = threading.get_ident(), time.thread_time()
            if (item := next(self._waiting, None)) is None and not taken:
                self._waiting = iter(self._everything())
                item = next(self._waiting, None)
            if item is None:
                return
            yield item
            moved = threading.get_ident() != thread  # A long poll may, and each thread has its own clock.
            self._credit -= (
                min(time.monotonic() - started, _LONGEST_CHARGE) if moved else time.thread_time() - spent
            )


class Watcher:
    """Finds what changed between polls. The caller sleeps between them.

    Every poll looks at the files and folders that were active lately. The others are swept in turn.
    The files that the first poll can `recall` cost it only their names. The next polls look at each of those
    once, beside their usual work.
    """

    def __init__(
        self, source: Source, policy: Policy, poll_interval: float, recall: Recall | None = None
    ) -> None:
        self._recall = recall
        self._unchecked: list[tuple[Node, bytes]] = []
        self._sources = [SourceNode(path) for path in source.paths]
        self._policy = Policy(policy.timeout, _RETRIES_IN_A_POLL, policy.on_retry)
        self._stats = source.stats
        self._cached = source.cached
        self._has_logs = False
        self._strays: set[str] = set()  # Files beside event files that have not begun with a record.
        self._interval = poll_interval
        self._nodes: dict[Node, None] = {}  # Those on local paths.
        self._by_stem: dict[str, dict[Node, None]] = {}
        for node in self._sources:
            self._by_stem.setdefault(node.stem, {})[node] = None
        self._growing = _Recent[str](MAX_GROWING_FILES)
        self._new = _Recent[str](MAX_NEW_FILES)
        self._folders = _Recent[Node](MAX_ACTIVE_FOLDERS)
        self._urgent = [node for node in self._sources if node.remote] + self._sources[:MAX_ACTIVE_FOLDERS]
        self._started = False
        period = max(poll_interval, _USUAL_INTERVAL)
        self._file_sweep = _Sweep(self._local_files, _FILE_SWEEP * period)
        self._mtime_sweep = _Sweep(lambda: list(self._nodes), _MTIME_SWEEP * period)
        self._listing_sweep = _Sweep(lambda: list(self._nodes), _LISTING_SWEEP * period)

    async def poll(self) -> Changes:
        """The first gives every file that is not recalled. A failure is made up for by the next poll."""
        path = self._sources[0].source.path if self._sources else ""
        if self._started:
            files = [*self._growing.newest_first(), *self._new.newest_first()]
            steps = self._look_around(self._folders.newest_first(), files)
        else:
            steps = self._first_look()
        findings = await collect(lambda: self._without_strays(steps), self._policy, path, restart=False)
        self._started, self._recall = True, None
        return await self._apply(findings)

    @property
    def is_behind(self) -> bool:
        """Whether some recalled files have not been looked at yet, so that the next poll should not wait."""
        return bool(self._unchecked)

    def __contains__(self, name: str) -> bool:
        """Whether the polls so far show a file of this name."""
        return self._home(name) is not None

    def _home(self, name: str) -> Node | None:
        stem = name
        while True:
            for node in tuple(self._by_stem.get(stem, ())):
                if name in node.versions:
                    return node
            if not stem:
                return None
            stem = stem.rpartition("/")[0]

    def _local_files(self) -> Iterator[tuple[Node, str]]:
        return ((node, name) for node in list(self._nodes) for name in node.versions)

    async def look(self, name: str) -> Entry | None:
        """One file as it is now. Later polls take it for active, and still report any change to it."""
        sources = (node.source for node in self._sources)
        entry = await Calls(name, self._policy.timeout).run(find_among, sources, name)
        if node := self._home(name):
            self._growing.touch(name)
            if entry is None:
                node.versions[name] = DOUBTED  # If it comes back unchanged, that is news to the caller.
        return entry and self._cached(entry)

    def _first_look(self) -> Findings:
        entries = []
        for node in self._sources:
            for step in node.scan(self._recall):
                if isinstance(step, Seen) and step.entry:
                    entries.append(step.entry)
                yield step
        if not any(node.source.is_pattern for node in self._sources):
            refuse_several_splits(entries)

    def _without_strays(self, steps: Steps[_Finding]) -> Steps[_Finding]:
        """Beside event files, a file with another kind of name counts only once it begins with a record."""
        unjudged: dict[str, Entry] = {}
        for step in steps:
            if isinstance(step, Seen) and step.entry and step.node.has_defaults:
                self._has_logs = self._has_logs or _left_out.is_event_file(step.name)
                if step.name in self._strays or step.name not in step.node.versions:
                    unjudged[step.name] = step.entry
            yield step
        if self._has_logs:
            strays = yield from strays_among_logs(list(unjudged.values()))
            yield from (_Stray(name, account) for name, account in strays.items())

    def _look_around(self, folders: list[Node], files: list[str]) -> Steps[_Finding]:
        scanned: set[Node] = set()

        def scan(node: Node) -> Findings:
            if node not in scanned and not node.dropped:
                scanned.add(node)
                yield from node.scan()

        roots = [root for node in self._urgent for root in node.listed.children.values()]
        for node in (*self._urgent, *roots, *folders):
            if node not in scanned and self._is_due(node):
                yield from scan(node)
        deadline = time.monotonic() + _ACTIVE_WAIT_SECONDS
        yield from (self._check(name) for name in files if time.monotonic() < deadline)
        for node in self._mtime_sweep.turn():
            if node not in scanned and self._is_rested(node) and node.looks_changed():
                yield from scan(node)
        if self._unchecked:
            yield from self._catch_up()
            return
        for node in self._listing_sweep.turn():
            yield from scan(node)
        for node, name in self._file_sweep.turn():
            yield node.check(name) if not node.dropped and name in node.versions else None

    def _catch_up(self) -> Steps[_Finding]:
        deadline, count = time.monotonic() + _CATCH_UP_SECONDS, 0
        for node, chunk in reversed(self._unchecked):
            names = [name for name in names_in(chunk) if node.versions.get(name) not in (UNKNOWN, IGNORED)]
            yield from overlapped(node.check_recalled, names)
            count += 1
            if time.monotonic() > deadline:
                break
        yield _Checked(count)

    def _is_due(self, node: Node) -> bool:
        if node.remote:
            pages = 1 + node.listed.size // _PAGE
            now = time.monotonic()
            idle_wait = min((now - node.changed_at) * IDLE_SHARE, MAX_IDLE_WAIT_SECONDS)
            return now - (node.listed_at or 0) >= max(self._interval * _POLLS_PER_PAGE * pages, idle_wait)
        return node.listed.size <= SMALL_FOLDER or (self._is_rested(node) and node.looks_changed())

    def _is_rested(self, node: Node) -> bool:
        rest = node.listed.size * _REST_PER_NAME
        return node.listed.size <= SMALL_FOLDER or time.monotonic() - (node.listed_at or 0) >= rest

    def _check(self, name: str) -> Seen | None:
        if (node := self._home(name)) is None or node.remote:
            return None
        return node.check_recalled(name) if self._unchecked else node.check(name)

    async def _apply(self, findings: list[_Finding]) -> Changes:
        news: dict[str, Entry | None] = {}
        fresh: dict[str, float] = {}
        strays: dict[str, _left_out.LeftOut] = {}
        recalled, unchecked = 0, list[tuple[Node, bytes]]()
        # Packing comes first, since it holds what was known when the poll began.
        for finding in [finding for finding in findings if type(finding) is Repacked]:
            node, packed, included = finding
            node.versions.replace(packed, included or {})
            if included is None:
                recalled += int((packed.versions != IGNORED).sum())
                unchecked += [] if node.remote else [(node, chunk) for chunk in packed.chunks]
            await anyio.lowlevel.checkpoint()
        self._unchecked += unchecked
        for count, each in enumerate(findings, 1):
            if isinstance(each, _Stray):
                strays[each.name] = each.account
            elif isinstance(each, _Checked):
                del self._unchecked[len(self._unchecked) - each.chunks :]
            elif isinstance(each, Listed) and not each.node.dropped:
                await self._note_listing(each, news)
            elif isinstance(each, Seen) and not each.node.dropped:
                self._note_seen(each, news, fresh)
            if count % _APPLIED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
        for name in reversed(heapq.nlargest(MAX_NEW_FILES, reversed(fresh), key=fresh.__getitem__)):
            self._new.touch(name)
            if home := self._home(name):
                self._folders.touch(home)
        self._set_aside(strays, news)
        changed = sorted(filter(None, news.values()), key=attrgetter("name"))
        vanished = [name for name, entry in news.items() if entry is None]
        return Changes(list(map(self._cached, changed)), vanished, fresh, recalled)

    def _note_seen(self, seen: Seen, news: dict[str, Entry | None], fresh: dict[str, float]) -> None:
        node, name, entry = seen
        node.changed_at = time.monotonic()
        if entry is None:
            self._forget(node, name, news)
            return
        if name in self:
            self._growing.touch(name)
        else:
            fresh[name] = entry.mtime or 0
        node.versions[name], news[name] = number_of(entry.version), entry

    def _set_aside(self, strays: dict[str, _left_out.LeftOut], news: dict[str, Entry | None]) -> None:
        """Take the strays out of `news`, whether they have come, changed or gone."""
        _left_out.count(
            (account for name, account in strays.items() if name not in self._strays), self._stats
        )
        for name in [name for name in self._strays if name in news]:
            self._strays.remove(name)
            if news[name] is None:
                del news[name]
        self._strays.update(strays)
        for name in strays:
            news.pop(name, None)

    async def _note_listing(self, listed: Listed, news: dict[str, Entry | None]) -> None:
        node = listed.node
        gone = [child for key, child in node.listed.children.items() if key not in listed.children]
        _left_out.count(sorted(listed.left_out - node.listed.left_out), self._stats)
        node.listed, node.listed_at = listed, time.monotonic()
        if not node.remote:
            self._nodes[node] = self._by_stem.setdefault(node.stem, {})[node] = None
        while gone:
            child = gone.pop()
            child.dropped = True
            self._nodes.pop(child, None)
            gone += child.listed.children.values()
            alike = self._by_stem.get(child.stem, {})
            alike.pop(child, None)
            if not alike:
                self._by_stem.pop(child.stem, None)
            for count, name in enumerate(child.versions, 1):
                if name not in self:
                    news[name] = None
                if count % _APPLIED_AT_ONCE == 0:
                    await anyio.lowlevel.checkpoint()

    def _forget(self, node: Node, name: str, news: dict[str, Entry | None]) -> None:
        if name in node.versions:
            node.versions[name] = UNKNOWN
            if name not in self:
                news[name] = None
