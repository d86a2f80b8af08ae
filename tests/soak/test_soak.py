import pytest

from tests.soak.run import JOBS, soak


def test_every_record_is_stored_once_through_sigkills(tmp_path):
    pytest.importorskip("deltalake", reason="needs the delta extra")
    figures = soak(tmp_path, kills=4 * len(JOBS), seed=1)
    assert figures["kills"] == 32 and figures["kills while working"] >= 16
    assert figures["kills while cleaning up"] == 8
    assert figures["dead letters"] and figures["records stored by killed jobs"]
