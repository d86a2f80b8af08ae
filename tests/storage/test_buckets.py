"""Listing and reading buckets as people really have them."""

import errno
import gzip
import random
import time
import types

import numpy as np
import pytest
from safetensors.numpy import load

import streamrec as sr
from streamrec.discovery import _watch, _watch_nodes
from streamrec.discovery._source import Source
from streamrec.discovery._watch import MAX_IDLE_WAIT_SECONDS, Watcher
from streamrec.storage import _blocking, _bucket
from streamrec.storage._retry import FileChanged, Policy
from tests.support.checkpoints import write_bundle
from tests.support.clouds import CLOSED, set_cloud_variables
from tests.support.frames import frames
from tests.support.mock_bucket import Reply, error
from tests.support.s3 import s3_variables
from tests.support.storage import names_of, opened, payloads, read

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quick_retries")]
each_mock = pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)

PAYLOADS = [random.Random(i).randbytes(1000) for i in range(200)]
DATA = frames(PAYLOADS)


def fill(bucket, names, data=DATA):
    bucket.objects.update({f"out/{name}": b"" if name.endswith("/") else data for name in names})


def in_pages(bucket, size):
    """Make the mock give `size` keys a page."""
    whole = bucket._list

    def paged(request):
        after = request.query.get("continuation-token") or request.query.get("start-after", "")
        reply = whole(request._replace(query=request.query | {"start-after": after}))
        head, *items = reply.body.decode().removesuffix("</ListBucketResult>").split("<Contents>")
        if len(items) <= size or "delimiter" in request.query:
            return reply
        last = items[size - 1].partition("<Key>")[2].partition("</Key>")[0]
        tail = f"<NextContinuationToken>{last}</NextContinuationToken></ListBucketResult>"
        return Reply(200, ("<Contents>".join([head, *items[:size]]) + tail).encode())

    bucket._list = paged


@each_mock
async def test_a_folder_made_in_a_console_is_no_file(bucket):
    fill(bucket, ["a", "empty/", "full/", "full/b", "full/deeper/", "_temporary/"])
    bucket.objects |= {"out/": b"", "out/no-records": b""}
    assert names_of(bucket.url) == ["a", "full/b", "no-records"]
    assert payloads(bucket.url) == PAYLOADS * 2
    assert _blocking.is_dir(f"{bucket.url}/empty")
    with pytest.raises(FileNotFoundError, match="folder has no record files"):
        names_of(f"{bucket.url}/empty")
    changes = await Watcher(Source(bucket.url), Policy(), 0.001).poll()
    assert [entry.name for entry in changes.changed] == ["a", "full/b", "no-records"]


@pytest.mark.parametrize("may_list_all", [False, True])
def test_a_policy_that_is_scoped_to_a_prefix(bucket, may_list_all):
    def policy(request):
        if request.action == "list":
            is_allowed = may_list_all or request.key.startswith("out/")
        else:  # Without the right to list the whole bucket, what is absent is forbidden too.
            is_allowed = request.key in bucket.objects and "secret" not in request.key
        return None if is_allowed else error(403, "AccessDenied")

    fill(bucket, ["a.gz", "s-00000-of-00001", "secret.txt"])
    bucket.intercept = policy
    assert names_of(bucket.url) == ["a.gz", "s-00000-of-00001"]
    assert payloads([f"{bucket.url}/*.gz", f"{bucket.url}/s@1"]) == PAYLOADS * 2
    for use in (payloads, sr.RecordFile):
        with pytest.raises(FileNotFoundError):
            use(f"{bucket.url}/absent")
        with pytest.raises(PermissionError):
            use(f"{bucket.url}/secret.txt")
    if not may_list_all:
        with pytest.raises(PermissionError):
            payloads("s3://bucket/other")


def test_objects_are_read_without_the_right_to_list(bucket):
    bucket.objects |= {"out/a": DATA, "out/empty": b""}
    bucket.intercept = lambda request: error(403, "AccessDenied") if request.action == "list" else None
    assert payloads([f"{bucket.url}/a", f"{bucket.url}/empty"]) == PAYLOADS


@each_mock
@pytest.mark.parametrize("key", ["x//y", "x/./y", "x/../y", "line\x7fbreak"])
def test_a_key_that_obstore_cannot_name_stops_only_a_source_that_wants_its_folder(bucket, key, monkeypatch):
    monkeypatch.setattr(_bucket, "_PAGE", 1)
    in_pages(bucket, 2)
    fill(bucket, ["a", "b", "c/d", f"junk/{key}", f"_temporary/{key}", "z/y/x"])
    assert names_of(bucket.url, exclude="junk") == ["a", "b", "c/d", "z/y/x"]
    assert names_of(f"{bucket.url}/c*/*") == ["c/d"]
    with pytest.raises(OSError, match=r"the key 'out/junk/.*exclude a folder above it") as raised:
        payloads(bucket.url, io_retries=None)  # It is final, so this does not wait.
    assert raised.value.errno == errno.EILSEQ


