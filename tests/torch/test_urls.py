import subprocess
import sys

import pytest

from tests.support.datasets import numbered
from tests.support.frames import frames
from tests.support.s3 import s3, s3_url  # noqa: F401

pytest.importorskip("torch", reason="needs the torch extra")

# This process has loaded obstore to fill the bucket, so the training script gets a process of its own.
SCRIPT = """
import sys, pytest, torch, streamrec as sr
from streamrec.torch import Dataset, IndexedDataset

url, features = sys.argv[1], {"id": sr.Fixed("int64")}

def ids(dataset, batch_size):
    loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=2, multiprocessing_context="fork")
    return sorted(number for batch in loader for number in batch["id"].tolist())

assert ids(IndexedDataset(url, features), 4) == ids(Dataset(url, features, 4), None) == list(range(20))
with pytest.raises(FileNotFoundError, match="absent"):
    IndexedDataset(url + "/absent", features)
assert "obstore" not in sys.modules

assert sr.count_records(url) == 20
with pytest.raises(RuntimeError, match="multiprocessing_context='spawn'"):
    ids(Dataset(url, features, 4), None)
"""


def test_forked_workers_read_a_bucket_unless_their_parent_has_read_one_itself(s3, s3_url):  # noqa: F811
    s3.put(f"{s3_url}/data", frames(map(numbered, range(20))))
    done = subprocess.run([sys.executable, "-c", SCRIPT, s3_url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
