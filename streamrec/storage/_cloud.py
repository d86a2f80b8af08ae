"""obstore's clients, and its errors as OSError without secrets.

How `storage_options` travel: with the location. Call `checked_location(location, storage_options)` once,
where a user gives them. For a URL it returns a `Url`, which is a str that carries the options. Whatever
takes a location (`store_for`, `open_random`, `load_index`, `Source`, a listing's entries) finds them there,
so nothing in between needs another argument. Make other locations from it with `join`, `parent`,
`with_suffix` or `beside`. An f-string or a slice gives plain text, which would act as whoever the
environment names. The options are in no repr and no ordinary pickle (see `StorageOptions`).

A request looks like this, on a thread that may block:

    store, key = store_for(url)
    with translated_errors(url):
        store.get(key)

Each call tries once. `is_retryable` says whether the OSError that it raises may pass.
"""

from __future__ import annotations

import errno
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from streamrec._errors import forked_error
from streamrec._extras import needs_extra
from streamrec.storage import _credentials
from streamrec.storage._http import CERTIFICATE_HINT, SOCKET_SECONDS, error_for_status, read_bundle
from streamrec.storage._settings import StorageOptions
from streamrec.storage._urls import AZURE_HOST, as_url, display, is_http

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "abfss": "AZURE_"}
# obstore reads these from a cloud's variables, as in AWS_PROXY_URL, but only if it is given none itself.
_CLIENT_SETTINGS = (
    "allow_http", "allow_invalid_certificates", "connect_timeout", "http1_only", "http2_only",
    "pool_idle_timeout", "pool_max_idle_per_host", "proxy_url", "proxy_ca_certificate", "proxy_excludes",
    "randomize_addresses", "user_agent",
)  # fmt: skip
OBSTORE = "obstore._obstore"  # Its threads do not survive a fork, and cannot be started again.
_MAX_CLIENTS = 64
_LOOK_AGAIN_SECONDS = 60  # After a refusal, credentials that are older are looked for anew.

_STATUS = re.compile(r"status code: (\d{3}[A-Za-z -]*)")
_SERVICE_CODE = re.compile(r"<Code>(\w+)</Code>")
_URL = re.compile(r"\w+://[^\s\"]+")
_DURATION = re.compile(r" in [0-9.]+[nµm]?s\b")  # With it, no failure would look like the one before.
_CAUSE = re.compile(r'message: "([^"]+)"|(TimedOut|IncompleteBody|IncompleteMessage)')
_CERTIFICATE = re.compile(r"InvalidCertificate\(\s*(\w+)")
_PROVIDER = re.compile(r"credential provider: \w+: \[Errno (\d+)\] (.*)", re.DOTALL)
_WRONG_REGION = re.compile(
    r"incorrectly configured region|<Code>(AuthorizationHeaderMalformed|PermanentRedirect)<"
)
_BAD_KEY = re.compile(r'Path "(.*)" contained empty path segment|Error parsing Path "(.*)": ', re.DOTALL)
_ERRNO_OF_TYPE = {
    "AlreadyExistsError": errno.EEXIST, "PreconditionError": errno.EEXIST, "NotModifiedError": errno.EEXIST,
    "NotFoundError": errno.ENOENT, "FileNotFoundError": errno.ENOENT, "InvalidPathError": errno.EINVAL,
    "PermissionDeniedError": errno.EACCES, "UnauthenticatedError": errno.EACCES,
    "NotSupportedError": errno.ENOTSUP, "UnknownConfigurationKeyError": errno.EINVAL,
}  # fmt: skip
_ERRNO_OF_CODE = {"RequestTimeout": errno.ETIMEDOUT, "ExpiredToken": errno.EACCES}  # S3 gives both as 400.


@dataclass
class _Client:
    """One bucket's store, for one set of options and variables. It is made at its first use."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    store: Any = None
    found_nothing: bool = False
    made_at: float = 0.0
    is_stale: bool = False


class _Clients:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: dict[object, _Client] = {}
        self._inherited: list[object] = []
        self.forked = False
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # Dropping a parent's client would close its connections in the event queue that both share.
        self._inherited.append(self._clients)
        self._lock, self._clients = threading.Lock(), {}
        self.forked = OBSTORE in sys.modules

    def get(self, root: str, options: StorageOptions) -> _Client:
        start = _VARIABLES[root.partition("://")[0]]
        variables = frozenset((name, os.environ[name]) for name in list(os.environ) if name.startswith(start))
        with self._lock:
            client = self._clients.get((root, options, variables))
            if client is None:
                for oldest in list(self._clients)[: 1 - _MAX_CLIENTS]:
                    del self._clients[oldest]
                client = self._clients[root, options, variables] = _Client()
            return client


_clients = _Clients()


def _split(url: str) -> tuple[str, str]:
    """A bucket's URL, and a key in it."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if is_http(url):
        raise ValueError(f"{display(url)} is on a web server, which can only be read")
    if not bucket or (("@" in bucket or ":" in bucket) and not AZURE_HOST.match(url)):
        raise ValueError(
            f"{display(url)}: give a bucket's name alone, and keys in the environment or in storage_options"
        )
    return f"{scheme}://{bucket}", key.strip("/")


