import base64
import errno
import gzip
import random
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import streamrec as sr
from streamrec.discovery._source import Source
from streamrec.ingestion._feed import SAMPLE_PARTS
from streamrec.storage import _blocking
from streamrec.storage._retry import FileChanged, Policy
from tests.support.frames import frames
from tests.support.s3 import SECRET_KEY, s3_variables, set_cloud_variables
from tests.support.storage import names_of, opened, payloads, read

pytestmark = pytest.mark.anyio

PAYLOADS = [random.Random(i).randbytes(1000) for i in range(300)]
DATA = frames(PAYLOADS)


def test_s3_listing(s3, s3_url):
    shards = ["s-00000-of-00002", "s-00001-of-00002"]
    for name in ["a b%41#é+", "d[1]/x", "d1/y.gz", "empty", *shards, "_SUCCESS", "x.srindex"]:
        s3.put(f"{s3_url}/{name}", b"" if name == "empty" else DATA[:1016])
    s3.put(f"{s3_url}-sibling/z", b"z")
    assert names_of(s3_url) == names_of(s3_url + "/") == ["a b%41#é+", "d1/y.gz", "d[1]/x", "empty", *shards]
    assert names_of(f"{s3_url}/d?/*.gz") == ["d1/y.gz"]
    assert names_of(f"{s3_url}/d[1]") == ["x"]
    assert names_of(f"{s3_url}/s@2") == shards
    assert names_of([f"{s3_url}/d1", f"{s3_url}/empty"]) == ["d1/y.gz", "empty"]
    assert payloads(s3_url) == PAYLOADS[:1] * 5
    assert payloads(f"{s3_url}/empty") == []
    with pytest.raises(FileNotFoundError, match="missing"):
        names_of(f"{s3_url}/missing")
    assert Source(s3_url).would_list(f"{s3_url}/out", SAMPLE_PARTS)
    assert not Source(s3_url).would_list(f"{s3_url}-sibling", SAMPLE_PARTS)

    assert _blocking.is_dir(f"{s3_url}/d1") and not _blocking.is_dir(f"{s3_url}/empty")
    assert _blocking.exists(f"{s3_url}/empty") and not _blocking.exists(f"{s3_url}/d")
    assert {"d1", "empty"} < set(_blocking.list_dir(s3_url))
    assert _blocking.read_bytes(f"{s3_url}/empty", 0) == b""


def test_s3_listing_has_pages(s3, s3_url):
    names = [f"{i:04}" for i in range(1100)]
    store, prefix = s3.store, s3_url.rpartition("/")[2]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store.put(f"{prefix}/{name}", b"x"), names))
    assert names_of(s3_url) == names


async def test_s3_reads_keep_to_one_version(s3, s3_url):
    s3.put(url := f"{s3_url}/a", DATA)
    async with opened(url) as file:
        assert await read(file) == DATA
    with _blocking.open_random(url) as random_file:
        async with opened(url) as file:
            assert await read(file, 10) == random_file.read_at(0, 10) == DATA[:10]
            s3.put(url, DATA[::-1])
            with pytest.raises(FileChanged):
                await read(file)
        with pytest.raises(FileChanged):
            random_file.read_at(10, 10)


def test_s3_refusals_are_final_and_keep_the_key_secret(s3, s3_url, monkeypatch):
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        payloads("s3://no-such-bucket/")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY + "-wrong")
    with pytest.raises(PermissionError, match="403") as raised:
        payloads(s3_url + "/")
    assert SECRET_KEY not in "".join(traceback.format_exception(raised.value))


async def test_s3_is_followed(s3, s3_url):
    with anyio.fail_after(60):
        async with sr.read_records(s3_url, follow=True, poll_interval=0.02) as records:
            for count, name in ((1, "a"), (2, "a")):  # An object grows by being replaced.
                s3.put(f"{s3_url}/{name}", frames(PAYLOADS[:count]))
                assert (await anext(records)).data == PAYLOADS[count - 1]
            s3.put(f"{s3_url}/b", frames([b"new"]))
            assert (await anext(records)).data == b"new"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_each_cloud_takes_its_endpoint_and_keys_from_its_variables(web, monkeypatch, scheme):
    variables, proof = {
        "s3": (s3_variables(web.url), "AWS4-HMAC-SHA256"),
        "gs": ({"GOOGLE_BASE_URL": web.url, "GOOGLE_BEARER_TOKEN": "test-token"}, "Bearer test-token"),
        "az": (
            {
                "AZURE_STORAGE_ENDPOINT": web.url,
                "AZURE_STORAGE_ACCOUNT_NAME": "tests",
                "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"test-key").decode(),
            },
            "SharedKey tests:",
        ),
    }[scheme]
    set_cloud_variables(monkeypatch, variables)
    web.files["/bucket/folder/a"] = DATA
    assert payloads(f"{scheme}://bucket/folder/a", buffer_size=20_000) == PAYLOADS
    assert all(headers["Authorization"].startswith(proof) for _, headers in web.requests)
    if scheme == "gs":
        assert all(headers["Accept-Encoding"] == "gzip" for _, headers in web.requests)


