"""Accepting decoded records in their order: applying `on_error`, and folding their progress into the plan.

This is the one place where the read's position moves. It runs ahead of the consumer, so it does not hand out
the position as it stands. It gives each run of rows a `Trail`, from which the position after any of those
rows can be worked out, if someone asks.
"""

from __future__ import annotations

import bisect
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamrec._errors import Error, LimitError
from streamrec.engine._bundle import Bundle, Step
from streamrec.engine._cut import Cut
from streamrec.engine._decode import Decoded, Decoding
from streamrec.engine._scheduler import DECODING, Condition, Scheduler
from streamrec.plan._plan import Bookmark, Plan, State
from streamrec.records._frames import Skip


@dataclass(slots=True)
class Trail:
    """The positions along a run of records."""

    identity: Mapping[str, object]
    records: int  # Before the run.
    end: Bookmark = field(init=False)  # After the run, and after the steps without records that follow it.
    has_tail: bool = False  # Whether `end` is beyond the last record.
    skips: list[tuple[int, Skip]] = field(default_factory=list)  # Each with the number of records before it.
    # For each step with records: the number of its first, and the state, `passed` and bytes before it.
    firsts: list[int] = field(default_factory=list)
    steps: list[tuple[Step, State, int, int]] = field(default_factory=list)

    def bookmark(self, count: int) -> Bookmark:
        """The position right after `count` records.

        It stops short of the end of the record's file, so that a resumed read checks that file's last record.
        """
        number = bisect.bisect_left(self.firsts, count) - 1
        step, state, passed, _ = self.steps[number]
        place = step.place_after(count - self.firsts[number] - 1)
        return Bookmark(self.identity, state.moved(step.split, place), self.records + count, passed)

    def nbytes(self, count: int) -> int:
        """The size of the frames of the first `count` records."""
        if not count:
            return 0
        number = bisect.bisect_left(self.firsts, count) - 1
        step, _, _, before = self.steps[number]
        return before + step.nbytes(count - self.firsts[number])


class Accepted(NamedTuple):
    decoded: Decoded
    trail: Trail


class Acceptor:
    def __init__(self, scheduler: Scheduler, plan: Plan, decoding: Decoding | None) -> None:
        self.abandoned: set[tuple[int, int]] = set()  # The keys of splits whose readers can stop.
        self._scheduler = scheduler
        self._plan = plan
        self._options = plan.options
        self._decoding = decoding
        self._records, self._passed = (plan.resume.records, plan.resume.passed) if plan.resume else (0, 0)
        self._errors = self._seen = self._fitting = 0
        self._advanced = Condition(scheduler)

    async def count_fitting(self, count: int) -> int:
        """How many of the read's first `count` records fit, once that is known.

        Those that wait for a full batch may never be decoded, so they are taken to fit.
        """
        if self._decoding is None or self._options.on_error == "raise":
            return count
        unflushed = self._scheduler.unflushed
        while self._seen < count - unflushed:
            await self._advanced
        return self._fitting + unflushed

    async def accept(self, results: AsyncIterator[tuple[list[Decoded], int]]) -> AsyncIterator[Accepted]:
        """Each result comes with the number of records that went into it."""
        async for waiting, count in results:
            waiting.reverse()
            while waiting:
                decoded = waiting.pop()
                if again := self._review(decoded):
                    waiting += reversed(
                        await self._scheduler.run("decode", DECODING, self._decode_again, *again)
                    )
                    continue
                error, trail = decoded.error, self._fold(decoded.progress)
                self._fitting += decoded.records
                yield Accepted(decoded, trail)
                del decoded
                if error is not None:
                    raise error
            self._seen += count
            self._advanced.notify()

    def _review(self, decoded: Decoded) -> tuple[Cut, Error | None] | None:
        """The records to decode again, if what came before them changes what they should give."""
        bundle, most = decoded.bundle, self._options.max_errors
        if bundle is None:
            return None
        if decoded.columns is None:
            return Cut(bundle, decoded.bounds), decoded.error
        if most is None and self._options.on_error != "skip_file":
            return None
        steps: list[Step] = []
        kept = np.zeros(len(bundle), bool)
        first, errors, error, given_up = 0, self._errors, decoded.error, set(self.abandoned)
        for step in decoded.progress:
            first += len(step.rows)
            if step.split is not None and step.split.key in given_up:
                continue
            if step.skip and most is not None and (errors := errors + 1) > most:
                error = too_many_errors(step.skip, most)
                break
            if step.ending and step.ending.state == "quarantined":
                given_up.add(step.split.key)
            steps.append(step)
            kept[first - len(step.rows) : first] = True
        decoded.progress, decoded.error = steps, error
        if kept.all():
            return None
        bounds = sorted(set(np.cumsum(kept)[np.subtract(decoded.bounds, 1)].tolist()) - {0})
        return Cut(Bundle(bundle.buffers, bundle.spans[kept], steps), bounds), error

    def _decode_again(self, cut: Cut, error: Error | None) -> list[Decoded]:
        if self._decoding is None:
            return [Decoded({}, cut.bounds, cut.bundle.progress, cut.bundle, error)]
        self._decoding.decoder._learn(cut.bundle.payloads)
        results = self._decoding(cut)
        results[-1].error = results[-1].error or error
        return results

    def _fold(self, progress: list[Step]) -> Trail:
        plan = self._plan
        trail = Trail(plan.identity, self._records)
        count = nbytes = 0
        for step in progress:
            if rows := len(step.rows):
                trail.firsts.append(count)
                trail.steps.append((step, plan.state, self._passed, nbytes))
                count, nbytes = count + rows, nbytes + step.size
            if step.skip:
                self._errors += 1
                trail.skips.append((count, step.skip))
            if step.ending and step.ending.state == "quarantined":
                self.abandoned.add(step.split.key)
                plan.stats.quarantined[step.split.entry.path] = str(step.ending.cause)
            if step.place is not None:
                self._passed += step.passed
                plan.advance(step)
            trail.has_tail = not rows or step.ending is not None
        self._records += count
        trail.end = Bookmark(plan.identity, plan.state, self._records, self._passed)
        return trail


def too_many_errors(skip: Skip, most: int) -> LimitError:
    reason = f"{skip.error.reason}; that is one error more than max_errors={most} allows"
    error = LimitError(
        reason, limit=most, option="max_errors", path=skip.path, offset=skip.start, index=skip.error.index
    )
    error.__cause__ = skip.error
    return error
