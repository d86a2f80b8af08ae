"""obstore's clients, and its errors as OSError without secrets."""

from __future__ import annotations

import errno
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from streamrec._extras import needs_extra
from streamrec.storage._urls import check_scheme, display, is_http, split_login

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_MAX_CLIENTS = 64
_EXTENSION = "obstore._obstore"

_STATUS = re.compile(r"status code: (\d{3}[A-Za-z -]*)")
_SERVICE_CODE = re.compile(r"<Code>(\w+)</Code>")
_URL = re.compile(r"\w+://[^\s\"]+")
_DURATION = re.compile(r" in [0-9.]+[nµm]?s\b")  # With it, no failure would look like the one before.
_CAUSE = re.compile(r'message: "([^"]+)"|(TimedOut|IncompleteBody|IncompleteMessage)')
_ERRNO_OF_STATUS = {
    401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 405: errno.ENOTSUP, 408: errno.ETIMEDOUT,
    409: errno.EBUSY, 410: errno.ENOENT, 412: errno.EEXIST, 416: errno.ERANGE, 429: errno.EBUSY,
    501: errno.ENOTSUP,
}  # fmt: skip
_ERRNO_OF_TYPE = {
    "AlreadyExistsError": errno.EEXIST, "PreconditionError": errno.EEXIST, "NotModifiedError": errno.EEXIST,
    "NotFoundError": errno.ENOENT, "FileNotFoundError": errno.ENOENT, "InvalidPathError": errno.EINVAL,
    "PermissionDeniedError": errno.EACCES, "UnauthenticatedError": errno.EACCES,
    "NotSupportedError": errno.ENOTSUP, "UnknownConfigurationKeyError": errno.EINVAL,
}  # fmt: skip


class _Clients:
    """The process's clients. obstore's threads do not survive a fork, so a child loads its own copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stores: dict[object, Any] = {}
        self._inherited: list[object] = []
        self._forked = False
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # Dropping a parent's client would close its connections in the event queue that both share.
        self._inherited.append(self._stores)
        self._lock, self._stores = threading.Lock(), {}
        self._forked = _EXTENSION in sys.modules

    def get(self, root: str, settings: tuple[tuple[str, str], ...]) -> Any:
        with self._lock:
            if self._forked:
                self._load_again()
                self._forked = False
            store = self._stores.get((root, settings))
            if store is None:
                for oldest in list(self._stores)[: 1 - _MAX_CLIENTS]:
                    self._stores.pop(oldest, None)
                store = self._stores[root, settings] = _connect(root, dict(settings))
            return store

    def drop(self, root: str) -> None:
        self._stores.pop((root, ()), None)  # Not under the lock, which the event loop must not wait for.

    def _load_again(self) -> None:
        old = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "obstore"}
        self._inherited.append(old)
        original = getattr(old[_EXTENSION], "_copied_from", old[_EXTENSION].__file__)
        with tempfile.TemporaryDirectory() as folder:  # Only another file gets its own static state.
            spec = importlib.util.spec_from_file_location(_EXTENSION, shutil.copy(str(original), folder))
            assert spec and spec.loader
            module = sys.modules[_EXTENSION] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        vars(module)["_copied_from"] = original


def _connect(root: str, settings: dict[str, str]) -> Any:
    with needs_extra("cloud", f"{root.partition('://')[0]}://"):
        from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

    # Callers retry and set deadlines. These limits only free a thread that they have given up on.
    client: Any = {"timeout": "1day", "read_timeout": "120s"}
    options: Any = {"client_options": client, "retry_config": {"max_retries": 0}}
    if is_http(root) or any(value.startswith("http://") for value in settings.values()):
        client["allow_http"] = True
    if is_http(root):
        url, client["default_headers"] = split_login(root)
        return HTTPStore(url, **options)
    scheme, _, bucket = root.partition("://")
    if scheme == "gs":  # Otherwise it inflates objects stored with that encoding, and ignores ranges.
        client["default_headers"] = {"Accept-Encoding": "gzip"}
    return {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme](bucket, **options)


_clients = _Clients()


def store_for(url: str) -> tuple[ObjectStore, str]:
    """A client, and the key of `url` in it. Credentials and endpoints come from the cloud's variables.

    Call this before importing from obstore, and keep neither across a fork.
    """
    check_scheme(url)
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    with translated_errors(url):
        if is_http(url):
            return _clients.get(url, ()), ""
        if "@" in bucket or ":" in bucket or not bucket:
            raise ValueError(f"{display(url)}: give a bucket's name alone, and keys in the environment")
        start = _VARIABLES[scheme.lower()]
        settings = tuple((name, os.environ[name]) for name in sorted(os.environ) if name.startswith(start))
        return _clients.get(f"{scheme.lower()}://{bucket}", settings), key.strip("/")


def release(url: str) -> None:
    """A web URL has a client to itself, whose idle connections keep large buffers. Let go of it."""
    if is_http(url):
        _clients.drop(url)


def error_for_status(status: int, reason: str, url: str) -> OSError:
    number = _ERRNO_OF_STATUS.get(status, errno.EIO if status >= 500 else errno.EINVAL)
    return OSError(number, f"the server answered {reason}", display(url))


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    """Raise obstore's errors as OSError. A failed condition (if-match, create) is FileExistsError."""
    try:
        yield
        return
    except Exception as error:
        ours = "Debug source:" not in str(error)
        if ours and not any(kind.__name__ == "BaseError" for kind in type(error).__mro__):
            raise
        translated = _translate(error, url)
    # The original quotes signed URLs and the server's reply, so it is no part of the traceback.
    translated.__suppress_context__ = True
    raise translated


def _translate(error: Exception, url: str) -> OSError:
    message, _, details = str(error).partition("\n\nDebug source:")
    number = _ERRNO_OF_TYPE.get(type(error).__name__)
    if status := _STATUS.search(message):
        code = _SERVICE_CODE.search(message)
        reason = status[1].strip() + (f" ({code[1]})" if code else "")
        translated = error_for_status(int(reason[:3]), reason, url)
        if code and code[1] == "RequestTimeout":  # S3 gives this passing failure status 400.
            number = errno.ETIMEDOUT
        return OSError(number, translated.strerror, display(url)) if number else translated
    if number is None:
        lasting = "Error performing" not in message and "HTTP error" not in message
        number = errno.EINVAL if lasting or "builder error" in message else errno.EIO
    if cause := _CAUSE.search(details):
        message += f" ({cause[1] or cause[2]})"
    return OSError(
        number, _URL.sub(lambda found: display(found[0]), _DURATION.sub("", message)), display(url)
    )
