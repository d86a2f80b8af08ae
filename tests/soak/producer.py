"""A producer that writes numbered records in the ways that real ones do, with some bad ones among them."""

import gzip
import itertools
import struct
from collections import Counter

from tests.support.frames import frame
from tests.support.sinks import example

DAYS = 3
_BAD_SHARE = 0.02  # Of each kind.
_DAMAGED_SHARE = 0.02  # Of the runs of records. It is low, since clean-up keeps such a file for good.


class Producer:
    """Each `step` writes a little. Afterwards, the attributes say what became of every record."""

    def __init__(self, folder, rng, *, is_growing):
        self.good = []
        self.bad = Counter()  # By kind and payload.
        self.damage = Counter()  # By file name and offset.
        self.count = 0
        self._folder = folder
        self._rng = rng
        self._closing = False
        self._writers = [self._upload()]
        if is_growing:
            self._writers += [
                self._stream("plain", bytes),
                self._stream("gzip", gzip.compress),
                self._reopen(),
            ]
        folder.mkdir(parents=True)

    def step(self):
        next(self._rng.choice(self._writers))

    def close(self):
        """Finish the files that are open."""
        self._closing = True
        for _ in itertools.chain(*self._writers):
            pass

    def _names(self, stem):
        names = (f"{stem}-{number:05}.tfrecord" for number in itertools.count())
        return itertools.takewhile(lambda _: not self._closing, names)

    def _upload(self):
        """Write whole files under a hidden name, and rename them."""
        for name in self._names("upload"):
            (self._folder / ".upload").write_bytes(self._records(name, 0))
            (self._folder / ".upload").rename(self._folder / name)
            yield

    def _stream(self, stem, compress):
        """Keep a file open, and append to it in pieces that end anywhere."""
        for name in self._names(stem):
            with (self._folder / name).open("wb", buffering=0) as file:
                offset = 0
                for _ in range(self._rng.randint(1, 12)):
                    records = self._records(name, offset)
                    offset, data = offset + len(records), compress(records)
                    while data:
                        size = self._rng.choice((self._rng.randint(1, len(data)), len(data)))
                        data = data[file.write(data[:size]) :]
                        yield

    def _reopen(self):
        """Open a name anew for each append. Clean-up can take the file in between, and the name is reused."""
        for name in self._names("reopened"):
            for _ in range(self._rng.randint(1, 12)):
                with (self._folder / name).open("ab") as file:
                    file.write(self._records())
                yield

    def _records(self, name=None, offset=None):
        """Some frames. Where their place is known, the first may be damaged."""
        frames = [frame(self._payload()) for _ in range(self._rng.randint(1, 20))]
        if name is not None and self._rng.random() < _DAMAGED_SHARE:
            self.damage[name, offset] += 1
            whole = frame(example(id=-self.count))
            frames.insert(0, whole[:-4] + struct.pack("<I", struct.unpack("<I", whole[-4:])[0] ^ 1))
        return b"".join(frames)

    def _payload(self):
        number, chance = self.count, self._rng.random()
        self.count += 1
        if chance >= 2 * _BAD_SHARE:
            self.good.append(number)
            return example(id=number, day=number % DAYS)
        kind, day = ("misfit", b"Monday") if chance < _BAD_SHARE else ("exception", -1)
        self.bad[kind, payload := example(id=number, day=day)] += 1
        return payload
