"""A destination on a local disk or a mount."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from streamrec.commit._destination import CHUNK_SIZE, Destination, Spool
from streamrec.commit._mount_memory import check_mounted, remember_mount
from streamrec.storage._files import file_system_type

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

UNSUPPORTED = frozenset({errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL})
_FORBIDDEN = UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV}
_LOST_RACE = (errno.ESTALE, errno.EEXIST)
_SHARED_FILE_SYSTEMS = frozenset(
    "9p afs beegfs ceph cifs fuse glusterfs gpfs lustre nfs nfs4 smb3 smbfs vboxsf virtiofs wekafs".split()  # noqa: SIM905
)


class Folder(Destination):
    def __init__(self, path: str) -> None:
        self.path = self.location = os.path.abspath(path)

    def local_folder(self) -> str | None:
        folder = self.path_of(self.log_folder)
        return None if file_system_type(os.stat(folder).st_dev) in _SHARED_FILE_SYSTEMS else folder

    def prepare(self, *, create: bool) -> None:
        if create:
            if not self.names(self.log_folder):
                check_mounted(self.path)
            _make_folder(self.path_of(self.log_folder))
            remember_mount(self.path)
        elif not Path(self.path_of(self.log_folder)).is_dir():
            raise OSError(errno.ENOTCONN, "the destination has vanished; is it still mounted?", self.path)

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.path_of(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def exists(self, name: str) -> bool:
        try:
            os.lstat(self.path_of(name))  # os.path.exists would take a failing mount for absence.
        except FileNotFoundError:
            return False
        return True

    def chunks(self, name: str) -> Iterator[bytes]:
        with open(self.path_of(name), "rb", buffering=0) as file:
            yield from iter(lambda: file.read(CHUNK_SIZE), b"")

    def create(self, name: str, data: bytes | memoryview) -> None:
        self._write(name, [data])

    def delete(self, name: str) -> None:
        try:
            os.unlink(self.path_of(name))
        except FileNotFoundError:
            pass
        except PermissionError as error:
            reason = "a destination must allow deleting (mountpoint-s3 needs --allow-delete)"
            raise PermissionError(error.errno, reason, self.path_of(name)) from None

    def spool(self, name: str, scratch_folder: str | None = None) -> Spool:
        return _FileSpool(name, self.path_of(name))

    def move(self, name: str, new_name: str) -> None:
        if "/" in new_name and self.exists(name):  # Without its spool, this may be a bare mount point.
            _make_folder(os.path.dirname(self.path_of(new_name)))
        try:
            os.rename(self.path_of(name), self.path_of(new_name))
        except OSError as error:
            if error.errno not in _FORBIDDEN:
                raise
            self._write(new_name, self.chunks(name))
        else:
            sync_path(os.path.dirname(self.path_of(new_name)))

    def _write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        spool = self.spool(name)
        try:
            for chunk in chunks:
                spool.write(chunk)
            spool.finish()
        except OSError as error:
            with contextlib.suppress(OSError):
                spool.close()
            # After a failed fsync a local disk still shows a whole file, which nobody may trust. A mount
            # may create the file only when it is closed, so there the name can be another writer's.
            with contextlib.suppress(OSError):
                if error.errno not in _LOST_RACE and self.local_folder():
                    self.delete(name)
            raise


class _FileSpool(Spool):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, open(path, "xb"))  # noqa: SIM115
        self._folder = os.path.dirname(path)
        self._sent = 0

    def write(self, data: ReadableBuffer) -> int:
        size = super().write(data)
        if self.tell() - self._sent >= CHUNK_SIZE and hasattr(os, "posix_fadvise"):
            # Linux starts to write these pages out, which leaves little for the final fsync to wait for.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._sent, 0, os.POSIX_FADV_DONTNEED)
            self._sent = self.tell()
        return size

    def _store(self) -> None:
        # Some mounts upload at fsync and some at close, so both results count.
        _sync(self._file.fileno(), UNSUPPORTED)
        self._file.close()
        sync_path(self._folder)


def _make_folder(path: str) -> None:
    folder = Path(path)
    if not folder.is_dir():
        new = [folder, *(parent for parent in folder.parents if not parent.exists())]
        folder.mkdir(parents=True, exist_ok=True)
        for made in new:
            sync_path(str(made.parent))


def _sync(descriptor: int, harmless: frozenset[int]) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in harmless:
            raise


def sync_path(path: str) -> None:
    """Make a folder's names, or a file that someone else wrote, durable."""
    with contextlib.suppress(PermissionError):  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor, _FORBIDDEN)
        finally:
            os.close(descriptor)
