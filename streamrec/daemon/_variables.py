"""`${VARIABLES}` in the config, and keeping their values out of what the daemon says.

Nobody can tell which variable is a secret, so every one is treated as such: in logs, pages and messages,
`${NAME}` stands where its value would.
"""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import quote, unquote

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^{}]*))?\})?")
_PASSWORD = re.compile(r"(?:://[^/@:]*:(?=[^/]*@)|(?i:password|pwd|key|sig\w*|token)=)([^@;&\s]+)")
_SHORTEST_HIDDEN = 4  # A shorter value, such as a shard's number, would turn up in every line.
_SHORTEST_INSIDE_WORDS = 12

_names: dict[str, str] = {}  # By value. It outlives a reload, as the errors of an old pipeline may.


class Expanded(str):
    """Text that had a variable in it. It may stand for a number or a boolean."""


def expand(value: Any, place: str, problems: list[str]) -> Any:
    """A config's `value`, with the variables in its strings replaced."""
    if isinstance(value, dict):
        return {
            # A feature's default is data, and may hold any text.
            key: item
            if key == "features" and place.startswith("pipelines.")
            else expand(item, f"{place}.{key}".removeprefix("."), problems)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [expand(item, place, problems) for item in value]
    if not isinstance(value, str) or "${" not in value:
        return value

    def replacement(match: re.Match[str]) -> str:
        name = match["name"]
        if match[0] == "$${":
            return "${"
        if name is None:
            problems.append(
                f"{place}: write a variable as ${{NAME}} or ${{NAME:-default}}, and a plain ${{ as $${{"
            )
        elif found := os.environ.get(name):
            if not (place.startswith("server.") or found in ("true", "false")):  # Logs need these words.
                _remember(name, found)
            return found
        elif match["default"] is not None:
            return match["default"]
        else:  # An empty one would turn "${ROOT}/out" into "/out".
            problems.append(f"{place}: the variable {name} is {'not set' if found is None else 'empty'}")
        return match[0]

    return Expanded(_REFERENCE.sub(replacement, value))


def _remember(name: str, value: str) -> None:
    for secret in (value, *_PASSWORD.findall(value)):
        spellings = secret, repr(secret)[1:-1], quote(secret, safe=""), unquote(secret), *secret.splitlines()
        _names.update((text, name) for text in spellings if len(text.strip()) >= _SHORTEST_HIDDEN)


def hide(text: str) -> str:
    """`text` with `${NAME}` in place of the value of each variable that a config has used."""
    names = {value: name for value, name in _names.copy().items() if value in text}
    if not names:
        return text
    patterns = (
        re.escape(value)
        if len(value) >= _SHORTEST_INSIDE_WORDS
        else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
        for value in sorted(names, key=len, reverse=True)
    )
    return re.sub("|".join(patterns), lambda match: f"${{{names[match[0]]}}}", text)
