"""Destinations on mounts that behave as gcsfuse, mountpoint-s3 and their like do."""

import errno
import os
from pathlib import Path

import pytest

from streamrec.commit import _destination_folder
from tests.support.faults import Faults
from tests.support.sinks import log_files, run, visible_ids

pytestmark = pytest.mark.anyio


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.setattr(_destination_folder, "_file_system", lambda path: "fuse")
    return Faults(monkeypatch)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO], ids=["gcsfuse", "mountpoint-s3"])
@pytest.mark.parametrize("suffix", ["3.commit", ".lease", ".tfrecord"])
async def test_the_loser_of_a_race_leaves_the_winners_file(source, dest, faults, suffix, code):
    """These mounts create an object when its file is closed, and only then find the name taken."""
    won = []

    def lose_at_close(step, path):
        if step == "rename":
            raise OSError(errno.ENOSYS, "Function not implemented")
        if step == "close/done" and path.endswith(suffix) and not won:
            won.append(Path(path))
            won[0].write_bytes(b"the winner's")
            raise OSError(code, os.strerror(code))

    faults.hook = lose_at_close
    with pytest.raises(OSError):
        await run(source, "tfrecord", dest, sink_retries=0)
    assert won[0].read_bytes() == b"the winner's"


async def test_a_writer_that_lost_its_lease_in_mid_copy_leaves_the_spool(source, dest, faults, monkeypatch):
    def take_over(step, path):
        if step == "rename":
            raise OSError(errno.ENOSYS, "Function not implemented")
        if step == "close/done" and "part-" in path:
            os.unlink(path)  # As its successor does with a part that looks torn.
            monkeypatch.setattr("streamrec.commit._destination_lock._Lease.is_held", lambda self: False)

    faults.hook = take_over
    with pytest.raises(OSError, match="no longer holds"):
        await run(source, "tfrecord", dest, sink_retries=0)
    assert len(log_files(dest, "*.spool")) == 1
    monkeypatch.undo()
    await run(source, "tfrecord", dest)
    assert visible_ids(dest) == list(range(30))
