"""A real rclone mount of the S3 server, which tests may kill. `.ci/install-servers` installs rclone."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.s3 import ACCESS_KEY, BUCKET, SECRET_KEY, S3Mount, wait_for


def find_rclone():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return shutil.which("rclone") or shutil.which(cache / "streamrec/rclone/bin/rclone")


class RcloneMount(S3Mount):
    def start(self):
        """Mount with the flags that docs/sources.md gives, after clearing away a dead mount."""
        self.close()
        config, log = self._folder / "rclone.conf", self._folder / "rclone.log"
        config.write_text(
            f"[tests]\ntype = s3\nprovider = SeaweedFS\nendpoint = {self._server.endpoint}\n"
            f"access_key_id = {ACCESS_KEY}\nsecret_access_key = {SECRET_KEY}\nno_check_bucket = true\n"
        )
        command = [
            find_rclone(), "mount", f"tests:{BUCKET}", self.root, "--config", config,
            "--cache-dir", self._folder / "cache", "--vfs-cache-mode", "off", "--dir-cache-time", "1s",
        ]  # fmt: skip
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        wait_for((self.root / "probe").stat, self._process, log)

    restart = start


@pytest.fixture
def rclone_mount(s3, s3_url, tmp_path_factory):
    if not (find_rclone() and shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK)):
        pytest.skip("needs rclone, fuse3 and /dev/fuse: run .ci/install-servers")
    mount = RcloneMount(s3, tmp_path_factory.mktemp("rclone"), s3_url)
    try:
        mount.start()
        yield mount
    finally:
        mount.close()
