"""File identity: whether a file is one that was read before, as one decision that does no I/O.

A file is known by what was consumed of it. `_recognize.py` gathers the `Facts` about a file, `decide` turns
them into a verdict, and the plan carries that out. All the rules are here:

- A file that still holds what its own line describes goes on from there.
- A file that holds what another line describes goes on from that line, if the other name has lost it (a
  rename), is the same file (a link), or is a download of the same name (a draft).
- If the other name still has it, this is a copy. It waits a little, since a move may be a copy and a delete.
- A file that may be the start of a longer one that was read waits for as long as it may still be arriving.
- Anything else is new. Where the evidence is weak, records are repeated rather than lost.
"""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

from streamrec._options import Options
from streamrec.plan._line import LEAVING, SHARED, Line
from streamrec.plan._place import Place

_MOVE_SECONDS = 10.0  # From a copy to the delete of its original.
_RENAME_SECONDS = 2.0  # From the listing that misses a name to the last write under the next.
_CONVINCING_RECORDS = 100  # So many do not begin another file by chance.

# The AWS command line downloads to NAME.<8 hex digits>. Listings leave those out, unless all eight are
# decimal. Dates and counters are no drafts.
_DRAFT = re.compile(r"\.(?!000|(19|20)[0-9]{2}[01][0-9][0-3][0-9])[0-9a-fA-F]{8}\Z")

Relation = Literal["rename", "link", "draft", "copy"]


class Relative(NamedTuple):
    """A line that has content in common with the file, and what the file would be to it."""

    key: str
    line: Line
    relation: Relation
    was_here: bool = False  # The line is, or was, that of the file's own name.
    marks: int = 0  # Of a longer one: how many samples of the digest agree.
    is_proven: bool = False  # Of a longer one: its file was seen to begin with all of this file.


class Facts(NamedTuple):
    own: Line | None = None  # The line under the file's name, if anything was consumed of it.
    holds_own: bool = False
    size: int = 0
    is_empty: bool = False  # It does not have one whole record.
    # The rest is known only if other lines begin with the same record.
    end: Place = Place()  # Behind the file's last whole record.
    is_cut: bool = False  # Something follows `end`.
    shorter: tuple[Relative, ...] = ()  # Lines whose whole content the file begins with.
    longer: tuple[Relative, ...] = ()  # Lines whose content may begin with the whole file.
    appeared: float = 0  # The latest time at which the file can have got its name.
    still_for: float = math.inf
    doubted_for: float = 0  # Since it was first found to be a whole copy.


class Wait(NamedTuple):
    seconds: float
    reason: str
    is_brief: bool = True  # A read that does not follow waits too. Otherwise it leaves the file for the next.
    original: Relative | None = None  # The file whose removal would settle the matter.


class Begin(NamedTuple):
    """Read the file from its start."""

    original: Relative | None = None  # What it is a copy of.


class GoOn(NamedTuple):
    """Read on behind a line. With no `relative`, that is the file's own."""

    relative: Relative | None = None


class Pass(NamedTuple):
    """The file has nothing that was not read, as far as `place`."""

    place: Place
    relative: Relative | None = None


class Changed(NamedTuple):
    """An immutable file is no longer what was read."""


Verdict = Wait | Begin | GoOn | Pass | Changed


def move_seconds(options: Options) -> float:
    return min(_MOVE_SECONDS, options.tail_timeout)


def without_draft_suffix(name: str) -> str:
    return _DRAFT.sub("", name) if name[-9:-8] == "." else name


def settling(name: str, still_for: float, options: Options) -> Wait | None:
    """The wait before a file is so much as opened."""
    if options.files == "immutable" and still_for < options.settle:
        return Wait(options.settle - still_for, "it has not been unchanged for `settle` seconds")
    if without_draft_suffix(name) != name and still_for < move_seconds(options):
        return Wait(move_seconds(options) - still_for, "it is named like a download that is under way")
    return None


def decide(facts: Facts, options: Options) -> Verdict:
    if options.files == "immutable":
        return _decide_by_path(facts)
    if facts.is_empty and not facts.holds_own:
        return Pass(facts.end)
    reached = facts.own.place.offset if facts.own and facts.holds_own else 0
    relatives = sorted(
        (other for other in facts.shorter if other.line.place.offset > reached and _convinces(other, facts)),
        key=lambda other: (other.line.place.offset, other.was_here),
    )
    original = next((other for other in reversed(relatives) if other.relation == "copy"), None)
    same = next((other for other in reversed(relatives) if _is_same(other, facts)), None)
    if same is not None:
        reached = same.line.place.offset
    is_known = same is not None and reached == facts.end.offset
    for other in facts.longer:
        if other.is_proven and other.relation != "copy":
            return Pass(facts.end, other)
        if not facts.holds_own and (other.was_here or not is_known):
            wait = _wait_for_the_rest(other, facts, options)
            if wait is not None:
                return wait
    is_copy = original is not None and original.line.place.offset > reached
    if is_copy and facts.doubted_for < move_seconds(options):
        reason = "it is a copy, which may be the first half of a move"
        return Wait(move_seconds(options) - facts.doubted_for, reason, original=original)
    return GoOn(same) if same is not None or facts.holds_own else Begin(original)


def _decide_by_path(facts: Facts) -> Verdict:
    own = facts.own
    if own is None or (own.flags & LEAVING and not facts.holds_own):  # Clean-up may have freed the path.
        return Begin()
    if facts.holds_own and own.state != "done":
        return GoOn()
    return Pass(own.place) if facts.holds_own and facts.size == own.size else Changed()


def _is_same(other: Relative, facts: Facts) -> bool:
    """A link or a draft that has gone is no rename, if its records live on under their other name."""
    if other.relation == "rename" and other.line.flags & SHARED and not other.was_here:
        return not any(
            twin.relation == "copy"
            and twin.line.flags & SHARED
            and twin.line.place.offset >= other.line.place.offset
            for twin in (*facts.shorter, *facts.longer)
        )
    return other.relation != "copy"


def _convinces(other: Relative, facts: Facts) -> bool:
    """Whether it is more than chance that the file begins with all of a line, as a common header would be."""
    line = other.line
    if other.was_here or other.relation == "link" or facts.size == line.size:
        return True
    if other.relation != "rename":
        return line.place.records > 1
    is_successor = not line.gone or facts.appeared <= line.gone + _RENAME_SECONDS
    return is_successor or line.place.records >= _CONVINCING_RECORDS


def _wait_for_the_rest(other: Relative, facts: Facts, options: Options) -> Wait | None:
    """An upload that stalls looks just like a shorter file that begins alike."""
    reason = "it may be an unfinished copy of a file that was read"
    if facts.is_cut and (other.marks or other.is_proven):
        return Wait(math.inf, reason, is_brief=False, original=other)
    is_likely = other.was_here or other.marks or facts.is_cut or options.follow
    if is_likely and facts.still_for < options.tail_timeout:
        return Wait(options.tail_timeout - facts.still_for, reason, is_brief=False, original=other)
    if facts.still_for < move_seconds(options):  # Its one record may be a mere header, so no run leaves it.
        return Wait(move_seconds(options) - facts.still_for, reason)
    return None
