"""Telling a source that is absent from one that is empty, since a listing of either has no files."""

from __future__ import annotations

import os

from streamrec.commit._mount_memory import check_mounted, remember_mount
from streamrec.discovery._paths import PathSource


def root_of(part: PathSource) -> str:
    """The folder or file that must exist for a source on a file system to have any file. Blocking."""
    if part.is_pattern and not os.path.exists(part.text):
        return "/".join(part.root_components()) or "/"
    return os.path.abspath(part.text)


def remember_root(part: PathSource) -> None:
    """Note the mount that a source is on, so that `why_absent` can miss it later. Blocking."""
    remember_mount(root_of(part))


def why_absent(part: PathSource) -> str | None:
    """None if the source is there, and for a URL, whose prefix need not exist. Blocking."""
    if part.remote:
        return None
    root = root_of(part)
    try:
        check_mounted(root)
    except OSError as error:
        return f"the source {root}: {error.strerror}"
    return None if os.path.exists(root) else f"the source {root} does not exist"
