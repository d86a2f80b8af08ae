"""Writing to an object store. Every function blocks, and tries again after a failure that may pass."""

from __future__ import annotations

import contextlib
import errno
import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from streamrec.storage._cloud import store_for, translated_errors
from streamrec.storage._retry import backoff, is_retryable

_T = TypeVar("_T")

RETRIES = 6  # About six seconds. A longer outage is for the caller to report and wait out.
_PIECE_SIZE = 8 << 20
_MAX_PIECES = 10_000


@contextlib.contextmanager
def request(url: str) -> Iterator[tuple[Any, str]]:
    """The client and the key for `url`. The client's errors in the block become OSError."""
    store, key = store_for(url)
    with translated_errors(url):
        yield store, key


def retried(call: Callable[[], _T]) -> _T:
    """The result of `call`, which must be safe to repeat."""
    for attempt in itertools.count():
        try:
            return call()
        except OSError as error:
            if attempt == RETRIES or not is_retryable(error):
                raise
        time.sleep(backoff(attempt))
    raise AssertionError


def upload(url: str, file: IO[bytes]) -> None:
    """Store all of a seekable file. The object appears whole or not at all, and replaces any other."""
    size = file.seek(0, 2)

    def attempt() -> None:
        file.seek(0)
        try:
            with request(url) as (store, key):
                if size <= _PIECE_SIZE:
                    store.put(key, file.read(), use_multipart=False)
                else:
                    piece_size = max(_PIECE_SIZE, -(-size // _MAX_PIECES))
                    _with_retries(store).put(key, file, chunk_size=piece_size, max_concurrency=4)
        except OSError as error:
            # A 409 is a race with another request. An upload is gone if the answer to its end was lost.
            if error.errno == errno.EEXIST or "NoSuchUpload" in str(error):
                raise OSError(errno.EBUSY, error.strerror, error.filename) from None
            raise

    retried(attempt)


def delete(url: str) -> None:
    """Remove an object if it is there."""

    def attempt() -> None:
        try:
            with request(url) as (store, key):
                store.delete(key)
        except FileNotFoundError:
            pass
        except OSError as error:
            # S3 deletes in bulk, and reports a key's failure in the body of a reply with status 200.
            refusal = re.search(r"DeleteObjects request failed for key .*\(code: (\w+)\)", str(error))
            if not refusal:
                raise
            if refusal[1] != "NoSuchKey":
                number = errno.EACCES if refusal[1] == "AccessDenied" else errno.EBUSY
                raise OSError(
                    number, f"the server did not delete it ({refusal[1]})", error.filename
                ) from None

    retried(attempt)


def _with_retries(store: Any) -> Any:
    """A like client that repeats a failed piece by itself. Starting over would rarely get a large file up."""
    prefix = "aws_" if type(store).__name__ == "S3Store" else ""  # It gives names that it does not take back.
    return type(store)(
        config={prefix + name.removeprefix(prefix): value for name, value in store.config.items()},
        client_options=store.client_options,
        credential_provider=store.credential_provider,
        retry_config={"max_retries": RETRIES},
    )
