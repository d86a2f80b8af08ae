"""The kernel's parser, for features among which a name may come more than once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from streamrec import _kernel
from streamrec._kernel._types import Fault, Parsed
from streamrec.decode._columns import Bytes
from streamrec.decode._example_columns import FeatureReader


class ExampleParser:
    """Parses the features of `readers`.

    The kernel gives each name to one column. Where specs share a feature, as two sparse tensors may share
    their indices, each further use of it takes another pass over the records.
    """

    def __init__(self, readers: Sequence[FeatureReader], *, sequences: bool) -> None:
        self._passes: list[list[FeatureReader]] = [[]]
        self._places = []  # For each reader, its pass and its number in that.
        uses: Counter[tuple[bytes, bool]] = Counter()
        for reader in readers:
            number = uses[key := (reader.wanted.name, reader.wanted.stepped)]
            uses[key] += 1
            if number == len(self._passes):
                self._passes.append([])
            self._places.append((number, len(self._passes[number])))
            self._passes[number].append(reader)
        self._parsers = [
            _kernel.Parser([reader.wanted for reader in its_readers], sequences=sequences)
            for its_readers in self._passes
        ]
        self._by_name: list[dict[tuple[bytes | None, bool], FeatureReader]] = [
            {(reader.wanted.name, reader.wanted.stepped): reader for reader in its_readers}
            for its_readers in self._passes
        ]

    def parse(self, payloads: Bytes, keep_going: bool = False) -> Parsed:
        """Parse the records before the first that is refused, or with `keep_going` all that are not."""
        buffers, spans = payloads._buffers, payloads._spans
        if len(self._parsers) == 1:
            return self._parsers[0].parse(buffers, spans, keep_going)
        results = [parser.parse(buffers, spans, keep_going) for parser in self._parsers]
        by_row = {fault.row: fault for result in reversed(results) for fault in result.faults}
        rows = sorted(by_row)[: None if keep_going else 1]
        if rows:
            kept = np.delete(spans, rows, axis=0) if keep_going else spans[: rows[0]]
            results = [parser.parse(buffers, kept) for parser in self._parsers]
        merged = Parsed([], [], [], [], [], [by_row[row] for row in rows])
        for number, place in self._places:
            for whole, part in zip(merged[:-1], results[number][:-1], strict=True):
                whole.append(part[place])
        return merged

    def reader_of(self, fault: Fault, payloads: Bytes) -> FeatureReader | None:
        """The reader whose feature a record was refused for."""
        key = fault.name, fault.stepped
        for parser, readers in zip(self._parsers[:-1], self._by_name, strict=False):
            if parser.parse(payloads._buffers, payloads._spans[fault.row : fault.row + 1]).faults:
                return readers.get(key)
        return self._by_name[-1].get(key)
