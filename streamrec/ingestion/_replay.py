"""Replay: a job that reads a destination's dead letters, or one file, and leaves its position as it is.

Each file of dead letters is read as a record file in memory. Its rows, the letters that are rejected again
and the note that the file has been dealt with all go into one commit, so a replay may be killed at any time.
"""

from __future__ import annotations

import bisect
import dataclasses
import io
import itertools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from streamrec._errors import SinkError
from streamrec._options import Options
from streamrec._threads import compute_pool
from streamrec.commit import _dead_letters
from streamrec.commit._dead_letters import DeadLetter
from streamrec.commit._log_thread import LogThread
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Strings
from streamrec.ingestion._feed import RecordSource
from streamrec.ingestion._ingest_job import Job
from streamrec.ingestion._rejects import Rejects, letter_of
from streamrec.pipeline._cursor import Cursor
from streamrec.records._frames import Skip
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.records._writer import RecordWriter
from streamrec.storage._urls import checked_location

_T = TypeVar("_T")

# The options that a replay keeps. The others choose and follow the files of the job's usual source.
_KEPT = (
    "compression", "verify", "on_error", "on_skip", "max_error_rate", "max_record_size", "workers",
    "memory_limit", "buffer_size", "io_timeout", "io_retries", "batch_size", "transform", "provenance",
    "seed", "storage_options",
)  # fmt: skip


class Replay:
    """A source for `ingest`: the dead letters of the sink's destination, or of the `state` folder.

    Each letter that now passes is stored once, and is then no longer a dead letter. With `file`, that whole
    file is read in their place, in one commit, even if it has been read before. Either way the job's position
    in its usual source stays as it is.
    """

    def __init__(self, file: str | os.PathLike[str] | None = None) -> None:
        self._file = None if file is None else checked_location(file)


@dataclass(kw_only=True, eq=False)
class ReplayJob(Job):
    source: RecordSource
    file: str | None

    _last_file: int | None = None  # Letters that this job stores are not replayed again.
    _token: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def _log(self) -> LogThread:
        thread = self.sink._log_thread()
        assert thread is not None
        return thread

    async def _on_log(self, step: str, function: Callable[..., _T], *args: object) -> _T:
        return await self._call(step, self._log.run, function, *args)

    async def _read(self, resume: Cursor | None) -> None:
        if self._committed is None:
            raise SinkError("it has no commit, so there is nothing to replay into", path=self.folder)
        self._has_read = True
        options = Options(**{name: getattr(self.options, name) for name in _KEPT})
        if self.file is None:
            await self._replay_letters(options)
        elif self._log.log.state.replay.get("file") != self._token and await self._copy(self.file, options):
            await self._commit_replay(file=self._token)

    async def _replay_letters(self, options: Options) -> None:
        log = self._log.log
        if self._last_file is None:
            self._last_file = log.state.letter_files - 1
        names = await self._on_log("open", log.destination.names, _dead_letters.FOLDER)
        numbers = _dead_letters.stored_numbers(names, log.state)
        waiting = [number for number in numbers if log.state.replayed <= number <= self._last_file]
        for number in waiting:
            path = _dead_letters.file_path(log.state, number)
            letters = await self._on_log("open", _dead_letters.read_file, log.destination, path)
            if not await self._copy_letters(letters, options):
                break
            if number == waiting[-1] or self._is_commit_due(has_written=self._uncommitted.rows > 0):
                await self._commit_replay(letter_files=number + 1)
        for number in numbers[: bisect.bisect_left(numbers, log.state.replayed)]:
            await self._on_log("commit", log.destination.delete, _dead_letters.file_path(log.state, number))

    async def _copy_letters(self, letters: list[DeadLetter], options: Options) -> bool:
        self._uncommitted.add_letters([letter for letter in letters if letter.payload is None])
        whole = [letter for letter in letters if letter.payload is not None]
        if not whole:
            return True
        content, by_offset = await compute_pool.run(_as_record_file, whole)

        def letter_again(skip: Skip) -> DeadLetter:
            old = by_offset[skip.start]
            new = letter_of(skip)
            return dataclasses.replace(
                new, path=old.path, offset=old.offset, end=old.end, payload=old.payload
            )

        options = dataclasses.replace(options, compression="none", on_error="dead_letter", max_error_rate=1)
        if options.provenance:
            options.transform = partial(_with_real_places, by_offset, options.transform)
        return await self._copy(content, options, letter_again)

    async def _copy(
        self, file: str | bytes, options: Options, to_letter: Callable[[Skip], DeadLetter] = letter_of
    ) -> bool:
        """Write all of a file with no commit. It gives False if the job was stopped before the end."""
        rejects = Rejects(options)
        source = self.source.reading(file, options)
        async with source._feed(
            None, self.stats, dataclasses.replace(options, on_skip=rejects.note)
        ) as batches:
            self._start_counting()
            async for batch in batches:
                await self._write(batch, rejects, options, to_letter)
                if self._stopped():
                    return False
        return True

    async def _commit_replay(self, **done: Any) -> None:
        self._uncommitted.cursor = self._committed
        self._uncommitted.replay = {**self._log.log.state.replay, **done}
        await self._commit()


def _as_record_file(letters: Sequence[DeadLetter]) -> tuple[bytes, dict[int, DeadLetter]]:
    """A file of the payloads, and the letter at each of its offsets."""
    payloads, file = [letter.payload or b"" for letter in letters], io.BytesIO()
    with RecordWriter(file) as writer:
        writer.write_many(payloads)
    offsets = itertools.accumulate((len(payload) + FRAME_OVERHEAD for payload in payloads), initial=0)
    return file.getvalue(), dict(zip(offsets, letters, strict=False))


def _with_real_places(
    by_offset: Mapping[int, DeadLetter], transform: Callable[[Batch], Mapping[str, Any]] | None, batch: Batch
) -> Mapping[str, Any]:
    """Make `_path` and `_offset` say where each record first was, and then run the job's transform."""
    letters = [by_offset[offset] for offset in batch["_offset"].tolist()]
    places = {
        "_path": Strings(os.fsencode(letter.path).decode(errors="backslashreplace") for letter in letters),
        "_offset": np.array([letter.offset for letter in letters], np.int64),
    }
    batch = Batch({**batch, **places}, batch.num_rows, seed=batch.seed)
    return transform(batch) if transform else batch
