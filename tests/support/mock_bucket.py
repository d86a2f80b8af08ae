"""A writable object store in memory, on loopback, for the answers that no emulator gives.

It speaks as much of the XML APIs of S3 and Google Cloud Storage as obstore uses, and checks no signature.
"""

import itertools
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape, unescape

import pytest

from tests.support.clouds import set_cloud_variables
from tests.support.s3 import s3_variables


class Request(NamedTuple):
    action: str  # get, head, list, put, copy, delete, or begin, upload, complete and abort for multipart.
    key: str
    query: dict
    headers: object
    body: bytes


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


def _xml(root, content="", **fields):
    content += "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{root}>{content}</{root}>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _answer(self):
        request = self._request()
        self.server.requests.append((request.action, request.key))
        reply = self.server.intercept(request) or self.server.perform(request)
        if not reply.status:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in (*reply.headers, ("Content-Length", len(reply.body))):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def _request(self):
        path, _, query = self.path.partition("?")
        query = dict(parse_qsl(query, keep_blank_values=True))
        key = unquote(path[1:].partition("/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.command.lower()
        if "list-type" in query:
            action, key = "list", query.get("prefix", "")
        elif "delete" in query:
            action, key = "delete", unescape(re.search("<Key>(.*?)</Key>", body.decode())[1])
        elif "uploads" in query:
            action = "begin"
        elif "uploadId" in query:
            action = {"put": "upload", "post": "complete", "delete": "abort"}[action]
        elif "x-amz-copy-source" in self.headers or "x-goog-copy-source" in self.headers:
            action = "copy"
        return Request(action, key, query, self.headers, body)

    def log_message(self, *args):
        pass


class MockBucket(ThreadingHTTPServer):
    """`intercept(request)` may return a Reply in place of the usual one. Status 0 hangs up."""

    request_queue_size = 128

    def __init__(self, scheme="s3"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{scheme}://bucket/out"
        self.objects = {}
        self.history = []  # Each key and content ever stored, as a versioned bucket keeps them.
        self.requests = []
        self.versioned = scheme == "gs"
        self.heeds_conditions = True
        self.intercept = lambda request: None
        self._uploads = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def env(self):
        if self.url.startswith("s3"):
            return s3_variables(self.endpoint)
        key = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        key |= {"gcs_base_url": self.endpoint, "disable_oauth": True}
        return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key), "GOOGLE_BASE_URL": self.endpoint}

    def keys(self, pattern):
        return sorted(key for key in list(self.objects) if re.search(pattern, key))

    def fail_at_random(self, share, seed):
        """Fail that share of requests, with a status or a hang-up, before or after they take effect."""
        rng = random.Random(seed)

        def intercept(request):
            if rng.random() >= share:
                return None
            if rng.random() < 0.5:
                self.perform(request)
            return rng.choice((error(503, "SlowDown"), error(500, "InternalError"), Reply(0)))

        self.intercept = intercept

    def perform(self, request):
        with self._lock:
            return getattr(self, f"_{request.action}")(request)

    def _store(self, key, data):
        self.objects[key] = data
        self.history.append((key, data))
        number = next(self._numbers)
        versions = (("x-amz-version-id", number), ("x-goog-generation", number)) if self.versioned else ()
        return ("ETag", f'"{number}"'), *versions

    def _get(self, request):
        data = self.objects.get(request.key)
        if data is None:
            return error(404, "NoSuchKey")
        headers = ("Last-Modified", "Thu, 01 Oct 2026 00:00:00 GMT"), ("ETag", f'"{hash(data)}"')
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not span:
            return Reply(200, data, headers)
        start, end = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return error(416, "InvalidRange")
        headers += (("Content-Range", f"bytes {start}-{end - 1}/{len(data)}"),)
        return Reply(206, data[start:end], headers)

    _head = _get

    def _put(self, request):
        conditional = "If-None-Match" in request.headers or "x-goog-if-generation-match" in request.headers
        if conditional and self.heeds_conditions and request.key in self.objects:
            return error(412, "PreconditionFailed")
        return Reply(200, headers=self._store(request.key, request.body))

    def _copy(self, request):
        source = request.headers["x-amz-copy-source"] or request.headers["x-goog-copy-source"]
        data = self.objects.get(unquote(source).lstrip("/").partition("/")[2])
        if data is None:
            return error(404, "NoSuchKey")
        return Reply(200, _xml("CopyObjectResult", ETag="1").encode(), self._store(request.key, data))

    def _delete(self, request):
        found = self.objects.pop(request.key, None) is not None
        if "delete" in request.query:
            return Reply(200, _xml("DeleteResult", _xml("Deleted", Key=request.key)).encode())
        return Reply(204) if found or self.url.startswith("s3") else error(404, "NoSuchKey")

    def _list(self, request):
        files, folders = "", set()
        for key in sorted(self.objects):
            if key.startswith(request.key) and key > request.query.get("start-after", ""):
                name, slash, _ = key.removeprefix(request.key).partition("/")
                if slash and "delimiter" in request.query:
                    folders.add(f"{request.key}{name}/")
                else:
                    data = self.objects[key]
                    fields = {"Size": len(data), "LastModified": "2026-10-01T00:00:00Z"}
                    files += _xml("Contents", Key=key, ETag=f'"{hash(data)}"', **fields)
        files += "".join(_xml("CommonPrefixes", Prefix=folder) for folder in sorted(folders))
        return Reply(200, _xml("ListBucketResult", files).encode())

    def _begin(self, request):
        upload = str(next(self._numbers))
        self._uploads[upload] = {}
        return Reply(200, _xml("InitiateMultipartUploadResult", UploadId=upload).encode())

    def _upload(self, request):
        if request.query["uploadId"] not in self._uploads:
            return error(404, "NoSuchUpload")
        self._uploads[request.query["uploadId"]][int(request.query["partNumber"])] = request.body
        return Reply(200, headers=(("ETag", '"piece"'),))

    def _complete(self, request):
        pieces = self._uploads.pop(request.query["uploadId"], None)
        if pieces is None:
            return error(404, "NoSuchUpload")
        headers = self._store(request.key, b"".join(pieces[number] for number in sorted(pieces)))
        return Reply(200, _xml("CompleteMultipartUploadResult", ETag="1").encode(), headers)

    def _abort(self, request):
        self._uploads.pop(request.query["uploadId"], None)
        return Reply(204)

    def handle_error(self, request, client_address):
        pass  # Clients hang up.

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()


@pytest.fixture
def bucket(request, monkeypatch):
    """A mock of S3, or of the scheme that an indirect parameter gives. The variables point at it."""
    pytest.importorskip("obstore", reason="needs the cloud extra")
    with MockBucket(getattr(request, "param", "s3")) as server:
        set_cloud_variables(monkeypatch, server.env)
        yield server