@pytest.mark.parametrize(
    "quirks", [{}, {"ranges": False}, {"ranges": False, "chunked": True, "etags": False}]
)
@pytest.mark.parametrize("cuts", [0, 4])
def test_web_servers(web, quirks, cuts):
    vars(web).update(quirks, cuts=cuts)
    web.files = {"/a b=1": DATA, "/a.gz": gzip.compress(DATA)}
    assert payloads([f"{web.url}/a%20b=1", f"{web.url}/a.gz"], buffer_size=20_000) == PAYLOADS * 2
    assert web.cuts == 0
    with _blocking.open_random(f"{web.url}/a b=1") as file:
        assert (file.size, file.read_at(5000, 10), file.read_at(3, 4)) == (
            len(DATA),
            DATA[5000:5010],
            DATA[3:7],
        )


@pytest.mark.parametrize("ranges", [True, False])
async def test_a_web_file_that_is_replaced_is_never_mixed(web, ranges):
    web.files["/a"], web.ranges, web.etags, web.cuts = DATA, ranges, ranges, 0 if ranges else 99
    async with opened(f"{web.url}/a") as file:
        await read(file, 10)
        web.files["/a"], web.cuts = DATA[::-1], 0
        with pytest.raises(FileChanged):
            await read(file)


async def test_ranges_are_fetched_side_by_side_within_the_bound(web):
    held, three_at_once = [], threading.Event()

    def hold(request):
        if not request.headers["Range"].startswith("bytes=0-"):  # The first range goes alone.
            held.append(request)
            if len(held) >= 3:
                three_at_once.set()
            three_at_once.wait(60)

    web.files["/a"], web.status = DATA, hold
    async with opened(f"{web.url}/a", Policy(timeout=1000)) as file:
        with anyio.fail_after(50):
            await read(file, 10_000)
        await read(file, 90_000)
        await anyio.sleep(0.2)
        assert max(int(headers["Range"].rpartition("-")[2]) for _, headers in web.requests) < 100_000 + 65536


def test_an_outage_reads_the_same_each_time_so_that_it_is_logged_once(web, monkeypatch):
    set_cloud_variables(monkeypatch, s3_variables(web.url))
    web.status = lambda request: request.connection.shutdown(socket.SHUT_RDWR)
    messages = set()
    for _ in range(2):
        with pytest.raises(OSError, match="Error performing") as raised:
            payloads("s3://bucket/a", io_retries=0)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("secret", ["hunter2", "hunter2/hunter2"])
def test_keys_in_a_bucket_url_are_refused_and_not_shown(web, monkeypatch, secret):
    set_cloud_variables(monkeypatch, s3_variables(web.url))
    url = f"s3://KEY:{secret}@bucket/a@2"
    for use in (payloads, sr.sinks.stored_cursor):
        with pytest.raises(ValueError, match=r"^s3://bucket/a@2\S*: give a bucket's name alone"):
            use(url)


@pytest.mark.parametrize(("status", "number", "retries"), [(403, errno.EACCES, 0), (503, errno.EIO, 2)])
async def test_only_passing_statuses_are_retried(web, status, number, retries):
    retried = []
    web.files["/a"] = DATA
    async with opened(f"{web.url}/a", Policy(retries=2, on_retry=lambda *args: retried.append(args))) as file:
        web.status = lambda request: status
        with pytest.raises(OSError, match=str(status)) as raised:
            await read(file)
    assert (raised.value.errno, len(retried)) == (number, retries)


@pytest.mark.parametrize("ranges", [True, False])
async def test_a_urls_secrets_are_sent_and_never_shown(web, tmp_path, caplog, ranges):
    url = web.url.replace("//", "//user:hunter2@") + "/a?signature=hunter2"
    web.files["/a"], web.ranges = DATA, ranges
    await sr.ingest(url, sr.sinks.Safetensors(tmp_path), sr.Payloads(), provenance=True)
    sent = {(path, headers["Authorization"]) for path, headers in web.requests}
    assert sent == {("/a?signature=hunter2", "Basic " + base64.b64encode(b"user:hunter2").decode())}
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    async with opened(url, Policy(retries=1)) as file:
        web.status = lambda request: 500
        with pytest.raises(OSError) as raised:
            await read(file)
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert f"{web.url}/a" in shown and "hunter2" not in shown
