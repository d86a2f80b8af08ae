"""RecordWriter, write_index, `convert` and `--resume`, where there is no rename."""

import errno
import os

import pytest

import streamrec as sr
from streamrec.storage import _replace
from tests.support.commands import run
from tests.support.frames import frames
from tests.support.mock_bucket import MockBucket, error
from tests.support.s3 import ACCESS_KEY, SECRET_KEY
from tests.support.sinks import payloads_in

PAYLOADS = [b"record %d" % number for number in range(30)]


def read(source):
    with sr.read_records(source) as records:
        return [record.data for record in records]


@pytest.fixture
def records(tmp_path):
    (tmp_path / "in.tfrecord").write_bytes(frames(PAYLOADS))
    return tmp_path / "in.tfrecord"


def test_an_object_appears_at_close_with_its_index(bucket):
    with sr.RecordWriter(f"{bucket.url}/a.gz", "gzip") as writer:
        writer.write_many(PAYLOADS)
        writer.flush()
        assert not bucket.objects
    assert sorted(bucket.objects) == ["out/.a.gz.srindex", "out/a.gz"]
    assert payloads_in(bucket.objects["out/a.gz"]) == PAYLOADS
    with sr.RecordFile(f"{bucket.url}/a.gz", index=f"{bucket.url}/.a.gz.srindex") as file:
        assert file[17] == PAYLOADS[17]
    with sr.RecordWriter(f"{bucket.url}/a.gz") as writer:
        writer.write(b"other")
    assert bucket.objects == {"out/a.gz": frames([b"other"])}


@pytest.mark.parametrize("cause", ["exception", "refused piece"])
def test_an_object_that_was_cut_short_never_appears(bucket, cause):
    bucket.objects["out/a"] = b"before"
    bucket.intercept = lambda request: request.query.get("partNumber") == "2" and error(403, "AccessDenied")
    with pytest.raises((KeyError, PermissionError)), sr.RecordWriter(f"{bucket.url}/a") as writer:
        writer.write_many([bytes(1 << 20)] * 9)
        writer.flush()
        if cause == "exception":
            raise KeyError
    assert bucket.objects == {"out/a": b"before"}


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
def test_a_large_object_while_a_fifth_of_all_requests_fail(bucket):
    payloads = [os.urandom(1 << 20) for _ in range(26)]
    bucket.fail_at_random(0.2, seed=3)
    with sr.RecordWriter(f"{bucket.url}/a") as writer:
        writer.write_many(payloads)
    assert bucket.objects["out/a"] == frames(payloads)


@pytest.mark.parametrize("url", ["s3://bucket", "s3://bucket/folder/", "http://127.0.0.1:1/a"])
def test_a_url_that_names_no_object_is_refused_at_once(bucket, url):
    with pytest.raises(ValueError, match=r"is a folder|can only be read"):
        sr.RecordWriter(url)


def test_an_index_in_a_bucket(bucket):
    bucket.objects |= {"out/a": frames(PAYLOADS), "out/b": frames(PAYLOADS)}
    bucket.fail_at_random(0.2, seed=4)
    assert sr.write_index(f"{bucket.url}/a") == 30
    bucket.intercept = lambda request: None
    with sr.RecordFile(f"{bucket.url}/a", index=f"{bucket.url}/.a.srindex") as file:
        assert file[29] == PAYLOADS[29]
    with pytest.raises(ValueError, match="would overwrite a record file"):
        sr.write_index(f"{bucket.url}/a", f"{bucket.url}/b")
    assert "is not an index" in run("index", f"{bucket.url}/a", "--to", f"{bucket.url}/b", status=2).stderr


def test_convert_from_one_account_to_another(bucket):
    bucket.objects["out/a"] = frames(PAYLOADS)
    with MockBucket() as other:
        options = {"endpoint": other.endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        flags = [f"--to-storage-option={name}={value}" for name, value in options.items()]
        run("convert", f"{bucket.url}/a", "--to", f"{other.url}/train@3.gz", *flags)
        shards = [other.objects[f"out/train-{n:05}-of-00003.gz"] for n in range(3)]
        assert len(other.keys("srindex$")) == 3 and payloads_in(b"".join(shards)) == PAYLOADS
        for name, message in (("train@3.gz", "exists: --force"), ("train@2.gz", "3 files of another split")):
            assert (
                message
                in run("convert", f"{bucket.url}/a", "--to", f"{other.url}/{name}", *flags, status=2).stderr
            )
        with sr.RecordWriter(f"{other.url}/b", storage_options=options) as writer:
            writer.write(b"b")
        assert "out/b" in other.objects
    assert (
        "one of the inputs"
        in run("convert", bucket.url, "--to", f"{bucket.url}/a", "--force", status=2).stderr
    )
    assert list(bucket.objects) == ["out/a"]


def test_a_set_of_shards_that_was_cut_short_does_not_read_as_whole(bucket, records):
    run("convert", records, "--to", f"{bucket.url}/train@3")
    bucket.intercept = lambda request: (
        request.action == "copy" and "00001-of" in request.key and error(403, "No")
    )
    run("convert", records, "--to", f"{bucket.url}/train@3", "--force", "--limit", 9, status=1)
    with pytest.raises((sr.Error, OSError), match="train-00002-of-00003"):
        read(bucket.url)


@pytest.mark.parametrize("overwrites", [True, False])
def test_a_resume_file_on_a_mount_without_rename(tmp_path, records, monkeypatch, overwrites):
    def no_rename(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def mount_open(path, mode, *arguments):
        if mode == "wb" and os.path.exists(path) and not overwrites:
            raise OSError(errno.EPERM, "Operation not permitted")
        return open(path, mode, *arguments)

    monkeypatch.setattr(os, "replace", no_rename)
    monkeypatch.setattr(_replace, "open", mount_open, raising=False)
    command = ["head", records, "-n", 2, "--resume", tmp_path / "mount/position"]
    run(*command)
    second = run(*command, status=0 if overwrites else 1)
    assert overwrites or "--allow-overwrite" in second.stderr
    assert sr.Cursor.from_json((tmp_path / "mount/position").read_text()).records == (4 if overwrites else 2)
    assert os.listdir(tmp_path / "mount") == ["position"]
