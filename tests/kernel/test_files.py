import os

import pytest

from tests.support.frames import flip, frame, frames, masked_crc


def read(kernel, ranges, limit=2**30, buffer_size=1 << 20):
    """For each range, its payloads, and where the first of their frames starts and the last ends."""
    buffers, spans, footers, found = kernel.read_ranges(
        ranges, verify=True, max_record_size=limit, buffer_size=buffer_size, wait=True
    )
    assert len(spans) == len(footers) == sum(rows for rows, *_ in found)
    payloads = [bytes(buffers[number][start : start + size]) for number, start, size in spans.tolist()]
    results, row = [], 0
    for rows, first, stop, _, _ in found:
        assert not rows or footers[row + rows - 1, 0] == stop
        results.append((payloads[row : row + rows], first, stop))
        row += rows
    return results


@pytest.fixture
def part(tmp_path):
    """Reads a range of a file that holds the given bytes."""
    with (tmp_path / "file").open("w+b", buffering=0) as file:

        def read_part(kernel, data, start, end, guess=False, **options):
            file.truncate(0)
            os.pwrite(file.fileno(), data, 0)
            return read(kernel, [(file.fileno(), start, min(end, len(data)), len(data), guess)], **options)[0]

        yield read_part


def test_a_guess_finds_the_first_short_header(kernel, part):
    long = (2**24).to_bytes(8, "little") + masked_crc((2**24).to_bytes(8, "little"))
    for junk in [*range(70), *range(131_040, 131_065)]:
        data = b"?" + long + b"\xff" * junk + frame(b"abc") + frame(b"next")
        assert part(kernel, data, 1, 14 + junk, True) == ([b"abc"], 13 + junk, 32 + junk)
        assert part(kernel, data, 1, 13 + junk, True) == ([], -1, -1)


@pytest.mark.parametrize("buffer_size", [64, 1 << 20])
def test_a_range_has_the_frames_that_start_in_it_and_stops_at_anything_unusual(kernel, part, buffer_size):
    payloads = [b"a" * 100, b"b" * 300_000, b"c" * 10]
    data, second_end = frames(payloads), 116 + 300_016

    def first(data, end, **options):
        return part(kernel, data, 0, end, buffer_size=buffer_size, **options)

    assert first(data, 117) == (payloads[:2], 0, second_end)
    assert first(data, len(data)) == (payloads, 0, len(data))
    only_first = (payloads[:1], 0, 116)
    assert first(data, 116) == only_first
    assert first(data, 117, limit=100) == only_first
    assert first(data[: second_end - 1], 117) == only_first
    assert first(flip(data, 200_000), 350_000) == only_first
    huge = (2**64 - 1).to_bytes(8, "little")
    assert first(data[:116] + huge + masked_crc(huge) + data, 117, limit=2**64) == only_first


def test_files_are_opened_by_name_and_a_missing_one_spares_the_others(kernel, tmp_path):
    contents = [[b"abc"], [], [b"x", bytes(range(256)) * 40], [b"gone"], [b"last"]]
    ranges = []
    for number, payloads in enumerate(contents):
        path = os.fsencode(tmp_path) + b"/\xff%d" % number
        with open(path, "wb") as file:
            size = file.write(frames(payloads))
        ranges.append((path, 0, size, size, False))
    os.unlink(ranges[3][0])
    assert [payloads for payloads, _, _ in read(kernel, ranges)] == [*contents[:3], [], contents[4]]
    *_, found = kernel.read_ranges(ranges, verify=True, max_record_size=1 << 20, buffer_size=64, wait=True)
    assert [size for _, _, _, size, _ in found] == [19, 0, 10_273, -1, 20]


@pytest.mark.parametrize(("start", "end", "size"), [(-1, 0, 0), (2, 1, 5), (0, 6, 5), (0, 0, 1 << 60)])
def test_a_range_outside_its_file_is_refused(kernel, start, end, size):
    with pytest.raises(ValueError, match="cannot read bytes"):
        read(kernel, [(b"name", start, end, size, False)])
