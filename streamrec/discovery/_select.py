"""Which names under a root belong to a source: globs, `include`, `exclude` and the default exclusions."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from streamrec.discovery._left_out import FILES, FOLDERS, OURS, Pattern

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


def _matcher(patterns: Iterable[Pattern], *, fold_endings: bool = False) -> Matcher:
    # Endings are most of the patterns, and far quicker to test as such.
    patterns = list(patterns)
    plain = [p for p in patterns if isinstance(p, str) and p.startswith("*") and not has_magic(p[1:])]
    endings = tuple(pattern[1:] for pattern in plain)
    others = (
        fnmatch.translate(p) if isinstance(p, str) else rf"(?:{p.pattern})\Z"
        for p in patterns
        if p not in plain
    )
    rest = re.compile("|".join(others) or "(?!)").match
    if fold_endings:
        return lambda name: name.lower().endswith(endings) or rest(name)
    return lambda name: name.endswith(endings) or rest(name)


class _Defaults:
    """The default exclusions, less those that the user's own patterns spell out, as "*.txt" does."""

    def __init__(self, table: Mapping[str, Sequence[Pattern]], asked_for: Sequence[str]) -> None:
        # Names that the patterns match, and in which the wildcards spell nothing.
        starred = [re.sub(r"\?|\[.+?\]", "a", asked) for asked in asked_for]
        samples = [pattern.replace("*", filling) for pattern in starred for filling in ("", "0a")]
        kept = {
            reason: [p for p in patterns if not any(map(_default_matcher((p,)), samples))]
            for reason, patterns in table.items()
        }
        self.match = _default_matcher(tuple(p for patterns in kept.values() for p in patterns))
        self._matchers = {reason: _default_matcher(tuple(patterns)) for reason, patterns in kept.items()}

    def reason(self, name: str) -> str | None:
        """Why `name` is left out, unless it is one of our own files."""
        reason = next((reason for reason, match in self._matchers.items() if match(name)), None)
        return None if reason == OURS else reason


@functools.lru_cache(maxsize=512)
def _default_matcher(patterns: tuple[Pattern, ...]) -> Matcher:
    return _matcher(patterns, fold_endings=True)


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
        self.has_defaults = exclude is None or bool(exclude)
        asked = [[component, *included] for component in (*glob, "*")]
        self._unwanted_folder = [_Defaults(FOLDERS if self.has_defaults else {}, names) for names in asked]
        self._unwanted_file = [_Defaults(FILES if self.has_defaults else {}, names) for names in asked]
        self.start = self._closure({0})

    def _closure(self, positions: set[int]) -> State:
        for position, component in enumerate(self._glob):
            if component == "**" and position in positions:
                positions.add(position + 1)
        return frozenset(positions)

    def enter(self, state: State, folder: str, name: str) -> State:
        """The state inside the subfolder `name`. It is empty if nothing there can be taken."""
        moves = self._moves(state, folder, name)
        return self._closure({to for at, to in moves if not self._unwanted_folder[at].match(name)})

    def why_not_entered(self, state: State, folder: str, name: str) -> str | None:
        """For a subfolder that is not entered: the reason, if it is only one of the defaults."""
        moves = self._moves(state, folder, name)
        return next((self._unwanted_folder[at].reason(name) for at, _ in moves), None)

    def _moves(self, state: State, folder: str, name: str) -> Iterator[tuple[int, int]]:
        """The positions in the glob that let the subfolder `name` in, each with the one that follows."""
        if self._exclude and self._exclude.match(folder, name):
            return
        for position in state:
            if position == len(self._glob) or self._glob[position] == "**":
                yield position, position
            elif self._components[position](name):
                yield position, position + 1

    def takes(self, state: State, folder: str, name: str) -> bool:
        defaults = self._defaults_for(state, folder, name)
        return defaults is not None and not defaults.match(name)

    def why_not_taken(self, state: State, folder: str, name: str) -> str | None:
        """For a file that is not taken: the reason, if it is only one of the defaults."""
        defaults = self._defaults_for(state, folder, name)
        return defaults.reason(name) if defaults else None

    def _defaults_for(self, state: State, folder: str, name: str) -> _Defaults | None:
        """The defaults that apply to a file, if the user's own patterns take it."""
        position = len(self._glob)
        if position not in state:
            position -= 1
            if position not in state or not self._components[position](name):
                return None
        if (self._include and not self._include.match(folder, name)) or (
            self._exclude and self._exclude.match(folder, name)
        ):
            return None
        return self._unwanted_file[position]

    def state_at(self, folder: str) -> State:
        state, walked = self.start, ""
        for name in folder.split("/")[:-1]:
            state = self.enter(state, walked, name)
            walked += name + "/"
        return state

    def takes_path(self, path: str) -> bool:
        folder, slash, name = path.rpartition("/")
        return self.takes(self.state_at(folder + slash), folder + slash, name)
