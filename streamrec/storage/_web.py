"""Files on web servers, with or without ranges, lengths and ETags."""

from __future__ import annotations

import errno
import re
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING

from streamrec import _kernel
from streamrec.storage._buffered import Buffer
from streamrec.storage._entry import Entry
from streamrec.storage._files import COARSEST_MTIME_SECONDS, WITNESS_BYTES
from streamrec.storage._http import Address, finish, read_into, translated_errors
from streamrec.storage._ranges import Ranges
from streamrec.storage._remote import Remote
from streamrec.storage._retry import FileChanged
from streamrec.storage._urls import as_url, display, split_login

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

_CONTENT_RANGE = re.compile(r"bytes[ =](?P<first>\d+)-(?P<last>\d+)/(?P<size>\d+|\*)")
_PIECE = 256 << 10  # The client makes a bytes object of each piece, which should stay in the core's cache.
_DISCARD_STEP = 1 << 20


class Web(Remote):
    """A web server has files and no folders."""

    def file(self, location: str, name: str) -> Entry | None:
        """Asks for the first byte, since a URL that is signed for GET refuses HEAD."""
        try:
            with translated_errors(location):
                response = _address(location).get({"Range": "bytes=0-0"})
                finish(response)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return Entry(display(location), name, 0, "empty", None, 0.0, True, location)
        size, mtime = _size(response), _mtime(response)
        return Entry(display(location), name, size, _version(response), None, mtime, True, location)

    def ranges(self, location: str) -> Ranges:
        return _WebRanges(location)

    def has_firm_version(self, entry: Entry) -> bool:
        """Many servers make their ETags of the size and the time, so a file must have been still a while."""
        has_e_tag = not entry.version.endswith("-")
        return time.time() - entry.mtime > COARSEST_MTIME_SECONDS if entry.mtime else has_e_tag


def _address(location: str) -> Address:
    options = as_url(location).options
    url, headers = split_login(location)
    if "token" in options:
        headers["Authorization"] = f"Bearer {options['token']}"
    return Address(url, headers | options.get("headers", {}), options.get("ca_bundle"))


def _size(response: BaseHTTPResponse) -> int | None:
    header = "Content-Range" if response.status == 206 else "Content-Length"
    length = response.headers.get(header, "").rpartition("/")[2]
    return int(length) if length.isdecimal() else None


def _mtime(response: BaseHTTPResponse) -> float:
    with suppress(ValueError):
        return parsedate_to_datetime(response.headers.get("Last-Modified", "")).timestamp()
    return 0.0


def _version(response: BaseHTTPResponse) -> str:
    return f"{_size(response)}-{_mtime(response)}-{response.headers.get('ETag', '')}"


def _take(response: BaseHTTPResponse, size: int) -> Buffer:
    """`size` bytes of the body, or the rest. A body that breaks off is an error."""
    data, count = _kernel.allocate(size).data, 0
    while count < size and (piece := response.read(min(size - count, _PIECE))):
        data[count : count + len(piece)] = piece
        count += len(piece)
    return data[:count]


class _WebRanges(Ranges):
    """Asks for ranges. If the server sends the whole file instead, that one response is read forward."""

    def __init__(self, url: str) -> None:
        super().__init__(display(url))
        self._address = _address(url)
        self._content: object = None
        self._whole: _WholeBody | None = None

    def read(self, offset: int, size: int) -> Buffer:
        with translated_errors(self.path):
            return self._whole.read(offset, size) if self._whole else self._read_range(offset, size)

    def _read_range(self, offset: int, size: int) -> Buffer:
        if self.size is not None and offset >= self.size:
            return b""
        try:
            response = self._address.get({"Range": f"bytes={offset}-{offset + size - 1}"})
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            if self.size is not None:
                raise FileChanged.at(self.path) from None
            return b""
        if response.status != 206 and self.size is None:
            self._check(response)
            self._whole = _WholeBody(self.path, self._address, response)
            return self._whole.read(offset, size)
        try:
            self._check(response)
            if response.status != 206:  # A cache in front of the server may ignore a range now and then.
                return _WholeBody(self.path, self._address, response).read(offset, size)
            span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
            if not span or not int(span["first"]) == offset <= int(span["last"]):
                raise OSError(errno.EIO, "the server sent another range than the one asked for", self.path)
            self.size = _size(response)
            wanted = min(size, int(span["last"]) + 1 - offset)  # A server may send less than was asked for.
            if read_into(response, data := _kernel.allocate(wanted).data) != wanted:
                raise OSError(errno.EIO, "the reply is not as long as its range", self.path)
            return data
        finally:
            finish(response)

    def _check(self, response: BaseHTTPResponse) -> None:
        """The ETag alone decides where there is one: the servers behind a name may differ in time."""
        content = response.headers.get("ETag") or _mtime(response)
        if self._content not in (None, content) or len({self.size, _size(response)} - {None}) > 1:
            response.close()
            raise FileChanged.at(self.path)
        self._content, self.version = content, _version(response)

    def has_version(self, version: str) -> bool:
        e_tag = self._content
        return version.endswith(f"-{e_tag}") if isinstance(e_tag, str) else super().has_version(version)

    def close(self) -> None:
        if self._whole:
            self._whole.close()


class _WholeBody:
    """Reads at any offset from a response that starts at 0. Going back, or a failure, costs a new request."""

    def __init__(self, path: str, address: Address, response: BaseHTTPResponse) -> None:
        self._path = path
        self._address = address
        self._lock = threading.Lock()
        self._response: BaseHTTPResponse | None = response
        self._position = 0
        self._version = response.headers.get("ETag"), _size(response)
        self._witness = (0, b"")  # The latest bytes given out, for a server that names no version.
        self._closed = False

    def read(self, offset: int, size: int) -> Buffer:
        with self._lock:
            # The response is put back only after success, and a `close` from another thread never waits.
            response, self._response = self._response, None
            try:
                if response is None or offset < self._position:
                    if response:
                        response.close()
                    response, self._position = self._address.get({}), 0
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
            if self._closed:
                self.close()
            return data

    def _check_unchanged(self, response: BaseHTTPResponse, offset: int) -> None:
        if self._version != (response.headers.get("ETag"), _size(response)):
            raise FileChanged.at(self._path)
        start, expected = self._witness
        if start + len(expected) <= offset:
            self._discard_until(response, start)
            if self._take(response, len(expected)) != expected:
                raise FileChanged.at(self._path)

    def _discard_until(self, response: BaseHTTPResponse, offset: int) -> None:
        while self._position < offset and self._take(response, min(offset - self._position, _DISCARD_STEP)):
            pass

    def _take(self, response: BaseHTTPResponse, size: int) -> Buffer:
        data = _take(response, size)
        self._position += len(data)
        return data

    def close(self) -> None:
        self._closed = True
        response, self._response = self._response, None
        if response:
            response.close()
