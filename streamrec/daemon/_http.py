"""The HTTP server for metrics and probes. It has its own threads, so it answers when the loop is stuck."""

from __future__ import annotations

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

_log = logging.getLogger("streamrec")

MAX_CONNECTIONS = 32
CLIENT_SECONDS = 5.0


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Pages = Mapping[str, Callable[[], Reply]]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = CLIENT_SECONDS

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0])
        reply = page() if page else Reply(404, f"the pages are {', '.join(self.server.pages)}\n".encode())
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: tuple[str, int], pages: Pages) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.pages = pages
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError as error:
            _log.debug("an HTTP client went away: %s", error)
        finally:
            self._slots.release()


@contextmanager
def serving(address: tuple[str, int], pages: Pages) -> Iterator[str]:
    """Serve `pages` during the block, and give their URL."""
    host = f"[{address[0]}]" if ":" in address[0] else address[0]
    try:
        server = _Server(address, pages)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {host}:{address[1]}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, name="streamrec-http", daemon=True).start()
        try:
            yield f"http://{host}:{server.server_address[1]}"
        finally:
            server.shutdown()
