"""Schema inference: what records were seen to hold, and the specs that fit all of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from streamrec.decode._choose import make_decoder
from streamrec.decode._columns import Bytes, describe_column
from streamrec.decode._contents import Contents
from streamrec.decode._decoder import Misfit, Payloads
from streamrec.decode._events import Events
from streamrec.decode._identify import feature_values, identify
from streamrec.decode._sequence import SequenceExample
from streamrec.decode._specs import Fixed, Nullable, Spec, VarLen
from streamrec.decode._tensors import Tensors

_FILES_NAMED = 5


@dataclass
class Origin:
    """How often something was seen, and the first few files in which it was."""

    count: int = 0
    files: list[str] = field(default_factory=list)

    def add(self, count: int, path: str) -> None:
        self.count += count
        if len(self.files) < _FILES_NAMED and path not in self.files:
            self.files.append(path)


@dataclass
class FeatureSurvey:
    """One feature over many rows, which are records or the steps of a sequence."""

    dtypes: defaultdict[str, Origin] = field(default_factory=lambda: defaultdict(Origin))
    filled: int = 0  # Rows with at least one value.
    shortest: int = 0  # Among those rows.
    longest: int = 0
    steps: int = 0  # Of a sequence: all its steps, and the records that have it.
    records: int = 0
    contents: Contents | None = None  # Of its byte strings, if the survey looks inside them.

    def add(self, dtype: str, path: str, filled: int, shortest: int, longest: int) -> None:
        self.dtypes[dtype].add(filled, path)
        if filled:
            self.shortest = min(self.shortest, shortest) if self.filled else shortest
            self.longest = max(self.longest, longest)
            self.filled += filled

    def add_message(self, feature: Any, path: str) -> None:
        dtype, values = feature_values(feature)
        if dtype is not None:
            self.add(dtype, path, int(len(values) > 0), len(values), len(values))
        if dtype == "bytes" and self.contents:
            self.contents.add(values)

    @property
    def dtype(self) -> str:
        """The most common one. Reading the others then fails, which is better than leaving them out."""
        return max(self.dtypes, key=lambda dtype: self.dtypes[dtype].count)

    def spec(self, complete: bool, nullable: bool = True, decodes: bool = False) -> Spec:
        """With `decodes`, byte strings that are all images or all tensors are read as such."""
        if decodes and self.dtype == "bytes" and self.contents and (item := self.contents.spec()):
            return item if complete and self.longest == 1 else VarLen(item)
        if not self.filled or self.shortest != self.longest or not (complete or nullable):
            return VarLen(self.dtype)
        return (Fixed if complete else Nullable)(self.dtype, () if self.longest == 1 else (self.longest,))


class Survey:
    """Gathers what records hold. Its memory grows with the number of features, not of records."""

    def __init__(self, *, looks_inside_bytes: bool = False) -> None:
        def unseen() -> FeatureSurvey:
            return FeatureSurvey(contents=Contents() if looks_inside_bytes else None)

        self.records = 0
        self.types: defaultdict[str, Origin] = defaultdict(Origin)
        self.tensors: Counter[tuple[str, tuple[int, ...] | None]] = Counter()
        self._features: defaultdict[str, FeatureSurvey] = defaultdict(unseen)
        self._sequences: defaultdict[str, FeatureSurvey] = defaultdict(unseen)
        self._examples = make_decoder(None)

    def add(self, payloads: Bytes, path: str) -> None:
        """Take in records of the file `path`."""
        self.records += len(payloads)
        try:
            columns: dict[str, Any] = self._examples._decode(payloads)
        except Misfit:
            columns = {}
        if not columns:
            for payload in payloads:
                self._add_one(payload, path)
            return
        self.types["example"].add(len(payloads), path)
        for name, column in columns.items():
            lengths = column.row_lengths()
            lengths = lengths[lengths > 0]
            shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
            self._features[name].add(describe_column(column.values), path, len(lengths), shortest, longest)
            if isinstance(column.values, Bytes) and (contents := self._features[name].contents):
                contents.add(column.values._memoryviews())

    def _add_one(self, payload: bytes, path: str) -> None:
        payload_type, content = identify(payload)
        self.types[payload_type].add(1, path)
        if payload_type == "tensor":
            dtype = "bytes" if content.dtype == object else content.dtype.name
            self.tensors[dtype, content.shape if len(self.tensors) < 100 else None] += 1
        elif payload_type in ("example", "sequence_example"):
            for name, feature in content.context.feature.items():
                self._features[name].add_message(feature, path)
            for name, steps in content.feature_lists.feature_list.items():
                seen = self._sequences[name]
                seen.records += 1
                seen.steps += len(steps.feature)
                for feature in steps.feature:
                    seen.add_message(feature, path)

    @property
    def examples(self) -> int:
        """The number of records that are Examples or SequenceExamples."""
        return sum(seen.count for name, seen in self.types.items() if name.endswith("example"))

    def features(self) -> dict[str, FeatureSurvey]:
        """The features of Examples and contexts, by name. One that never had a kind is absent."""
        return {name: seen for name, seen in sorted(self._features.items()) if seen.dtypes}

    def sequences(self) -> dict[str, FeatureSurvey]:
        """The feature lists, by name."""
        return {name: seen for name, seen in sorted(self._sequences.items()) if seen.dtypes}

    def feature_specs(self, decodes: bool = False) -> dict[str, Spec]:
        """A batch has one column a name, so a feature that is named like a feature list is left out."""
        lists = self.sequences()
        features = {name: seen for name, seen in self.features().items() if name not in lists}
        return {
            name: seen.spec(seen.filled == self.examples, True, decodes) for name, seen in features.items()
        }

    def sequence_specs(self, decodes: bool = False) -> dict[str, Spec]:
        return {
            name: seen.spec(seen.filled == seen.steps and seen.records == self.examples, False, decodes)
            for name, seen in self.sequences().items()
        }

    def decoder(self, decodes: bool = False) -> Any:
        """What to pass as `decoder` to read these records. Where they differ, the most common kind wins."""
        others = {name: seen.count for name, seen in self.types.items() if not name.endswith("example")}
        commonest = max(others, key=others.__getitem__, default=None)
        # Any message whose fields all have their defaults is empty, and so looks like an Example.
        examples = self.examples if self.features() or self.sequences() else 0
        if commonest is None or others[commonest] <= examples:
            if "sequence_example" in self.types:
                return SequenceExample(self.feature_specs(decodes), self.sequence_specs(decodes))
            return self.feature_specs(decodes) if self.records else None
        if commonest == "tensor":
            dtypes, shapes = map(set, zip(*self.tensors, strict=True))
            if len(dtypes) > 1:
                return Tensors()
            return Tensors(dtypes.pop(), shapes.pop() if len(shapes) == 1 else None)
        return Events() if commonest == "event" else Payloads()
