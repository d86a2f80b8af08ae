import pytest

from tests.support.datasets import write_numbered
from tests.support.frames import flip
from tests.torch.launch import run_ranks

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
    for rank, sizes in enumerate([(5, 5), (5, 5, 1)]):
        (folder / f"seen-by-{rank}").mkdir()
        for name in "early", "late":
            write_numbered(folder / f"seen-by-{rank}" / name, *sizes)
    return run_ranks("gloo_rank", folder)


def seen(report):
    return [number for step in report["steps"] for number in step]


@pytest.mark.parametrize(("case", "total"), [("uneven", 23), ("single", 101)])
def test_each_record_is_seen_once_an_epoch(ranks, case, total):
    first, second = (seen(rank[case]) for rank in ranks)
    assert sorted(first + second) == list(range(total))
    assert min(len(first), len(second)) > total // 3


@pytest.mark.parametrize("case", ["fork", "spawn", "in the group"])
def test_a_rank_that_listed_other_files_finds_out(ranks, case):
    ((rank, message),) = ((rank, report[case]) for rank, report in enumerate(ranks) if report[case])
    assert f"different files: this one {2 + rank} (" in message  # Whichever asked later.
    assert f"and another {3 - rank} (" in message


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
