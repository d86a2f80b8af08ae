"""The one HTTP client: urllib3, with pooled connections, the environment's proxies, and redirects."""

from __future__ import annotations

import errno
import functools
import http.client
import os
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urljoin, urlsplit

from streamrec._extras import needs_extra
from streamrec.storage._urls import display

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

# Callers retry and set deadlines. This limit only frees a thread that they have given up on.
SOCKET_SECONDS = 120
CERTIFICATE_HINT = "name its authority's file in storage_options={'ca_bundle': ...} or SSL_CERT_FILE"

_MAX_REDIRECTS = 10
_HOSTS = 32
_IDLE_CONNECTIONS = 64  # For each host.
# Some firewalls refuse the names of Python's own clients. Ranges count bytes as they are stored.
_HEADERS = {"User-Agent": "streamrec", "Accept-Encoding": "identity"}
_ERRNO_OF_STATUS = {
    401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 405: errno.ENOTSUP, 407: errno.EACCES,
    408: errno.ETIMEDOUT, 409: errno.EBUSY, 410: errno.ENOENT, 412: errno.EEXIST, 416: errno.ERANGE,
    429: errno.EBUSY, 501: errno.ENOTSUP,
}  # fmt: skip


def error_for_status(status: int, reason: str, url: str) -> OSError:
    number = _ERRNO_OF_STATUS.get(status, errno.EIO if status >= 500 else errno.EINVAL)
    return OSError(number, f"the server answered {reason}", display(url))


def read_bundle(path: str) -> str:
    """The certificates in a PEM file. Its absence is no FileNotFoundError, which would mean the data's."""
    try:
        with open(os.path.expanduser(path), encoding="ascii", errors="ignore") as file:
            return file.read()
    except OSError as error:
        raise OSError(errno.EINVAL, f"the CA bundle cannot be read: {error.strerror}") from None


@functools.lru_cache(maxsize=16)
def _pool(proxy: str | None, ca_bundle: str | None, _default_authorities: object) -> PoolManager:
    with needs_extra("cloud", "reading a URL"):
        import urllib3

    context = ssl.create_default_context()  # One for all connections: loading the authorities is slow.
    if ca_bundle:
        context.load_verify_locations(cadata=read_bundle(ca_bundle))
    if not proxy:
        return urllib3.PoolManager(_HOSTS, maxsize=_IDLE_CONNECTIONS, ssl_context=context)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
    return urllib3.ProxyManager(
        proxy, _HOSTS, proxy_headers=headers, maxsize=_IDLE_CONNECTIONS, ssl_context=context
    )


os.register_at_fork(after_in_child=_pool.cache_clear)  # Two processes must not share a connection.


def pool_for(url: str, ca_bundle: str | None = None) -> PoolManager:
    """The connections by which `url` is reached. Finding them takes a walk over the environment."""
    parts = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if proxy and urllib.request.proxy_bypass(parts.netloc):
        proxy = None
    return _pool(proxy, ca_bundle, ssl.get_default_verify_paths())


def send(
    pool: PoolManager, method: str, url: str, headers: Mapping[str, str], *, seconds: float = SOCKET_SECONDS
) -> BaseHTTPResponse:
    """One request. The body is left unread and undecoded, and `finish` must follow."""
    return pool.request(
        method,
        quote(url, safe="%/:?=&@!$'()*+,;[]~"),
        headers=_HEADERS | dict(headers),
        redirect=False,
        retries=False,
        timeout=seconds,
        preload_content=False,
        decode_content=False,
    )


def read_into(response: BaseHTTPResponse, view: memoryview) -> int:
    """Fill `view` from the body, as far as that goes, and give the number of bytes.

    This reads from the standard library's response under urllib3's, whose own `readinto` makes a copy first.
    """
    count = 0
    try:
        while count < len(view) and (step := response._fp.readinto(view[count:])):  # type: ignore[attr-defined]
            count += step
    except OSError as error:
        raise http.client.HTTPException from error
    if response.length_remaining is not None:
        response.length_remaining -= count
    return count


def finish(response: BaseHTTPResponse) -> None:
    """Give the connection back to its pool, or hang up if much of the body is still to come."""
    if response.length_remaining is not None and response.length_remaining <= 4096:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()


class Address:
    """Where one file is asked for. It remembers the end of the redirects, so that each range is one request.

    `private` headers go only to the URL's own scheme, host and port. No request has a Referer.
    """

    def __init__(self, url: str, private: Mapping[str, str], ca_bundle: str | None) -> None:
        self._url = url
        self._private = private
        self._ca_bundle = ca_bundle
        self._target: tuple[str, PoolManager] | None = None

    def get(self, headers: Mapping[str, str]) -> BaseHTTPResponse:
        target = self._target
        response = self._follow(headers, target)
        if target and target[0] != self._url and response.status in (400, 401, 403, 404, 410):
            finish(response)  # A redirect usually leads to a signed URL, and signatures expire.
            response = self._follow(headers, None)
        if response.status not in (200, 206):
            finish(response)
            phrase = http.client.responses.get(response.status, "")
            raise error_for_status(response.status, f"{response.status} {phrase}".strip(), self._url)
        return response

    def _follow(self, headers: Mapping[str, str], start: tuple[str, PoolManager] | None) -> BaseHTTPResponse:
        url, pool = start or (self._url, pool_for(self._url, self._ca_bundle))
        for _ in range(_MAX_REDIRECTS + 1):
            private = self._private if urlsplit(url)[:2] == urlsplit(self._url)[:2] else {}
            response = send(pool, "GET", url, {**private, **headers})
            if not (location := response.get_redirect_location()):
                self._target = url, pool
                return response
            finish(response)
            url = urljoin(url, location).partition("#")[0]
            pool = pool_for(url, self._ca_bundle)
        raise OSError(errno.ELOOP, f"the server redirects more than {_MAX_REDIRECTS} times", display(url))


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    """Raise the client's errors as OSError, with no part of the URL but what `display` shows."""
    with needs_extra("cloud", "reading a URL"):
        from urllib3.exceptions import HTTPError

    try:
        yield
    except ValueError:  # Its message quotes the query, or the header.
        raise OSError(errno.EINVAL, "the URL, or a header, is not valid", display(url)) from None
    except (HTTPError, http.client.HTTPException) as error:
        cause: BaseException = error
        while inner := cause.__cause__ or next((x for x in cause.args if isinstance(x, Exception)), None):
            cause = inner
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = f"the server's certificate is not trusted ({cause.verify_message}): {CERTIFICATE_HINT}"
            raise OSError(errno.EACCES, reason, display(url)) from None
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        raise OSError(errno.EIO, f"the request failed: {reason}", display(url)) from None
