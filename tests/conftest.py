import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    if report.skipped and os.environ.get("STREAMREC_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, but STREAMREC_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow", reason="needs TensorFlow, the oracle")


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("STREAMREC_CORPUS")
    if not folder:
        pytest.skip("needs STREAMREC_CORPUS, the folder of real files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def expected(corpus):
    return json.loads((corpus / "expected.json").read_text())
