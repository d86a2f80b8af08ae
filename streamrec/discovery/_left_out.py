"""The names that folders and globs leave out by default, and the account that is kept of them.

Each pattern is something that a real tool writes. Suffixes count only at the end of a name, so that no
record file is dropped for a word in the middle of its own.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple

from streamrec import _kernel
from streamrec._errors import printable
from streamrec._stats import Stats
from streamrec.storage._backends import backend_for
from streamrec.storage._urls import display

Pattern = str | re.Pattern[str]  # A glob, or an expression that matches a whole name.

OURS = "streamrec's own"  # Nobody needs to hear of these.
UNFINISHED = "an unfinished file's name"
HIDDEN = "a hidden name"
SIDECAR = "a sidecar's name"
BOOKKEEPING = "another tool's bookkeeping"
ALIAS = "a link to something that is read by its own path"
NOT_A_LOG = "beside event files, and does not start with a record"

SET_ASIDE = ".streamrec-leaving"  # Ends the name of a file that clean-up is about to delete.

_TEMPORARY: tuple[Pattern, ...] = (
    "*.tmp", "*.temp", "*.part", "*.part.minio", "*.partial", "*.filepart", "*.crdownload", "*.download",
    "*.inprogress", "*.gstmp", "*._copying_", "*~", "beam-temp-*",
    # The same with a random or numbered tail. "-00000-of-00002" is a shard's tail.
    re.compile(r".*\.(te?mp|inprogress)(?!.*-of-)[-._]?(?=[^.]*[0-9])[\w-]+"),
    re.compile(r".*\.tempstate[0-9a-f]*"),  # TensorFlow.
    re.compile(r".*\.incomplete([-_]?[A-Z0-9a-f]+)?|incomplete\.[A-Z0-9]{6}_.*"),  # TFDS.
)  # fmt: skip
# The AWS command line adds eight random hex digits. Eight decimal ones are far more often a date or a count.
_AWS_DOWNLOAD = re.compile(r"(?!.*tfevents).+\.(?![0-9]{8}\Z)[0-9a-fA-F]{8}")

FOLDERS: dict[str, tuple[Pattern, ...]] = {
    OURS: ("_streamrec", "_rejected", "_delta_log"),
    HIDDEN: (".*",),
    UNFINISHED: ("_temporary", "_tmp.*", "_task_tmp.*", "__magic*", *_TEMPORARY),
    BOOKKEEPING: ("_spark_metadata", "__MACOSX", "__pycache__", "@eaDir", "lost+found"),
}
FILES: dict[str, tuple[Pattern, ...]] = {
    OURS: ("*.srindex", f"*{SET_ASIDE}"),
    HIDDEN: (".*",),
    UNFINISHED: (*_TEMPORARY, _AWS_DOWNLOAD),
    BOOKKEEPING: (
        re.compile(r"_[A-Z_]+|_SUCCESS[._-].*|_(started|committed)_\w+|_(common_)?metadata"),
        "*_$folder$", "Thumbs.db", "desktop.ini", "Icon\r",
    ),
    SIDECAR: (
        "*.idx", "*.tfindex", "*.index", "*.crc", "*.md5", "*.sha1", "*.sha256", "*.lock", "*.json", "*.txt",
        "*.md", "*.rst", "*.csv", "*.yaml", "*.yml", "*.toml", "*.pbtxt", "*.log", "*.profile-empty",
        "LICENSE", "LICENSE.html", "README", "README.html",
    ),
}  # fmt: skip

MAX_NAMES_IN_STATS = 100
_MAX_OPENED = 64  # Left-out files of one listing that are opened, to see whether they hold records.
_HEADER_SIZE = 12
_COMPRESSED = re.compile(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\x78[\x01\x5e\x9c\xda]")  # gzip, zstd and zlib.


class LeftOut(NamedTuple):
    """A file, or a folder if `location` ends in a slash, that only the defaults keep out of a source."""

    location: str
    reason: str


def is_event_file(name: str) -> bool:
    return "tfevents" in name.rpartition("/")[2]


def is_doubtful_among_logs(name: str) -> bool:
    """Training jobs put checkpoints, graphs and profiles beside their event files, under any name."""
    return not is_event_file(name) and "tfrec" not in name.lower()


def starts_like_records(location: str) -> bool:
    """Whether a file begins with a frame's header, or is compressed and may. Blocking, and tries once."""
    try:
        head = backend_for(location).head(location, _HEADER_SIZE)
    except FileNotFoundError:
        return False
    if _COMPRESSED.match(head):
        return not location.endswith((".json.gz", ".pb.gz", ".tar.gz", ".tgz"))
    return len(head) == _HEADER_SIZE and _kernel.masked_crc32c(head[:8]) == int.from_bytes(head[8:], "little")


def count(left_out: Iterable[LeftOut], stats: Stats) -> None:
    """Add to `stats`, which keeps the latest names."""
    for location, reason in left_out:
        stats.files_left_out += 1
        stats.left_out[display(location)] = reason
        if len(stats.left_out) > MAX_NAMES_IN_STATS:
            del stats.left_out[next(iter(stats.left_out))]


def worth_opening(left_out: Iterable[LeftOut]) -> list[LeftOut]:
    """Those that could be record files. A bucket may have an index or checksum for each of a million."""
    never = ("/", ".idx", ".tfindex", ".index", ".crc", ".md5", ".sha1", ".sha256", ".json", ".md")
    files = [item for item in left_out if item.reason in (UNFINISHED, HIDDEN, SIDECAR)]
    return [item for item in files if not item.location.endswith(never)][:_MAX_OPENED]


def warn_if_records(item: LeftOut) -> None:
    """Blocking. A file that cannot be read is no concern of a source that leaves it out."""
    try:
        if not starts_like_records(item.location):
            return
    except OSError:
        return
    logging.getLogger("streamrec").warning(
        "%s starts like a record file, but has %s and is left out: name it, or match it with include=",
        printable(display(item.location)),
        item.reason,
    )
