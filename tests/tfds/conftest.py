import shutil

import pytest

from tests.support.mock_bucket import bucket
from tests.support.storage import quick_retries, web
from tests.tfds import oracle
from tests.tfds.folders import NUMBERS

__all__ = ["bucket", "quick_retries", "web"]


@pytest.fixture(scope="session")
def tfds(tf):
    pytest.importorskip("tensorflow_datasets", reason="needs tensorflow-datasets, the oracle")
    return oracle.offline_tfds()


@pytest.fixture
def numbers(tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(NUMBERS, tmp_path / "numbers" / "1.0.0")
