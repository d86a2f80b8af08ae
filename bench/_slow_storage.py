"""Storage with a delay before every request: local files made to act like a mount, and a web server."""

import errno
import multiprocessing
import os
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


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
        path = unquote(self.path)
        if path not in self.server.paths:
            return self.send_error(404)
        size = os.path.getsize(path)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        count = min(last + 1, size) - start
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + count - 1}/{size}")
        self.send_header("Content-Length", str(count))
        self.send_header("ETag", '"1"')
        self.end_headers()
        with open(path, "rb") as file:
            return self.connection.sendfile(file, start, count)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def served(paths, delay):
    """The URLs of `paths`, on loopback, from a process of its own."""
    with _Server(("127.0.0.1", 0), _Ranges) as server:
        server.paths, server.delay = set(paths), delay
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}{quote(path)}" for path in paths]
        finally:
            process.kill()
            process.join()
