import gzip
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn

from examples import resume, upload_service
from tests.support.frames import frame, frames
from tests.support.shards import example, write_shards

ROOT = Path(__file__).parents[2]


def test_demo():
    done = subprocess.run([sys.executable, "-m", "examples.demo"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Ingested 200,000 records" in done.stdout
    assert sum(map(int, re.findall(r"embedding +float32 +\((\d+), 16\)", done.stdout))) == 200_000


def test_resume(tmp_path):
    ids = write_shards(tmp_path / "in", [1500, 1500], "mixed")
    arguments = str(tmp_path / "in"), "id", tmp_path / "progress.json"
    assert resume.total_of(*arguments, limit=1100) == sum(ids[:1100])
    assert resume.total_of(*arguments) == resume.total_of(*arguments) == sum(ids)


@pytest.fixture(scope="module")
def service():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(upload_service.app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()


def test_an_upload_is_decoded_as_it_streams_in(service):
    data = gzip.compress(frames(example(label=i % 3) for i in range(3000)))
    answer = service.post("/labels", content=(data[i : i + 50] for i in range(0, len(data), 50)))
    assert answer.json() == {"records": 3000, "labels": {"0": 1000, "1": 1000, "2": 1000}}


def test_a_bad_upload_is_told_what_is_wrong(service):
    good = frame(example(label=1))
    answer = service.post("/labels", content=good + good[:-1])
    assert (answer.status_code, answer.json()["record"], answer.json()["offset"]) == (422, 1, len(good))
    assert service.post("/labels", content=gzip.compress(frame(bytes(17 << 20)))).status_code == 413
