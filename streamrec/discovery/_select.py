"""Which names under a root belong to a source: globs, `include`, `exclude` and the default exclusions."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

_HIDDEN = (".*", "_*", "lost+found")
_UNFINISHED = (
    "*.tmp", "*.temp", "*.tmp[-._0-9]*", "*.part", "*.partial", "*.filepart", "*.crdownload", "*.download",
    "*.inprogress", "*.incomplete*", "*.gstmp", "*._COPYING_", "*.tempstate*", "beam-temp-*", "*~",
)  # fmt: skip
_SIDECARS = (
    "*.srindex", "*.idx", "*.tfindex", "*.index", "*.crc", "*.md5", "*.sha1", "*.sha256", "*.lock", "*.json",
    "*.txt", "*.md", "*.csv", "*.yaml", "*.yml", "*.toml", "*.pbtxt", "*.log", "*.profile-empty",
    "*_$folder$", "LICENSE", "LICENSE.*", "README", "README.*", "Thumbs.db", "desktop.ini",
)  # fmt: skip

has_magic = re.compile(r"[*?[]").search

Matcher = Callable[[str], object]
State = frozenset[int]  # The components of the glob that a folder's children may match next.


def as_patterns(value: str | Iterable[str] | None, option: str) -> tuple[str, ...] | None:
    if value is None:
        return None
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{option} must be a glob pattern or a list of them, not {value!r}")
    return patterns


def _matcher(patterns: Iterable[str]) -> Matcher:
    # Endings are most of the patterns, and far quicker to test as such.
    patterns = list(patterns)
    plain = [pattern for pattern in patterns if pattern.startswith("*") and not has_magic(pattern[1:])]
    endings = tuple(pattern[1:] for pattern in plain)
    rest = re.compile("|".join(fnmatch.translate(p) for p in patterns if p not in plain) or "(?!)").match
    return lambda name: name.endswith(endings) or rest(name)


def _defaults(patterns: Iterable[str], asked_for: Sequence[str]) -> Matcher:
    """Exclusions, less those that the user's own pattern spells out, as "*.txt" and "_a*" do."""
    return _matcher(p for p in patterns if not any(fnmatch.fnmatchcase(asked, p) for asked in asked_for))


class _Patterns:
    """A user's patterns. One with a slash is for the path under the root, and any other for the name."""

    def __init__(self, patterns: Sequence[str]) -> None:
        patterns = [pattern.rstrip("/") for pattern in patterns]
        paths = [pattern for pattern in patterns if "/" in pattern]
        self._names = _matcher(pattern for pattern in patterns if "/" not in pattern)
        self._paths = _matcher([*paths, *(path[3:] for path in paths if path.startswith("**/"))])

    def match(self, folder: str, name: str) -> bool:
        return bool(self._names(name) or self._paths(folder + name))


class Selector:
    """Decides, a folder at a time, what a walk takes. A folder that the glob matches is taken whole.

    `folder` arguments are paths under the root, and end in a slash unless empty.
    """

    def __init__(
        self, glob: Sequence[str], include: Sequence[str] | None, exclude: Sequence[str] | None
    ) -> None:
        self._glob = glob
        self._components = [_matcher([component]) for component in glob]
        self._include = _Patterns(include) if include else None
        self._exclude = _Patterns(exclude) if exclude else None
        included = [component for pattern in include or () for component in pattern.split("/")]
        folders = () if exclude is not None and not exclude else (*_HIDDEN, *_UNFINISHED)
        files = folders and (*folders, *_SIDECARS)
        asked = [[component, *included] for component in (*glob, "*")]
        self._unwanted_folder = [_defaults(folders, names) for names in asked]
        self._unwanted_file = [_defaults(files, names) for names in asked]
        self.start = self._closure({0})

    def _closure(self, positions: set[int]) -> State:
        for position, component in enumerate(self._glob):
            if component == "**" and position in positions:
                positions.add(position + 1)
        return frozenset(positions)

    def enter(self, state: State, folder: str, name: str) -> State:
        """The state inside the subfolder `name`. It is empty if nothing there can be taken."""
        if self._exclude and self._exclude.match(folder, name):
            return frozenset()
        positions = set()
        for position in state:
            if self._unwanted_folder[position](name):
                continue
            if position == len(self._glob) or self._glob[position] == "**":
                positions.add(position)
            elif self._components[position](name):
                positions.add(position + 1)
        return self._closure(positions)

    def takes(self, state: State, folder: str, name: str) -> bool:
        last = len(self._glob)
        if last in state:
            wanted = not self._unwanted_file[last](name)
        else:
            wanted = (
                last - 1 in state
                and bool(self._components[last - 1](name))
                and not self._unwanted_file[last - 1](name)
            )
        return (
            wanted
            and (self._include is None or self._include.match(folder, name))
            and (self._exclude is None or not self._exclude.match(folder, name))
        )

    def state_at(self, folder: str) -> State:
        state, walked = self.start, ""
        for name in folder.split("/")[:-1]:
            state = self.enter(state, walked, name)
            walked += name + "/"
        return state

    def takes_path(self, path: str) -> bool:
        folder, slash, name = path.rpartition("/")
        return self.takes(self.state_at(folder + slash), folder + slash, name)
