import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.clouds import set_cloud_variables

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# OpenBLAS's idle threads spin as numpy is imported, in each of the many interpreters that the tests start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The tests that use one of these fixtures go to the same xdist worker, so that it is set up only once.
COSTLY_FIXTURES = ("cluster", "s3", "azurite", "corpus_graphs", "tf", "ranks", "accelerated", "large")


def pytest_addoption(parser):
    parser.addoption("--list-passed", metavar="FILE", type=Path, help="write the tests that pass to FILE")
    parser.addoption("--except-passed", metavar="FILE", type=Path, help="leave out the tests listed in FILE")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "xdist_group(name): run on the same xdist worker as others of the name"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The tests spend much of their time waiting, so there are two workers for each core."""
    return min(2 * (os.cpu_count() or 1), 12)


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the marks.
def pytest_collection_modifyitems(config, items):
    if listed := config.getoption("--except-passed"):
        passed = set(json.loads(listed.read_text()))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
    for item in items:
        item.user_properties.append(("id", item.nodeid))  # xdist adds the group's name to `nodeid`.
        group = next((name for name in COSTLY_FIXTURES if name in _fixtures_of(item)), None)
        if group and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


def _fixtures_of(item):
    """Their names. A fixture that is given the parameter "s3" or "s3fs" asks for the server as it runs."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_on_s3 = any(isinstance(value, str) and value in ("s3", "s3fs") for value in parameters)
    return [*item.fixturenames, "s3"] if is_on_s3 else item.fixturenames


def pytest_terminal_summary(terminalreporter, config):
    if listed := config.getoption("--list-passed"):
        reports = terminalreporter.getreports("passed")
        listed.write_text(json.dumps([dict(report.user_properties)["id"] for report in reports]))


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


@pytest.fixture(scope="session", autouse=True)
def _offline():
    """No test lets a client look for a real storage, token or metadata endpoint."""
    with pytest.MonkeyPatch.context() as patch:
        set_cloud_variables(patch, {})
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Notes of which destinations are on mounts stay out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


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
