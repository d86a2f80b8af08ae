"""Reading files on local disks and mounts."""

from __future__ import annotations

import errno
import io
import os

import anyio
from aiofiles.threadpool import wrap
from anyio.abc import TaskGroup

from streamrec import _kernel
from streamrec._threads import io_pool
from streamrec.storage._buffered import Buffer, FetchBudget, ForwardReader
from streamrec.storage._entry import Entry
from streamrec.storage._files import Descriptor, FileSystems, Witness
from streamrec.storage._page_cache import drop
from streamrec.storage._retry import Calls, Policy, retrying

_CLOSE_SECONDS = 0.5

wrap.register(Descriptor)(wrap.dispatch(io.FileIO))  # aiofiles then reads one as it does a raw file.


class LocalInput(ForwardReader):
    """Cached bytes go straight to the caller. The others are read ahead on the I/O threads."""

    def __init__(
        self,
        entry: Entry,
        policy: Policy,
        *,
        buffer_size: int,
        read_ahead: int,
        tasks: TaskGroup,
        budget: FetchBudget | None,
    ) -> None:
        super().__init__(policy, buffer_size=buffer_size, read_ahead=read_ahead, tasks=tasks, budget=budget)
        assert entry.location
        self._path = entry.location
        self._is_local = FileSystems().is_local(entry)
        self._calls = Calls(self._path, policy.timeout)
        self._witness = Witness() if entry.pinned_by is None else Witness(entry, is_whole=False)
        self._file: Descriptor | None = None
        self._try_cache = True  # Until the file system says that it has no such reads.

    async def open(self, *, fresh: range) -> None:
        file = await retrying(self._open, self._policy, self._path)
        if fresh and hasattr(os, "posix_fadvise"):
            try:
                await self._calls.run(file.use, lambda fd: drop(fd, fresh))
            except BaseException as error:  # After a failure the first read opens the file again.
                self._file = None
                _discard(file)
                if not isinstance(error, OSError):
                    raise

    async def _open(self) -> Descriptor:
        file = Descriptor(self._path, is_local=self._is_local)
        try:
            await self._calls.run(file.open, self._witness)
        except BaseException:
            _discard(file)
            raise
        self._file, self.size = file, self._witness.status[0]
        return file

    def readinto(self, view: Buffer) -> int | None:
        if self._held or self._scope or self._at_end():
            return super().readinto(view)
        offset = self.position
        count = self._read_cached(offset, view)
        if count:
            self._witness.note(offset, view, count)
            self.seek(offset + count)
        return super().readinto(view) if count is None else count

    def _read_cached(self, offset: int, view: Buffer) -> int | None:
        file = self._file
        if not (self._try_cache and file):
            return None
        try:
            count = file.read_cached(offset, view)
            file.check(self._witness)
            return count if count or offset >= (self.size or 0) else None  # Some kernels give a false 0.
        except OSError as error:  # A real failure comes again on the I/O thread, which retries it.
            self._try_cache = error.errno != errno.EOPNOTSUPP
        return None

    def _needs_fetching(self, offset: int, size: int) -> bool:
        last = min(offset + size, self.size or 0) - 1
        return last < offset or not self._read_cached(last, bytearray(1))

    async def _read(self, offset: int, size: int) -> Buffer:
        return await retrying(lambda: self._read_once(offset, size), self._policy, self._path)

    async def _read_once(self, offset: int, size: int) -> Buffer:
        if self._file is None:  # After a failure, which the size may have caused.
            size = min(size, self._first)
        file = self._file or await self._open()
        file.offset = offset
        buffer = _kernel.allocate(size)  # Each try has its own: an abandoned read may still write to it.
        try:
            reader = wrap(file, executor=self._calls)
            count = await self._calls.wait(reader.readinto(buffer.data)) or 0
            await self._calls.run(file.check, self._witness)
        except OSError:
            self._file = None
            _discard(file)
            raise
        self._witness.note(offset, buffer, count)
        return buffer[:count] if 2 * count > size else buffer[:count].copy()

    async def aclose(self) -> None:
        await super().aclose()
        file, self._file = self._file, None
        if file is None:
            return
        if (self._is_local or (not self.slow and self._try_cache)) and self.position:
            file.close()  # It is local, or was served from the page cache, so this cannot wait for a server.
        elif file.busy:
            _discard(file)
        else:
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                await Calls(self._path, None).run(file.close)
                return
            _discard(file)


def _discard(file: Descriptor) -> None:
    io_pool.start(file.close)
