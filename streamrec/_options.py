"""The table of options behind the reading functions, `ingest`, the command line and the daemon's config.

Each field of `Options` is one row of the table: the option's default, its kind, and a sentence of help. The
kind says how a value is checked and how it is written as text. The command line makes its flags from the
rows, the daemon its config keys, and `takes_options` the help of the public functions.

To add an option, add a row here and a keyword to the signature of each public function in the row's scope.
Signatures are written out so that editors can show them, and a test holds them equal to the table.

Every layer may use this module, so it imports the rest of the package only inside functions.
"""

# ruff: noqa: RUF009  (`_row` returns a dataclass field.)
from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args

from streamrec import _checks
from streamrec._stats import Stats

if TYPE_CHECKING:
    from streamrec.decode._batch import Batch
    from streamrec.discovery._source import Source
    from streamrec.pipeline._cursor import Cursor
    from streamrec.records._frames import Skip

_F = TypeVar("_F", bound=Callable[..., Any])

OnError = Literal["raise", "skip", "skip_file", "dead_letter"]
Files = Literal["growing", "immutable"]
AfterCommit = Literal["keep", "delete", "move"]
# Every function takes the options of "read". `read_batches` adds "batch", and `ingest` takes all three.
# Only `read_batches` takes those of "repeat".
Scope = Literal["read", "batch", "repeat", "ingest"]

_MIB = 1 << 20
USUAL_BUFFER_SIZE = 4 * _MIB


@dataclass(frozen=True)
class Kind:
    """How the values of an option are checked, and how they are written outside Python."""

    check: Callable[[str, Any], Any]
    types: tuple[type, ...] = ()  # What a config file may hold. With none, only Python can give a value.
    metavar: str | None = None
    parse: Callable[[str], Any] | None = None  # From text to a value. It raises ValueError.

    def or_none(self) -> Kind:
        return dataclasses.replace(self, check=lambda name, v: None if v is None else self.check(name, v))


@dataclass(frozen=True)
class Row:
    """What the table says about one option."""

    default: Any
    kind: Kind
    help: str
    scope: Scope
    is_flag: bool
    is_config_key: bool


def _row(
    default: Any, kind: Kind, help: str, scope: Scope = "read", *, flag: bool = True, config: bool = True
) -> Any:
    """An option that can be written as text is a flag and a config key, unless its row says otherwise."""
    is_text = bool(kind.types)
    row = Row(
        default,
        kind.or_none() if default is None else kind,
        help,
        scope,
        flag and is_text,
        config and is_text,
    )
    return dataclasses.field(default=default, metadata={"row": row})


def _count(least: int) -> Kind:
    return Kind(partial(_checks.integer, least=least), (int,), "N")


def _size(least: int) -> Kind:
    return Kind(partial(_checks.integer, least=least), (int, str), "SIZE", _checks.parse_size)


def _check_share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, such as 0.05 for 5%, not {value}")
    return float(value)


def _one_of(choices: object) -> Kind:
    return Kind(partial(_checks.choice, choices=get_args(choices)), (str,), "|".join(get_args(choices)))


def _check_location(name: str, value: Any) -> str:
    from streamrec.storage._urls import checked_location

    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a folder or URL, not {type(value).__name__}")
    return checked_location(value)


def _check_compression(name: str, value: Any) -> str:
    from streamrec.records._codecs import normalize_compression

    return normalize_compression(value)


def _check_cursor(name: str, value: Any) -> Cursor:
    from streamrec.pipeline._cursor import Cursor

    if not isinstance(value, Cursor):
        raise TypeError(f"{name} must be a Cursor, not {type(value).__name__}: use Cursor.from_json(text)")
    return value


def _check_stats(name: str, value: Any) -> Stats:
    if not isinstance(value, Stats):
        raise TypeError(f"{name} must be a Stats, not {type(value).__name__}")
    return value


def _check_patterns(name: str, value: Any) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} must be a glob pattern or a list of them, not {value!r}")
    return patterns


def _check_storage_options(name: str, value: Any) -> Mapping[str, Any]:
    from streamrec.storage._settings import StorageOptions

    return StorageOptions.of(value)


