"""The steps that look at bundles before they are decoded: to stop at a limit, and to size up the features."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

import numpy as np

from streamrec._errors import printable
from streamrec.decode._decoder import Decoder
from streamrec.decode._kinds import VOTING_RECORDS
from streamrec.engine._bundle import FLUSH, Bundle
from streamrec.engine._scheduler import DECODING, Scheduler
from streamrec.engine._split_reader import too_many_bytes
from streamrec.plan._plan import Plan
from streamrec.plan._split import Progress
from streamrec.records._header import FRAME_OVERHEAD

_log = logging.getLogger("streamrec")

_DOUBTING_RECORDS = 256
_VOTING_BYTES = 16 << 20  # Large records vote with fewer voices, so that few are held back.


async def limit_records(
    bundles: AsyncIterator[Bundle], limit: int, count_fitting: Callable[[int], Awaitable[int]]
) -> AsyncIterator[Bundle]:
    """Stop after `limit` records that fit. `count_fitting` says how many of those that were passed on did."""
    passed, allowed = 0, limit
    if limit <= 0:
        return
    async for bundle in bundles:
        while len(bundle) >= allowed - passed:
            wanted, passed = allowed - passed, allowed
            head, bundle = _parted(bundle, wanted)
            yield head
            yield FLUSH
            allowed += limit - await count_fitting(passed)
            if allowed == passed:
                return
        passed += len(bundle)
        yield bundle


def _parted(bundle: Bundle, count: int) -> tuple[Bundle, Bundle]:
    """The first records, and all that follows the last of them.

    That includes the end of its file. Whether the reader has seen that yet is a matter of timing.
    """
    head = bundle.cut(0, count)
    steps, behind = list(head.progress), []
    while not steps[-1].rows:
        behind.append(steps.pop())
    if isinstance(last := steps[-1], Progress) and last.ending:
        steps[-1] = replace(last, ending=None)
        behind.append(Progress(last.split, last.place, ending=last.ending))
    rest = Bundle.of(*reversed(behind))
    if count < len(bundle):
        rest = Bundle.join([rest, bundle.cut(count, len(bundle))])
    return Bundle(head.buffers, head.spans, steps), rest


async def limit_bytes(bundles: AsyncIterator[Bundle], most: int) -> AsyncIterator[Bundle]:
    """Raise at the record or the gap that takes the input past `most` bytes."""
    left = most
    async for bundle in bundles:
        for skip in filter(None, (step.skip for step in bundle.progress)):
            left -= (skip.end or skip.start) - skip.start
            if left < 0:
                raise too_many_bytes(most, skip.path, skip.start, skip.error.index)
        if bundle.nbytes > left:
            fitting = int(np.cumsum(bundle.spans[:, 2] + FRAME_OVERHEAD).searchsorted(left, "right"))
            yield bundle.cut(0, fitting)
            step, row = bundle.locate(fitting)
            raise too_many_bytes(most, *step.locate(row))
        left -= bundle.nbytes
        yield bundle


async def look_at_first_records(
    bundles: AsyncIterator[Bundle], decoder: Decoder, scheduler: Scheduler, plan: Plan
) -> AsyncIterator[Bundle]:
    """Show the decoder the first records, so that it can choose kinds and warn of misspelt names.

    Choosing kinds holds the records back until there are enough to vote. A source that may fall quiet, such
    as a pipe, gets `max_latency` to give them.
    """
    options = plan.options
    held: list[Bundle] = []
    rows, nbytes, failure = 0, 0, None
    try:
        async for bundle in bundles:
            if bundle is FLUSH or (not held and not len(bundle)):
                if bundle is FLUSH and held:
                    break
                yield bundle
                continue
            if not held and (options.follow or not plan.is_replayable):
                scheduler.flush_at = time.monotonic() + options.max_latency
            held.append(bundle)
            rows, nbytes = rows + len(bundle), nbytes + bundle.nbytes
            if not decoder._learns_kinds or rows >= VOTING_RECORDS or nbytes >= _VOTING_BYTES:
                break
    except Exception as error:
        failure = error
    scheduler.flush_at = None
    if held:
        for doubt in await scheduler.run("decode", DECODING, _size_up, decoder, Bundle.join(held)):
            _log.warning("%s", printable(doubt))
    held.reverse()
    while held:
        yield held.pop()
    if failure is not None:
        raise failure
    async for bundle in bundles:
        yield bundle


def _size_up(decoder: Decoder, bundle: Bundle) -> list[str]:
    payloads = bundle.payloads
    if decoder._learns_kinds:
        sizes = np.cumsum(bundle.spans[:VOTING_RECORDS, 2] + FRAME_OVERHEAD)
        decoder._learn(payloads[: min(sizes.searchsorted(_VOTING_BYTES) + 1, len(sizes))])
    return decoder._doubts(payloads[:_DOUBTING_RECORDS])
