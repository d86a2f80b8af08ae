"""What the folder of one version says about its files, and the check that they are there."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence

from streamrec._errors import Error, TruncatedError
from streamrec.decode._columns import Bytes
from streamrec.decode._specs import Spec, VarLen
from streamrec.discovery._overlap import overlapped
from streamrec.pipeline._batches import read_batches
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.storage._blocking import display, exists, file_entry, join, read_bytes
from streamrec.storage._entry import Entry
from streamrec.tfds._array_record import framed
from streamrec.tfds._connectors import Leaf, leaves
from streamrec.tfds._folder import (
    FEATURES_FILE,
    INFO_FILE,
    MAX_METADATA_BYTES,
    camel_cased,
    read_json,
    understanding,
)
from streamrec.tfds._specs import is_under, spec_of
from streamrec.tfds._splits import Shard, parse_splits, records_in

_FORMATS = ("tfrecord", "array_record")
_RECORDS_SAMPLED = 16


class Metadata:
    """The two JSON files of a version's folder. Making it, and all its methods, block."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        location = join(folder, INFO_FILE)
        self.fields = camel_cased(read_json(location))
        with understanding(location):
            self.name = str(self.fields["name"])
            formats = [
                self.fields.get("fileFormat") or "tfrecord",
                *self.fields.get("alternativeFileFormats", []),
            ]
            self.file_format = next((name for name in formats if name in _FORMATS), str(formats[0]))
            self.splits = parse_splits(self.fields, self.file_format)
            splits = map(camel_cased, self.fields.get("splits", []))
            self._payload_bytes = {str(split["name"]): int(split.get("numBytes", 0)) for split in splits}
        tree = self.fields.get("features")
        if exists(own_file := join(folder, FEATURES_FILE)):
            location, tree = own_file, read_json(own_file)
        with understanding(location):
            # Before 2020 the features were only in the data set's code.
            self.leaves = [Leaf((), (), "custom")] if tree is None else list(leaves(tree))
            self._specs = [spec_of(leaf) for leaf in self.leaves]

    def specs(self, shards: Iterable[Shard]) -> dict[str, Spec]:
        """The spec of each column. The stored features of custom connectors are looked up in `shards`."""
        stored = self._stored_features(shards) if None in self._specs else {}
        specs: dict[str, Spec] = {}
        for leaf, spec in zip(self.leaves, self._specs, strict=True):
            specs |= (
                {leaf.name: spec} if spec else {k: v for k, v in stored.items() if is_under(k, leaf.name)}
            )
        return specs

    def _stored_features(self, shards: Iterable[Shard]) -> dict[str, Spec]:
        """TFDS writes every feature into every record, so a few records show them all."""
        first = [shard for shard in shards if shard.records][:1]
        if not first:
            return {}
        with read_batches(self.entries(first), limit=_RECORDS_SAMPLED, batch_size=1) as batches:
            values = {name: column.values for batch in batches for name, column in batch.items()}
        return {k: VarLen("bytes" if isinstance(v, Bytes) else v.dtype) for k, v in sorted(values.items())}

    def labels(self) -> dict[str, list[str]]:
        """The names of the classes, for each feature that has a file of them."""
        labels = {}
        for leaf in self.leaves:
            if leaf.has_labels and exists(location := join(self.folder, leaf.labels_file)):
                data = read_bytes(location, MAX_METADATA_BYTES)
                with understanding(location):
                    lines = map(str.strip, data.decode("utf-8-sig").split("\n"))
                labels[leaf.name] = [line for line in lines if line]
        return labels

    def entries(self, shards: Sequence[Shard]) -> list[Entry]:
        """The shards' files. Raises if one is missing, or plainly too small for its records."""
        if self.file_format not in _FORMATS:
            reason = (
                f"its shards are in {self.file_format} format, and only {' and '.join(_FORMATS)} are read"
            )
            raise Error(reason, path=display(self.folder))
        entries = list(overlapped(self._entry, shards))
        return list(map(framed, entries)) if self.file_format == "array_record" else entries

    def looks_whole(self, split: str) -> bool:
        """Whether all shards are there, with the size that is stated. That of an ArrayRecord file is not."""
        shards = self.splits[split]
        try:
            size = sum(entry.size or 0 for entry in self.entries(shards))
        except FileNotFoundError:
            return False
        stated = self._payload_bytes[split] + records_in(shards) * FRAME_OVERHEAD
        return self.file_format != "tfrecord" or size == stated

    def _entry(self, shard: Shard) -> Entry:
        location = join(self.folder, shard.name)
        entry = file_entry(location, shard.name)
        if entry is None or entry.location is None:
            reason = f"{INFO_FILE} lists a shard of {shard.records:,} records, and it is missing"
            raise FileNotFoundError(errno.ENOENT, reason, display(location))
        least = shard.records * FRAME_OVERHEAD if self.file_format == "tfrecord" else 0
        if entry.size is not None and entry.size < least:
            reason = (
                f"{INFO_FILE} gives this shard {shard.records:,} records, but it has {entry.size:,} bytes"
            )
            raise TruncatedError(reason, path=entry.path)
        return entry._replace(records=shard.records)
