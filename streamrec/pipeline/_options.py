"""The readers' keyword options: their types, defaults and checks. docs/reading.md explains each."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args

from streamrec._stats import Stats
from streamrec._threads import usable_cores
from streamrec.pipeline._cursor import Cursor
from streamrec.records._codecs import normalize_compression
from streamrec.records._reader import DEFAULT_MAX_RECORD_SIZE

if TYPE_CHECKING:
    from streamrec.decode._batch import Batch
    from streamrec.records._bundle import Skip

OnError = Literal["raise", "skip", "skip_file"]

_MIB = 1 << 20
SHUFFLE_TRACKS = 8  # Files interleaved by a shuffle. Changing it would change every shuffled order.


class ReadOptions(TypedDict, total=False):
    compression: str | None
    offset: int
    skip: int
    limit: int | None
    verify: bool
    on_error: OnError
    max_errors: int | None
    on_skip: Callable[[Skip], object] | None
    follow: bool
    shard: tuple[int, int] | None
    resume: Cursor | None
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    buffer_size: int | None
    max_record_size: int
    max_bytes: int | None
    memory_limit: int
    max_open_files: int
    workers: int | None
    ordered: bool
    io_timeout: float | None
    io_retries: int | None
    poll_interval: float
    tail_timeout: float
    stats: Stats | None


class BatchOptions(ReadOptions, total=False):
    batch_size: int
    drop_remainder: bool
    transform: Callable[[Batch], Mapping[str, Any]] | None
    provenance: bool
    max_latency: float
    shuffle: bool
    seed: int
    epoch: int
    shuffle_bytes: int


_LEAST_INTEGERS = {
    **dict.fromkeys(("offset", "skip", "limit", "max_errors", "max_record_size", "max_bytes"), 0),
    **dict.fromkeys(("io_retries", "seed", "epoch"), 0),
    **dict.fromkeys(("buffer_size", "memory_limit", "max_open_files", "workers"), 1),
    **dict.fromkeys(("batch_size", "shuffle_bytes"), 1),
}
_DURATIONS = ("io_timeout", "poll_interval", "tail_timeout", "max_latency")
_MAY_BE_NONE = ("limit", "max_errors", "max_bytes", "io_retries", "io_timeout", "buffer_size", "workers")


@dataclass(kw_only=True, slots=True)
class Options:
    """Checked options, with defaults filled in."""

    compression: str = "auto"
    offset: int = 0
    skip: int = 0
    limit: int | None = None
    verify: bool = True
    on_error: OnError = "raise"
    max_errors: int | None = None
    on_skip: Callable[[Skip], object] | None = None
    follow: bool = False
    shard: tuple[int, int] = (0, 1)
    resume: Cursor | None = None
    include: str | Iterable[str] | None = None
    exclude: str | Iterable[str] | None = None
    buffer_size: int = 0
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE
    max_bytes: int | None = None
    memory_limit: int = 256 * _MIB
    max_open_files: int = 16
    workers: int = 0
    ordered: bool = True
    io_timeout: float | None = 60.0
    io_retries: int | None = 8
    poll_interval: float = 0.25
    tail_timeout: float = 60.0
    stats: Stats | None = None
    batch_size: int = 1024
    drop_remainder: bool = False
    transform: Callable[[Batch], Mapping[str, Any]] | None = None
    provenance: bool = False
    max_latency: float = 0.25
    shuffle: bool = False
    seed: int = 0
    epoch: int = 0
    shuffle_bytes: int = 64 * _MIB

    @classmethod
    def of(cls, given: Mapping[str, Any], allowed: type[Any]) -> Options:
        """Check the keywords of a call. `allowed` is ReadOptions or BatchOptions."""
        if unknown := given.keys() - allowed.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        options = cls(**{name: _checked(name, value) for name, value in given.items()})
        options.workers = options.workers or usable_cores()
        options.buffer_size = options.buffer_size or min(4 * _MIB, max(options.memory_limit // 32, 1 << 14))
        options._check_combinations()
        return options

    @property
    def read_ahead(self) -> int:
        """The part of `memory_limit` that storage may fetch ahead. A shuffle needs more for its windows."""
        return self.memory_limit // (4 if self.shuffle else 2)

    def _check_combinations(self) -> None:
        if self.follow and self.shuffle:
            raise ValueError("shuffle=True needs a fixed list of files, so it cannot go with follow=True")
        if self.follow and self.drop_remainder:
            raise ValueError("follow=True sends short batches, so it cannot go with drop_remainder=True")
        if self.shuffle and self.max_open_files < SHUFFLE_TRACKS:
            raise ValueError(f"shuffle=True interleaves {SHUFFLE_TRACKS} files: raise max_open_files to that")


def _checked(name: str, value: Any) -> Any:
    if value is None and name in _MAY_BE_NONE:
        return None
    if name in _LEAST_INTEGERS:
        return _integer(name, value, _LEAST_INTEGERS[name])
    if name in _DURATIONS:
        return _seconds(name, value)
    if name == "compression":
        return normalize_compression(value)
    if name == "shard":
        return (0, 1) if value is None else _shard(value)
    if name == "on_error" and value not in get_args(OnError):
        raise ValueError(f"on_error must be one of {', '.join(map(repr, get_args(OnError)))}, not {value!r}")
    if value is None:
        return None
    if name in ("on_skip", "transform") and (not callable(value) or inspect.iscoroutinefunction(value)):
        raise TypeError(f"{name} must be a plain function, not {value!r}")
    if name == "resume" and not isinstance(value, Cursor):
        raise TypeError(f"resume must be a Cursor, not {type(value).__name__}: use Cursor.from_json(text)")
    if name == "stats" and not isinstance(value, Stats):
        raise TypeError(f"stats must be a Stats, not {type(value).__name__}")
    return value


def _integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if number >= 1 << 63 and name != "seed":
        raise ValueError(f"{name} must be below 2**63, not {value}")
    return number


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    seconds = float(value)
    if not (0 < seconds < math.inf or (seconds == 0 and name == "max_latency")):
        raise ValueError(f"{name} must be a positive number of seconds, not {value}")
    return seconds


def _shard(value: Any) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"shard must be (index, count), not {value!r}")
    index, count = _integer("the shard's index", value[0], 0), _integer("the shard count", value[1], 1)
    if index >= count:
        raise ValueError(f"the shard's index must be below the count, and {index} is not below {count}")
    return index, count