@each_mock
async def test_with_a_fifth_of_all_requests_failing_reads_finish_right(bucket, monkeypatch):
    monkeypatch.setattr(_bucket, "_PAGE", 2)
    in_pages(bucket, 2)
    names = [f"{number:03}" for number in range(120)]  # Hardly one listing in 500,000 would get through.
    for name, payload in zip(names, PAYLOADS, strict=False):
        fill(bucket, [f"small/{name}"], frames([payload]))
    fill(bucket, ["large/a"])
    fill(bucket, ["large/b.gz"], gzip.compress(DATA))
    bucket.fail_at_random(0.2, seed=1)
    assert (
        payloads(bucket.url, buffer_size=8192, stats=(stats := sr.Stats())) == PAYLOADS * 2 + PAYLOADS[:120]
    )
    assert stats.retries > 20
    assert payloads([f"{bucket.url}/small/{name}" for name in names]) == PAYLOADS[:120]
    with sr.RecordFile(f"{bucket.url}/large/a") as file:
        assert file[::5] == PAYLOADS[::5]
    async with sr.read_records(f"{bucket.url}/small", follow=True, limit=120) as records:
        assert sorted([record.data async for record in records]) == sorted(PAYLOADS[:120])


def test_with_a_fifth_of_all_requests_failing_a_checkpoint_export_finishes_right(bucket, tmp_path):
    tensors = {f"t{number}": np.full(50_000, number, "f4") for number in range(40)}
    write_bundle(tmp_path / "m", tensors)
    for path in tmp_path.iterdir():
        fill(bucket, [f"run/{path.name}"], path.read_bytes())
    bucket.fail_at_random(0.2, seed=2)
    sr.checkpoint.export_safetensors(f"{bucket.url}/run", tmp_path / "m.safetensors")
    sr.checkpoint.export_safetensors(f"{bucket.url}/run", f"{bucket.url}/exported/m.safetensors")
    assert bucket.keys("exported") == ["out/exported/m.safetensors"]
    for data in ((tmp_path / "m.safetensors").read_bytes(), bucket.objects["out/exported/m.safetensors"]):
        exported = load(data)
        assert exported.keys() == tensors.keys()
        assert all(np.array_equal(exported[name], array) for name, array in tensors.items())


def test_a_listing_that_keeps_failing_gives_up_after_io_retries(bucket):
    fill(bucket, ["a"])
    bucket.intercept = lambda request: error(503, "SlowDown") if request.action == "list" else None
    with pytest.raises(OSError, match="503"):
        payloads(bucket.url, io_retries=2)
    assert [action for action, _ in bucket.requests].count("list") == 3


async def test_an_idle_bucket_is_listed_less_and_less_within_the_bound(bucket, monkeypatch):
    clock = types.SimpleNamespace(now=1e6, time=time.time, thread_time=time.thread_time)
    clock.monotonic = lambda: clock.now
    for module in (_watch, _watch_nodes):
        monkeypatch.setattr(module, "time", clock)

    async def polls(seconds):
        """Poll each second. Gives the number of listings, and the seconds until there was news."""
        bucket.requests.clear()
        start = clock.now
        while clock.now < start + seconds:
            clock.now += 1
            if (await watcher.poll()).changed:
                break
        return [action for action, _ in bucket.requests].count("list"), clock.now - start

    fill(bucket, ["a"])
    watcher = Watcher(Source(bucket.url), Policy(), 0.25)
    await watcher.poll()
    assert await polls(10) == (10, 10)
    await polls(400)
    assert await polls(600) == (600 // MAX_IDLE_WAIT_SECONDS, 600)
    fill(bucket, ["b"])
    assert (await polls(600))[1] <= MAX_IDLE_WAIT_SECONDS
    fill(bucket, ["c"])
    assert await polls(600) == (1, 1)


async def test_azurite(azurite, azure_url, monkeypatch):
    names = ["a b%41#é+", "empty", "s-00000-of-00001", "sub/c.gz"]
    for name in [*names, "_SUCCESS"]:
        azurite.put(f"{azure_url}/{name}", {"empty": b"", "sub/c.gz": gzip.compress(DATA)}.get(name, DATA))
    azurite.put(f"{azure_url}-sibling/z", b"z")
    assert names_of(azure_url) == names
    assert (
        payloads([azure_url, f"{azure_url}/s@1", f"{azure_url}/*/*.gz"], buffer_size=20_000) == PAYLOADS * 5
    )
    with pytest.raises(FileNotFoundError):
        sr.RecordFile(f"{azure_url}/absent")
    async with opened(url := f"{azure_url}/s-00000-of-00001") as file:
        await read(file, 10)
        azurite.put(url, DATA[::-1])
        with pytest.raises(FileChanged):
            await read(file)


def test_https_with_a_private_authority(secure_web, monkeypatch):
    secure_web.files["/bucket/a"] = DATA
    set_cloud_variables(monkeypatch, s3_variables(secure_web.url))
    with pytest.raises(PermissionError, match=r"certificate is not trusted .*ca_bundle"):
        payloads("s3://bucket/a", io_retries=None)  # It is final, so this does not wait.
    assert payloads("s3://bucket/a", storage_options={"ca_bundle": secure_web.ca_bundle}) == PAYLOADS
    with pytest.raises(OSError, match="CA bundle cannot be read"):
        payloads("s3://bucket/a", storage_options={"ca_bundle": "/absent"})
    monkeypatch.setenv("AWS_CA_BUNDLE", str(secure_web.ca_bundle))
    assert payloads("s3://bucket/a") == PAYLOADS


@pytest.mark.parametrize("variable", ["AWS_PROXY_URL", "http_proxy"])
def test_a_proxy_from_the_environment_is_used(web, monkeypatch, variable):
    web.files[f"{CLOSED}/bucket/a"] = DATA  # A proxy is asked for whole URLs.
    variables = {variable: web.url, "no_proxy": "", "NO_PROXY": "", "AWS_USER_AGENT": variable}
    set_cloud_variables(monkeypatch, s3_variables(CLOSED) | variables)
    assert payloads("s3://bucket/a") == PAYLOADS
    assert {headers["User-Agent"] for _, headers in web.requests} == {variable}
