import importlib.util

import pytest

from tests.support.datasets import write_numbered
from tests.torch.launch import run_ranks

pytestmark = pytest.mark.timeout(900)  # Two processes and their spawned workers each import PyTorch.

MODES = ["dispatched", "kept"]  # Accelerate's default, and dispatch_batches=False.
CASES = ["plain", "default loader", "shuffled workers", "given rank", "wrapped"]


@pytest.fixture(scope="module")
def accelerated(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("accelerate", "torchdata"))):
        pytest.skip("needs Accelerate and torchdata")
    folder = tmp_path_factory.mktemp("accelerate")
    write_numbered(folder / "data", 31, 0, 52, 19)
    return run_ranks("accelerate_rank", folder)


def flat(*runs):
    return sorted(number for steps in runs for step in steps for number in step)


@pytest.mark.parametrize(
    "case",
    [*(f"{mode} {case}" for mode in MODES for case in CASES), "dispatched spawned", "kept ragged", "split"],
)
def test_each_record_comes_once_in_equal_steps(accelerated, case):
    first, second = (report[case] for report in accelerated)
    assert flat(first, second) == list(range(102))
    assert len(first) == len(second)
    assert max(map(len, first + second)) == (2 if case == "split" else 4)
    assert all(first + second)


def test_a_loader_that_is_not_prepared_shards_by_rank(accelerated):
    assert flat(*(report["unprepared"] for report in accelerated)) == list(range(102))


def test_a_last_step_with_too_few_rows_takes_them_from_the_one_before(accelerated):
    first, second = (report["kept odd"] for report in accelerated)
    assert flat(first, second) == list(range(41))
    assert (first[-1], second[-1]) == ([39], [40])


def test_accelerate_pads_an_odd_last_step_and_takes_the_padding_out_of_metrics(accelerated):
    assert flat(*(report["dispatched odd"] for report in accelerated)) == [0, *range(41)]
    assert [flat(report["gathered"]) for report in accelerated] == [list(range(41))] * 2


def test_a_transform_may_drop_rows(accelerated):
    assert flat(*(report["kept filtered"] for report in accelerated)) == [n for n in range(102) if n % 3]


@pytest.mark.parametrize("mode", MODES)
def test_steps_per_epoch_counts_the_steps_of_each_process(accelerated, mode):
    (length, first), (_, second) = (report[f"{mode} steps"] for report in accelerated)
    assert (length, len(first), len(second)) == (9, 9, 9)
    assert set(flat(first, second)) == set(range(41))


@pytest.mark.parametrize("mode", MODES)
def test_a_stateful_loader_resumes_at_the_next_step(accelerated, mode):
    for report in accelerated:
        rest, whole = report[f"{mode} resumed"]
        assert rest == whole[3:] != []


def test_the_dataset_gives_no_state_that_is_ahead_of_the_loop(accelerated):
    assert "use_stateful_dataloader=True" in accelerated[0]["own state"]


@pytest.mark.parametrize(("case", "words"), [("ragged", "column 'tokens'"), ("filtered", "a step of 5")])
def test_what_dispatching_would_garble_is_refused(accelerated, case, words):
    message = accelerated[0][f"refused {case}"]
    assert words in message
    assert "dispatch_batches=False" in message
