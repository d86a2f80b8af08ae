"""A robot policy's loader: Bridge and RT-1, mixed step by step. Needs the `torch` and `images` extras.

python examples/robot_loader.py ~/tensorflow_datasets
"""

import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np

import streamrec as sr

CAMERA = sr.Image(resize=(224, 224))
# Each step gets the frame before it and its own, and the 16 actions that start with its own.
WINDOWS = {"steps/image": range(-1, 1), "steps/action": range(16)}
# What each data set calls its camera, its instruction and the parts of its action.
COLUMNS = {
    "bridge_dataset": ("steps/observation/image_0", "steps/language_instruction", ["steps/action"]),
    "fractal20220817_data": (
        "steps/observation/image",
        "steps/observation/natural_language_instruction",
        [
            "steps/action/world_vector",
            "steps/action/rotation_delta",
            "steps/action/gripper_closedness_action",
        ],
    ),
}


def in_common_form(camera, instruction, actions, episodes):
    """The episodes that have an instruction, with the same columns for every robot."""
    episodes = episodes.take([any(texts) for texts in episodes[instruction].tolist()])
    action = np.concatenate([episodes[name].values for name in actions], axis=1)
    return {
        "steps/image": episodes[camera],
        "steps/instruction": episodes[instruction],
        "steps/action": sr.Ragged(action, episodes[camera].row_splits),
    }


def action_statistics(episodes):
    only_actions = episodes.map(lambda batch: {"action": batch["steps/action"]})  # So no image is decoded.
    with sr.read_batches(only_actions, batch_size=16) as batches:
        actions = np.concatenate([batch["action"].values for batch in batches])
    return actions.mean(0, np.float64), actions.std(0, np.float64) + 1e-8


def normalised(mean, deviation, episodes):
    action = episodes["steps/action"]
    values = ((action.values - mean) / deviation).astype(np.float32)
    return {**episodes, "steps/action": sr.Ragged(values, action.row_splits)}


def steps_of(folder):
    camera, instruction, actions = COLUMNS[folder.name]
    episodes = sr.tfds.load(folder, "train", [*actions, {camera: CAMERA, instruction: sr.VarLen("string")}])
    episodes = episodes.map(partial(in_common_form, camera, instruction, actions))
    return episodes.map(partial(normalised, *action_statistics(episodes))).flatten("steps", WINDOWS)


def mixture(data_dir):
    return sr.mix([steps_of(data_dir / name) for name in COLUMNS], weights=[0.7, 0.3])


def main(data_dir):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from streamrec.torch import Dataset

    steps = mixture(data_dir)

    def new_loader():
        return StatefulDataLoader(Dataset(steps, batch_size=8, shuffle=True, seed=0, repeat=True), None)

    loader = new_loader()
    batches = iter(loader)
    for batch in itertools.islice(batches, 10):
        image, action = batch["steps/image"], batch["steps/action"]  # The training step goes here.
    print(f"images {tuple(image.shape)}, actions {tuple(action.shape)}")

    resumed = new_loader()
    resumed.load_state_dict(loader.state_dict())  # That state belongs in the model's checkpoint.
    pairs = itertools.islice(zip(batches, resumed, strict=True), 10)
    is_exact = all(a[name].equal(b[name]) for a, b in pairs for name in WINDOWS)
    print(f"resumed exactly: {is_exact}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
