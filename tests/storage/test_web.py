"""The HTTP client: pooling, redirects, proxies and certificates."""

import base64
import gzip
import random
import time

import pytest

import streamrec as sr
from tests.support.clouds import CLOSED
from tests.support.codecs import COMPRESS, in_pieces
from tests.support.frames import frames
from tests.support.storage import WebServer, payloads

PAYLOADS = [random.Random(i).randbytes(1000) for i in range(200)]
DATA = frames(PAYLOADS)


@pytest.fixture
def other():
    with WebServer() as server:
        server.files["/signed"] = DATA
        yield server


def test_files_share_connections(web):
    web.files = {f"/{number}": DATA[:1016] for number in range(30)}
    for name in web.files:
        assert payloads(web.url + name) == PAYLOADS[:1]
    assert (len(web.requests), len(web.connections)) == (60, 1)


def test_a_redirect_is_followed_once_and_takes_no_secret_along(web, other):
    web.answer = lambda request: (302, b"moved", {"Location": f"{other.url}/signed?for=you"})
    url = web.url.replace("//", "//user:hunter2@") + "/a?signature=hunter2"
    assert payloads(url, storage_options={"headers": {"X-Key": "hunter2"}}, buffer_size=8192) == PAYLOADS
    assert [headers["X-Key"] for _, headers in web.requests] == ["hunter2"] * 2  # To list, and to open.
    assert len(other.requests) > 4
    for path, headers in other.requests:
        assert path == "/signed?for=you"
        assert set(headers) == {"Host", "User-Agent", "Accept-Encoding", "Range"}
        assert headers["User-Agent"] == "streamrec"


def test_a_redirect_on_the_same_server_keeps_the_token(web):
    web.files["/folder/b"] = DATA
    web.answer = lambda request: request.path == "/folder/a" and (307, b"", {"Location": "b"})
    assert payloads(f"{web.url}/folder/a", storage_options={"token": "secret"}) == PAYLOADS
    assert {headers["Authorization"] for _, headers in web.requests} == {"Bearer secret"}


def test_a_signature_that_has_expired_is_asked_for_again(web, other):
    signature = 1
    web.answer = lambda request: (302, b"", {"Location": f"{other.url}/signed?{signature}"})
    other.status = lambda request: None if request.path.endswith(f"?{signature}") else 403
    with sr.RecordFile(f"{web.url}/a") as file:
        assert file[0] == PAYLOADS[0]
        signature = 2
        assert file[1] == PAYLOADS[1]


def test_endless_redirects_are_refused(web):
    web.answer = lambda request: (302, b"", {"Location": "/a?hunter2"})
    with pytest.raises(OSError, match="redirects more than 10 times") as raised:
        payloads(f"{web.url}/a", io_retries=None)
    assert "hunter2" not in str(raised.value)


def test_https_with_a_private_authority(secure_web, monkeypatch):
    secure_web.files["/a"], url = DATA, f"{secure_web.url}/a"
    with pytest.raises(PermissionError, match=r"certificate is not trusted .*SSL_CERT_FILE"):
        payloads(url, io_retries=None)  # It is final, so this does not wait.
    assert payloads(url, storage_options={"ca_bundle": secure_web.ca_bundle}, buffer_size=8192) == PAYLOADS
    monkeypatch.setenv("SSL_CERT_FILE", str(secure_web.ca_bundle))
    assert payloads(url) == PAYLOADS


def test_a_proxy_from_the_environment_is_used_with_its_login(web, monkeypatch):
    web.files[f"{CLOSED}/a"] = DATA  # A proxy is asked for whole URLs.
    monkeypatch.setenv("http_proxy", web.url.replace("//", "//user:p%40ss@"))
    with pytest.raises(OSError, match="Connection refused"):  # no_proxy names this host.
        payloads(f"{CLOSED}/a", io_retries=0)
    monkeypatch.setenv("no_proxy", "")
    assert payloads(f"{CLOSED}/a") == PAYLOADS
    login = "Basic " + base64.b64encode(b"user:p@ss").decode()
    assert {headers["Proxy-Authorization"] for _, headers in web.requests} == {login}


def test_a_file_that_is_stored_with_an_encoding_is_read_as_stored(web):
    web.answer = lambda request: (200, gzip.compress(DATA, mtime=0), {"Content-Encoding": "gzip"})
    assert payloads(f"{web.url}/a") == PAYLOADS


@pytest.mark.parametrize("quirk", ["short ranges", "no total", "whole now and then", "wrong range once"])
def test_servers_that_bend_the_rules_of_ranges(web, quirk):
    def answer(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(DATA):
            return 416, b""
        if quirk == "whole now and then" and len(web.requests) % 3 == 0:
            return 200, DATA
        if quirk == "wrong range once" and len(web.requests) == 3:
            first = 0
        last = min(last, len(DATA) - 1, first + 5000 if quirk == "short ranges" else last)
        total = "*" if quirk == "no total" else len(DATA)
        return 206, DATA[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{total}"}

    web.answer = answer
    assert payloads(f"{web.url}/a", buffer_size=8192) == PAYLOADS


@pytest.mark.parametrize("codec", COMPRESS)
@pytest.mark.parametrize("buffer_size", [1024, 20_000])
def test_a_damaged_file_reads_as_it_does_from_a_disk(web, tmp_path, codec, buffer_size):
    def outcome(source, **options):
        skips = []
        found = payloads(source, on_error="skip", on_skip=skips.append, **options)
        return found, [(skip.start, skip.end, skip.reason) for skip in skips]

    choices = random.Random(buffer_size)
    records = [choices.randbytes(choices.choice([0, 50, 900, 30_000])) for _ in range(40)]
    data = bytearray(in_pieces(COMPRESS[codec], frames(records), 40_000))
    data[choices.randrange(len(data) // 2, len(data))] ^= 0x10
    web.files["/a"] = bytes(data[:-9])
    (tmp_path / "a").write_bytes(web.files["/a"])
    found, skips = outcome(f"{web.url}/a", buffer_size=buffer_size, memory_limit=64 * buffer_size)
    assert (found, skips) == outcome(tmp_path / "a")
    assert found[:5] == records[:5] and skips


def test_a_large_plain_file_waits_for_its_turn_and_asks_for_little_meanwhile(web):
    many, limit = PAYLOADS * 40, 4 << 20
    web.files = {f"/{number}": frames(many) for number in range(2)}
    options = {"memory_limit": limit, "buffer_size": 32 << 10, "workers": 2}
    with sr.read_records([web.url + name for name in web.files], **options) as records:
        found = [next(records).data for _ in range(len(many) // 4)]
        time.sleep(0.3)
        asked = [headers["Range"] for path, headers in list(web.requests) if path == "/1"]
        found += [record.data for record in records]
    assert found == many * 2
    assert max((int(span.rpartition("-")[2]) for span in asked), default=0) < limit // 8


def test_with_a_fifth_of_all_requests_failing_reads_finish_right(web):
    def answer(request):
        if rng.random() < 0.1:
            web.cuts += 1
        elif rng.random() < 0.11:
            return rng.choice((500, 503, 429)), b"busy"

    rng, web.answer = random.Random(3), answer
    web.files = {f"/{number}": DATA for number in range(30)}
    stats = sr.Stats()
    assert payloads([web.url + name for name in web.files], buffer_size=8192, stats=stats) == PAYLOADS * 30
    assert stats.retries > 10
