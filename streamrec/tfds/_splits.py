"""A data set's splits, and the expressions that choose records from them, such as `train[:10%]+test`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from streamrec.tfds._folder import camel_cased, inside

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_LEAST_DIGITS = 5

_TERM = re.compile(r"(?P<name>[\w-]+)(?:\[(?P<slice>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?:(?P<number>-?(?:\d+(?:_\d+)*\.?\d*|\.\d+))(?P<unit>%|shard)?)?")
_FORMS = "a split looks like train, train[:100], train[-10%:], train[2shard], train[:50%]+test or all"


class Shard(NamedTuple):
    """One file of a split, by its path from the data set's folder."""

    name: str
    records: int


class Part(NamedTuple):
    """The records of a shard from number `start` up to `stop`."""

    shard: Shard
    start: int
    stop: int


Splits = Mapping[str, Sequence[Shard]]


def parse_splits(info: Mapping[str, Any], file_format: str) -> dict[str, list[Shard]]:
    """The shards of each split that `dataset_info.json` lists, in its order."""
    splits = {}
    for split in map(camel_cased, info.get("splits", [])):
        name, lengths = str(split["name"]), [int(length) for length in split.get("shardLengths", [])]
        if not lengths and int(split.get("numShards", 0)):
            raise ValueError(f"split {name!r} has no shardLengths, so name its files as the source")
        if min(lengths, default=0) < 0:
            raise ValueError(f"split {name!r} has a negative shard length")
        words = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": file_format}
        names = list(_shard_names(split.get("filepathTemplate") or _DEFAULT_TEMPLATE, words, len(lengths)))
        if len(set(names)) < len(names):
            raise ValueError(f"the filepathTemplate of split {name!r} gives its shards the same name")
        splits[name] = list(map(Shard, names, lengths))
    return splits


def _shard_names(template: str, words: dict[str, str], count: int) -> Iterator[str]:
    total = f"{count:0{_LEAST_DIGITS}}"
    for number in range(count):
        index = f"{number:0{len(total)}}"
        words.update({"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"})
        yield inside(re.sub(r"\{(\w+)\}", lambda match: words[match[1]], template))


def records_in(shards: Sequence[Shard]) -> int:
    return sum(shard.records for shard in shards)


def describe_splits(splits: Splits) -> str:
    sizes = ", ".join(f"{name} ({records_in(shards):,} records)" for name, shards in splits.items())
    return f"the splits are {sizes}" if splits else "the data set has no splits"


def choose(expression: str, splits: Splits) -> list[Part]:
    """The records that an expression stands for, in order. Raises ValueError if it stands for none."""
    if not isinstance(expression, str):
        raise TypeError(f"split must be a string such as 'train', not {expression!r}")
    try:
        parts = [part for term in expression.split("+") for part in _parts_of_term(term.strip(), splits)]
        if not parts:
            raise ValueError(f"it has no records; {describe_splits(splits)}")
    except ValueError as error:
        raise ValueError(f"split {expression!r}: {error}") from None
    return parts


def _parts_of_term(term: str, splits: Splits) -> Iterator[Part]:
    match = _TERM.fullmatch(term)
    if not match:
        raise ValueError(_FORMS)
    name, text = match["name"], match["slice"]
    if name == "all" and text is not None:
        raise ValueError("'all' cannot be sliced, so slice each split")
    if name != "all" and name not in splits:
        raise ValueError(f"there is no split {name!r}; {describe_splits(splits)}")
    for shards in splits.values() if name == "all" else [splits[name]]:
        start, stop = (0, records_in(shards)) if text is None else _slice(text, shards)
        if stop < start:
            raise ValueError(f"{term} starts at record {start:,}, which is after its end at {stop:,}")
        for shard in shards:
            if max(start, 0) < min(stop, shard.records):
                yield Part(shard, max(start, 0), min(stop, shard.records))
            start, stop = start - shard.records, stop - shard.records


def _slice(text: str, shards: Sequence[Shard]) -> tuple[int, int]:
    """The numbers of the first record, and of the one after the last."""
    bounds = [match for bound in text.split(":") if (match := _BOUND.fullmatch(bound.strip()))]
    # A unit that only one bound has holds for both.
    units = {bound["unit"] for bound in bounds} - {None}
    numbers = [bound["number"] for bound in bounds]
    if len(bounds) != text.count(":") + 1 or len(units) > 1 or not any(numbers):
        raise ValueError(_FORMS)
    if units != {"%"} and "." in text:
        raise ValueError("only a percentage may have a fraction")
    if len(numbers) == 1 and units == {"shard"}:
        numbers.append(str(int(numbers[0]) + 1))
    if len(numbers) != 2:
        raise ValueError(_FORMS)
    start, stop = numbers
    if units == {"shard"}:
        if int(stop or 0) < -len(shards):
            raise ValueError(f"{stop} is beyond the split's {len(shards)} shards")
        # In TFDS a stop of 0 shards is the end, as `[-1shard]` needs.
        return records_in(shards[: int(start or 0)]), records_in(shards[: int(stop or 0) or None])
    total, is_percent = records_in(shards), bool(units)
    return _position(start or "0", total, is_percent), _position(stop, total, is_percent) if stop else total


def _position(number: str, total: int, is_percent: bool) -> int:
    if is_percent and abs(float(number)) > 100:
        raise ValueError(f"{number}% is not between -100% and 100%")
    position = round(float(number) * total / 100) if is_percent else int(number)
    if abs(position) > total:
        raise ValueError(f"{number} is beyond the split's {total:,} records")
    return position + total if position < 0 else position
