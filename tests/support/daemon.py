"""`streamrec serve` as a real process."""

import http.client
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager


class Served:
    def __init__(self, config):
        self._config = config
        self._log = config.with_suffix(".log")
        command = [sys.executable, "-m", "streamrec", "serve", config, "--listen", "127.0.0.1:0"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)
        return result

    def get(self, page):
        port = self.until(lambda: re.search(r"listening on http://127\.0\.0\.1:(\d+)", self.log))[1]
        with closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)) as connection:
            connection.request("GET", page)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def metrics(self, pipeline):
        """Those of one pipeline, without the prefix of their names. A second label's value follows a dot."""
        from prometheus_client.parser import text_string_to_metric_families

        def others(labels):
            return [value for name, value in labels.items() if name != "pipeline"]

        return {
            ".".join([sample.name.removeprefix("streamrec_"), *others(sample.labels)]): sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.labels.get("pipeline") == pipeline
        }

    def until_metric(self, pipeline, name, value):
        self.until(lambda: self.metrics(pipeline).get(name) == value)

    def reload(self, text):
        """Return once the daemon has taken or refused this config."""
        count = self.metrics(None)["reloads_total"]
        self._config.write_text(text)
        self.process.send_signal(signal.SIGHUP)
        self.until_metric(None, "reloads_total", count + 1)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        assert self.process.wait(180) == 0, self.log


@contextmanager
def served(config, text=None):
    if text is not None:
        config.write_text(text)
    daemon = Served(config)
    try:
        yield daemon
    finally:
        daemon.process.kill()
        daemon.process.wait()
