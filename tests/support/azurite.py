"""Azurite, Microsoft's emulator of Azure's blob storage, on loopback. Tests may kill it.

Use the fixtures `azurite` (the server; the Azure variables point at it) and `azure_url` (an empty prefix).
`.ci/install-servers` installs it.
"""

import base64
import email.utils
import hmac
import os
import shutil
import subprocess
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest

from tests.support.clouds import set_cloud_variables
from tests.support.s3 import free_ports, wait_for

ACCOUNT = "streamrectests"
ACCOUNT_KEY = base64.b64encode(b"test-account-key-5f1d").decode()
CONTAINER = "streamrec-tests"


def find_azurite():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = cache / "streamrec/azurite/node_modules/.bin/azurite-blob"
    return os.environ.get("STREAMREC_AZURITE") or shutil.which("azurite-blob") or shutil.which(installed)


class Azurite:
    def __init__(self, folder):
        self.folder = Path(folder)
        [self._port] = free_ports(1)
        self.endpoint = f"http://127.0.0.1:{self._port}/{ACCOUNT}"
        self.connection_string = (
            f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={self.endpoint};"
        )
        self.env = {
            "AZURE_STORAGE_ENDPOINT": self.endpoint,
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
        }
        self._process = None

    def store_of(self, container):
        """An obstore client."""
        from obstore.store import AzureStore

        return AzureStore(
            container,
            endpoint=self.endpoint,
            account_name=ACCOUNT,
            credential_provider=lambda: {"access_key": ACCOUNT_KEY, "expires_at": None},
            client_options={"allow_http": True, "timeout": "90s"},
            retry_config={"max_retries": 0},
        )

    @property
    def store(self):
        return self.store_of(CONTAINER)

    def put(self, url, data):
        container, key = url.split("/", 3)[2:]
        self.store_of(container).put(key, data, use_multipart=False)

    def get(self, url):
        container, key = url.split("/", 3)[2:]
        return bytes(self.store_of(container).get(key).bytes())

    def make_container(self, name, *, public=False):
        """obstore cannot, so this signs the request itself."""
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        if public:
            headers["x-ms-blob-public-access"] = "container"
        lines = ["PUT", *[""] * 11, *(f"{key}:{value}" for key, value in sorted(headers.items()))]
        text = "\n".join([*lines, f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"])
        signature = base64.b64encode(hmac.digest(base64.b64decode(ACCOUNT_KEY), text.encode(), "sha256"))
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature.decode()}"
        request = urllib.request.Request(
            f"{self.endpoint}/{name}?restype=container", None, headers, method="PUT"
        )
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).close()
        except urllib.error.HTTPError as error:
            error.close()
            if error.code != 409:  # It exists already.
                raise

    def start(self):
        """Start the server, on the same port and data as before."""
        if self._process:
            return
        command = [
            find_azurite(), "--disableTelemetry", "--blobHost", "127.0.0.1", "--blobPort", str(self._port),
            "--skipApiVersionCheck", "--silent", "--location", str(self.folder),
        ]  # fmt: skip
        environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
        log = self.folder / "azurite.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=self.folder, env=environment
            )
        wait_for(lambda: self.make_container(CONTAINER), self._process, log)

    def kill(self):
        """SIGKILL. Azurite saves its list of blobs every 5 s, so it forgets the writes since then."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def stop(self):
        """SIGTERM, at which it saves everything."""
        if self._process:
            self._process.terminate()
            self._process.wait(60)
            self._process = None

    def restart(self):
        self.kill()
        self.start()


_server = None  # One for the whole run, though each module that imports a fixture gets its own copy of it.


@pytest.fixture
def azurite(request, tmp_path_factory, monkeypatch):
    global _server
    pytest.importorskip("obstore", reason="needs the cloud extra")
    if not find_azurite():
        pytest.skip("needs Azurite: run .ci/install-servers")
    if _server is None:
        _server = Azurite(tmp_path_factory.mktemp("azurite"))
        request.config.add_cleanup(_server.kill)
    _server.start()
    set_cloud_variables(monkeypatch, _server.env)
    return _server


@pytest.fixture
def azure_url(azurite):
    return f"az://{CONTAINER}/{uuid.uuid4().hex}"
