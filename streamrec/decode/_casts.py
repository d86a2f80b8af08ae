"""Which casts keep a value. Rounding the last digits of a float does; what else changes a number does not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT32_WHOLE_NUMBERS = 2**24  # float32 has every whole number up to this one.
_FLOAT32_DIGITS = 6  # It tells apart all decimal numbers with this many digits.


def check_integers_kept(numbers: Iterable[Any], dtype: np.dtype[Any]) -> None:
    """Raise ValueError if an integer among `numbers` changes in `dtype`, a float or complex type."""
    for number in numbers:
        if isinstance(number, int | np.integer) and int(dtype.type(number).real) != int(number):
            raise ValueError(f"the integer {number} stands among floats, and {dtype} would change it")


def out_of_range(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    """Which of the floats `values` have no nearest value in `dtype`, a float type."""
    if values.dtype.itemsize <= dtype.itemsize:
        return np.zeros(values.shape, bool)
    import ml_dtypes

    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    largest = float(limits.max)
    if float(limits.min) <= float(values.min(initial=1)) and float(values.max(initial=1)) <= largest:
        return np.zeros(values.shape, bool)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype).astype(values.dtype)
        # Some small types have no infinity or NaN, and give their largest value instead.
        too_large = np.abs(values.astype(np.float64)) > largest + float(limits.eps) * 2.0 ** (
            limits.maxexp - 2
        )
    kept_as_is = (cast == values) | (np.isnan(cast) & np.isnan(values))
    lost: NDArray[np.bool_] = ~kept_as_is & (too_large | ~np.isfinite(cast) | np.isnan(values))
    return lost


def check_float32(values: NDArray[Any]) -> None:
    """Raise ValueError if float32 would do more to a value than round its fraction.

    Past 2**24 it skips whole numbers, which spoils times and ids. A short number such as 1e30 is let through.
    """
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        cast = values.astype(np.float32)
    size = np.abs(cast)
    doubtful = ((size >= _FLOAT32_WHOLE_NUMBERS) | (size == 0)) & (cast != values)
    for value in np.unique(values[doubtful]):
        with np.errstate(over="ignore", under="ignore"):
            stored = float(np.float32(value))
        if float(f"{stored:.{_FLOAT32_DIGITS}g}") != value:
            raise ValueError(
                f"an Example holds float32, in which {value} would become {stored}. To accept that, cast the"
                " column with astype('float32'). To keep the value, store it as an integer, or as Arrays"
            )


def check_int64(values: NDArray[np.uint64]) -> None:
    if values.max(initial=0) >= 2**63:
        raise ValueError(f"{values.max()} does not fit int64; to store its bits, pass values.view('int64')")
