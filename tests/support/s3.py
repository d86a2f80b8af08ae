"""A real S3 server (SeaweedFS) and a real FUSE mount of it (s3fs), on loopback, that tests may kill.

Use the fixtures `s3` (the server; the AWS variables point at it), `s3_url` (an empty prefix) and `s3_mount`.
`.ci/install-servers` installs both programs.
"""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

from tests.support.clouds import set_cloud_variables

BUCKET = "streamrec-tests"
ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key-5f1d"

_SERVICES = ("master", "volume", "filer", "s3")


def find_weed():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = cache / "streamrec/seaweedfs/bin/weed"
    return os.environ.get("STREAMREC_WEED") or shutil.which("weed") or shutil.which(installed)


def free_ports(count):
    """Below the range of outgoing connections, so that a port is still free when its server restarts."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.add(port)
    return list(ports)


def s3_variables(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
    }


def wait_for(attempt, process, log):
    deadline = time.monotonic() + 240
    while True:
        try:
            return attempt()
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{process.args[0]} did not start:\n{log.read_text()[-3000:]}") from error
            time.sleep(0.1)


class S3Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._ports = free_ports(2 * len(_SERVICES))
        self.endpoint = f"http://127.0.0.1:{self._ports[2 * _SERVICES.index('s3')]}"
        self.env = s3_variables(self.endpoint)
        self._process = None
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    @property
    def store(self):
        """An obstore client of the bucket."""
        from obstore.store import S3Store

        return S3Store(
            BUCKET,
            endpoint=self.endpoint,
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            region="us-east-1",
            client_options={"allow_http": True, "timeout": "90s"},
            retry_config={"max_retries": 0},
        )

    def put(self, url, data):
        self.store.put(url.removeprefix(f"s3://{BUCKET}/"), data, use_multipart=False)

    def get(self, url):
        return bytes(self.store.get(url.removeprefix(f"s3://{BUCKET}/")).bytes())

    def start(self):
        """Start the server, on the same ports and data as before, and wait until it serves reads and writes.

        After a kill it serves reads about 20 s before writes, which meanwhile wait or get status 500.
        """
        if self._process:
            return
        command = [
            find_weed(), "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
            "-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024",
            "-volume.max=100", "-s3", f"-s3.config={self.folder / 's3.json'}", "-s3.port.iceberg=0",
        ]  # fmt: skip
        ports = iter(self._ports)
        for service in _SERVICES:
            command += [f"-{service}.port={next(ports)}", f"-{service}.port.grpc={next(ports)}"]
        log = self.folder / "weed.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, cwd=self.folder)
        wait_for(self._probe, self._process, log)

    def _probe(self):
        socket.create_connection(("127.0.0.1", int(self.endpoint.rpartition(":")[2])), 1).close()
        if not (self.folder / "has-bucket").exists():
            filer = f"http://127.0.0.1:{self._ports[2 * _SERVICES.index('filer')]}"
            request = urllib.request.Request(f"{filer}/buckets/{BUCKET}/", method="POST")
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).close()
            self.put("probe", b"ready" * 1000)
            (self.folder / "has-bucket").touch()
        assert self.get("probe")
        self.store.put(f"probe-{uuid.uuid4().hex}", b"ready", mode="create")  # Conditional writes come last.

    def kill(self):
        """SIGKILL."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def restart(self):
        self.kill()
        self.start()

    def close(self):
        self.kill()
        for port in self._ports:  # A killed server leaves its Unix sockets behind.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


class S3Mount:
    """The bucket, mounted at `root`. `path` is the folder of the prefix `url`."""

    def __init__(self, server, folder, url):
        self._server = server
        self._folder = Path(folder)
        self._process = None
        self.url = url
        self.root = self._folder / "mount"
        self.path = self.root / url.removeprefix(f"s3://{BUCKET}/")
        self.root.mkdir()
        self._keys = self._folder / "keys"
        self._keys.touch(0o600)
        self._keys.write_text(f"{ACCESS_KEY}:{SECRET_KEY}\n")

    def start(self):
        """Mount, after clearing away a dead mount."""
        self.close()
        options = [
            f"url={self._server.endpoint}", "use_path_request_style", f"passwd_file={self._keys}",
            "endpoint=us-east-1", "stat_cache_expire=1", "retries=1",
        ]  # fmt: skip
        log = self._folder / "s3fs.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["s3fs", BUCKET, self.root, "-f", "-o", ",".join(options)], stdout=output, stderr=output
            )
        wait_for((self.root / "probe").stat, self._process, log)

    def kill(self):
        """SIGKILL, which leaves a mount point where every call gives ENOTCONN."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    restart = start

    def close(self):
        self.kill()
        subprocess.run(["fusermount3", "-uzq", self.root], check=False, capture_output=True)


_server = None  # One for the whole run, though each module that imports a fixture gets its own copy of it.


def shared_server(request, tmp_path_factory):
    global _server
    pytest.importorskip("obstore", reason="needs the cloud extra")
    if not find_weed():
        pytest.skip("needs SeaweedFS: run .ci/install-servers")
    if _server is None:
        _server = S3Server(tmp_path_factory.mktemp("seaweedfs"))
        request.config.add_cleanup(_server.close)
    _server.start()
    return _server


@pytest.fixture
def s3(request, tmp_path_factory, monkeypatch):
    server = shared_server(request, tmp_path_factory)
    set_cloud_variables(monkeypatch, server.env)
    return server


@pytest.fixture
def s3_url(s3):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def s3_mount(s3, s3_url, tmp_path_factory):
    if not (shutil.which("s3fs") and shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK)):
        pytest.skip("needs s3fs, fuse3 and /dev/fuse: run .ci/install-servers")
    mount = S3Mount(s3, tmp_path_factory.mktemp("s3fs"), s3_url)
    try:
        mount.start()
        mount.path.mkdir()
        yield mount
    finally:
        mount.close()
