"""The kinds of features that have no spec.

A feature is stored as a list of bytes, floats or integers, and records may disagree on which. A read chooses
each feature's kind once, and a record of another kind does not fit. The choice is the destination's where it
already has the column. Otherwise it goes by the majority of the first records, so that one odd record cannot
turn all the others away.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from streamrec._kernel._types import MAX_FEATURES, Kind, Surveyed
from streamrec.decode._columns import Bytes
from streamrec.decode._decoder import UnknownKinds
from streamrec.decode._encode import encode_examples
from streamrec.decode._example_columns import STORED_DTYPES

VOTING_RECORDS = 1000

_Feature = tuple[bytes, bool]  # Its name, and whether it is a feature list.
_SAMPLE_VALUES = {Kind.BYTES.value: b"", Kind.FLOAT.value: 0.0, Kind.INT64.value: 0}


class Kinds:
    """One read's choices. Any thread may `survey`, while `learn` is called in the order of the records.

    The kernel's survey, which is passed in, holds each name to the kind that it meets first.
    """

    def __init__(self, survey: Callable[[Bytes], Surveyed], known: Mapping[str, str]) -> None:
        self._survey = survey
        kind_of = {dtype: kind.value for kind, dtype in STORED_DTYPES.items()}
        self._chosen: dict[_Feature, int] = {
            (name.encode(), stepped): kind_of[dtype]
            for name, dtype in known.items()
            for stepped in (False, True)
            if dtype in kind_of
        }
        self._agreed = Surveyed((), (), [])  # The latest survey that matched, since most batches are alike.

    def learn(self, payloads: Bytes) -> None:
        """Choose a kind for each feature that has none yet."""
        found = self._survey(payloads)
        votes: defaultdict[_Feature, Counter[int]] = defaultdict(Counter)
        voters = (self._survey(payloads[row : row + 1]) for row in range(len(payloads)))
        for voter in voters if found.faults else [found]:
            for feature, kind in _features(voter):
                votes[feature][kind] += 1
        for feature, counts in votes.items():
            if len(self._chosen) < MAX_FEATURES:
                self._chosen.setdefault(feature, counts.most_common(1)[0][0])

    def survey(self, payloads: Bytes) -> Surveyed:
        """Survey records by the chosen kinds. Raises UnknownKinds if they have a feature that has none."""
        found = self._survey(payloads)
        if found == self._agreed:
            return found
        leading: dict[_Feature, int] = {}
        while wrong := {f: self._chosen[f] for f, kind in self._judged(found) if self._chosen[f] != kind}:
            # A made-up record in front shows the survey the right kinds first.
            leading |= wrong
            found = self._survey(Bytes._concat([_record_of(leading), payloads]))
            found.faults[:] = [fault._replace(row=fault.row - 1) for fault in found.faults]
        if not found.faults:
            self._agreed = found
        return found

    def _judged(self, found: Surveyed) -> Iterator[tuple[_Feature, int]]:
        for feature, kind in _features(found):
            if feature in self._chosen:
                yield feature, kind
            elif len(self._chosen) < MAX_FEATURES:
                raise UnknownKinds


def _features(found: Surveyed) -> Iterator[tuple[_Feature, int]]:
    for stepped, names in ((False, found.features), (True, found.lists)):
        for name, kind in names:
            yield (name, stepped), kind


def _record_of(kinds: Mapping[_Feature, int]) -> Bytes:
    values = [(name.decode(), stepped, _SAMPLE_VALUES[kind]) for (name, stepped), kind in kinds.items()]
    context = {name: [value] for name, stepped, value in values if not stepped}
    return encode_examples(context, sequence={name: [[value]] for name, stepped, value in values if stepped})
