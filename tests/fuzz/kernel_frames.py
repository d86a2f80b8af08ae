"""The kernel's frame functions against their twin."""

import numpy as np

from streamrec._kernel import _plain
from tests.support.frames import frames, masked_crc
from tests.support.kernels import require_compiled

NATIVE = True


def seeds():
    return [frames([b"abc", b"", "é€😀".encode()]), frames([bytes(range(256)) * 5]), b"junk" + frames([b"x"])]


def results(kernel, data):
    buffer = np.frombuffer(data, np.uint8).copy()
    start = max(kernel.find_header(buffer, 0, len(data)), 0)
    found = [start, kernel.masked_crc32c(buffer)]
    for verify in (True, False):
        limit = 2**64 if verify else 300
        options = {"verify": verify, "max_record_size": limit, "base": 5}
        spans, footers, *rest = kernel.scan_frames(buffer, start, len(data), **options)
        found += [spans.tolist(), footers.tolist(), rest]
    spans = np.vstack([spans, [(0, 0, len(data))]])
    found += [kernel.write_frames((buffer,), spans).tobytes(), kernel.first_invalid_utf8((buffer,), spans)]
    return found + [part.tobytes() for part in kernel.gather((buffer,), spans)]


def check(data):
    compiled = require_compiled()
    best = compiled.cpu_path()
    # With a mended first header too, since no mutation finds a checksum.
    for variant in (data, data[:8] + masked_crc(data[:8]) + data[12:]):
        right = results(_plain, variant)
        try:
            for path in compiled.cpu_paths():
                compiled.use_cpu_path(path)
                assert results(compiled, variant) == right, path
        finally:
            compiled.use_cpu_path(best)
