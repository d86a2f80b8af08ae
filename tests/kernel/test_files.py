import os

import pytest


@pytest.mark.parametrize(("wrong_size", "missing"), [(-1, False), (1, False), (0, True)])
def test_read_files_stops_at_the_first_surprise(kernel, tmp_path, wrong_size, missing):
    contents = [b"abc", b"", b"x", bytes(range(256)) * 40, b"last"]
    paths = [os.fsencode(tmp_path) + b"/\xff%d" % number for number in range(5)]
    for path, content in zip(paths, contents, strict=True):
        with open(path, "wb") as file:
            file.write(content)
    sizes = list(map(len, contents))
    assert kernel.read_files(paths, sizes, 60) == contents
    assert kernel.read_files(paths, sizes, 0) == []
    sizes[3] += wrong_size
    if missing:
        os.unlink(paths[3])
    assert kernel.read_files(paths, sizes, 60) == contents[:3]
