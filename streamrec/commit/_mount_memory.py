"""This machine's notes of which destinations are on mounts.

A mount that is absent leaves an empty folder, which looks just like a destination that is new. Only a note
kept somewhere else tells the two apart.
"""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
from pathlib import Path

from streamrec._errors import printable

_logger = logging.getLogger("streamrec")

_VERSION = 1


def remember_mount(destination: str) -> None:
    """Note the mount that holds `destination`, or that there is none."""
    note, mount = _note_of(destination), _mount_of(destination)
    try:
        if mount == _noted_mount(note):
            return
        if mount is None:
            note.unlink()
        else:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps({"version": _VERSION, "destination": destination, "mount": mount}))
    except OSError as error:
        text = "%s: cannot note that it is on a mount (%s). Set XDG_STATE_HOME to a writable folder"
        _logger.warning(text, printable(destination), printable(str(error)))


def check_mounted(destination: str) -> None:
    """Raise a retryable OSError if `destination` was on a mount that is not there."""
    note = _note_of(destination)
    mount = _noted_mount(note)
    if mount is not None and not os.path.ismount(mount):
        reason = f"it was on the mount {mount}, which is absent. Mount it, or delete {note} to start anew"
        raise OSError(errno.ENOTCONN, reason, destination)


def _mount_of(destination: str) -> str | None:
    path = Path(destination).resolve()
    return next((str(folder) for folder in (path, *path.parents)[:-1] if os.path.ismount(folder)), None)


def _note_of(destination: str) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(
        home, "streamrec", "mounts", f"{hashlib.sha256(os.fsencode(destination)).hexdigest()[:32]}.json"
    )


def _noted_mount(note: Path) -> str | None:
    try:
        return os.fspath(json.loads(note.read_bytes())["mount"]) or None
    except (OSError, ValueError, KeyError, TypeError):
        return None
