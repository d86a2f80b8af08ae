"""A whole read, from a plan's splits to the results that a stream hands out.

Each step is an async generator that takes what the step before it gives. They all run under the stream's
scheduler (see `engine/_scheduler.py`), and leave their real work to tasks on the workers.

A step that chooses or reorders records goes between the reader and the cut, if it needs only their payloads,
as the shuffle, the epochs and the limits do. A dataset's stages need columns. They come behind the acceptor
of each list of files (see `_records`), and `read_stages` makes batches of what the last one gives.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial

from streamrec._options import Options
from streamrec.decode._decoder import Decoder
from streamrec.engine._accept import Acceptor
from streamrec.engine._batch import Delivery, make_batches, transform_batches
from streamrec.engine._bundle import FLUSH, Bundle
from streamrec.engine._cut import Cut, Pace, cut_batches
from streamrec.engine._decode import Decoded, Decoding
from streamrec.engine._reader import Reader
from streamrec.engine._scheduler import DECODING, Scheduler
from streamrec.engine._select import limit_bytes, limit_records, look_at_first_records
from streamrec.plan._epochs import EpochsPlan
from streamrec.plan._plan import Plan
from streamrec.plan._shuffled import ShuffledPlan
from streamrec.stages._deliver import StagesPlan, batches_of_stages
from streamrec.stages._epochs import epochs
from streamrec.stages._shuffle import shuffle

# The event loop has a turn between results, so a result holds no more than this.
_BATCHES_A_RESULT = 64
_RECORDS_A_RESULT = 1024


async def read_batches(scheduler: Scheduler, plan: Plan, decoder: Decoder, batch_bytes: int | None) -> None:
    """Put lists of `Delivery` into the scheduler's outbox."""
    options = plan.options
    decoding = Decoding(decoder, options, scheduler)
    pace = Pace(scheduler, options, runs_user_code=decoder._runs_user_code)
    acceptor = Acceptor(scheduler, plan, decoding)
    is_one_to_one = decoder._one_row_per_record
    refills = is_one_to_one and options.on_error != "raise" and not options.follow and batch_bytes is None

    bundles = load(scheduler, plan, decoder, acceptor)
    bundles = look_at_first_records(bundles, decoder, scheduler, plan)
    bundles = limit(bundles, plan, acceptor)
    drops = options.drop_remainder and not refills
    cuts = cut_batches(bundles, scheduler, options, pace, batch_bytes=batch_bytes, drop_remainder=drops)
    needs_lead = options.transform is not None or decoder._runs_user_code
    accepted = acceptor.accept(decode(cuts, scheduler, decoding, pace, needs_lead=needs_lead))
    batches = make_batches(accepted, scheduler, options, is_one_to_one=is_one_to_one, refills=refills)
    await _hand_over(batches, scheduler, options, decoding)


async def read_stages(
    scheduler: Scheduler, plan: StagesPlan, kinds: Mapping[str, str], batch_bytes: int | None
) -> None:
    """Like `read_batches`, for a dataset that has stages."""
    await _hand_over(batches_of_stages(scheduler, plan, kinds, batch_bytes), scheduler, plan.options, None)


async def _hand_over(
    batches: AsyncIterator[tuple[list[Delivery], int]],
    scheduler: Scheduler,
    options: Options,
    decoding: Decoding | None,
) -> None:
    if options.transform is not None:
        batches = transform_batches(batches, scheduler, options, decoding)
    async for deliveries, nbytes in batches:
        results = [
            deliveries[n : n + _BATCHES_A_RESULT] for n in range(0, len(deliveries), _BATCHES_A_RESULT)
        ]
        deliveries.clear()
        await scheduler.put(results, nbytes)


async def read_records(scheduler: Scheduler, plan: Plan, *, keeps_payloads: bool) -> None:
    """Put results into the scheduler's outbox: each is a bundle, its trail, and a range of its rows."""
    acceptor = Acceptor(scheduler, plan, None)
    scheduler.load_size = plan.options.buffer_size

    async def undecoded() -> AsyncIterator[tuple[list[Decoded], int]]:
        async for bundle in limit(load(scheduler, plan, None, acceptor), plan, acceptor):
            if bundle is not FLUSH:
                yield (
                    [Decoded({}, [len(bundle)] if len(bundle) else [], bundle.progress, bundle)],
                    len(bundle),
                )

    async for decoded, trail in acceptor.accept(undecoded()):
        bundle, count = decoded.bundle if keeps_payloads else None, decoded.records
        step = _RECORDS_A_RESULT if keeps_payloads else count + 1
        results = [(bundle, trail, range(n, min(n + step, count))) for n in range(0, count or 1, step)]
        await scheduler.put(results, bundle.cost if bundle else 0)


def load(
    scheduler: Scheduler, plan: Plan, decoder: Decoder | None, acceptor: Acceptor
) -> AsyncIterator[Bundle]:
    if isinstance(plan, EpochsPlan):
        return epochs(scheduler, plan, partial(load, decoder=decoder, acceptor=acceptor))
    if isinstance(plan, ShuffledPlan):
        return shuffle(scheduler, plan, decoder)
    return Reader(scheduler, plan, plan.splits, abandoned=acceptor.abandoned).bundles()


def limit(bundles: AsyncIterator[Bundle], plan: Plan, acceptor: Acceptor) -> AsyncIterator[Bundle]:
    options = plan.options
    if options.limit is not None:
        left = options.limit - (plan.resume.records if plan.resume else 0)
        bundles = limit_records(bundles, left, acceptor.count_fitting)
    return bundles if options.max_bytes is None else limit_bytes(bundles, options.max_bytes)


async def decode(
    cuts: AsyncIterator[Cut], scheduler: Scheduler, decoding: Decoding, pace: Pace, *, needs_lead: bool = True
) -> AsyncIterator[tuple[list[Decoded], int]]:
    """Decode the cuts on the workers, and give the results in order, each with its number of records.

    A read `needs_lead` if a later step or a user's function may be slow, however quick decoding has been.
    """
    is_quick = None if needs_lead else pace.is_quick

    def decode_cut(cut: Cut, nbytes: int) -> tuple[list[Decoded], int, int]:
        return decoding(cut), len(cut.bundle), nbytes

    async def calls() -> AsyncIterator[tuple[Callable[[], tuple[list[Decoded], int, int]], int]]:
        async for cut in cuts:
            nbytes = cut.bundle.nbytes
            waiting = [(partial(decode_cut, cut, nbytes), pace.expected_bytes(len(cut.bundle), nbytes))]
            del cut  # This coroutine must not keep the payloads alive while it waits for the next.
            yield waiting.pop()

    async for task in scheduler.in_order("decode", DECODING, calls(), is_first=True, is_quick=is_quick):
        results, rows, nbytes = await task
        pace.is_erratic = decoding.has_made_pixels  # Files of one size may hold any number of pixels.
        pace.learn(rows, nbytes, sum([decoded.nbytes for decoded in results]), task.seconds)
        yield results, rows
