"""Rows of a tensor are verified like the whole."""

from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec.checkpoint import CheckpointReader
from tests.support.checkpoints import write_bundle
from tests.support.commands import run


def flip(prefix, place):
    with Path(f"{prefix}.data-00000-of-00001").open("r+b") as file:
        file.seek(place, 2 if place < 0 else 0)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("values", [np.arange(4), np.array([b"a", b"b", b"c", b"d"], object)])
def test_a_damaged_row_is_an_error_unless_asked_for_unchecked(tmp_path, values):
    prefix = write_bundle(tmp_path / "c", {"w": values})
    flip(prefix, -1)
    reader = CheckpointReader(prefix)
    for _ in range(2):
        with pytest.raises(sr.CorruptError, match="checksum"):
            reader.get_rows("w", 3, 4)
    assert reader.get_rows("w", 3, 4, verify=False)[0] != values[3]
    with pytest.raises(TypeError, match="verify"):
        reader.get_rows("w", 3, 4, verify=None)
    assert "checksum" in run("ckpt", "show", prefix, "--rows", "3:4", status=1).stderr
    run("ckpt", "show", prefix, "--rows", "3:4", "--no-verify")


def test_later_rows_cost_only_their_surroundings_and_are_still_checked(tmp_path):
    values = np.arange(7 * 1_000_000, dtype="i4").reshape(-1, 7)
    prefix = write_bundle(tmp_path / "c", {"w": values})
    reader = CheckpointReader(prefix)
    for start, stop in (299_590, 299_600), (0, 1), (1, 999_999), (999_999, 1_000_000):
        assert np.array_equal(reader.get_rows("w", start, stop), values[start:stop])
    flip(prefix, -1)
    assert reader.get_rows("w", 0, 1).tolist() == values[:1].tolist()
    with pytest.raises(sr.CorruptError, match="checksum"):
        reader.get_rows("w", -1, None)
