"""Locations as text: telling URLs from paths, joining them, and showing them without secrets.

Every path or URL that a user gives goes through `checked_location`, which makes a URL into a `Url`: text that
carries its `storage_options` and its cache. `join`, `parent`, `with_suffix` and `beside` keep them. Slicing
and f-strings do not.
"""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from streamrec._checks import integer
from streamrec.storage._settings import DEFAULT_CACHE_SIZE, NO_OPTIONS, Cache, StorageOptions

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# Each scheme that is taken, with the one that stands for it.
_SCHEMES = {
    "s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "abfss", "abfss": "abfss",
    "http": "http", "https": "https",
}  # fmt: skip
_LOGIN = re.compile(r"^(?:[^/]*@|[^/:\[]*:(?![0-9]+/)[^@]*@)")  # A secret key often holds a bare slash.
# Hadoop's form for Azure, in which what looks like a user is the container.
AZURE_HOST = re.compile(r"abfss://(?P<container>[$\w-]+)@(?P<host>[\w.-]+)(?=/|$)")

Location = str | os.PathLike[str]


class _Carrier(str):
    """A location with its settings."""

    options: StorageOptions
    cache: Cache | None

    def __new__(cls, text: str, options: StorageOptions = NO_OPTIONS, cache: Cache | None = None) -> Self:
        location = super().__new__(cls, text)
        location.options, location.cache = options, cache
        return location

    def __str__(self) -> str:
        return self  # So that `str(location)` keeps the settings, as `os.fspath` does.

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self[:], self.options, self.cache)


class Url(_Carrier):
    """A URL, with the `storage_options` by which it is reached, and perhaps a cache."""


class CachedPath(_Carrier):
    """A path that is read through a cache."""


def beside(location: Location, text: str) -> str:
    """`text`, which was made from `location`, with the same settings."""
    if isinstance(location, _Carrier) and is_url(text) == isinstance(location, Url):
        return type(location)(text, location.options, location.cache)
    return text


def with_cache(location: str, cache: Cache | None) -> str:
    if cache is None:
        return location
    return (
        Url(location, as_url(location).options, cache)
        if is_url(location)
        else CachedPath(location, cache=cache)
    )


def cache_of(location: str) -> Cache | None:
    return location.cache if isinstance(location, _Carrier) else None


def checked_cache(cache_dir: Location | None, cache_size: int = DEFAULT_CACHE_SIZE) -> Cache | None:
    """The two options as a user gave them."""
    size = integer("cache_size", cache_size, 1)
    if cache_dir is None:
        return None
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be a path, not {cache_dir!r}")
    if is_url(folder := checked_location(cache_dir)):
        raise ValueError(f"cache_dir must be a local folder, not {display(folder)}")
    return Cache(os.path.abspath(folder), size)


def is_url(location: Location) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def is_http(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """A URL, and its query with the "?". In a bucket's URL that character is a wildcard or part of a key."""
    if not is_http(url):
        return url, ""
    base, mark, query = url.partition("#")[0].partition("?")
    return base, mark + query


def display(location: Location) -> str:
    """A location without the parts that may be secret: a URL's user, password and query."""
    text = os.fspath(location)
    if not is_url(text):
        return text
    if AZURE_HOST.match(text):
        return text[:]
    scheme, _, rest = split_query(text)[0].partition("://")
    return f"{scheme}://{_LOGIN.sub('', rest)}"


def split_login(url: str) -> tuple[str, dict[str, str]]:
    """A web URL without its user and password, and the headers that carry them."""
    base, query = split_query(url)
    login = base.split("/")[2].rpartition("@")[0]
    user, _, password = login.partition(":")
    token = base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
    return display(base) + query, {"Authorization": f"Basic {token}"} if login else {}


def join(location: Location, *names: str) -> str:
    text = os.fspath(location)
    if not is_url(text):
        return os.path.join(text, *names)
    base, query = split_query(text)
    return beside(text, "/".join((base.rstrip("/"), *names)) + query)


def parent(location: Location) -> str:
    text = os.fspath(location)
    if not is_url(text):
        return os.path.dirname(text.rstrip("/") or text)
    base, query = split_query(text)
    scheme, _, rest = base.rstrip("/").partition("://")
    return beside(text, f"{scheme}://{rest.rpartition('/')[0] or rest}{query}")


def with_suffix(location: Location, suffix: str) -> str:
    """The location of a sidecar: `suffix` goes after the name and before any query."""
    text = os.fspath(location)
    base, query = split_query(text)
    return beside(text, base + suffix + query)


def checked_location(location: Location, storage_options: Mapping[str, Any] | None = None) -> str:
    """A location as the user gave it, as a path or a `Url` of a supported kind. Doing it twice is harmless.

    A path takes no options, and its "~" is the home folder, unless something has that very path.
    """
    text = os.fsdecode(location)
    options = StorageOptions.of(storage_options)
    if not text or "\0" in text:
        raise ValueError(f"{display(text)!r} is not a path")
    if not is_url(text):
        return os.path.expanduser(text) if text[0] == "~" and not os.path.lexists(text) else text
    if isinstance(text, Url) and not options:
        return text
    scheme, _, rest = text.partition("://")
    if scheme.lower() == "file":
        return unquote(urlsplit(text).path, errors="surrogateescape")
    if scheme.lower() not in _SCHEMES:
        raise ValueError(
            f"{scheme}:// is not supported: use {', '.join(f'{s}://' for s in _SCHEMES)} or a path"
        )
    scheme = _SCHEMES[scheme.lower()]
    options.check_fits(scheme)
    return Url(f"{scheme}://{rest}", options, cache_of(text))


def as_url(location: str) -> Url:
    """A location that is known to be a URL, checked if it has not been."""
    url = checked_location(location)
    assert isinstance(url, Url)
    return url
