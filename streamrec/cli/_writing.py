"""What the commands that write files share: refusing names, and removing drafts when they are stopped."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from streamrec.cli._output import WRONG_CALL, fail
from streamrec.storage import _replace
from streamrec.storage._urls import display, is_url


class Targets:
    """Refuses names that would destroy something."""

    def __init__(self, inputs: Iterable[str | int], replace: bool) -> None:
        """`inputs` are paths, URLs or descriptors."""
        self._inputs = {_identity(source) for source in inputs} - {None}
        self._replace = replace

    def check(self, location: str, names_there: Container[str]) -> None:
        """`names_there` are those in its folder."""
        shown = display(location)
        if _identity(location) in self._inputs:
            fail(f"{shown} is one of the inputs, and is never overwritten: choose another name", WRONG_CALL)
        if os.path.isdir(location):
            fail(f"{shown} is a folder: --to takes the name of a file", WRONG_CALL)
        has_content = is_url(location) or (os.path.isfile(location) and os.path.getsize(location))
        if os.path.basename(location) in names_there and has_content and not self._replace:
            fail(f"{shown} exists: --force replaces it", WRONG_CALL)

    def check_descriptor(self, descriptor: int) -> None:
        if _identity(descriptor) in self._inputs:
            fail("the output is redirected to one of the inputs", WRONG_CALL)


def _identity(file: str | int) -> tuple[int, int] | str | None:
    if isinstance(file, str) and is_url(file):
        return display(file)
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


def write_output(path: str, parts: Iterable[bytes]) -> None:
    """Replace a file in one step, making its folder if need be."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with unwinding_on_sigterm():
        _replace.replace_file(path, parts)
