import pytest

from tests.support.mock_bucket import bucket
from tests.support.s3 import s3, s3_url

__all__ = ["bucket", "s3", "s3_url"]


@pytest.fixture(autouse=True)
def _needs_extras():
    pytest.importorskip("prometheus_client", reason="needs the daemon extra")
    pytest.importorskip("pyarrow", reason="needs the arrow extra")
