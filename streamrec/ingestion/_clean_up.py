"""`after_commit`: deleting or moving the source files that are wholly committed.

A file goes in three steps, and a kill between any two loses and repeats nothing:

1. Its line gets the flag LEAVING, once it is read to its end and `retain` has passed. That is committed.
2. The file is removed, if the committed line is still the ledger's and the file still looks the same.
3. The line is dropped, which the next commit stores.

After a kill between 2 and 3, the file is absent. It might also have been renamed, or be on a mount that is
away. So its line goes only once the plan has had time to find it, and its folder is seen to be there.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
from collections.abc import AsyncIterator, Callable
from typing import TypeGuard

import anyio

from streamrec._errors import printable
from streamrec._options import Options
from streamrec._threads import io_pool
from streamrec.commit._destination_folder import sync_path
from streamrec.discovery._source import Source
from streamrec.ingestion._remove import Outcome, finish_removal, remove
from streamrec.pipeline._cursor import Cursor
from streamrec.plan._file import File, Phase, clock
from streamrec.plan._ledger import DISPLACED, Ledger, LedgerState, name_in
from streamrec.plan._line import LEAVING, Line, are_whole, device_of
from streamrec.plan._tracked import TrackedPlan
from streamrec.storage._entry import Entry
from streamrec.storage._files import FileSystems
from streamrec.storage._retry import Calls
from streamrec.storage._urls import Url, as_url, display, is_http, is_url, join, parent

_log = logging.getLogger("streamrec")

_MOST_FLAGGED = 8192  # For one commit.
_LOCAL_AT_ONCE = 64  # In one call on a thread. Other storage takes one each, since each may hang.
_AGAIN_SECONDS = 5.0
_LONGEST_REST_SECONDS = 60.0
_SECONDS_AFTER_A_STOP = 5.0


def check_clean_up(source: object, options: Options) -> None:
    """Refuse what can be seen to be wrong without I/O."""
    if options.after_commit == "keep":
        return
    if not (isinstance(source, Source) and source.followable) or any(is_http(p.text) for p in source.paths):
        raise ValueError("after_commit needs a source of paths, folders, globs or bucket URLs")
    if options.move_to is not None and is_http(options.move_to):
        raise ValueError(f"move_to is {display(options.move_to)}, which can only be read")


def _target_of(source: Source, options: Options) -> str | None:
    """A bucket is reached in the same way as the source, if they are with the same provider."""
    target = options.move_to
    if target is None or not is_url(target):
        return target and os.path.abspath(target)
    scheme = target.partition("://")[0]
    like = next((part.text for part in source.paths if part.text.startswith(f"{scheme}://")), None)
    return target if like is None or as_url(target).options else Url(target, as_url(like).options)


class CleanUp:
    """The clean-up behind one read."""

    def __init__(self, plan: TrackedPlan) -> None:
        self._plan = plan
        self._options = plan.options
        plan.recover = self._recover
        self._move_to = _target_of(plan.source, plan.options)
        self._file_systems = FileSystems()
        self._removed: dict[str, Line] = {}  # Files that are gone, and still have a committed line.
        self._put_off: dict[str, tuple[float, Outcome | None]] = {}  # Until when, and after what.
        self._devices: set[int] = set()  # Those that files were found on.
        self._awaited: set[object] = set()  # Of each file that is not recognised yet: its head, or its looks.
        self._is_finishing = False
        self._deadline: float | None = None

    @contextlib.asynccontextmanager
    async def running(self, committed: Callable[[], Cursor | None]) -> AsyncIterator[CleanUp]:
        """Clean up in the background, behind the job's last commit, which `committed` gives."""
        self._committed, target = committed, self._move_to
        if target is not None and await io_pool.run(self._is_listed, target):
            raise ValueError(
                f"move_to is {display(target)}, where the source would find its files and read them again"
            )
        closing = asyncio.Event()
        task = asyncio.create_task(self._run(closing), name="streamrec")
        try:
            yield self
            self._deadline = 0
            closing.set()
            await task  # Not cancelled, so that no thread is still at work when `finish` begins.
        finally:
            task.cancel()

    async def finish(self, *, is_stopped: bool) -> Cursor | None:
        """Clean up behind the last commit of the read. It gives the next to make, while there is one."""
        cursor = self._committed()
        if cursor is None or not self._plan.is_listed or not self._is_ours(state := cursor._bookmark.state):
            return None
        if not self._is_finishing:
            self._is_finishing = True
            self._deadline = clock.now() + _SECONDS_AFTER_A_STOP if is_stopped else None
            self._put_off.clear()
        ledger = Ledger(state)
        ledger.record(
            *((key, None) for key, line in self._removed.items() if _is_same(ledger.get(key), line))
        )
        await self._sweep(ledger, ledger.state)
        is_changed = ledger.state.serial != state.serial
        return Cursor(cursor._bookmark._replace(state=ledger.state)) if is_changed else None

    async def _recover(self) -> None:
        """Finish with the files that a killed job had set aside, before their paths can get other lines."""
        ledger = self._plan.ledger
        lines = list((await io_pool.run(self._leaving, ledger.state)).items())
        for start in range(0, len(lines), _LOCAL_AT_ONCE):
            some, outcomes = dict(lines[start : start + _LOCAL_AT_ONCE]), dict[str, Outcome | OSError]()
            await self._calls(some).run(self._remove_all, some, outcomes, True)
            for key, outcome in outcomes.items():
                if outcome is Outcome.REMOVED:
                    self._note(ledger, key, some[key], outcome)

    def _calls(self, lines: dict[str, Line]) -> Calls:
        """A move may copy a file of any size."""
        return Calls(next(iter(lines)), None if self._move_to else self._options.io_timeout)

    async def _run(self, closing: asyncio.Event) -> None:
        options, swept, due = self._options, None, 0.0
        rest = min(max(1.0, options.retain / 10), _LONGEST_REST_SECONDS)
        while not closing.is_set():
            cursor = self._committed()
            if cursor is not None and self._plan.is_listed and (cursor is not swept or clock.now() >= due):
                swept, due, state = cursor, clock.now() + rest, cursor._bookmark.state
                try:
                    if self._is_ours(state):
                        await self._sweep(self._plan.ledger, state)
                except Exception:
                    _log.exception("clean-up failed, and will be tried again")
                self._plan.note_changed_ledger()
            with anyio.move_on_after(options.poll_interval):
                await closing.wait()

    def _is_listed(self, folder: str) -> bool:
        """Blocking. Whether `folder` lies in a source, and its patterns let anything in there through."""
        for part in self._plan.source.paths:
            resolve = display if part.remote else os.path.realpath
            root = resolve(part.fixed_root if part.is_pattern else part.text).rstrip("/") + "/"
            path = resolve(folder).rstrip("/") + "/"
            if is_url(folder) == part.remote and path.startswith(root) and part.enters(path[len(root) :]):
                return True
        return False

    def _leads_back(self, folder: str, target: str) -> bool:
        """Blocking. Whether a file that moves from `folder` to the folder `target` would be read again."""
        here, there = (display(each) if is_url(each) else os.path.realpath(each) for each in (folder, target))
        return here == there or self._is_listed(target)

    def _is_ours(self, state: object) -> TypeGuard[LedgerState]:
        """A commit from before the sources changed may call other files by the same names."""
        return isinstance(state, LedgerState) and state.names == self._plan.state.names

    async def _sweep(self, ledger: Ledger, committed: LedgerState) -> None:
        leaving, ripe = (
            await io_pool.run(self._leaving, committed),
            await io_pool.run(self._ripe, ledger.state),
        )
        self._removed = {key: line for key, line in self._removed.items() if _is_same(leaving.get(key), line)}
        self._put_off = {key: value for key, value in self._put_off.items() if key in leaving}
        for start in range(0, len(ripe), 8 * _LOCAL_AT_ONCE):
            idle = [item for item in ripe[start : start + 8 * _LOCAL_AT_ONCE] if self._is_idle(ledger, *item)]
            ledger.record(*((key, line._replace(flags=line.flags | LEAVING)) for key, line in idle))
            await anyio.lowlevel.checkpoint()
        waiting = iter(leaving.items())

        async def work() -> None:
            count = 1
            while not self._is_late and (some := list(itertools.islice(waiting, count))):
                is_local = await self._remove_some(ledger, some)
                count = _LOCAL_AT_ONCE if is_local else 1
                await anyio.lowlevel.checkpoint()

        if leaving and self._options.files == "growing":
            self._awaited = await io_pool.run(_likenesses, list(self._plan.files.values()))
        async with anyio.create_task_group() as tasks:
            for _ in range(min(self._options.max_open_files, len(leaving))):
                tasks.start_soon(work)

    @property
    def _is_late(self) -> bool:
        return self._deadline is not None and clock.now() > self._deadline

    def _is_covered(self, key: str) -> bool:
        return self._plan.naming is not None and self._plan.naming.covers(name_in(key))

    def _leaving(self, state: LedgerState) -> dict[str, Line]:
        """Blocking."""
        return dict(state.where(lambda rows: rows["flags"] & LEAVING, self._is_covered))

    def _ripe(self, state: LedgerState) -> list[tuple[str, Line]]:
        """Blocking. Some lines that may begin to leave."""
        before = clock.now() - self._options.retain if self._options.retain else math.inf
        ripe = state.where(
            lambda rows: are_whole(rows) & (rows["flags"] & LEAVING == 0) & (rows["changed"] <= before),
            self._is_covered,
        )
        return list(itertools.islice(ripe, 0 if self._is_late else _MOST_FLAGGED))

    def _is_idle(self, ledger: Ledger, key: str, line: Line) -> bool:
        return key not in self._plan.files and ledger.get(key) == line

    async def _remove_some(self, ledger: Ledger, lines: list[tuple[str, Line]]) -> bool:
        """It gives whether the files were on a local disk."""
        plan, now, chosen = self._plan, clock.now(), {}
        for key, line in lines:
            # After the read, `ledger` has only what is committed, and the plan's may know of another name.
            is_current = _is_same(ledger.get(key), line) and _is_same(plan.ledger.get(key), line, LEAVING)
            # A like file that waits may be a link or a copy, which only this line can tell.
            is_awaited = line.place.head in self._awaited or (line.size, line.mtime) in self._awaited
            is_free = key not in plan.files and not is_awaited
            is_due = key not in self._removed and self._put_off.get(key, (now,))[0] <= now
            if is_free and is_due and is_current:
                chosen[key] = line
                plan.files[key] = File(Entry(key, key), Phase.LEAVING, now, now)
        if not chosen:
            return False
        outcomes: dict[str, Outcome | OSError] = {}
        try:
            return await self._calls(chosen).run(self._remove_all, chosen, outcomes, False)
        except OSError as error:
            outcomes = {key: outcomes.get(key, error) for key in chosen}
            return False
        finally:
            for key, line in chosen.items():
                if key in outcomes:
                    self._note(ledger, key, line, outcomes[key])
                plan.note_cleaned(key)

    def _remove_all(
        self, lines: dict[str, Line], outcomes: dict[str, Outcome | OSError], only_set_aside: bool
    ) -> bool:
        """Blocking. A removal is durable before its line is dropped, or a power cut could repeat the file."""
        naming, folders, kinds = self._plan.naming, dict[str, None](), set()
        assert naming is not None

        def is_local(entry: Entry) -> bool:
            self._devices.add(device_of(entry.device))
            kinds.add(answer := self._file_systems.is_local(entry))
            return answer

        leads_back = functools.cache(self._leads_back)
        for key, line in lines.items():
            location, source = naming.location_of(name_in(key))
            target = self._move_to and join(self._move_to, *_path_under_target(name_in(key)))
            try:
                if target and leads_back(parent(location), parent(target)):
                    raise OSError(f"move_to would put it at {display(target)}, to be read again")
                if not (only_set_aside or DISPLACED in key):
                    outcome = remove(location, line, target, is_local)
                else:
                    outcome = Outcome.ABSENT if is_url(location) else finish_removal(location, line, target)
                if (
                    outcome is Outcome.ABSENT
                    and not only_set_aside
                    and not self._is_reachable(location, source, line)
                ):
                    outcome = Outcome.KEPT
                outcomes[key] = outcome
            except OSError as error:
                outcomes[key] = error
            if outcomes[key] is Outcome.REMOVED:
                paths = [path for path in (target, location) if path and not is_url(path)]
                folders |= dict.fromkeys(map(os.path.dirname, paths))
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                sync_path(folder or ".")
        return kinds == {True}

    def _is_reachable(self, location: str, source: str, line: Line) -> bool:
        """Whether an absent file would show. An absent mount leaves a folder of another device."""
        if is_url(location):
            return True
        folder = os.path.dirname(os.path.abspath(location))
        while not os.path.isdir(folder) and len(folder) >= len(source):
            folder = os.path.dirname(folder)
        return os.path.isdir(folder) and device_of(os.stat(folder).st_dev) in {line.device, *self._devices}

    def _note(self, ledger: Ledger, key: str, line: Line, outcome: Outcome | OSError) -> None:
        plan, now = self._plan, clock.now()
        assert plan.naming is not None
        path, errors = display(plan.naming.location_of(name_in(key))[0]), plan.stats.storage_errors
        if isinstance(outcome, OSError):
            message = f"it is committed, and cannot be cleaned up: {outcome}"
            if errors.get(path) != message:
                _log.warning("%s: %s", printable(path), printable(message))
            errors[path], self._put_off[key] = message, (now + _AGAIN_SECONDS, None)
            return
        errors.pop(path, None)
        was_absent = self._put_off.get(key, (0, None))[1] is Outcome.ABSENT
        if outcome is Outcome.REMOVED:
            plan.stats.files_cleaned += 1
            _log.debug(
                "%s is committed, and has been %s", printable(path), "moved" if self._move_to else "deleted"
            )
        elif outcome is Outcome.KEPT:
            self._put_off[key] = now + _AGAIN_SECONDS, outcome
            return
        elif not plan.would_have_found(key, line, was_absent=was_absent):
            self._put_off[key] = now + self._options.tail_timeout, outcome
            return
        self._removed[key] = line
        if (live := ledger.get(key)) is not None and live.place == line.place:
            ledger.record((key, None))


def _is_same(live: Line | None, line: Line, granted_flags: int = 0) -> bool:
    return live is not None and live._replace(gone=line.gone, flags=live.flags | granted_flags) == line


def _likenesses(files: list[File]) -> set[object]:
    waiting = (file for file in files if file.phase in (Phase.QUEUED, Phase.EXAMINING, Phase.WAITING))
    return {file.head or (file.entry.size, file.entry.mtime) for file in waiting}


def _path_under_target(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", "..")]
