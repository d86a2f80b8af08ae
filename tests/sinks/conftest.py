import pytest

from streamrec.ingestion import _ingest_job
from streamrec.storage import _upload
from tests.support.mock_bucket import bucket  # noqa: F401
from tests.support.sinks import FORMATS, append


@pytest.fixture(params=FORMATS)
def format(request):
    if request.param == "parquet":
        pytest.importorskip("pyarrow", reason="needs the arrow extra")
    return request.param


@pytest.fixture
def source(tmp_path):
    """A file of the records 0 to 29, which `run` commits as three parts."""
    return append(tmp_path / "in" / "a.tfrecord", range(30))


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(_ingest_job, "backoff", lambda attempt: 0.002 * min(attempt, 25))
    monkeypatch.setattr(_upload, "backoff", lambda attempt: 0.002 * attempt)
