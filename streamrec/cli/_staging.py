"""Output files that get their names only once all of them are whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from streamrec.cli._output import WRONG_CALL, fail
from streamrec.storage import _replace
from streamrec.storage._urls import is_url


class Targets:
    """Refuses names that would destroy something."""

    def __init__(self, inputs: Iterable[str | int], replace: bool) -> None:
        """`inputs` are paths, URLs or descriptors."""
        self._inputs = {_identity(source) for source in inputs} - {None}
        self._replace = replace

    def check(self, path: str) -> None:
        from streamrec.storage._blocking import is_file

        if _identity(path) in self._inputs:
            fail(f"{path} is one of the inputs, and is never overwritten: choose another name", WRONG_CALL)
        if os.path.isdir(path):
            fail(f"{path} is a folder: --to takes the name of a file", WRONG_CALL)
        if not self._replace and is_file(path) and (is_url(path) or os.path.getsize(path)):
            fail(f"{path} exists: --force replaces it", WRONG_CALL)

    def check_descriptor(self, descriptor: int) -> None:
        if _identity(descriptor) in self._inputs:
            fail("the output is redirected to one of the inputs", WRONG_CALL)


def _identity(file: str | int) -> tuple[int, int] | str | None:
    if isinstance(file, str) and is_url(file):
        return file
    if not os.path.isfile(file):
        return None
    status = os.stat(file)
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """End through an exception, which removes drafts: they are hidden and may be huge."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def staging_folder(beside: str) -> Iterator[Path]:
    """A hidden folder, which no source lists. It is removed at the end, also on SIGTERM."""
    if is_url(beside):
        with unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="streamrec-") as temporary:
            yield Path(temporary)
        return
    Path(beside).parent.mkdir(parents=True, exist_ok=True)
    folder = Path(_replace.draft_beside(os.path.realpath(beside)))
    with unwinding_on_sigterm():
        try:
            folder.mkdir()
        except OSError as error:
            raise OSError(error.errno, error.strerror, beside) from None
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def publish(staged: list[Path], names: list[str]) -> None:
    """Give record files, and their indexes, their names."""
    from streamrec.records._index import index_location, remove_index

    pairs = list(zip(staged, names, strict=True))
    _replace.replace_files(
        {str(path): name if is_url(name) else os.path.realpath(name) for path, name in pairs}
    )
    for path, name in pairs:
        remove_index(name)
        if os.path.exists(index := index_location(path)):
            _replace.replace_files({index: index_location(name)})


def write_output(path: str, parts: Iterable[bytes]) -> None:
    """Replace a file in one step, making its folder if need be."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with unwinding_on_sigterm():
        _replace.replace_file(path, parts)
