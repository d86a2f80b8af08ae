"""Exactly once, whatever an object store answers."""

import pytest

from tests.support.mock_bucket import Reply, error
from tests.support.sinks import committed_ids, run

pytestmark = pytest.mark.anyio

IDS = list(range(30))


def answer(bucket, action, suffix, reply, times=1):
    """Let `reply(request)` answer the next such requests. Returns a list that gets each."""
    hit = []

    def intercept(request):
        if request.action == action and request.key.endswith(suffix) and len(hit) < times:
            hit.append(request)
            return reply(request)
        return None

    bucket.intercept = intercept
    return hit


@pytest.mark.parametrize("left", ["nothing", "an empty object", "zeros"])
async def test_a_copy_that_was_accepted_and_not_made_loses_no_part(bucket, source, left):
    def accept(request):
        if left == "nothing":
            return error(200, "ServiceUnavailable")
        size = len(bucket.objects[bucket.keys("spool$")[0]])
        bucket.objects[request.key] = bytes(size if left == "zeros" else 0)
        return Reply(202, headers=(("x-ms-copy-status", "pending"),))

    hit = answer(bucket, "copy", "", accept, times=2)
    stats = await run(source, "tfrecord", bucket.url)
    assert len(hit) == 2 and stats.rows_written == 30
    assert committed_ids(bucket.url) == IDS and not bucket.keys("spool$")


async def test_a_part_that_cannot_be_copied_keeps_its_spool(bucket, source):
    answer(bucket, "copy", "", lambda request: error(200, "ServiceUnavailable"), times=1000)
    with pytest.raises(OSError, match="accepted a copy"):
        await run(source, "tfrecord", bucket.url, sink_retries=1)
    assert len(bucket.keys("spool$")) == 1
    bucket.intercept = lambda request: None
    await run(source, "tfrecord", bucket.url)
    assert committed_ids(bucket.url) == IDS
