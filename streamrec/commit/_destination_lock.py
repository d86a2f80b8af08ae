"""One writer a destination: `flock` on a local disk, and a lease everywhere else."""

from __future__ import annotations

import errno
import logging
import os
import sys
import threading
from typing import Literal

from streamrec._errors import SinkError, printable
from streamrec.commit._destination import Destination
from streamrec.commit._destination_folder import UNSUPPORTED
from streamrec.commit._lease import Lease

_logger = logging.getLogger("streamrec")

LockKind = Literal["auto", "lease", "unfenced"]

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

    def __init__(self, destination: Destination, kind: LockKind, lease_timeout: float) -> None:
        self._destination = destination
        self._lease_only = kind == "lease"
        self._needs_fence = kind != "unfenced"
        self._lease = Lease(destination, lease_timeout)
        self._descriptor: int | None = None
        self.is_certain = False  # Whether the kernel vouches that no earlier writer is still running.

    def acquire(self, give_up: threading.Event) -> None:
        """Take the lock, or raise SinkError. Waits for a silent writer's lease to run out."""
        if not self._destination.fences():
            reason = "this store ignores or refuses If-None-Match, so nothing stops a second writer"
            if self._needs_fence:
                advice = "Upgrade the store, or set lock to 'unfenced' and see to it that only one job runs"
                raise SinkError(f"{reason} from repeating records. {advice}", path=self._destination.path)
            _logger.warning("%s: %s that was only frozen", printable(self._destination.path), reason)
        folder = None if sys.platform == "win32" else self._destination.local_folder()
        if folder is None or not self._flock(folder, shared=self._lease_only) or self._lease_only:
            self._lease.acquire(give_up)
        elif self._lease.exists():  # Its holder may be on a machine that mounts this disk.
            self._lease.acquire(give_up)
            self._lease.release()
        else:
            self.is_certain = True

    def check_free(self) -> None:
        """Raise SinkError if a writer is running. Any number of callers may ask at once."""
        folder = None if sys.platform == "win32" else self._destination.local_folder()
        try:
            if folder is not None:
                self._flock(folder, shared=True)
            if self._lease.exists():
                self._lease.acquire(threading.Event())
        finally:
            self.release()

    def check(self) -> None:
        """Raise a retryable OSError if another writer may have come in."""
        if self._descriptor is None or self._lease_only:
            held = self._lease.is_held()
        else:
            folder = self._destination.path_of(self._destination.log_folder)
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

    def _flock(self, folder: str, *, shared: bool) -> bool:
        descriptor = os.open(folder, os.O_RDONLY)
        _locked_descriptors.add(descriptor)
        try:
            # Writers with leases settle it among themselves, and must only keep out those without.
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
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
