import numpy as np
import pytest

import streamrec as sr
from examples import robot_loader
from tests.tfds.folders import ROBOTS

# In the fixture, an action starts with the numbers of its episode and its step. A frame's red is 20 times the
# first, and its green 20 times the second. Episodes 0 and 5 have no instruction.
STEPS = [(episode, step) for episode in (1, 2, 3, 4, 6, 7, 8, 9) for step in range(3 + episode % 4)]


def test_each_step_has_its_own_frames_and_actions():
    with sr.read_batches(robot_loader.mixture(ROBOTS), shuffle=True, seed=0) as batches:
        (batch,) = batches
    assert batch["steps/image"].shape == (2 * len(STEPS), 2, 224, 224, 3)
    normal = batch["steps/action"]
    np.testing.assert_allclose([normal[:, 0].mean(0), normal[:, 0].std(0)], [[0] * 7, [1] * 7], atol=1e-5)
    actions = (normal[..., :2] * np.std(STEPS, 0) + np.mean(STEPS, 0)).round()
    frames = (batch["steps/image"][:, :, 100, 100, :2] / 20).round()
    seen = []
    for row, instruction in enumerate(batch["steps/instruction"]):
        robot, episode, step = instruction.split()[0], int(instruction.split()[1]), int(actions[row, 0, 1])
        last = 2 + episode % 4
        assert frames[row].tolist() == [[episode, max(step - 1, 0)], [episode, step]]
        assert actions[row].tolist() == [[episode, min(step + ahead, last)] for ahead in range(16)]
        assert batch["steps/image_mask"][row].tolist() == [step > 0, True]
        assert batch["steps/action_mask"][row].tolist() == [step + ahead <= last for ahead in range(16)]
        seen.append((robot, episode, step))
    assert sorted(seen) == [(robot, *step) for robot in ("bridge", "rt1") for step in STEPS] != seen


def test_the_robots_are_mixed_70_to_30():
    instructions = robot_loader.mixture(ROBOTS).map(lambda batch: {"text": batch["steps/instruction"]})
    with sr.read_batches(instructions, batch_size=200, shuffle=True, repeat=True, limit=200) as batches:
        assert abs(sum(text.startswith("bridge") for text in next(batches)["text"]) - 140) <= 1


def test_it_feeds_pytorch_and_resumes_exactly(capsys):
    pytest.importorskip("torchdata", reason="needs PyTorch and torchdata")
    robot_loader.main(ROBOTS)
    assert (
        capsys.readouterr().out == "images (8, 2, 224, 224, 3), actions (8, 16, 7)\nresumed exactly: True\n"
    )
