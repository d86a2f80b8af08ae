import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec.daemon._config import load_config
from tests.support.daemon import served
from tests.support.frames import frames
from tests.support.s3 import s3_variables, set_cloud_variables
from tests.support.sinks import append, delta_rows
from tests.support.storage import write_files

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/daemon"


@pytest.fixture
def yaml():
    return pytest.importorskip("yaml", reason="needs PyYAML")


def test_the_example_runs_and_has_the_metrics_that_alerts_and_docs_name(tmp_path, yaml):
    import pyarrow.parquet

    pytest.importorskip("deltalake", reason="needs the delta extra")
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    examples = sr.encode_examples({"label": np.array([0, 1, 1]), "tokens": np.ones((3, 2), np.int64)})
    write_files(tmp_path, ["incoming/clicks/a.tfrecord"], frames(examples))
    upload = append(tmp_path / "uploads/day=2026-01-31/a.tfrecord", [7, 8, 9])
    with served(tmp_path / "streamrec.toml") as daemon:
        for pipeline in ("clicks", "views", "archive", "positives"):
            daemon.until_metric(pipeline, "records_total", 3)
        offered = set(re.findall(r"^# TYPE (streamrec_\w+)", daemon.get("/metrics")[1], re.MULTILINE))
        daemon.stop()
    assert pyarrow.parquet.read_table(tmp_path / "out/clicks")["label"].to_pylist() == [0, 1, 1]
    assert [(row["id"], row["day"]) for row in delta_rows(tmp_path / "out/views")] == [
        ([number], "2026-01-31") for number in (7, 8, 9)
    ]
    assert not upload.exists() and (tmp_path / "ingested/day=2026-01-31/a.tfrecord").exists()
    assert sr.count_records(tmp_path / "out/archive") == 3
    assert "[positives] labels: {1: 2}" in daemon.log

    [group] = yaml.safe_load((EXAMPLES / "alerts.yaml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"streamrec_\w+", rule["expr"])}
    assert used and used <= offered
    assert set(re.findall(r"`(streamrec_\w+)`", (ROOT / "docs/daemon.md").read_text())) == offered


def test_the_manifest_agrees_with_its_config(tmp_path, yaml, monkeypatch):
    pytest.importorskip("obstore", reason="needs the cloud extra")
    pytest.importorskip("deltalake", reason="needs the delta extra")
    set_cloud_variables(monkeypatch, s3_variables("http://127.0.0.1:9"))  # Loading sends no request.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    config_map, service, pods = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    [(name, text)] = config_map["data"].items()
    (tmp_path / name).write_text(text)
    pod = pods["spec"]["template"]["spec"]
    [container] = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "1"))
    config = load_config(tmp_path / name)
    assert container["command"][-1] == f"{container['volumeMounts'][0]['mountPath']}/{name}"
    assert config.address == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert config.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    assert config.jobs[0].options["shard"] == (1, pods["spec"]["replicas"])
    assert pods["spec"]["serviceName"] == service["metadata"]["name"]

    (tmp_path / name).write_text(text.replace('/2"', '/3"').replace("\n# ", "\n"))
    assert len(load_config(tmp_path / name).jobs[0].options["start_from"]) == pods["spec"]["replicas"]


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze: run .ci/install-servers")
    unit = tmp_path / "streamrec.service"
    unit.write_text(
        (EXAMPLES / unit.name).read_text().replace("/opt/streamrec/bin/streamrec", sys.executable)
    )
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
