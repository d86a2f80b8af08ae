import pytest

import streamrec as sr
from tests.support.datasets import numbered
from tests.support.frames import frames
from tests.support.s3 import s3, s3_url  # noqa: F401

torch = pytest.importorskip("torch", reason="needs the torch extra")

from streamrec.torch import Dataset, IndexedDataset  # noqa: E402


def test_forked_workers_read_a_bucket_that_their_parent_has_used(s3, s3_url):  # noqa: F811
    s3.put(f"{s3_url.rstrip('/')}/data", frames(map(numbered, range(20))))
    features = {"id": sr.Fixed("int64")}
    for dataset, batch_size in ((IndexedDataset(s3_url, features), 4), (Dataset(s3_url, features, 4), None)):
        loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=2)
        assert sorted(number for batch in loader for number in batch["id"].tolist()) == list(range(20))
