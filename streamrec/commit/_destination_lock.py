"""One writer a destination: `flock` on a local disk, and a lease everywhere else."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from streamrec._errors import SinkError, printable
from streamrec.commit._destination import LOG_FOLDER, Destination
from streamrec.commit._destination_folder import UNSUPPORTED

_logger = logging.getLogger("streamrec")

_LEASE_NAME = re.compile(r"([0-9]{12})\.lease")
_LEASE_VERSION = 1
_locked_descriptors: set[int] = set()


def _close_inherited_locks() -> None:
    # A child that kept its copy would hold the lock after its parent was killed.
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_close_inherited_locks)


class WriterLock:
    """The right to write to a destination. Every method blocks."""

    def __init__(self, destination: Destination, *, lease_only: bool, lease_timeout: float) -> None:
        self._destination = destination
        self._lease_only = lease_only
        self._lease = _Lease(destination, lease_timeout)
        self._descriptor: int | None = None
        self.is_certain = False  # Whether the kernel vouches that no earlier writer is still running.

    def acquire(self, give_up: threading.Event) -> None:
        """Take the lock afresh, or raise SinkError. Waits for a silent writer's lease to run out."""
        self.release()
        folder = None if sys.platform == "win32" else self._destination.local_folder()
        if folder is None or not self._flock(folder) or self._lease_only:
            self._lease.acquire(give_up)
        elif self._lease.exists():  # Its holder may be on a machine that mounts this disk.
            self._lease.acquire(give_up)
            self._lease.release()
        else:
            self.is_certain = True

    def check(self) -> None:
        """Raise a retryable OSError if another writer may have come in."""
        if self._descriptor is None or self._lease_only:
            held = self._lease.is_held()
        else:
            folder = self._destination.path_of(LOG_FOLDER)
            self._destination.prepare(create=False)
            held = os.path.samestat(os.fstat(self._descriptor), os.stat(folder))
        if not held:
            raise OSError(errno.ESTALE, "this writer no longer holds the lock", self._destination.path)

    def release(self) -> None:
        descriptor, self._descriptor, self.is_certain = self._descriptor, None, False
        if descriptor is not None and descriptor in _locked_descriptors:
            _locked_descriptors.discard(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child between fork and exec has a copy.
            os.close(descriptor)
        self._lease.release()

    def _flock(self, folder: str) -> bool:
        descriptor = os.open(folder, os.O_RDONLY)
        _locked_descriptors.add(descriptor)
        try:
            # Writers with leases settle it among themselves, and must only keep out those without.
            fcntl.flock(descriptor, (fcntl.LOCK_SH if self._lease_only else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            _locked_descriptors.discard(descriptor)
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise SinkError("another writer has it locked", path=self._destination.path) from None
            if error.errno in UNSUPPORTED | {errno.ENOLCK, errno.EBADF, errno.EPERM}:
                return False
            raise
        self._descriptor = descriptor
        return True


class _Holder(NamedTuple):
    token: str
    host: str
    process_table: str
    pid: int
    expires: float
    timeout: float


class _Lease:
    """Numbered files, each written once. The highest is the lease, and a renewal writes the next."""

    def __init__(self, destination: Destination, timeout: float) -> None:
        self._destination = destination
        self._timeout = timeout
        self._token = secrets.token_hex(8)
        self._number: int | None = None
        self._valid_until = 0.0
        self._changing = threading.Lock()
        self._released = threading.Event()

    def exists(self) -> bool:
        return bool(self._numbers())

    def is_held(self) -> bool:
        return self._number is not None and time.time() < self._valid_until

    def acquire(self, give_up: threading.Event) -> None:
        latest = max(self._numbers(), default=0)
        holder = self._holder(latest)
        if holder is not None:
            latest = self._outwait(latest, holder, give_up.wait)
        with self._changing:
            if not self._claim(latest + 1):
                raise SinkError("another writer has just taken the lease", path=self._destination.path)
        self._released = threading.Event()
        renewal = threading.Thread(target=self._renew, args=(self._released,), name="streamrec-lease")
        renewal.daemon = True
        renewal.start()

    def release(self) -> None:
        self._released.set()
        with self._changing, contextlib.suppress(OSError):  # A lease left behind runs out.
            number, self._number = self._number, None
            if number is not None and self._is_mine(number):
                self._destination.delete(_lease_name(number))

    def _outwait(self, number: int, holder: _Holder, sleep: Callable[[float], bool]) -> int:
        """Return the latest number once `holder` is gone. Raise SinkError if it proves to be alive."""
        if holder.token == self._token or _has_died(holder):
            return number
        # The holder's clock may be ahead of ours, so one whole timeout of silence is enough too.
        seconds = min(holder.expires - time.time(), holder.timeout)
        deadline = time.monotonic() + seconds
        who = f"process {holder.pid} on {holder.host}" if holder.pid else "a writer"
        if seconds > 0:
            path = printable(self._destination.path)
            _logger.warning("%s: waiting up to %.0f s for the lease of %s", path, seconds, printable(who))
        while (left := deadline - time.monotonic()) > 0:
            if sleep(min(left, holder.timeout / 10, 1.0)):
                raise InterruptedError(errno.EINTR, "gave up waiting for the lease", self._destination.path)
            latest = max(self._numbers(), default=0)
            if latest > number:
                raise SinkError(f"another writer holds the lease: {who}", path=self._destination.path)
            if latest < number:
                return latest
        return number

    def _claim(self, number: int) -> bool:
        expires = time.time() + self._timeout
        holder = _Holder(
            self._token, socket.gethostname(), _process_table(), os.getpid(), expires, self._timeout
        )
        content = json.dumps({"version": _LEASE_VERSION, **holder._asdict()}).encode()
        try:
            self._destination.create(_lease_name(number), content)
        except FileExistsError:
            if not self._is_mine(number):  # It is, if only the answer to an earlier request was lost.
                return False
        numbers = self._numbers()
        if max(numbers, default=number) > number:
            self._destination.delete(_lease_name(number))
            return False
        self._number, self._valid_until = number, expires
        for older in numbers:
            if older < number:
                self._destination.delete(_lease_name(older))
        return True

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(self._timeout / 4):
            with self._changing, contextlib.suppress(OSError, SinkError):  # A commit will report it.
                if released.is_set() or self._number is None:
                    return
                if not (self._is_mine(self._number) and self._claim(self._number + 1)):
                    self._valid_until = 0.0

    def _numbers(self) -> list[int]:
        matches = map(_LEASE_NAME.fullmatch, self._destination.names(LOG_FOLDER))
        return [int(match[1]) for match in matches if match]

    def _is_mine(self, number: int) -> bool:
        holder = self._holder(number)
        return holder is not None and holder.token == self._token

    def _holder(self, number: int) -> _Holder | None:
        if not number:
            return None
        try:
            fields = json.loads(self._destination.read(_lease_name(number)))
            if fields["version"] > _LEASE_VERSION:
                raise SinkError("its lease is from a newer streamrec; upgrade", path=self._destination.path)
            kinds = zip((str, str, str, int, float, float), _Holder._fields, strict=True)
            return _Holder(*(kind(fields[name]) for kind, name in kinds))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            # Its writer died in the middle of it, or is busy with a renewal.
            return _Holder("", "", "", 0, float("inf"), self._timeout)


def _lease_name(number: int) -> str:
    return f"{LOG_FOLDER}/{number:012d}.lease"


def _process_table() -> str:
    """Names the set of processes that this one can see, on Linux: equal names mean comparable pids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _has_died(holder: _Holder) -> bool:
    if not holder.process_table or holder.process_table != _process_table():
        return False
    try:
        os.getpgid(holder.pid)
    except ProcessLookupError:
        return True
    return False
