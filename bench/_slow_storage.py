"""Storage with a delay before every request: local files made to act like a mount, and a web server.

The server also answers as an S3 bucket called `bucket`, whose keys are the paths. It checks no signature.
"""

import errno
import multiprocessing
import os
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote
from xml.sax.saxutils import escape


def act_like_a_mount(folder, delay):
    """For the rest of this process: no cached reads, and a wait in each stat, listing, open and read."""
    descriptors = set()

    def slowed(name):
        real = getattr(os, name)

        def call(target, *arguments, **options):
            ours = target in descriptors if isinstance(target, int) else str(target).startswith(folder)
            if ours and name == "preadv" and any(arguments[2:]):
                raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))  # As FUSE answers.
            if ours and delay:
                time.sleep(delay)
            result = real(target, *arguments, **options)
            if name == "open":
                (descriptors.add if ours else descriptors.discard)(result)
            return result

        setattr(os, name, call)

    for name in ("stat", "scandir", "open", "read", "pread", "preadv"):
        slowed(name)


class _Ranges(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(self.server.delay)
        path, _, query = self.path.partition("?")
        if "list-type" in query:
            return self._list("/" + parse_qs(query)["prefix"][0])
        path = unquote(path).removeprefix("/bucket")
        if path not in self.server.paths:
            return self._start(404, 0)
        size = os.path.getsize(path)
        if self.command == "HEAD":
            return self._start(200, size)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        count = min(last + 1, size) - start
        with self.server.sent.get_lock():
            self.server.sent.value += count
            # Replies take turns on a link of the given rate.
            self.server.free_at = due = max(self.server.free_at, time.monotonic()) + count / self.server.rate
        time.sleep(max(due - time.monotonic(), 0))
        self._start(206, count, f"bytes {start}-{start + count - 1}/{size}")
        with open(path, "rb") as file:
            return self.connection.sendfile(file, start, count)

    do_HEAD = do_GET

    def _start(self, status, length, span=None):
        self.send_response(status)
        if span:
            self.send_header("Content-Range", span)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()

    def _list(self, prefix):
        items = "".join(
            f"<Contents><Key>{escape(path[1:])}</Key><Size>{os.path.getsize(path)}</Size>"
            '<ETag>"1"</ETag><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>'
            for path in sorted(self.server.paths)
            if path.startswith(prefix)
        )
        body = f"<ListBucketResult>{items}</ListBucketResult>".encode()
        self._start(200, len(body))
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # Clients hang up on ranges that they no longer want.


@contextmanager
def served(paths, delay, sent=None, rate=None):
    """The URLs of `paths`, on loopback, from a process of its own.

    It adds the bytes of files to `sent`, and sends at most `rate` of them a second.
    """
    with _Server(("127.0.0.1", 0), _Ranges) as server:
        server.paths, server.delay = set(paths), delay
        server.rate, server.free_at = rate or float("inf"), 0.0
        server.sent = sent or multiprocessing.Value("q")
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}{quote(path)}" for path in paths]
        finally:
            process.kill()
            process.join()
