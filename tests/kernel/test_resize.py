import numpy as np
import pytest

from streamrec._kernel import _plain


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_kernel_gives_the_same_bytes(kernel, channels):
    random = np.random.default_rng(channels)
    for new_width in [*range(1, 50), 224]:
        height, width = random.integers(1, 70, 2).tolist()
        top, left, new_height = random.integers(3), random.integers(3), random.integers(1, 12)
        # The window ends with the array, so the sanitizers see a read past either.
        image = random.choice(
            np.array([0, 255, 1, 127, 200], np.uint8), (top + height, left + width, channels)
        )
        found, expected = (np.full((new_height, new_width, channels), 9, np.uint8) for _ in range(2))
        window = top, left, height, width, bool(random.integers(2))
        kernel.resize(image, *window, found)
        _plain.resize(image, *window, expected)
        assert np.array_equal(found, expected), (window, found.shape)


@pytest.mark.parametrize("size", [(224, 224), (31, 77), (500, 9)])
def test_bytes_stay_close_to_floats_at_the_hardest_edges(kernel, size):
    image = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (101, 123, 3))
    found, exact = np.empty((*size, 3), np.uint8), np.empty((*size, 3), np.float32)
    kernel.resize(image, 0, 0, 101, 123, False, found)
    kernel.resize(image.astype(np.float32), 0, 0, 101, 123, False, exact)
    assert np.abs(found - exact).max() <= 0.53


def test_a_flat_image_keeps_its_level(kernel):
    out = np.empty((7, 45, 1), np.uint8)
    for level in range(256):
        kernel.resize(np.full((5, 33, 1), level, np.uint8), 0, 0, 5, 33, False, out)
        assert (out == level).all()


@pytest.mark.parametrize("window", [(-1, 0, 2, 2), (0, 0, 5, 4), (0, 1, 4, 4), (0, 0, 0, 4)])
def test_a_window_outside_the_image_is_refused(kernel, window):
    with pytest.raises(ValueError, match="inside the image"):
        kernel.resize(np.zeros((4, 4, 3), np.uint8), *window, False, np.empty((2, 2, 3), np.uint8))
