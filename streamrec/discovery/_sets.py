"""What file names say about each other: numbered sets of shards, and the splits of a TFDS folder."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from streamrec._errors import Error
from streamrec.storage._blocking import exists
from streamrec.storage._entry import Entry
from streamrec.storage._urls import join, parent

_SHARD = re.compile(r"(?P<stem>.*[-_.])(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})(?P<suffix>\D.*)?")
_TFDS_SHARD = re.compile(r"(?P<start>.*-(?P<split>[^-/]+)\.tfrecord)-[0-9]+-of-[0-9]+")

# Given a listed file and another name, whether the same part of the source would list that name beside it.
WouldList = Callable[[Entry, str], bool]


class SeveralSplitsError(Error, ValueError):
    """A TFDS folder holds splits that should not be read as one."""


@dataclass
class _Shards:
    """The shards of one stem and count that have the same folder and suffix."""

    numbers: set[int] = field(default_factory=set)
    width: int = 99
    finders: dict[WouldList, Entry] = field(default_factory=dict)


def refuse_missing_shards(listed: Iterable[tuple[Entry, WouldList | None]]) -> None:
    """Raise FileNotFoundError if a folder or pattern would match an absent shard of a set that it lists.

    A file that was named outright comes with None: it counts as present, and asks for no others.
    """
    sets: defaultdict[tuple[str, str], defaultdict[tuple[str, str], _Shards]]
    sets = defaultdict(lambda: defaultdict(_Shards))
    for entry, would_list in listed:
        folder, slash, name = entry.path.rpartition("/")
        if "-of-" in name and (match := _SHARD.fullmatch(name)):
            shards = sets[match["stem"], match["count"]][folder + slash, match["suffix"] or ""]
            shards.numbers.add(int(match["number"]))
            shards.width = min(shards.width, len(match["number"]))
            if would_list:
                shards.finders[would_list] = entry
    for (stem, count), groups in sets.items():
        everywhere = set[int]().union(*(shards.numbers for shards in groups.values()))
        # Where no number comes twice, it is one set that is spread over folders or has several suffixes.
        is_one_set = len(everywhere) == sum(len(shards.numbers) for shards in groups.values())
        for (folder, suffix), shards in groups.items():
            present = everywhere if is_one_set else shards.numbers
            first = int(int(count) in present and 0 not in present)  # Some writers count from 1.
            for number in range(first, first + int(count)) if shards.finders else ():
                if number in present:
                    continue
                name = f"{stem}{number:0{shards.width}}-of-{count}{suffix}"
                if any(would_list(entry, name) for would_list, entry in shards.finders.items()):
                    raise missing_shard(folder + name, f"{len(present)} of {int(count)} shards are there")
            if is_one_set and present.issuperset(range(first, first + int(count))):
                break


def missing_shard(path: str, finding: str) -> FileNotFoundError:
    reason = f"{finding} (allow_missing_shards reads a partial set), and this one is missing"
    return FileNotFoundError(errno.ENOENT, reason, path)


def refuse_several_splits(entries: Sequence[Entry]) -> None:
    """Blocking."""
    splits: defaultdict[str, dict[str, str]] = defaultdict(dict)
    shard_in: dict[str, str] = {}
    for entry in entries:
        if ".tfrecord-" in entry.name and entry.location and (match := _TFDS_SHARD.fullmatch(entry.path)):
            folder = os.path.dirname(entry.path)
            splits[folder][match["split"]] = glob.escape(match["start"]) + "-*"
            shard_in[folder] = entry.location
    for folder, globs in splits.items():
        if len(globs) > 1 and exists(join(parent(shard_in[folder]), "dataset_info.json")):
            choices = ", ".join(f"{split} is '{pattern}'" for split, pattern in globs.items())
            reason = f"this TFDS folder has several splits; use sr.tfds.load, or read one: {choices}"
            raise SeveralSplitsError(reason, path=folder)
