"""File identity against a seeded model of what real tools do to a folder.

Each tool is a generator that yields wherever the reader might look. The model knows which records were
written, and in the end each must have come once, or once more for each true copy.
"""

import contextlib
import gzip
import itertools
import os
import random
from collections import Counter

import pytest

from tests.support.frames import frames
from tests.support.ingesting import Memory
from tests.support.shards import numbered

pytestmark = pytest.mark.anyio

SEEDS = int(os.environ.get("STREAMREC_MODEL_SEEDS", "8"))
READ_UP = "the reader catches up"
HEADER = 0


@pytest.fixture(autouse=True)
def short_journal(monkeypatch, seed):
    """So that a few files are packed into a table, as those of a large ledger are."""
    if seed % 3:
        monkeypatch.setattr("streamrec.plan._ledger._SHORTEST_JOURNAL", 1)


class Folder:
    def __init__(self, path, clock, seed):
        clock.pace = 0.05
        self.path, self.clock, self.chance = path, clock, random.Random(seed)
        self.has_headers, self.codec = seed % 2, gzip.compress if seed % 4 == 2 else bytes
        self.files, self.expected, self.history = {}, [], []  # The ids in each file that has one name.
        self._ids, self._names = itertools.count(1), (f"f{number}" for number in itertools.count())

    def name(self):
        return self.path / next(self._names)

    def records(self, *, first):
        ids = [HEADER] * (first and self.has_headers) + list(
            itertools.islice(self._ids, self.chance.randint(2, 12))
        )
        self.expected += ids
        return ids, self.codec(frames(numbered(ids)))

    def write(self, path, data, mode="wb"):
        """In pieces that end anywhere, or between records."""
        cuts = sorted(self.chance.choices(range(len(data) + 1), k=self.chance.randint(0, 2)))
        if self.codec is bytes and self.chance.random() < 0.5:
            cuts = [self.boundary(data, cut) for cut in cuts]
        for start, stop in itertools.pairwise([0, *cuts, len(data)]):
            with path.open(mode if start == 0 else "ab") as file:
                file.write(data[start:stop])
            self.clock.stamp(path)
            if stop < len(data):
                yield

    @staticmethod
    def boundary(data, near):
        end = 0
        while end < near:
            end += 16 + int.from_bytes(data[end : end + 8], "little")
        return min(end, len(data) - 1)

    def create(self, path=None):
        path = path or self.name()
        self.files[path], data = self.records(first=True)
        yield from self.write(path, data)

    def longer(self, path):
        ids, data = self.records(first=False)
        self.files[path] = self.files[path] + ids
        return data

    # The tools. Each takes a file that is there.

    def add_another(self, path):
        yield from self.create()

    def append(self, path):
        yield from self.write(path, self.longer(path), "ab")

    def touch(self, path):
        yield self.clock.stamp(path)

    def rename(self, path):
        self.files[path.rename(self.name())] = self.files.pop(path)
        yield

    def rotate(self, path):
        yield from self.append(path)
        yield from self.rename(path)
        yield from self.create(path)

    def copytruncate(self, path):
        self.files[copy := self.name()] = self.files[path]
        yield READ_UP
        yield from self.write(copy, path.read_bytes())
        yield
        path.write_bytes(b"")
        yield
        yield from self.create(path)

    def overwrite(self, path):
        yield READ_UP
        yield from self.create(path)

    def delete(self, path):
        yield READ_UP
        del self.files[path]
        path.unlink()

    def upload_again_in_place(self, path):
        yield READ_UP
        data = path.read_bytes() + (self.longer(path) if self.chance.random() < 0.5 else b"")
        yield from self.write(path, data)

    def rsync(self, path):
        draft = path.with_name(f".{path.name}.Xk29Qa")
        yield from self.write(draft, path.read_bytes() + self.longer(path))
        yield
        draft.rename(path)

    def aws_draft(self, path):
        digits = self.chance.choice(["3456789", "0123456789abcdefABCDEF"])
        return path.with_name(f"{path.name}.{''.join(self.chance.choices(digits, k=8))}")

    def aws_sync(self, path):
        yield from self.write(draft := self.aws_draft(path), path.read_bytes() + self.longer(path))
        yield
        draft.rename(path)

    def aws_killed_and_retried(self, path):
        self.files[path := self.name()], data = self.records(first=True)
        leftover = self.aws_draft(path)
        yield from self.write(leftover, data[: self.chance.randint(len(data) // 2 + 60, max(len(data), 150))])
        yield self.chance.choice([None, READ_UP])
        yield from self.write(draft := self.aws_draft(path), data)
        draft.rename(path)
        yield READ_UP
        leftover.unlink()

    def move_by_copying(self, path):
        yield READ_UP
        self.files[copy := self.name()] = self.files.pop(path)
        yield from self.write(copy, path.read_bytes())
        yield
        path.unlink()

    def copy(self, path):
        yield READ_UP
        yield from self.write(copy := self.name(), path.read_bytes())
        self.expected += self.files[path]
        yield READ_UP
        self.files[copy] = self.files[path]
        yield from self.append(copy)
        yield from self.append(path)
        yield READ_UP

    def hard_link(self, path):
        os.link(path, link := self.name())
        yield
        yield from self.append(path)
        yield READ_UP
        self.files[link] = self.files.pop(path)
        path.unlink()

    def symbolic_link(self, path):
        (link := self.name()).symlink_to(path.name)
        yield
        yield from self.append(path)
        yield
        link.unlink()

    def check(self, ids):
        got, expected = Counter(ids), Counter(self.expected)
        lost, repeated = list(expected - got), list(got - expected)
        assert not lost and not repeated, "\n".join(self.history)

    def next_tool(self):
        tools = [
            self.add_another, self.append, self.touch, self.rename, self.rotate, self.copytruncate,
            self.overwrite, self.delete, self.upload_again_in_place, self.rsync, self.aws_sync,
            self.aws_killed_and_retried, self.move_by_copying, self.copy, self.hard_link, self.symbolic_link,
        ]  # fmt: skip
        if not self.files:
            return self.create()
        tool, path = self.chance.choice(tools), self.chance.choice(sorted(self.files))
        self.history.append(
            f"{tool.__name__} {path.name}, after {len(self.expected)} records up to {max(self.expected)}"
        )
        return tool(path)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_runs_at_any_moment(tmp_path, clock, seed):
    folder, sink = Folder(tmp_path, clock, seed), Memory()
    list(folder.create())

    async def run():
        await sink.run(tmp_path, on_error="skip", on_skip=lambda skip: None)
        assert sink.stats.files_lost == 0, folder.history

    async def read_up():
        clock.meanwhile = lambda: None
        await run()
        for _ in range(2 * bool(sink.stats.held)):
            clock.advance(100)
            await run()

    for _ in range(16):
        steps, reached = folder.next_tool(), []

        def go_on():  # While a run waits, the tool does not.
            reached.append(next((step for step in steps if step == READ_UP), None))  # noqa: B023

        for step in steps:
            clock.meanwhile = go_on
            if step != READ_UP and folder.chance.random() < 0.7:
                await run()
            if step == READ_UP or READ_UP in reached:
                await read_up()
                reached.clear()
    await read_up()
    folder.check(sink.ids)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_following_with_restarts(tmp_path, clock, seed):
    folder, sink = Folder(tmp_path, clock, seed), Memory()

    async def read_up():
        await sink.caught_up()
        if sink.stats.held:
            clock.advance(100)
            await sink.caught_up()

    for _ in range(2):
        async with sink.following(tmp_path):
            for _ in range(6):
                for step in folder.next_tool():
                    if step == READ_UP:
                        await read_up()
                    elif folder.chance.random() < 0.6:
                        await sink.caught_up()
            await read_up()
            with contextlib.suppress(TimeoutError):  # The check says more.
                await sink.until(lambda: len(sink.ids) >= len(folder.expected))
        folder.check(sink.ids)
