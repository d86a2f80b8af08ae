"""`Dataset`: which rows there are. The stages that make them are in `streamrec/stages`."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from streamrec import _checks
from streamrec._errors import printable
from streamrec._options import Options
from streamrec.decode._batch import Batch
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.decode._decoder import Decoder
from streamrec.pipeline._batches import BatchStream
from streamrec.pipeline._slices import Bound, Counts, checked_bound, count_parts, sliced
from streamrec.pipeline._source_stream import HasStage
from streamrec.plan._listing import describe_files
from streamrec.plan._parts import Part
from streamrec.stages._flatten import Flatten
from streamrec.stages._map import Map
from streamrec.stages._mix import Mix
from streamrec.stages._pack import ADDED_COLUMNS, Pack
from streamrec.stages._records import Records
from streamrec.stages._rows import Stage
from streamrec.storage._apart import apart
from streamrec.storage._entry import Entry
from streamrec.storage._urls import beside, is_url

_LONGEST_ROW = 1 << 30


class Dataset(HasStage):
    """A description of rows, from `sr.dataset` or `sr.mix`. Give it to `read_batches` as the source.

    A dataset never changes: each method returns a new one. It pickles if its functions do.
    """

    __slots__ = ("_counts",)

    def __init__(self, stage: Stage, counts: Counts) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("make a dataset with sr.dataset(source, decoder)")
        self._stage = stage
        self._counts = counts  # Shared with the datasets that are made from this one.

    def slice(self, start: Bound = None, stop: Bound = None) -> Dataset:
        """The records from number `start` up to `stop`, in file order, as in a slice of a list.

        A bound may be a share, such as "80%". Slices apply before shards and shuffles, and count records even
        after `map` or `flatten`. Files that have no index are read to count their records, so this blocks.
        """
        bounds = checked_bound("start", start), checked_bound("stop", stop)

        def cut(records: Records) -> Records:
            return dataclasses.replace(records, parts=sliced(records.parts, *bounds, self._counts))

        return Dataset(_with_records(self._stage, cut), self._counts)

    def map(self, function: Callable[[Batch], Mapping[str, Any]]) -> Dataset:
        """Pass batches of rows through `function`, on the workers. It may change the columns, and drop rows.

        To resume exactly, it must give the same result for the same batch. Randomness can use `batch.seed`.
        """
        return Dataset(Map(self._stage, _checks.plain_function("function", function)), self._counts)

    def flatten(self, prefix: str, windows: Mapping[str, Iterable[int]] | None = None) -> Dataset:
        """Make a row of each step of the ragged columns under `prefix/`. The other columns are repeated.

        `windows={"steps/action": range(16)}` gives that column at those offsets from each step, clamped to
        its episode, and a boolean column `steps/action_mask` that is false where an offset was clamped.
        """
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a str, not {prefix!r}")
        if not isinstance(windows, Mapping | None):
            raise TypeError(f"windows must map names of columns to offsets, not {windows!r}")
        checked = {name: _checked_offsets(name, offsets) for name, offsets in (windows or {}).items()}
        return Dataset(Flatten(self._stage, prefix.removesuffix("/"), checked), self._counts)

    def pack(self, column: str | Sequence[str], length: int, split: bool = True) -> Dataset:
        """Pack the documents in a ragged column into rows of exactly `length` values.

        `segment_ids` numbers the documents in each row from 1, and is 0 for padding. `positions` counts from
        0 within each. With `split=False`, a document that does not fit the rest of a row begins the next.
        A list of columns, whose rows have equal lengths, is packed together. Other columns are dropped.
        """
        names = (column,) if isinstance(column, str) or not isinstance(column, Iterable) else tuple(column)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"column must be a name or a list of names, not {column!r}")
        if clash := set(names) & set(ADDED_COLUMNS):
            raise ValueError(f"pack adds the column {min(clash)!r}, so it cannot pack one of that name")
        if (length := _checks.integer("length", length, 1)) > _LONGEST_ROW:
            raise ValueError(f"length must be at most 2**30, not {length}")
        return Dataset(Pack(self._stage, names, length, _checks.boolean("split", split)), self._counts)

    def count(self) -> int:
        """The number of rows in one unshuffled epoch. Blocking.

        It comes from metadata and indexes where they tell, and otherwise from reading the data.
        """
        stage = self._stage
        if isinstance(stage, Mix):
            return sum(Dataset(source, self._counts).count() for source in stage.sources)
        if isinstance(stage, Records) and stage.decoder._one_row_per_record:
            return count_parts(stage.parts, self._counts)

        def read() -> int:
            with BatchStream(Map(stage, _without_values), Options()) as batches:
                return sum(batch.num_rows for batch in batches)

        return apart(list(self._entries), read)

    def __repr__(self) -> str:
        return f"<Dataset: {printable(self._stage.describe())}>"

    # For the rest of the package.

    @classmethod
    def _concat(cls, datasets: Sequence[Dataset]) -> Dataset:
        """The records of datasets that have no stages, one after the other, under the first one's decoder."""
        stages = [each._stage for each in datasets if isinstance(each._stage, Records)]
        assert len(stages) == len(datasets)
        parts = tuple(part for stage in stages for part in stage.parts)
        return cls(Records(parts, stages[0].decoder), datasets[0]._counts)

    def _with_decoder(self, decoder: DecoderLike) -> Dataset:
        change = partial(dataclasses.replace, decoder=make_decoder(decoder))
        return Dataset(_with_records(self._stage, change), self._counts)

    @property
    def _sources(self) -> list[Records]:
        return self._stage.find(Records)

    @property
    def _methods(self) -> set[str]:
        """Those of "map", "flatten", "mix" and "pack" that it was made with."""
        return {type(stage).__name__.lower() for stage in self._stage.stages()} - {"records"}

    @property
    def _decoder(self) -> Decoder | None:
        """None for a mix."""
        first, *others = self._sources
        return None if others else first.decoder

    @property
    def _entries(self) -> list[Entry]:
        return [part.entry for source in self._sources for part in source.parts]

    def _known_count(self) -> int | None:
        """The number of rows, if that needs no I/O."""
        stages = [stage for stage in self._stage.stages() if not isinstance(stage, Mix)]
        records = [s for s in stages if isinstance(s, Records) and s.decoder._one_row_per_record]
        counts = [self._counts.known(part).records for stage in records for part in stage.parts]
        return None if len(records) < len(stages) or None in counts else sum(filter(None, counts))