def _check_cache_dir(name: str, value: Any) -> str | None:
    from streamrec.storage._urls import checked_cache

    cache = checked_cache(value)
    return cache.folder if cache else None


def _check_shard(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be (index, count), not {value!r}")
    index, count = (
        _checks.integer("the shard's index", value[0]),
        _checks.integer("the shard count", value[1], 1),
    )
    if index >= count:
        raise ValueError(f"the shard's index must be below the count, and {index} is not below {count}")
    return index, count


def _check_repeat(name: str, value: Any) -> bool | int:
    return value if isinstance(value, bool) else _checks.integer(name, value, 1)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+) ?[/,] ?([0-9]+)", text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not INDEX/COUNT, such as 0/4")
    return int(match[1]), int(match[2])


_BOOLEAN = Kind(_checks.boolean, (bool,))
_SECONDS = Kind(_checks.seconds, (float,), "SECONDS")
_SECONDS_OR_ZERO = Kind(partial(_checks.seconds, zero_ok=True), (float,), "SECONDS")
_FUNCTION = Kind(_checks.plain_function)
_CODEC = Kind(_check_compression, (str,), "CODEC")
_PATTERNS = Kind(_check_patterns, (list, str), "GLOB")
_SHARD = Kind(_check_shard, (list,), "INDEX/COUNT", _parse_shard)
_ON_ERROR = _one_of(OnError)
_SEED = Kind(partial(_checks.integer, bounded=False), (int,), "N")


