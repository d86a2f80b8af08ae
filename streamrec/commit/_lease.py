"""The lease that keeps a second writer from a mount or a bucket.

Leases are numbered files, each written once, and the highest holds. A writer that finds one knocks: it
leaves a file and waits. The holder looks for knocks four times in each timeout, and answers by writing the
next number, which sends the other away. A lease whose holder is silent for a whole timeout is taken over.

So an undisturbed holder writes nothing, which matters where a bucket keeps every version, and no two
machines' clocks are ever compared.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import math
import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

from streamrec._errors import SinkError, printable
from streamrec.commit._destination import Destination

_logger = logging.getLogger("streamrec")

_LEASE_NAME = re.compile(r"([0-9]{12})\.lease")
_KNOCK_NAME = re.compile(r"[0-9a-f]{16}\.knock")
_VERSION = 2


class _Holder(NamedTuple):
    token: str
    host: str
    process_table: str
    pid: int
    timeout: float


class Lease:
    """One writer's claim to a destination. Every method blocks."""

    def __init__(self, destination: Destination, timeout: float) -> None:
        self._destination = destination
        self._timeout = timeout
        self._token = secrets.token_hex(8)
        self._number: int | None = None
        self._confirmed = (-math.inf, -math.inf)  # When nobody was last seen waiting, by both of `_now`.
        self._changing = threading.Lock()
        self._released = threading.Event()

    def exists(self) -> bool:
        return bool(_numbers(self._names()))

    def is_held(self) -> bool:
        ages = (now - then for now, then in zip(_now(), self._confirmed, strict=True))
        return self._number is not None and max(ages) < self._timeout

    def acquire(self, give_up: threading.Event) -> None:
        """Take the lease, or raise SinkError if its holder proves to be alive."""
        latest = self._latest()
        with contextlib.ExitStack() as waiting:
            holder = self._holder(latest) if latest else None
            if holder is not None and holder.token != self._token and not _has_died(holder):
                knock = self._destination.in_log(f"{self._token}.knock")
                waiting.callback(self._delete_if_possible, knock)
                with contextlib.suppress(FileExistsError):
                    self._destination.create(knock, self._content())
                latest = self._outwait(latest, holder, give_up)
            with self._changing:
                if not self._claim(latest + 1):
                    raise SinkError("another writer has just taken the lease", path=self._destination.path)
        self._released = threading.Event()
        threading.Thread(
            target=self._keep, args=(self._released,), name="streamrec-lease", daemon=True
        ).start()

    def release(self) -> None:
        self._released.set()
        with self._changing, contextlib.suppress(OSError):  # A lease left behind is taken over.
            number, self._number = self._number, None
            if number is not None and self._is_mine(number):
                self._destination.delete(self._name(number))

    def _outwait(self, number: int, holder: _Holder, give_up: threading.Event) -> int:
        """Return the latest number once `holder` is gone."""
        path, deadline = self._destination.path, time.monotonic() + holder.timeout
        who = f"process {holder.pid} on {holder.host}" if holder.pid else "a writer"
        _logger.warning(
            "%s: waiting up to %.0f s for the lease of %s", printable(path), holder.timeout, printable(who)
        )
        while (left := deadline - time.monotonic()) > 0:
            if give_up.wait(min(left, holder.timeout / 10, 1.0)):
                raise InterruptedError(errno.EINTR, "gave up waiting for the lease", path)
            latest = self._latest()
            if not latest:
                return 0
            if latest != number:
                raise SinkError(f"another writer holds the lease: {who}", path=path)
        return number

    def _claim(self, number: int) -> bool:
        began = _now()
        try:
            self._destination.create(self._name(number), self._content())
        except FileExistsError:
            if not self._is_mine(number):  # It is, if only the answer to an earlier request was lost.
                return False
        numbers = _numbers(self._names())
        if max(numbers, default=number) > number:
            self._delete_if_possible(self._name(number))
            return False
        self._number, self._confirmed = number, began
        for older in numbers:
            if older < number:
                self._delete_if_possible(self._name(older))
        return True

    def _keep(self, released: threading.Event) -> None:
        while not released.wait(self._timeout / 4):
            with self._changing, contextlib.suppress(OSError, SinkError):  # A commit will report it.
                if released.is_set() or self._number is None:
                    return
                if not self._confirm(self._number):
                    self._confirmed = (-math.inf, -math.inf)

    def _confirm(self, number: int) -> bool:
        """Answer any knocks. Returns whether the lease is still this writer's."""
        began, names = _now(), self._names()
        knocks = list(filter(_KNOCK_NAME.fullmatch, names))
        if not self._is_mine(number):
            return False
        if not knocks and max(_numbers(names), default=0) == number:
            self._confirmed = began
            return True
        if not self._claim(number + 1):
            return False
        for knock in knocks:
            self._delete_if_possible(self._destination.in_log(knock))
        return True

    def _delete_if_possible(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._destination.delete(name)

    def _content(self) -> bytes:
        holder = _Holder(self._token, socket.gethostname(), _process_table(), os.getpid(), self._timeout)
        return json.dumps({"version": _VERSION, **holder._asdict()}).encode()

    def _name(self, number: int) -> str:
        return self._destination.in_log(f"{number:012d}.lease")

    def _names(self) -> list[str]:
        return self._destination.names(self._destination.log_folder)

    def _latest(self) -> int:
        return max(_numbers(self._names()), default=0)

    def _is_mine(self, number: int) -> bool:
        return self._holder(number).token == self._token

    def _holder(self, number: int) -> _Holder:
        try:
            fields = json.loads(self._destination.read(self._name(number)))
            if fields["version"] > _VERSION:
                raise SinkError("its lease is from a newer streamrec; upgrade", path=self._destination.path)
            token, host, table = (str(fields[name]) for name in ("token", "host", "process_table"))
            return _Holder(token, host, table, int(fields["pid"]), float(fields["timeout"]))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            # Its writer died in the middle of it, or is busy writing the next.
            return _Holder("", "", "", 0, self._timeout)


def _numbers(names: list[str]) -> list[int]:
    return [int(match[1]) for match in map(_LEASE_NAME.fullmatch, names) if match]


def _now() -> tuple[float, float]:
    """The wall clock can be set back, and the monotonic one stops while a machine is suspended."""
    return time.time(), time.monotonic()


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