def dataset(
    source: object,
    decoder: DecoderLike = None,
    *,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_missing_shards: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset of the records in some files. Blocking.

        train = sr.dataset("web-*.tfrecord", {"tokens": sr.VarLen("int32")}).slice(None, "99%")
        for batch in sr.read_batches(train.pack("tokens", 2048), batch_size=8, shuffle=True):
            ...

    The arguments are those of `read_batches`. The files are listed now, and every copy of the dataset, in any
    process, reads those files.
    """
    options, checked = Options.among(locals()), make_decoder(decoder)
    if isinstance(source, Dataset):
        raise TypeError("the source is a dataset already")
    parts = []
    for entry in apart(source, options.make_source(source).list_blocking):
        if not entry.replayable:
            raise TypeError(
                f"a dataset is read many times, and {printable(entry.path)} can be read only once"
            )
        location = entry.location
        if location is not None and not is_url(location):  # So that it holds in any working directory.
            location = beside(location, os.path.join(os.getcwd(), location))
        parts.append(Part(entry._replace(location=location)))
    asked = hashlib.sha256(ascii((source, options.include, options.exclude)).encode()).hexdigest()
    listing = asked, describe_files([part.as_split() for part in parts])
    return Dataset(Records(tuple(parts), checked, listing=listing), Counts())


def mix(datasets: Iterable[Dataset], weights: Iterable[float] | None = None) -> Dataset:
    """A dataset whose rows are drawn from `datasets` in the proportions of `weights`, or else equally.

    When one of them ends, the others go on, so each row comes once. With `repeat=True`, each starts again by
    itself, and the proportions hold for ever. A dataset of weight 0 is left out.
    """
    if isinstance(datasets, Mapping | Set) or isinstance(weights, Mapping | Set):
        raise TypeError("give the datasets as one list, and their weights as another in the same order")
    given = list(datasets) if isinstance(datasets, Iterable) else None
    if given is None or not all(isinstance(each, Dataset) for each in given):
        raise TypeError("datasets must be a list of what sr.dataset returns")
    if not isinstance(weights, Iterable | None):
        raise TypeError(f"weights must be a list of numbers, not {weights!r}")
    shares = [1.0] * len(given) if weights is None else list(weights)
    if len(shares) != len(given):
        raise ValueError(f"there are {len(given)} datasets and {len(shares)} weights")
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, numbers.Real):
            raise TypeError(f"a weight must be a number, not {share!r}")
        if not 0 <= float(share) < math.inf:
            raise ValueError(f"a weight must be finite and 0 or more, not {share}")
    chosen = [(each._stage, float(share)) for each, share in zip(given, shares, strict=True) if share]
    if not chosen:
        raise ValueError("a mix needs a dataset whose weight is above 0")
    total = math.fsum(share for _, share in chosen)
    # They are rounded so that 7 and 3 give the same order, and the same cursors, as 0.7 and 0.3.
    rounded = tuple(max(float(f"{share / total:.12g}"), 1e-100) for _, share in chosen)
    counts = Counts(pair for each in given for pair in each._counts.items())
    return Dataset(Mix(tuple(stage for stage, _ in chosen), rounded), counts)


def _without_values(batch: Batch) -> dict[str, Any]:
    """So that no image is decoded only to be counted."""
    return {"row": np.empty(batch.num_rows, bool)}


def _with_records(stage: Stage, change: Callable[[Records], Records]) -> Stage:
    if isinstance(stage, Records):
        return change(stage)
    if not isinstance(stage, Map | Flatten):
        raise TypeError("a slice counts the records of one list of files: take it before mix() and pack()")
    return dataclasses.replace(stage, source=_with_records(stage.source, change))


def _checked_offsets(name: str, offsets: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(offsets, Iterable):
        raise TypeError(f"the window of {name!r} must be offsets, such as range(16), not {offsets!r}")
    checked = tuple(_checks.integer(f"an offset of {name!r}", offset, -(1 << 62)) for offset in offsets)
    if not checked:
        raise ValueError(f"the window of {name!r} has no offsets")
    return tuple(min(offset, 1 << 62) for offset in checked)
