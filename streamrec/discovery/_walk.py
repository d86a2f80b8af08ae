"""Walking local folders."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from streamrec.discovery._left_out import ALIAS, LeftOut
from streamrec.discovery._overlap import overlapped
from streamrec.discovery._select import Selector, State
from streamrec.storage._entry import Entry, local_entry


class Folder(NamedTuple):
    """A folder in a walk. `path` and `under_root` end in a slash, unless empty."""

    path: str
    under_root: str
    selector: Selector
    state: State
    real_paths: tuple[str, ...]  # Its own is the last, after those of the folders that led to it.

    @classmethod
    def root(cls, path: str, selector: Selector) -> Folder:
        return cls(os.path.join(path, ""), "", selector, selector.start, (os.path.realpath(path),))

    def child(self, item: os.DirEntry[str]) -> Folder | None:
        """The subfolder `item`, unless it is left out, or is a link to what the walk reaches anyway."""
        state = self.selector.enter(self.state, self.under_root, item.name)
        if not state:
            return None
        real = os.path.join(self.real_paths[-1], item.name)
        if item.is_symlink():
            real = os.path.realpath(real)
        if real in self.real_paths or self._is_alias(item):
            return None
        name = item.name + "/"
        return Folder(
            self.path + name, self.under_root + name, self.selector, state, (*self.real_paths, real)
        )

    def takes(self, item: os.DirEntry[str]) -> bool:
        return self.selector.takes(self.state, self.under_root, item.name) and not self._is_alias(item)

    def _is_alias(self, item: os.DirEntry[str]) -> bool:
        """Whether `item` is a link, as `latest` often is, to something that is also taken by its own path."""
        if not (item.is_symlink() and self.selector.has_defaults):
            return False
        real, root = os.path.realpath(item.path), os.path.join(self.real_paths[0], "")
        if not (real.startswith(root) and os.path.exists(real)):
            return False
        own = real.removeprefix(root)
        if not is_folder(item):
            return self.selector.takes(self.state, self.under_root, item.name) and self.selector.takes_path(
                own
            )
        state = self.selector.enter(self.state, self.under_root, item.name)
        return bool(state) and state <= self.selector.state_at(own + "/")

    def left_out(self, item: os.DirEntry[str]) -> LeftOut | None:
        """For an item that is not taken or entered: the account of it, if that is due to the defaults."""
        why, slash = (
            (self.selector.why_not_entered, "/") if is_folder(item) else (self.selector.why_not_taken, "")
        )
        reason = ALIAS if self._is_alias(item) else why(self.state, self.under_root, item.name)
        return LeftOut(self.path + item.name + slash, reason) if reason else None

    def items(self) -> Iterator[os.DirEntry[str]]:
        """Nothing if the folder has gone. One that cannot be read is an error."""
        try:
            listing = os.scandir(self.path or ".")
        except (FileNotFoundError, NotADirectoryError):
            return
        with listing:
            yield from listing


def is_folder(item: os.DirEntry[str]) -> bool:
    try:
        return item.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False


def file_status(path: str) -> os.stat_result | None:
    """None unless `path` is a regular file."""
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def walk(root: Folder, prefix: str, *, missing_ok: bool) -> Iterator[Entry | LeftOut | None]:
    """The files under `root`, in no order, their names starting with `prefix`. None only shows progress."""
    folders = [root]
    while folders:
        folder = folders.pop()
        files = []
        for item in folder.items():
            is_file = not is_folder(item)
            if is_file and folder.takes(item):
                files.append(item.name)
            elif not is_file and (child := folder.child(item)):
                folders.append(child)
            else:
                yield folder.left_out(item)
            yield None
        names_start, paths = prefix + folder.under_root, [folder.path + name for name in files]
        for name, path, status in zip(files, paths, overlapped(file_status, paths), strict=True):
            if status:
                yield local_entry(path, names_start + name, status)
            elif not missing_ok and os.path.islink(path) and not os.path.exists(path):
                raise FileNotFoundError(errno.ENOENT, "the link leads to no file", path)