@dataclass(kw_only=True, slots=True)
class Options:
    """Checked options. Making one checks every value, and fills in the defaults that depend on others."""

    # Which records are read.
    compression: str = _row("auto", _CODEC, "The input's codec. By default, it is told from the content.")
    include: tuple[str, ...] | None = _row(
        None, _PATTERNS, "In folders, read only the names that match one of these patterns."
    )
    exclude: tuple[str, ...] | None = _row(
        None, _PATTERNS, "In folders, leave out the names that match, as well as the usual ones."
    )
    allow_missing_shards: bool = _row(
        False, _BOOLEAN, "Read a numbered set of files (-00002-of-00004) although some of them are absent."
    )
    offset: int = _row(
        0,
        _size(0),
        "Start at the frame at this uncompressed offset. The source must be one file.",
        config=False,
    )
    shard: tuple[int, int] = _row(
        None, _SHARD, "An index, from 0, and a count: read only that one of so many disjoint parts."
    )
    skip: int = _row(0, _count(0), "Leave out this many records at the start.", config=False)
    limit: int | None = _row(None, _count(0), "Read at most this many records.", config=False)
    ordered: bool = _row(
        True, _BOOLEAN, "Keep the order of the files. Order within a file always holds.", config=False
    )
    resume: Cursor | None = _row(None, Kind(_check_cursor), "A cursor of an earlier read, to go on from.")

    # How buckets, web servers and mounts are reached.
    storage_options: Mapping[str, Any] | None = _row(
        None,
        Kind(_check_storage_options, (dict,)),
        "The endpoint, region and credentials of the source's URLs.",
    )
    cache_dir: str | None = _row(
        None,
        Kind(_check_cache_dir, (str,), "DIR"),
        "Keep what is read from URLs and mounts in this local folder.",
    )
    cache_size: int = _row(10 << 30, _size(1), "The most bytes that the cache holds.")

    # Following.
    follow: bool = _row(False, _BOOLEAN, "Keep reading as files arrive and grow.", config=False)
    poll_interval: float = _row(0.25, _SECONDS, "When following: the seconds between looks for new data.")
    tail_timeout: float = _row(
        60.0, _SECONDS, "When following: report a record that is left unfinished for this many seconds."
    )

    # Damage and limits.
    verify: bool = _row(True, _BOOLEAN, "Check the CRCs of payloads. Those of headers are always checked.")
    on_error: OnError = _row(
        "raise",
        _ON_ERROR,
        "At damage, or a record that does not fit: raise, skip it, skip its file's rest, or (only in ingest)"
        " store it as a dead letter.",
    )
    max_errors: int | None = _row(None, _count(0), "Stop after more than this many skips.", config=False)
    on_skip: Callable[[Skip], object] | None = _row(
        None, _FUNCTION, "A function that gets each Skip. Without one, each is logged as a warning."
    )
    max_record_size: int = _row(1 << 30, _size(0), "Refuse a record of more bytes than this.")
    max_bytes: int | None = _row(
        None, _size(0), "Refuse more bytes of input than this, after inflating.", config=False
    )

    # Resources.
    workers: int = _row(
        None, _count(1), "Threads that inflate, check and decode. By default, one for each usable core."
    )
    memory_limit: int = _row(256 * _MIB, _size(1), "The most bytes that are read but not yet delivered.")
    buffer_size: int = _row(
        None, _size(1), "The bytes in one read. By default, 1/32 of the memory limit, up to 4 MiB."
    )
    max_open_files: int = _row(16, _count(1), "The most input files that are open at once.")
    io_timeout: float | None = _row(
        60.0, _SECONDS.or_none(), "The seconds that one call to storage may take."
    )
    io_retries: int | None = _row(8, _count(0).or_none(), "How often to repeat a call to storage that fails.")
    stats: Stats | None = _row(None, Kind(_check_stats), "A Stats object to count into.")

    # Batches.
    batch_size: int = _row(1024, _count(1), "The records in one batch.", "batch")
    drop_remainder: bool = _row(
        False, _BOOLEAN, "Leave out a short last batch.", "batch", flag=False, config=False
    )
    transform: Callable[[Batch], Mapping[str, Any]] | None = _row(
        None, _FUNCTION, "A function from a batch to columns, which runs on the workers.", "batch"
    )
    provenance: bool = _row(False, _BOOLEAN, "Add the columns _path and _offset.", "batch")
    max_latency: float = _row(
        0.25, _SECONDS_OR_ZERO, "When following: the seconds after which a short batch goes out.", "batch"
    )
    shuffle: bool = _row(
        False, _BOOLEAN, "Give the records in a reproducible random order.", "batch", flag=False, config=False
    )
    seed: int = _row(
        0, _SEED, "Chooses the shuffled order and batch.seed.", "batch", flag=False, config=False
    )
    epoch: int = _row(
        0, _count(0), "Gives another order for the same seed.", "batch", flag=False, config=False
    )
    shuffle_bytes: int = _row(
        64 * _MIB,
        _size(1),
        "The bytes of records that are permuted at a time.",
        "batch",
        flag=False,
        config=False,
    )
    repeat: bool | int = _row(
        False, Kind(_check_repeat), "Read this many epochs, or with True go on for ever.", "repeat"
    )

    # Writing to a sink.
    create: bool = _row(
        True, _BOOLEAN, "Begin a destination or state folder that has no commit yet.", "ingest"
    )
    max_error_rate: float = _row(
        0.5,
        Kind(_check_share, (float,), "SHARE"),
        "Stop if more than this share of the recent records is skipped or stored as dead letters.",
        "ingest",
    )
    commit_interval: float | None = _row(
        10.0,
        _SECONDS_OR_ZERO.or_none(),
        "The most seconds that a written row waits for its commit.",
        "ingest",
    )
    sink_timeout: float | None = _row(
        300.0,
        _SECONDS.or_none(),
        "The seconds that one call to the sink may take before it is retried.",
        "ingest",
    )
    sink_retries: int | None = _row(
        8,
        _count(0).or_none(),
        "How often to replay, with no commit between, when the sink fails.",
        "ingest",
        config=False,
    )

    # The life of the source's files.
    files: Files = _row(
        "growing",
        _one_of(Files),
        "growing: files may be appended to, renamed and replaced. immutable: each path is read once.",
        "ingest",
    )
    settle: float = _row(
        5.0,
        _SECONDS_OR_ZERO,
        "The seconds that an immutable file must be unchanged before it is read.",
        "ingest",
    )
    after_commit: AfterCommit = _row(
        "keep", _one_of(AfterCommit), "What happens to a source file once all of it is committed.", "ingest"
    )
    move_to: str | None = _row(
        None,
        Kind(_check_location, (str,), "DIR"),
        "The folder or bucket URL that moved files go to.",
        "ingest",
    )
    retain: float = _row(
        None,
        _SECONDS_OR_ZERO,
        "The seconds that a committed file must be unchanged before it is deleted or moved. By default, 600"
        " for growing files and 0 for immutable ones.",
        "ingest",
    )

    def __post_init__(self) -> None:
        from streamrec._threads import usable_cores

        for name, row in TABLE.items():
            setattr(self, name, row.kind.check(name, getattr(self, name)))
        self.shard = self.shard or (0, 1)
        self.stats = self.stats or Stats()
        self.workers = self.workers or usable_cores()
        self.buffer_size = self.buffer_size or min(USUAL_BUFFER_SIZE, max(self.memory_limit // 32, 1 << 14))
        if self.retain is None:  # A writer may only be pausing.
            self.retain = 600.0 if self.files == "growing" else 0.0
        if self.after_commit == "move" and self.move_to is None:
            raise ValueError("after_commit='move' needs move_to, the folder that the files go to")
        if self.after_commit != "move" and self.move_to is not None:
            raise ValueError("move_to goes with after_commit='move'")
        if self.after_commit != "keep" and (self.skip or self.offset):
            raise ValueError(
                "after_commit removes only files that are read whole, so leave out skip and offset"
            )
        if self.follow and self.shuffle:
            raise ValueError("shuffle=True needs a fixed list of files, so it cannot go with follow=True")
        if self.follow and self.repeat:
            raise ValueError("a followed source has no end, so follow=True cannot go with repeat")
        if self.follow and self.drop_remainder:
            raise ValueError("follow=True sends short batches, so it cannot go with drop_remainder=True")

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Options:
        """The options among `values`, which may hold other things. Public functions pass their `locals()`."""
        return cls(**{name: value for name, value in values.items() if name in TABLE})

    @property
    def skips_records(self) -> bool:
        """Whether a read goes on behind a bad record, in the same file."""
        return self.on_error not in ("raise", "skip_file")

    @property
    def read_ahead(self) -> int:
        """The part of `memory_limit` that storage may fetch ahead. A shuffle needs more for its windows."""
        return self.memory_limit // (4 if self.shuffle else 2)

    def make_source(self, source: object, *, late_shards: bool = False) -> Source:
        """What a user gave as a source, with the options that choose its files. This does no I/O."""
        from streamrec.discovery._source import Source
        from streamrec.storage._urls import checked_cache

        return Source(
            source,
            include=self.include,
            exclude=self.exclude,
            allow_missing_shards=self.allow_missing_shards,
            late_shards=late_shards,
            storage_options=self.storage_options,
            cache=checked_cache(self.cache_dir, self.cache_size),
            stats=self.stats,
        )


TABLE: dict[str, Row] = {field.name: field.metadata["row"] for field in dataclasses.fields(Options)}


def names_in(*scopes: Scope) -> list[str]:
    return [name for name, row in TABLE.items() if row.scope in scopes]


def takes_options(function: _F) -> _F:
    """Complete a public function whose keywords are options.

    Its docstring gains the help of each option that it does not describe itself, and a misspelt keyword gets
    a suggestion, which Python gives by itself only from 3.13 on.
    """
    names = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values())

    def call(*args: Any, **keywords: Any) -> Any:
        if not takes_any:
            _checks.refuse_unknown(keywords, names, function.__name__)
        return function(*args, **keywords)

    async def call_async(*args: Any, **keywords: Any) -> Any:
        return await call(*args, **keywords)

    wrapper = functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
    own = inspect.getdoc(function) or ""
    lines = [
        textwrap.fill(f"{name}: {TABLE[name].help}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name in names
        if name in TABLE and f"    {name}: " not in own
    ]
    # help() reads the wrapper's docstring, and the API reference reads that of the function inside it.
    wrapper.__doc__ = function.__doc__ = "\n".join([own, "", "Keyword Args:", *lines]) if lines else own
    return cast("_F", wrapper)
