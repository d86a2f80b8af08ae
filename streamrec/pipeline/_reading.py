"""What the parts of one read share, and what each way of going through files offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from anyio.abc import TaskGroup

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.discovery._source import Source
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._channel import Pause, Track
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._place import Place
from streamrec.pipeline._steps import Step
from streamrec.pipeline._workers import Workers
from streamrec.storage._entry import Entry
from streamrec.storage._input import Window
from streamrec.storage._retry import Policy

if TYPE_CHECKING:
    from streamrec.decode._decoder import Decoder


class Later(Exception):
    """A followed file cannot be judged yet. It is looked at again after `seconds`, or at the next poll."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds


class Flow:
    """One read's settings and shared resources."""

    tasks: TaskGroup  # Set when the read starts.
    narrow: Callable[[list[Entry]], Awaitable[list[Entry]]] | None = None  # Leaves files out of the listing.

    def __init__(
        self, source: Source, options: Options, outbox: Outbox, workers: Workers, decoder: Decoder | None
    ) -> None:
        self.source = source
        self.options = options
        self.outbox = outbox
        self.workers = workers
        self.stats = options.stats or Stats()
        self.policy = Policy(options.io_timeout, options.io_retries, self._count_retry)
        # Records that would not decode are weeded out before batches are cut, so that those stay full.
        self.screen = (
            decoder if decoder and options.on_error != "raise" and not decoder._runs_user_code else None
        )
        self.origin = Place(options.offset, numbered=options.offset == 0)
        self.takes_offers = False  # The next stage runs sprints itself.
        self.replayable = True
        self.damage_seen: dict[str, tuple[int, float]] = {}  # In followed files: their size then, and when.
        self.files_at_once = options.max_open_files
        self.in_order = options.ordered or options.limit is not None
        one_by_one = self.in_order and not (options.shuffle or options.follow)
        self.window = Window(options.read_ahead) if one_by_one else None
        resume = options.resume
        self.to_skip = max(0, options.skip - (resume._passed + resume.records if resume else 0))

    def _count_retry(self, path: str, error: OSError) -> None:
        self.stats.retries += 1

    @property
    def read_ahead(self) -> int:
        """The bytes that one open file may fetch ahead."""
        return max(self.options.read_ahead // self.files_at_once, self.options.buffer_size)

    def track(
        self, *, ordered: bool, lanes: int | None = None, depth: int = 0, urgent: bool = False
    ) -> Track:
        options = self.options
        depth = max(depth, (options.workers + 1) * options.buffer_size)
        return Track(
            self.outbox,
            self.tasks,
            lanes=lanes or options.max_open_files,
            depth=depth,
            ordered=ordered,
            urgent=urgent,
        )

    async def list_files(self) -> list[Entry]:
        entries = await self.source.list(self.policy)
        if self.options.offset and len(entries) > 1:
            raise ValueError(f"offset= is a place in one file, and the source has {len(entries)}")
        pipe = next((entry for entry in entries if not entry.replayable), None)
        self.replayable = pipe is None
        if self.options.resume and pipe:
            raise CursorError(
                "a pipe or an iterable cannot be read again, so it cannot resume", path=pipe.path
            )
        return await self.narrow(entries) if self.narrow else entries


class Reading(ABC):
    """A way to go through a source's files."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    @abstractmethod
    async def prepare(self) -> None:
        """List the files, and check the cursor against them."""

    @abstractmethod
    def start(self) -> None:
        """Start reading. It leaves in `flow.to_skip` what it will not skip itself."""

    @abstractmethod
    async def get(self, deadline: float | None) -> Step | Pause:
        """The next step, or IDLE if there is none by `deadline` on the monotonic clock."""

    @abstractmethod
    def cursor(self, records: int, passed: int) -> Cursor:
        """The position after the steps that were applied."""


class Meter:
    """Feeds one file's share of `stored_bytes_read`."""

    def __init__(self, stats: Stats, start: int, length: int | None) -> None:
        self._stats = stats
        self._start = start
        self._length = length
        self._counted = 0

    def reached(self, position: int) -> None:
        done = position - self._start if self._length is None else min(position - self._start, self._length)
        if done > self._counted:
            self._stats.stored_bytes_read += done - self._counted
            self._counted = done

    def complete(self) -> None:
        self.reached(self._start + (self._length or 0))
