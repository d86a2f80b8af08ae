"""Locations as text: telling URLs from paths, joining them, and showing them without secrets."""

from __future__ import annotations

import base64
import os
import re
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_SCHEMES = ("s3", "gs", "az", "http", "https")
_LOGIN = re.compile(r"^(?:[^/]*@|[^/:\[]*:(?![0-9]+/)[^@]*@)")  # A secret key often holds a bare slash.

Location = str | os.PathLike[str]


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
    return "/".join((base.rstrip("/"), *names)) + query


def parent(location: Location) -> str:
    text = os.fspath(location)
    if not is_url(text):
        return os.path.dirname(text.rstrip("/") or text)
    base, query = split_query(text)
    scheme, _, rest = base.rstrip("/").partition("://")
    return f"{scheme}://{rest.rpartition('/')[0] or rest}{query}"


def with_suffix(location: Location, suffix: str) -> str:
    """The location of a sidecar: `suffix` goes after the name and before any query."""
    base, query = split_query(os.fspath(location))
    return base + suffix + query


def checked_location(location: Location) -> str:
    """A location as the user gave it, as a path or a URL of a supported kind."""
    text = os.fsdecode(location)
    if not text or "\0" in text:
        raise ValueError(f"{display(text)!r} is not a path")
    if text.startswith("file://"):
        return unquote(urlsplit(text).path)
    check_scheme(text)
    return text


def check_scheme(location: str) -> None:
    scheme = location.partition("://")[0]
    if is_url(location) and scheme.lower() not in _SCHEMES:
        raise ValueError(
            f"{scheme}:// is not supported: use {', '.join(f'{s}://' for s in _SCHEMES)} or a path"
        )
