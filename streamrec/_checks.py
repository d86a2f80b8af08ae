"""Checks for the arguments of public functions.

Each takes the argument's name and its value, and returns the value in its plain form. A value of the wrong
type raises TypeError, and one out of range ValueError. Both name the argument.
"""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
import operator
import re
from collections.abc import Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


def boolean(name: str, value: object) -> bool:
    """Accept only True and False, since None would turn a check off and "false" would turn a feature on."""
    if isinstance(value, bool):
        return value
    import numpy as np  # Here, so that the command line starts without it.

    if not isinstance(value, np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(name: str, value: Any, least: int = 0, *, bounded: bool = True) -> int:
    """A `bounded` integer also fits in 64 bits, as native code and stored formats need."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if bounded and number >= 1 << 63:
        raise ValueError(f"{name} must be below 2**63, not {value}")
    return number


def seconds(name: str, value: Any, *, zero_ok: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    number = float(value)
    if not (0 < number < math.inf or (number == 0 and zero_ok)):
        raise ValueError(f"{name} must be a positive number of seconds, not {value}")
    return number


def choice(name: str, value: _T, choices: Iterable[str]) -> _T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def plain_function(name: str, value: _T) -> _T:
    if not callable(value) or any(map(inspect.iscoroutinefunction, (value, type(value).__call__))):
        raise TypeError(f"{name} must be a plain function, not {value!r}")
    return value


def parse_size(text: str) -> int:
    """A number of bytes: 4096, 64MB, 1.5GiB. A bare K, M, G or T is binary."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?b?)|b)?", str(text).strip().lower())
    if match is None or ("." in match[1] and not match[2]):
        raise ValueError(f"{text!r} is not a size such as 4096, 64MB or 1GiB")
    from decimal import Decimal  # Here, since only the command line and the daemon need it.

    base = 1000 if match[3] == "b" else 1024
    return int(Decimal(match[1]) * base ** " kmgt".index(match[2] or " "))


def refuse_unknown(given: Iterable[str], known: Iterable[str], function: str | None = None) -> None:
    """Raise TypeError for a keyword that is not `known`, and suggest the nearest one that is."""
    known = list(known)
    for name in given:
        if name not in known:
            similar = difflib.get_close_matches(name.lower(), known, n=1)
            start = f"{function}() got an " if function else ""
            hint = f". Did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(f"{start}unexpected keyword argument {name!r}{hint}")


def without_none(**values: Any) -> dict[str, Any]:
    """The settings that a user gave. Those left out keep the library's defaults."""
    return {name: value for name, value in values.items() if value is not None}
