"""Polling a source for changes, at a cost that does not grow with the number of quiet files."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from streamrec.discovery import _left_out
from streamrec.discovery._paths import strays_among_logs
from streamrec.discovery._sets import refuse_several_splits
from streamrec.discovery._source import Source
from streamrec.discovery._steps import Steps, collect
from streamrec.discovery._watch_nodes import Findings, Listed, Node, Seen, SourceNode, find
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
_LONGEST_CHARGE = 0.5
_POLLS_PER_PAGE = 4  # Object stores charge for each page of a listing.
_PAGE = 1000
_RETRIES_IN_A_POLL = 3  # Of one request to a server.


class Changes(NamedTuple):
    changed: list[Entry]
    vanished: list[str]
    added: Container[str] = ()  # The names of those changed files that were not there before.


class _Stray(NamedTuple):
    name: str
    account: _left_out.LeftOut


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
        self._waiting: deque[_T] = deque()

    def turn(self) -> Iterator[_T]:
        self._credit = min(self._credit, 0.0) + self._allowance  # A costly item is paid off in later polls.
        deadline = time.monotonic() + _SWEEP_WAIT_SECONDS
        waiting = self._waiting = self._waiting or deque(self._everything())
        while waiting and self._credit > 0 and (started := time.monotonic()) < deadline:
            thread, spent = threading.get_ident(), time.thread_time()
            yield waiting.popleft()
            moved = threading.get_ident() != thread  # A long poll may, and each thread has its own clock.
            self._credit -= (
                min(time.monotonic() - started, _LONGEST_CHARGE) if moved else time.thread_time() - spent
            )


class Watcher:
    """Finds what changed between polls. The caller sleeps between them.

    Every poll looks at the files and folders that were active lately. The others are swept in turn.
    """

    def __init__(self, source: Source, policy: Policy, poll_interval: float) -> None:
        self._sources = [SourceNode(path) for path in source.paths]
        self._policy = Policy(policy.timeout, _RETRIES_IN_A_POLL, policy.on_retry)
        self._stats = source.stats
        self._cached = source.cached
        self._has_logs = False
        self._strays: set[str] = set()  # Files beside event files that have not begun with a record.
        self._interval = poll_interval
        self._nodes: dict[Node, None] = {}  # Those on local paths.
        self._homes: dict[str, Node] = {}
        self._growing = _Recent[str](MAX_GROWING_FILES)
        self._new = _Recent[str](MAX_NEW_FILES)
        self._folders = _Recent[Node](MAX_ACTIVE_FOLDERS)
        self._urgent = [node for node in self._sources if node.remote] + self._sources[:MAX_ACTIVE_FOLDERS]
        self._started = False
        period = max(poll_interval, _USUAL_INTERVAL)
        self._file_sweep = _Sweep(lambda: list(self._homes), _FILE_SWEEP * period)
        self._mtime_sweep = _Sweep(lambda: list(self._nodes), _MTIME_SWEEP * period)
        self._listing_sweep = _Sweep(lambda: list(self._nodes), _LISTING_SWEEP * period)

    async def poll(self) -> Changes:
        """The first gives every file. One that fails raises OSError, and the next one makes up for it."""
        path = self._sources[0].source.path if self._sources else ""
        if self._started:
            files = [*self._growing.newest_first(), *self._new.newest_first()]
            steps = self._look_around(self._folders.newest_first(), files)
        else:
            steps = self._first_look()
        findings = await collect(lambda: self._without_strays(steps), self._policy, path, restart=False)
        self._started = True
        return self._apply(findings)

    def __contains__(self, name: str) -> bool:
        """Whether the polls so far show a file of this name."""
        return name in self._homes

    async def look(self, name: str) -> Entry | None:
        """One file as it is now. Later polls take it for active, and still report any change to it."""

        def first_found() -> Entry | None:
            return next(filter(None, (find(node.source, name) for node in self._sources)), None)

        entry = await Calls(name, self._policy.timeout).run(first_found)
        if node := self._homes.get(name):
            self._growing.touch(name)
            if entry is None:
                node.versions[name] = ""  # If it comes back unchanged, that is news to the caller.
        return entry and self._cached(entry)

    def _first_look(self) -> Findings:
        entries = []
        for node in self._sources:
            for step in node.scan():
                if isinstance(step, Seen) and step.entry:
                    entries.append(step.entry)
                yield step
        if not any(node.source.is_pattern for node in self._sources):
            refuse_several_splits(entries)

    def _without_strays(self, steps: Findings) -> Steps[Seen | Listed | _Stray]:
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

    def _look_around(self, folders: list[Node], files: list[str]) -> Findings:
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
        for node in self._listing_sweep.turn():
            yield from scan(node)
        yield from map(self._check, self._file_sweep.turn())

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
        node = self._homes.get(name)
        return node.check(name) if node and not node.remote else None

    def _apply(self, findings: list[Seen | Listed | _Stray]) -> Changes:
        news: dict[str, Entry | None] = {}
        fresh: dict[str, float] = {}
        strays = dict(finding for finding in findings if isinstance(finding, _Stray))
        for finding in findings:
            if isinstance(finding, _Stray) or finding.node.dropped:
                continue
            if isinstance(finding, Listed):
                self._note_listing(finding, news)
                continue
            node, name, entry = finding
            node.changed_at = time.monotonic()
            if entry is None:
                self._forget(node, name, news)
                continue
            if name in node.versions:
                self._growing.touch(name)
            else:
                fresh[name] = entry.mtime or 0
            node.versions[name], self._homes[name], news[name] = entry.version, node, entry
        for name in sorted(fresh, key=fresh.__getitem__)[-MAX_NEW_FILES:]:
            self._new.touch(name)
            if home := self._homes.get(name):
                self._folders.touch(home)
        self._set_aside(strays, news)
        changed = sorted(filter(None, news.values()), key=attrgetter("name"))
        vanished = [name for name, entry in news.items() if entry is None]
        return Changes(list(map(self._cached, changed)), vanished, fresh)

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

    def _note_listing(self, listed: Listed, news: dict[str, Entry | None]) -> None:
        node = listed.node
        gone = [child for key, child in node.listed.children.items() if key not in listed.children]
        _left_out.count(sorted(listed.left_out - node.listed.left_out), self._stats)
        node.listed, node.listed_at = listed, time.monotonic()
        if not node.remote:
            self._nodes[node] = None
        while gone:
            child = gone.pop()
            child.dropped = True
            self._nodes.pop(child, None)
            gone += child.listed.children.values()
            for name in list(child.versions):
                self._forget(child, name, news)

    def _forget(self, node: Node, name: str, news: dict[str, Entry | None]) -> None:
        node.versions.pop(name, None)
        if self._homes.get(name) is node:
            del self._homes[name]
            news[name] = None
