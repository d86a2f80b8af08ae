"""`convert`."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import typer

import streamrec
from streamrec._options import Options
from streamrec.cli._options import Sources, reaches_urls, reader_flags, size_option
from streamrec.cli._output import (
    WRONG_CALL,
    JsonFlag,
    counted,
    emit,
    emit_json,
    fail,
    note,
    warn_if_misnamed,
    writing_stdout,
)
from streamrec.cli._progress import reading_progress
from streamrec.cli._staging import Targets, publish, staging_folder, unwinding_on_sigterm

MAX_FILES = 99_999

_CODEC_OF_SUFFIX = {
    ".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".zz": "zlib", ".zlib": "zlib",
    ".deflate": "zlib", ".bz2": "bz2", ".xz": "xz", ".snappy": "snappy",
}  # fmt: skip
_FRAMING = 16

OpenWriter = Callable[[Path | IO[bytes]], "streamrec.RecordWriter"]


@reader_flags()
@reaches_urls("to", flag="--to-storage-option")
def convert(
    sources: Sources,
    options: dict[str, Any],
    to: Annotated[
        str, typer.Option(metavar="FILE", help="The output: a file or URL, name@N, or - for stdout.")
    ],
    to_compression: Annotated[
        str | None,
        typer.Option(metavar="CODEC", help="none, gzip, zlib or zstd. By default FILE's suffix decides."),
    ] = None,
    level: Annotated[int | None, typer.Option(metavar="N", help="The codec's compression level.")] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, max=MAX_FILES, metavar="N", help="Split evenly into N files.")
    ] = None,
    records_per_file: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Split into files of N records.")
    ] = None,
    file_size: Annotated[
        int | None, size_option("Split into files of this size, before compression.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that exist, but never inputs.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Join, split, recompress or (with --on-error skip) repair record files.

    Payloads are copied as they are, in order. Split files are named FILE-00000-of-0000N, with FILE's
    suffixes last. No output appears unless all of it is whole.
    """
    from streamrec.storage._urls import beside, is_url

    target = Path(to)  # Of a URL, only its last name is used.
    if not target.name or to.endswith("/"):
        fail(f"{to!r} is a folder: --to takes the name of a file", WRONG_CALL)
    stem, suffix = _split_name(target.name)
    if spec := re.fullmatch(r"(.+)@([0-9]{1,9})(\..*)?", target.name):
        if shards not in (None, int(spec[2])) or not 0 < int(spec[2]) <= MAX_FILES:
            fail(f"the count in {to} must be from 1 to {MAX_FILES}, and agree with --shards", WRONG_CALL)
        stem, shards, suffix = spec[1], int(spec[2]), spec[3] or ""
    splits = sum(value is not None for value in (shards, records_per_file, file_size))
    if splits > 1:
        fail("choose one of --shards, --records-per-file and --file-size", WRONG_CALL)
    codec = to_compression or _CODEC_OF_SUFFIX.get(target.suffix.lower(), "none")
    if "compression" in options and to_compression is None:
        note(f"note: --compression is the input's codec. The output's is {codec}; --to-compression sets it")

    warn_if_misnamed(to, "tfrecord", "`ingest --format` writes other formats, and `cat` JSON lines")

    def open_writer(file: str | Path | IO[bytes]) -> streamrec.RecordWriter:
        return streamrec.RecordWriter(file, codec, level=level)

    def names_for(count: int) -> list[str]:
        folder = to.removesuffix(target.name)
        numbered = [beside(to, f"{folder}{stem}-{n:05}-of-{count:05}{suffix}") for n in range(count)]
        return numbered if splits else [to]

    open_writer(to)  # Opens nothing yet, but refuses a wrong codec or level before any reading.
    entries = Options.among(options | {"stats": None}).make_source(sources).list_blocking()
    targets = Targets([entry.location or 0 for entry in entries], force)

    def check(names: list[str]) -> None:
        for name in names:
            targets.check(name)
        if splits and not force and (others := _other_shards(names, stem, suffix)):
            fail(f"{others} would be read with the new ones: remove them, or --force goes on", WRONG_CALL)

    if to == "-" or (not is_url(to) and target.exists() and not target.is_file() and not target.is_dir()):
        if splits or as_json:
            fail("output to a pipe cannot be split, or go with --json", WRONG_CALL)
        _write_pipe(sources, options, to, targets, open_writer)
        return
    if shards or not splits:
        check(names_for(shards or 1))
    quotas: Iterator[int | None] = itertools.repeat(records_per_file)
    if shards:
        if not all(entry.replayable for entry in entries):
            fail("--shards reads the input twice. For a pipe, use --records-per-file", WRONG_CALL)
        quiet: dict[str, Any] = {**options, "stats": None, "on_skip": lambda skip: None}
        total = streamrec.count_records(sources, **quiet)
        sizes = [total // shards + (number < total % shards) for number in range(shards - 1)]
        quotas = iter([*sizes, None])

    stats = options["stats"]
    with staging_folder(to) as folder:
        with reading_progress("Converting", stats), streamrec.read_records(sources, **options) as records:
            counts = _write_files(records, lambda n: open_writer(folder / str(n)), quotas, file_size, shards)
        names = names_for(len(counts))
        check(names)
        publish([folder / str(number) for number in range(len(counts))], names)
    if splits and (others := _other_shards(names, stem, suffix)):
        note(f"warning: {others} left in place")
    if as_json:
        files = [{"path": str(name), "records": count} for name, count in zip(names, counts, strict=True)]
        emit_json({"records": sum(counts), "skips": stats.skips, "compression": codec, "files": files})
    else:
        where = str(names[0]) if len(names) == 1 else f"{names[0]} ... {Path(names[-1]).name}"
        skips = f" ({counted(stats.skips, 'skip')})" if stats.skips else ""
        emit(f"{counted(sum(counts), 'record')} written to {where}{skips}")
    if codec.lower() == "zstd":
        note("note: TensorFlow cannot read zstd")


def _split_name(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+?)((?:\.[A-Za-z][A-Za-z0-9]*){0,2})", name, re.DOTALL)
    assert match is not None
    return match[1], match[2]


def _other_shards(names: list[str], stem: str, suffix: str) -> str | None:
    """Describe the files that a glob over the output would read too, and so see records twice."""
    from streamrec.storage._blocking import is_dir, join, list_dir, parent

    folder, pattern = parent(names[0]), rf"{re.escape(stem)}-[0-9]{{5}}-of-[0-9]{{5}}{re.escape(suffix)}"
    present = set(list_dir(folder or ".") if is_dir(folder or ".") else ()) - {
        Path(name).name for name in names
    }
    others = [join(folder, name) for name in sorted(present) if re.fullmatch(pattern, name)]
    return f"{counted(len(others), 'file')} of another split, such as {others[0]}," if others else None


def _write_files(
    records: streamrec.RecordStream,
    open_writer: Callable[[int], streamrec.RecordWriter],
    quotas: Iterator[int | None],
    file_size: int | None,
    least_files: int | None,
) -> list[int]:
    """Write until the records run out, and give the number in each file."""
    counts: list[int] = []
    record = next(records, None)
    while record is not None or len(counts) < (least_files or 1):
        if len(counts) == MAX_FILES:
            fail(f"the output would be more than {MAX_FILES} files: make them larger", WRONG_CALL)
        count, size, quota = 0, 0, next(quotas)
        with open_writer(len(counts)) as writer:
            while record is not None and count != quota:
                data = record.data
                size += len(data) + _FRAMING
                if count and file_size is not None and size > file_size:
                    break
                writer.write(data)
                count += 1
                record = next(records, None)
        counts.append(count)
    return counts


def _write_pipe(
    sources: list[str], options: dict[str, Any], to: str, targets: Targets, open_writer: OpenWriter
) -> None:
    with contextlib.ExitStack() as stack:
        file = sys.stdout.buffer if to == "-" else stack.enter_context(open(to, "wb"))
        if file.isatty():
            fail("records are binary, and the output is a terminal: redirect it", WRONG_CALL)
        targets.check_descriptor(file.fileno())
        stack.enter_context(reading_progress("Converting", options["stats"]))
        stack.enter_context(unwinding_on_sigterm())
        # After any failure, the writer ends the output in a way that no reader takes for whole.
        writer = stack.enter_context(open_writer(file))
        for record in stack.enter_context(streamrec.read_records(sources, **options)):
            writing_stdout(writer.write, record.data)
        writing_stdout(writer.close)
