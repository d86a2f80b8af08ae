"""Web servers that obstore cannot read: those that ignore ranges, or send a body of unknown length."""

from __future__ import annotations

import errno
import http.client
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from urllib.parse import quote

from streamrec import _kernel
from streamrec.storage._cloud import error_for_status
from streamrec.storage._entry import Entry
from streamrec.storage._files import WITNESS_BYTES
from streamrec.storage._retry import FileChanged
from streamrec.storage._urls import display, split_login

_SOCKET_SECONDS = 120
_DISCARD_STEP = 1 << 20


@contextmanager
def _translated_errors(url: str) -> Iterator[None]:
    try:
        yield
    except FileChanged:
        raise
    except urllib.error.HTTPError as error:
        error.close()
        raise error_for_status(error.code, f"{error.code} {error.reason}", url) from None
    except (http.client.InvalidURL, ValueError) as error:  # Their messages quote the query.
        reason = getattr(error, "verify_message", "the URL is not valid")
        raise OSError(errno.EINVAL, reason, display(url)) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        number = errno.EACCES if isinstance(cause, ValueError) else errno.EIO  # A bad certificate lasts.
        raise OSError(number, f"the request failed: {cause}", display(url)) from None


def _get(url: str, headers: dict[str, str]) -> http.client.HTTPResponse:
    target, login = split_login(url)
    request = urllib.request.Request(quote(target, safe="%/:?=&@!$'()*+,;[]~"), headers=headers)
    for name, value in login.items():
        request.add_unredirected_header(name, value)
    response: http.client.HTTPResponse = urllib.request.urlopen(request, timeout=_SOCKET_SECONDS)
    return response


def look(url: str, name: str) -> Entry:
    """Asks for the first byte, since a URL that is signed for GET refuses HEAD."""
    try:
        with _translated_errors(url), _get(url, {"Range": "bytes=0-0"}) as response:
            headers, whole = response.headers, response.status != 206
    except OSError as error:
        if error.errno != errno.ERANGE:
            raise
        return Entry(display(url), name, 0, "empty", None, 0.0, True, url)
    length = headers.get("Content-Length" if whole else "Content-Range", "").rpartition("/")[2]
    size, mtime = int(length) if length.isdecimal() else None, 0.0
    with suppress(ValueError):
        mtime = parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()
    return Entry(
        display(url), name, size, f"{size}-{mtime}-{headers.get('ETag', '')}", None, mtime, True, url
    )


class WholeBody:
    """Reads at any offset from a response that starts at 0. Going back, or a failure, costs a new request."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._response: http.client.HTTPResponse | None = None
        self._position = 0
        self._version: tuple[str | None, ...] | None = None
        self._witness = (0, b"")  # The latest bytes given out, for a server that names no version.

    def read(self, offset: int, size: int) -> memoryview:
        with self._lock, _translated_errors(self._url):
            # The response is put back only after success, and a `close` from another thread never waits.
            response, self._response = self._response, None
            try:
                if response is None or offset < self._position:
                    if response:
                        response.close()
                    response, self._position = _get(self._url, {}), 0
                    self._check_unchanged(response, offset)
                self._discard_until(response, offset)
                data = self._take(response, size)
            except BaseException:
                if response:
                    response.close()
                raise
            if data:
                latest = bytes(data[-WITNESS_BYTES:])
                self._witness = self._position - len(latest), latest
            self._response = response
            return data

    def _check_unchanged(self, response: http.client.HTTPResponse, offset: int) -> None:
        version = response.headers["ETag"], response.headers["Content-Length"]
        if self._version not in (None, version):
            raise FileChanged.at(display(self._url))
        self._version = version
        start, expected = self._witness
        if start + len(expected) <= offset:
            self._discard_until(response, start)
            if self._take(response, len(expected)) != expected:
                raise FileChanged.at(display(self._url))

    def _discard_until(self, response: http.client.HTTPResponse, offset: int) -> None:
        while self._position < offset and self._take(response, min(offset - self._position, _DISCARD_STEP)):
            pass

    def _take(self, response: http.client.HTTPResponse, size: int) -> memoryview:
        buffer = _kernel.allocate(size).data
        data = buffer[: response.readinto(buffer)]
        if len(data) < size and response.length:  # http.client takes this for a clean end.
            raise ConnectionError("the connection closed early")
        self._position += len(data)
        return data

    def close(self) -> None:
        response, self._response = self._response, None
        if response:
            response.close()
