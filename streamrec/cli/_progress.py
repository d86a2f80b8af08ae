"""A progress bar on stderr, when that is a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from streamrec.cli._output import counted, human_size

if TYPE_CHECKING:
    from streamrec import Stats


@contextmanager
def progress_bar(label: str, poll: Callable[[], tuple[float, float | None, str]]) -> Iterator[None]:
    """Show a bar during the block. `poll` gives the work done, the total if known, and a short text."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    class Polled(Progress):
        def get_renderables(self) -> Any:
            for task in self.task_ids:
                done, total, text = poll()
                self.update(task, completed=done, total=total or None, text=text)
            return super().get_renderables()

    with Polled(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[text]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    ) as bar:
        bar.add_task(label, total=None, text="")
        yield


@contextmanager
def reading_progress(label: str, stats: Stats) -> Iterator[None]:
    """Show how far the read that counts into `stats` has come."""

    def poll() -> tuple[float, float | None, str]:
        text = counted(stats.records, "record")
        if stats.seconds:
            text += f", {human_size(stats.bytes / stats.seconds)}/s"
        return stats.stored_bytes_read, stats.stored_bytes, text

    with progress_bar(label, poll):
        yield
