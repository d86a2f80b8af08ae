"""Stand-ins for failing storage: a mount with scripted faults, and a web server with the usual quirks."""

import errno
import hashlib
import os
import re
import ssl
import threading
import time
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import anyio
import pytest

import streamrec as sr
from streamrec import _kernel
from streamrec.discovery._source import Source
from streamrec.storage import _retry
from streamrec.storage._files import FileSystems
from streamrec.storage._input import open_input
from streamrec.storage._retry import Policy


def write_files(root, names, data=b"x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def names_of(source, **filters):
    return [entry.name for entry in Source(source, **filters).list_blocking()]


def payloads(source, **options):
    if options.get("shuffle"):
        with sr.read_batches(source, sr.Payloads(), **options) as batches:
            return [payload for batch in batches for payload in batch["payload"].tolist()]
    with sr.read_records(source, **options) as records:
        return [record.data for record in records]


@asynccontextmanager
async def opened(source, policy=None, *, buffer_size=4096, read_ahead=65536):
    policy = policy or Policy()
    [entry] = await Source(source).list(policy)
    failure = None
    async with anyio.create_task_group() as tasks:
        file = await open_input(entry, policy, buffer_size=buffer_size, read_ahead=read_ahead, tasks=tasks)
        try:
            yield file
        except Exception as error:
            failure = error
        finally:
            await file.aclose()
    if failure:
        raise failure


async def read(file, size=1 << 40):
    """`size` bytes of an input, or all the rest."""
    data = bytearray()
    while len(data) < size:
        view = bytearray(min(size - len(data), 50_000))
        count = file.readinto(view)
        if count is None:
            await file.fill()
            count = file.readinto(view)
            assert count is not None
        if count == 0:
            break
        data += view[:count]
    return bytes(data)


async def until(condition, seconds=20):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.01)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(_retry, "_FIRST_PAUSE", 0.001)


class FakeMount:
    """Makes local files behave as on FUSE: no cached reads. `fault(path, offset)` runs before each read."""

    def __init__(self, preadv=os.preadv):
        self._preadv = preadv
        self._paths = {}
        self.reads = []  # Path, offset and size.
        self.fault = lambda path, offset: None
        self.no_wait_error = errno.EOPNOTSUPP  # None lets cached reads through.
        self.released = threading.Event()

    def open(self, path, *args, real_open=os.open, **options):
        fd = real_open(path, *args, **options)
        self._paths[fd] = str(path)
        return fd

    def preadv(self, fd, buffers, offset, flags=0):
        if flags and self.no_wait_error:
            raise OSError(self.no_wait_error, os.strerror(self.no_wait_error))
        if not flags:
            self.reads.append((self._paths[fd], offset, len(buffers[0])))
            self.fault(self._paths[fd], offset)
        return self._preadv(fd, buffers, offset)

    def fail(self, number, *, after, times=1, first=None):
        """Fail the next reads at or past the offset `after`, having called `first`."""
        left = iter(range(times))

        def fault(path, offset):
            if offset >= after and next(left, None) is not None:
                if first:
                    first()
                if number is None:
                    self.released.wait()
                else:
                    raise OSError(number, os.strerror(number))

        self.fault = fault

    def hang(self, *, after, times=1):
        self.fail(None, after=after, times=times)


@pytest.fixture
def mount(monkeypatch, quick_retries):
    fake = FakeMount()
    monkeypatch.setattr(os, "preadv", fake.preadv)
    monkeypatch.setattr(os, "open", fake.open)
    monkeypatch.setattr(
        _kernel, "read_cached", lambda fd, view, offset: fake.preadv(fd, [view], offset, True)
    )
    monkeypatch.setattr(FileSystems, "is_local", lambda self, entry: False)
    yield fake
    fake.released.set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        web = self.server
        path, _, query = self.path.partition("?")
        web.requests.append((self.path, self.headers))
        web.connections.add(self.client_address)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(web.delay)
        if reply := web.answer(self):
            return self._reply(*reply)
        status, data = web.status(self), web.files.get(unquote(path))
        if status or data is None:
            return self._reply(status or 404, f"<Error><Code>Refused</Code>{query}</Error>".encode())
        headers = {"Last-Modified": "Thu, 01 Oct 2026 00:00:00 GMT", "x-ms-blob-type": "BlockBlob"}
        if web.etags:
            headers["ETag"] = f'"{len(data)}-{hashlib.sha256(data[:4096]).hexdigest()}"'
        span = web.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not span:
            return self._reply(200, data, headers)
        start, end = int(span[1]), min(int(span[2]) + 1, len(data))
        if start >= len(data):
            return self._reply(416, b"")
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return self._reply(206, memoryview(data)[start:end], headers)

    do_HEAD = do_POST = do_PUT = do_GET

    def _reply(self, status, body, headers=None):
        web = self.server
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        if web.chunked and status == 200:
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if web.cuts and len(body) > 1000:
            web.cuts -= 1
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class WebServer(ThreadingHTTPServer):
    """Serves `files`, by path, on loopback. `cuts` is how many of the next large bodies break off.

    `answer(request)` may give a status, a body and headers in place of the usual reply.
    """

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.connections = set()
        self.answer = lambda request: None
        self.files, self.requests = {}, []
        self.ranges, self.etags, self.chunked, self.cuts, self.delay = True, True, False, 0, 0
        self.status = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Clients hang up on bodies that they do not want.

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()


@pytest.fixture
def web(quick_retries):
    pytest.importorskip("obstore", reason="needs the cloud extra")
    with WebServer() as server:
        yield server


@pytest.fixture
def secure_web(quick_retries, tmp_path_factory):
    """An https server. Its certificate is from a test authority, whose own is in the file `ca_bundle`."""
    pytest.importorskip("obstore", reason="needs the cloud extra")
    trustme = pytest.importorskip("trustme", reason="needs trustme, which makes certificates")
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with WebServer(context) as server:
        server.ca_bundle = tmp_path_factory.mktemp("tls") / "bundle.pem"
        server.ca_bundle.write_bytes(trustme.CA().cert_pem.bytes() + authority.cert_pem.bytes())
        yield server
