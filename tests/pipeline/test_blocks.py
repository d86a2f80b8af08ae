"""Cutting files into the blocks that a shuffle permutes."""

import numpy as np
import pytest

import streamrec as sr
from streamrec.plan._blocks import indexed_blocks, walked_blocks


@pytest.mark.parametrize("first", [0, 50_000], ids=["small records first", "a large record first"])
def test_a_walk_finds_the_blocks_that_an_index_gives(tmp_path, first):
    sizes = [first, *np.random.default_rng(0).integers(3000, size=400).tolist(), 600_000, 0, 48, 7]
    with sr.RecordWriter(tmp_path / "a", index=True) as writer:
        writer.write_many([bytes(size) for size in sizes])
    (entry,) = sr.dataset(tmp_path / "a")._entries
    for size in 1, 16, 1000, 20_000, 128 << 10:
        assert walked_blocks(entry, size).starts.tolist() == indexed_blocks(entry, size).starts.tolist()
