"""Taking typed values from a TOML table, and collecting every problem on the way."""

from __future__ import annotations

import difflib
import importlib
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import streamrec as sr
from streamrec.daemon._variables import Expanded

_KIND_NAMES = {
    str: "a string", int: "an integer", float: "a number", bool: "true or false",
    list: "a list", dict: "a table",
}  # fmt: skip


class Table:
    """A key that nobody has asked for when `finish` is called is unknown."""

    def __init__(self, values: Mapping[str, Any], place: str, problems: list[str]) -> None:
        self.values = values
        self.place = place
        self.problems = problems
        self._known: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def complain(self, key: str, problem: str) -> None:
        self.problems.append(f"{'.'.join(filter(None, (self.place, key)))}: {problem}")

    @contextmanager
    def checking(self, key: str) -> Iterator[None]:
        """Note the block's refusal as a problem with `key`."""
        try:
            yield
        except (sr.Error, OSError, TypeError, ValueError) as error:
            self.complain(key, str(error))

    def take(self, key: str, *kinds: type, convert: Callable[[Any], Any] | None = None) -> Any:
        """The value, or None if it is absent or wrong."""
        self._known.add(key)
        if key not in self.values:
            return None
        value = _plain(self.values[key], as_text=str in kinds)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
            self.complain(key, f"must be {wanted}, not {_KIND_NAMES.get(type(value), 'a date or time')}")
            return None
        with self.checking(key):
            return convert(value) if convert else value
        return None

    def choose(self, key: str, *choices: str) -> str:
        """One of `choices`, in any letter case, and by default the first."""
        given = self.take(key, str)
        value = given and given.lower()
        if value is not None and value not in choices:
            self.complain(key, f"must be one of {', '.join(choices)}, not {given!r}")
        return str(value) if value in choices else choices[0]

    def at_most_one(self, *keys: str) -> None:
        if len(given := [key for key in keys if key in self]) > 1:
            self.complain("", f"give only one of {' and '.join(given)}")

    def finish(self) -> None:
        for key in sorted(self.values.keys() - self._known):
            similar = difflib.get_close_matches(key.lower(), self._known, n=1)
            self.complain(key, f"unknown key; did you mean {similar[0]}?" if similar else "unknown key")


def _plain(value: Any, *, as_text: bool = True) -> Any:
    """Unless `as_text`, what came from a variable is read as TOML, so it can be a number or a boolean."""
    if isinstance(value, Expanded) and not as_text:
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            return tomllib.loads(f"value = {value}")["value"]
    return str(value) if isinstance(value, Expanded) else value


def import_named(text: str) -> Any:
    """The object that "module:name" names."""
    match = re.fullmatch(r"(\w[\w.]*):(\w[\w.]*)", text)
    if match is None:
        raise ValueError(f"must be written module:name, not {text!r}")
    try:
        found: Any = importlib.import_module(match[1])
        for attribute in match[2].split("."):
            found = getattr(found, attribute)
    except (Exception, SystemExit) as error:  # The module is the user's, and may do anything.
        raise ValueError(f"cannot load {text}: {type(error).__name__}: {error}") from None
    return found
