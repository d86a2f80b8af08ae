import numpy as np
import pytest


@pytest.mark.parametrize(
    ("rows", "expected"), [(None, [[0, 1], [2, 3], [4, 5]]), (slice(1, 3), [[2, 3], [4, 5]]), (1, [2, 3])]
)
def test_a_lookup_gives_a_view_of_the_rows(kernel, rows, expected):
    views, column = kernel.Views(), np.arange(6).reshape(3, 2)
    views._columns, views._rows, views._views = {"a": column}, rows, None
    assert views["a"].tolist() == views._own_columns()["a"].tolist() == expected
    assert np.shares_memory(views["a"], column)
    with pytest.raises(KeyError):
        views["b"]
