"""Deleting or moving one source file, provided that it is still what was read. Every function blocks.

Each step can be repeated after a kill. On a local disk the file is first renamed to a hidden name, and is
checked there, so that nothing written to its path in the meantime is deleted. Mounts and buckets have no such
rename, and are checked just before the delete.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import hashlib
import itertools
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator

from streamrec._errors import printable
from streamrec.discovery._left_out import SET_ASIDE
from streamrec.plan._line import Line
from streamrec.storage._blocking import file_entry, open_random
from streamrec.storage._entry import Entry
from streamrec.storage._replace import Draft, ObjectDraft
from streamrec.storage._urls import as_url, display, is_url, join, parent

if sys.platform == "linux":
    import fcntl

_log = logging.getLogger("streamrec")

_CHUNK = 4 << 20
_LARGEST_SERVER_COPY = 5 << 30
_CANNOT_LINK = {errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}


class Outcome(enum.Enum):
    REMOVED = enum.auto()
    ABSENT = enum.auto()
    KEPT = enum.auto()  # It has changed, or is still open for writing.


def remove(location: str, line: Line, target: str | None, is_local: Callable[[Entry], bool]) -> Outcome:
    """Delete the file that `line` describes. With a `target`, it is first stored there."""
    if not is_url(location) and (outcome := finish_removal(location, line, target)) is not Outcome.ABSENT:
        return outcome
    entry = file_entry(location)
    if entry is None:
        return Outcome.ABSENT
    if not (line.matches(entry) and entry.size == line.size):
        return Outcome.KEPT
    if is_local(entry):
        if _is_being_written(location):
            return Outcome.KEPT
        os.rename(location, _aside(location, line))
        return finish_removal(location, line, target)
    if target is not None:
        _copy(location, target)
        if (entry := file_entry(location)) is not None and not line.matches(entry):
            return Outcome.KEPT
    if is_url(location):
        from streamrec.storage._upload import delete

        delete(as_url(location))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(location)
    return Outcome.REMOVED


def finish_removal(path: str, line: Line, target: str | None) -> Outcome:
    """Deal with the file that was set aside from a local path, if there is one."""
    aside = _aside(path, line)
    try:
        is_written, status = _is_being_written(aside), os.stat(aside)
    except (FileNotFoundError, NotADirectoryError):
        return Outcome.ABSENT
    if is_written or (status.st_size, status.st_mtime) != (line.size, line.mtime):
        _put_back(aside, path)
        return Outcome.KEPT
    try:
        if target is not None:
            _link_or_copy(aside, target)
    except OSError:
        _put_back(aside, path)
        raise
    os.unlink(aside)
    return Outcome.REMOVED


def _aside(path: str, line: Line) -> str:
    folder, name = os.path.split(path)
    digest = hashlib.sha256(b"%d %b" % (line.version, os.fsencode(name))).hexdigest()
    return os.path.join(folder, f".{digest[:16]}{SET_ASIDE}")


def _put_back(aside: str, path: str) -> None:
    """If a new file has taken the path, this one gets a name beside it."""
    for name in _names_like(path):
        try:
            os.link(aside, name, follow_symlinks=False)
        except FileExistsError:
            if not os.path.samefile(aside, name):
                continue
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
            if os.path.lexists(name):
                continue
            os.rename(aside, name)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(aside)
        if name != path:
            _log.warning(
                "%s changed while it was cleaned up, and is now %s", printable(path), printable(name)
            )
        return


def _is_being_written(path: str) -> bool:
    """Whether any process has the file open for writing. Linux tells its owner, by refusing a lease."""
    if sys.platform != "linux":
        return False
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # A writer that comes during the lease causes a signal. This one is ignored, and the default is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    finally:
        os.close(descriptor)
    return False


def _names_like(location: str) -> Iterator[str]:
    """The location, and then others to use if it is taken: a.tfrecord, a-2.tfrecord, and so on."""
    yield location
    stem, dot, endings = location.rpartition("/")[2].partition(".")
    for number in itertools.count(2):
        yield join(parent(location), f"{stem}-{number}{dot}{endings}")


def _free_name(source: str, target: str) -> str | None:
    """Where to store the file so that nothing is overwritten. It is None if it is stored already."""
    for name in _names_like(target):
        if (found := file_entry(name)) is None:
            return name
        with open_random(source) as ours:
            if found.size == ours.size:
                with open_random(name) as theirs:
                    starts = range(0, ours.size, _CHUNK)
                    if all(ours.read_at(at, _CHUNK) == theirs.read_at(at, _CHUNK) for at in starts):
                        return None
    raise AssertionError


def _link_or_copy(path: str, target: str) -> None:
    while not is_url(target) and not os.path.islink(path) and (name := _free_name(path, target)):
        os.makedirs(parent(name), exist_ok=True)
        try:
            return os.link(path, name)
        except FileExistsError:
            if not os.path.isfile(name):
                raise
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
            break
    return _copy(path, target)


def _copy(source: str, target: str) -> None:
    """The copy is whole and durable before it has its name."""
    if (name := _free_name(source, target)) is None:
        return
    with open_random(source) as file:
        if not (file.size <= _LARGEST_SERVER_COPY and _copied_by_server(source, name)):
            if not is_url(name):
                os.makedirs(parent(name), exist_ok=True)
            draft = ObjectDraft(as_url(name)) if is_url(name) else Draft(name)
            try:
                for start in range(0, file.size, _CHUNK):
                    draft.file.write(file.read_at(start, _CHUNK))
                draft.publish(durable=True)
            finally:
                draft.discard()
        if (copy := file_entry(name)) is None or copy.size != file.size:
            raise OSError(errno.EIO, "the copy is not there in full, so its source stays", display(name))


def _copied_by_server(source: str, target: str) -> bool:
    if not (is_url(source) and is_url(target)):
        return False
    from streamrec.storage._upload import request, retried

    def copy() -> bool:
        with request(as_url(source)) as (store, key), request(as_url(target)) as (other, new_key):
            if store is other:
                store.copy(key, new_key)
            return store is other

    return retried(copy)
