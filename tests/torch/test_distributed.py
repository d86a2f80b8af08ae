import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.datasets import write_numbered
from tests.support.frames import flip

pytest.importorskip("torch", reason="needs the torch extra")
# Two ranks and four spawned workers each import PyTorch.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_numbered(folder / "uneven", 10, 13)
    write_numbered(folder / "single", 101)
    first, *_ = write_numbered(folder / "damaged", 8, 8, 8, 8)
    first.write_bytes(flip(first.read_bytes(), 14))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings = {"stdout": subprocess.PIPE, "env": environment, "cwd": Path(__file__).parents[2]}
    command = [sys.executable, "-m", "tests.torch.gloo_rank"]
    processes = [subprocess.Popen([*command, str(rank), folder], **settings) for rank in range(2)]
    try:
        return [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def seen(report):
    return [number for step in report["steps"] for number in step]


@pytest.mark.parametrize(("case", "total"), [("uneven", 23), ("single", 101)])
def test_each_record_is_seen_once_an_epoch(ranks, case, total):
    first, second = (seen(rank[case]) for rank in ranks)
    assert sorted(first + second) == list(range(total))
    assert min(len(first), len(second)) > total // 3


def test_short_shards_wrap(ranks):
    reports = [rank["wrapping"] for rank in ranks]
    assert {*seen(reports[0]), *seen(reports[1])} == set(range(23))
    for report in reports:
        assert (len(report["steps"]), report["stopped"]) == (9, 0)
        assert report["wraps"] >= 2
        assert report["repeated_rows"] == len(seen(report)) - len(set(seen(report)))


def test_long_shards_stop(ranks):
    reports = [rank["stopping"] for rank in ranks]
    assert [(len(report["steps"]), report["stopped"], report["wraps"]) for report in reports] == [
        (3, 2, 0)
    ] * 2
    assert len({*seen(reports[0]), *seen(reports[1])}) == 24


def test_a_skip_on_one_rank_leaves_the_steps_equal(ranks):
    assert [len(rank["damaged"]["steps"]) for rank in ranks] == [4, 4]
    assert sorted(rank["damaged"]["skips"] for rank in ranks) == [0, 1]
