"""Whether a pipeline's sources are really there.

Following treats a source that is absent as one whose files have yet to come, and waits in silence. That is
what a mistyped path or a missing mount looks like too, so the daemon is not ready until each source shows.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time

import anyio

from streamrec import SinkError, Stats
from streamrec.daemon._job import Job
from streamrec.discovery._paths import PathSource
from streamrec.discovery._steps import Setback
from streamrec.ingestion._source_root import remember_root, root_of, why_absent
from streamrec.sinks._past_jobs import has_read
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Calls, Policy

_log = logging.getLogger("streamrec")

CHECK_SECONDS = 1.0
_LONGEST_SEARCH_PAUSE = 30.0  # A search for a first file is a listing, so it grows rarer with time.


class SourceCheck:
    """The HTTP threads read `problem`."""

    def __init__(self, job: Job, stats: Stats) -> None:
        self.problem: str | None = "starting"
        self._job = job
        self._stats = stats
        self._parts = job.make_source().paths
        self._unproven = set(self._parts)  # None of these is known to have had a file.
        self._noted: set[str] = set()
        self._started = self._next_search = time.monotonic()

    async def run(self) -> None:
        calls = Calls(self._job.name, Policy().timeout)
        while True:
            with contextlib.suppress(OSError, SinkError, ValueError):  # The job meets and reports these too.
                problem = await calls.run(self._check)
                if problem and problem != self.problem:
                    _log.warning("not ready: %s", problem)
                self.problem = problem
            await anyio.sleep(CHECK_SECONDS)

    def _check(self) -> str | None:
        for part in self._parts:
            if problem := why_absent(part):
                return problem
            if not part.remote and (root := root_of(part)) not in self._noted:
                self._noted.add(root)
                remember_root(part)
        # Clean-up can take a file away before any search has seen it.
        takes_files = self._job.options.get("after_commit", "keep") != "keep"
        if self._stats.records and (len(self._parts) == 1 or takes_files):
            self._unproven.clear()
        if self._unproven and (now := time.monotonic()) >= self._next_search:
            self._unproven = {part for part in self._unproven if not self._is_proven(part)}
            self._next_search = now + min((now - self._started) / 10, _LONGEST_SEARCH_PAUSE)
        return next(
            (f"no file matches the source {p.path}" for p in self._parts if p in self._unproven), None
        )

    def _is_proven(self, part: PathSource) -> bool:
        found = part.resolve()
        if isinstance(found, Entry):
            return True
        for step in found.walk(missing_ok=True):
            if isinstance(step, Entry | Setback):
                return isinstance(step, Entry)
        # A folder that exists is no typing mistake, and an empty one says nothing against a pattern.
        is_waiting = not part.remote and (found.root == part.text or not os.listdir(root_of(part)))
        if is_waiting or (self._job.output is not None and has_read(self._job.output, part.path)):
            _log.info("the source %s has no files now", part.path)
            return True
        return False
