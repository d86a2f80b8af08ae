"""Atomic replacement: output is written as a hidden draft, and gets its name only once it is whole.

Everything that streamrec writes under a name of the user's choice goes through here. The sinks' parts do
not, since they never replace anything and the commit log decides when they appear.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Protocol, cast

from streamrec.storage._urls import Location, as_url, display, is_http, is_url, join, parent

_CANNOT_SYNC = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
# Some bucket mounts have no rename, and a file that is mounted into a container cannot be renamed over.
_CANNOT_RENAME = _CANNOT_SYNC | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EBUSY}


def draft_beside(location: Location) -> str:
    """An unused name in the same folder, which no source lists."""
    return join(parent(location), f".streamrec-{os.urandom(8).hex()}.tmp")


def is_stream(path: Location) -> bool:
    """Whether the path is a pipe, a device or an open descriptor, which can be written but not replaced."""
    names_descriptor = os.fsdecode(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return os.path.exists(path) and (names_descriptor or not os.path.isfile(path))


class Draft:
    """The next content of a local file. Write to `file`, then call `publish` or `discard`.

    A link is followed, and the file keeps its permissions.
    """

    def __init__(self, path: Location, *, buffering: int = -1) -> None:
        self._path = os.fsdecode(path)
        self._target = os.path.realpath(self._path)
        self._draft = draft_beside(self._target)
        with _reported_as(self._path):
            if os.path.exists(self._target) and not os.access(self._target, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            self.file: IO[bytes] = open(self._draft, "xb", buffering)  # noqa: SIM115
        with contextlib.suppress(OSError):  # There is no such file yet, or the mount has no modes.
            shutil.copymode(self._target, self._draft)

    def publish(self, *, durable: bool) -> None:
        """Give the draft its name. With `durable`, its content reaches the disk first."""
        with _reported_as(self._path):
            if durable:
                self.file.flush()
                sync(self.file.fileno())
            self.file.close()
            _move(self._draft, self._target)

    def publish_unfinished(self) -> IO[bytes]:
        """Give the draft its name, and return the file, unbuffered and open for more."""
        with _reported_as(self._path):
            self.file.close()  # Bucket mounts lose what is written to a file that was renamed while open.
            if _renamed(self._draft, self._target):
                return open(self._target, "ab", buffering=0)
            return cast("IO[bytes]", _copied(self._draft, self._target).detach())

    def discard(self) -> None:
        """Remove the draft, if it is still there."""
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._draft)


def check_object_url(url: str) -> None:
    """Refuse a URL that does not name one object in a bucket. Nothing is sent."""
    from streamrec.storage._cloud import check_url

    if is_http(url):
        raise ValueError(f"{display(url)} can only be read; write to a path, s3://, gs:// or az://")
    check_url(url)
    if url.endswith("/") or url.count("/") < 3:
        raise ValueError(f"{display(url)} is a folder: give the name of a file")


class ObjectDraft:
    """The next content of an object in a bucket. It waits in a local file without a name."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def publish(self, *, durable: bool) -> None:
        """Upload it. An object is always durable, and appears whole or not at all."""
        from streamrec.storage._upload import upload

        upload(self._url, self.file)

    def discard(self) -> None:
        self.file.close()


def remove_file(location: Location) -> None:
    """Remove a file or object if it is there."""
    if is_url(location):
        from streamrec.storage import _blocking, _upload

        if _blocking.is_file(location):  # A versioned bucket would keep a marker even for an absent one.
            _upload.delete(as_url(str(location)))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(location)


def replace_file(location: Location, parts: Iterable[bytes], *, durable: bool = True) -> None:
    """Write a file or object so that readers find the old content or all of the new."""
    if is_url(location):
        from streamrec.storage._upload import upload

        upload(as_url(str(location)), io.BytesIO(b"".join(parts)))
    elif is_stream(location):
        with _reported_as(location), open(location, "wb") as file:
            file.writelines(parts)
    else:
        draft = Draft(location)
        try:
            with _reported_as(location):
                draft.file.writelines(parts)
            draft.publish(durable=durable)
        finally:
            draft.discard()


class Bucket(Protocol):
    """The calls that `replace_files` makes on an object store."""

    def move(self, name: str, new_name: str, /) -> None: ...
    def delete(self, name: str, /) -> None: ...


def replace_files(targets: Mapping[str, str], bucket: Bucket | None = None) -> None:
    """Give finished drafts their names, in order. `targets` maps each draft to its name.

    Several files cannot be renamed in one step. So the last name is removed first and given last, and a
    set that is part old and part new always lacks it. Drafts and names are keys in `bucket`. Without
    one, the drafts are local files, and the names paths or URLs.
    """
    if bucket is None:
        for draft, target in targets.items():
            with _reported_as(target), open(draft, "rb") as file:
                sync(file.fileno())
    move, delete = (bucket.move, bucket.delete) if bucket else (_move, remove_file)
    if len(targets) > 1:
        with contextlib.suppress(FileNotFoundError):
            delete(list(targets.values())[-1])
    for draft, target in targets.items():
        move(draft, target)


def sync(descriptor: int) -> None:
    """Wait until what was written is stored, where the file is of a kind that can say so."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _move(draft: str, target: str) -> None:
    if is_url(target):
        from streamrec.storage._upload import upload

        with open(draft, "rb") as file:
            return upload(target, file)
    with _reported_as(target):
        if not _renamed(draft, target):
            _copied(draft, target).close()  # A bucket mount shows a file only once it is closed.
    return None


def _renamed(draft: str, target: str) -> bool:
    try:
        os.replace(draft, target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        return False
    return True


def _copied(draft: str, target: str) -> io.BufferedWriter:
    """Move by copying, and leave the copy open. A copy that fails is removed."""
    with open(draft, "rb") as source:
        try:
            copy = open(target, "wb")  # noqa: SIM115
        except PermissionError as error:
            if not os.path.exists(target):
                raise
            reason = "it can be neither renamed over nor overwritten (mountpoint-s3 needs --allow-overwrite)"
            raise PermissionError(error.errno, reason) from None
        try:
            shutil.copyfileobj(source, copy)
            copy.flush()
        except BaseException:
            with contextlib.suppress(OSError):
                copy.close()
            with contextlib.suppress(OSError):
                os.unlink(target)
            raise
    with contextlib.suppress(OSError):
        os.unlink(draft)
    return copy


@contextlib.contextmanager
def _reported_as(path: Location) -> Iterator[None]:
    """Make errors name `path`, since the user never heard of the draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fsdecode(path)) from None