def check_url(url: str) -> None:
    """Refuse a URL that is malformed, or needs an extra that is not installed. Nothing is sent or loaded."""
    if not is_http(url):
        _split(as_url(url))
    with needs_extra("cloud", f"{url.partition('://')[0]}://"):
        if not importlib.util.find_spec(module := "urllib3" if is_http(url) else "obstore"):
            raise ModuleNotFoundError(module)


def store_for(location: str) -> tuple[ObjectStore, str]:
    """A client, and the key of `location` in it. The first call for a bucket looks for credentials."""
    url = as_url(location)
    root, key = _split(url)
    if _clients.forked:
        raise forked_error("loaded obstore", display(url))
    client = _clients.get(root, url.options)
    with client.lock, translated_errors(url):
        if client.store is None or client.is_stale:
            try:
                store, found_nothing = _connect(root, url.options)
            except OSError as error:
                reason = url.options.hidden_in(error.strerror or str(error))
                raise OSError(error.errno, reason, display(url)) from None
            if client.store is None or not found_nothing:  # A metadata service may fail for a moment.
                client.store, client.found_nothing = store, found_nothing
            client.made_at, client.is_stale = time.monotonic(), False
        return client.store, key


def _connect(root: str, options: StorageOptions) -> tuple[Any, bool]:
    scheme, _, bucket = root.partition("://")
    bucket, _, host = bucket.partition("@")
    kind: Any
    with needs_extra("cloud", f"{scheme}://"):
        from obstore.store import AzureStore, GCSStore, S3Store

        if scheme == "s3":
            kind, settings = S3Store, _credentials.for_s3(bucket, options)
        elif scheme == "gs":
            kind, settings = GCSStore, _credentials.for_gcs(options)
        else:
            kind, settings = AzureStore, _credentials.for_azure(host or None, options)

    variables = {name: os.environ.get(_VARIABLES[scheme] + name.upper()) for name in _CLIENT_SETTINGS}
    client: dict[str, Any] = {name: value for name, value in variables.items() if value}
    client |= {"timeout": "1day", "read_timeout": f"{SOCKET_SECONDS}s"}
    if (settings.endpoint or "").startswith("http://"):
        client["allow_http"] = True
    if settings.ca_bundle:
        client["root_certificate"] = read_bundle(settings.ca_bundle)
    if scheme == "gs":  # Otherwise it inflates objects stored with that encoding, and ignores ranges.
        client["default_headers"] = {"Accept-Encoding": "gzip"}
    store = kind(
        bucket,
        config=settings.config,
        credential_provider=settings.provider,
        client_options=client,
        retry_config={"max_retries": 0},
    )
    return store, settings.found_nothing


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    """Raise obstore's errors as OSError. A failed condition (if-match, create) is FileExistsError.

    Give it the `Url`, so that it can keep the options out of the message.
    """
    try:
        yield
        return
    except Exception as error:
        ours = "Debug source:" not in str(error)
        if ours and not any(kind.__name__ == "BaseError" for kind in type(error).__mro__):
            raise
        number, reason = _translate(error)
    options = as_url(url).options
    reason = _URL.sub(lambda found: display(found[0]), options.hidden_in(reason))
    if number == errno.EACCES:
        client = _clients.get(_split(as_url(url))[0], options)
        client.is_stale = time.monotonic() - client.made_at > _LOOK_AGAIN_SECONDS
        if client.found_nothing and reason.startswith("the server answered"):
            reason += "; no credentials were found, so the request was anonymous"
    # The original quotes signed URLs and the server's reply, so it is no part of the traceback.
    raise OSError(number, reason, display(url)) from None


def _translate(error: Exception) -> tuple[int, str]:
    """obstore has few kinds of error, so most of this reads its text. That is why its version is bounded."""
    message, _, details = str(error).partition("\n\nDebug source:")
    number = _ERRNO_OF_TYPE.get(type(error).__name__)
    if provider := _PROVIDER.search(message):
        return int(provider[1]), provider[2]
    if certificate := _CERTIFICATE.search(details):
        return errno.EACCES, f"the server's certificate is not trusted ({certificate[1]}): {CERTIFICATE_HINT}"
    if _WRONG_REGION.search(message):
        return errno.EINVAL, "the bucket is in another region: give that as storage_options={'region': ...}"
    if key := _BAD_KEY.search(message):
        return errno.EILSEQ, (
            f"obstore cannot handle the key {key[1] or key[2]!r}, since it has '//', a '.' or '..' part, or "
            "a control character: rename it, exclude a folder above it, or name the files outright"
        )
    if status := _STATUS.search(message):
        code = _SERVICE_CODE.search(message)
        reason = status[1].strip() + (f" ({code[1]})" if code else "")
        translated = error_for_status(int(reason[:3]), reason, "")
        number = _ERRNO_OF_CODE.get(code[1] if code else "") or number or translated.errno
        return number or errno.EIO, str(translated.strerror)
    if number is None:
        lasting = "Error performing" not in message and "HTTP error" not in message
        number = errno.EINVAL if lasting or "builder error" in message else errno.EIO
    if cause := _CAUSE.search(details):
        message += f" ({cause[1] or cause[2]})"
    return number, _DURATION.sub("", message)
