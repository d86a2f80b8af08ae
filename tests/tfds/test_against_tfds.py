import random

import numpy as np
import pytest

import streamrec as sr
from tests.tfds import oracle
from tests.tfds.folders import NUMBERS, ids, values_of


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []


def test_every_connector_in_both_formats(tfds, tmp_path):
    plain, other = (
        oracle.write_every_connector(tfds, tmp_path / file_format / "1.0.0", 9, 1, file_format)
        for file_format in ("tfrecord", "array_record")
    )
    theirs = oracle.values_of(tfds, plain, "train")
    assert_same(values_of(sr.tfds.load(plain, "train")), theirs)
    assert_same(values_of(sr.tfds.load(other, "train")), theirs)


@pytest.mark.parametrize(("split", "episodes"), [("train", 25), ("val[40%:60%]", 5)])
def test_bridge(tfds, corpus, split, episodes):
    folder = corpus / "tfds" / "bridge_dataset"
    with sr.read_batches(sr.tfds.load(folder, split)) as batches:
        (ours,) = batches
    assert ours.num_rows == episodes
    assert ours["steps/observation/image_0"].values.shape[1:] == (64, 64, 3)
    with_all_steps = oracle.read(tfds, folder / "1.0.0", split).map(
        lambda episode: episode | {"steps": episode["steps"].batch(1 << 10).get_single_element()}
    )
    theirs = list(map(tfds.core.utils.flatten_nest_dict, tfds.as_numpy(with_all_steps)))
    assert (len(theirs), theirs[0].keys()) == (episodes, ours.keys())
    for row, episode in enumerate(theirs):
        for name, expected in episode.items():
            found = ours[name][row]
            if np.asarray(expected).dtype.kind in "OS":
                found = found.encode() if isinstance(found, str) else [text.encode() for text in found]
                assert found == np.asarray(expected, object).tolist(), name
            else:
                np.testing.assert_array_equal(found, expected, name, strict=True)


def test_random_split_expressions(tfds):
    """TFDS says which records of which files it would read, and the fixture's ids follow from that."""
    splits, rng = tfds.builder_from_directory(str(NUMBERS)).info.splits, random.Random(0)
    in_file = {
        path.name: ids(sr.dataset(path, {"id": sr.Fixed("int64")})) for path in NUMBERS.glob("*.tfrecord-*")
    }

    def term():
        unit, largest = rng.choice([("", 40), ("", 6), ("%", 101), ("%", 100), ("shard", 2)])
        bounds = [rng.randint(-largest, largest) + rng.choice([0, 0.5 * (unit == "%")]) for _ in range(2)]
        texts = [rng.choice(["", f"{bound:g}{unit}", f"{bound:g}{unit}"]) for bound in bounds]
        return f"{rng.choice(['train', 'test'])}[{':'.join(texts)}]"

    def picked(term):
        """None where TFDS refuses."""
        try:
            parts = splits[term].file_instructions
        except ValueError:
            return None
        (bounds,) = tfds.core.ReadInstruction.from_spec(term).to_absolute(splits)
        if bounds.to is not None and (bounds.from_ or 0) > bounds.to:
            return None  # Within one shard TFDS takes a negative number of records, which means nothing.
        found = [in_file[part.basename()][part.skip :][: part.take] for part in parts]
        return [number for numbers in found for number in numbers]

    compared = 0
    for _ in range(200):
        split = term()
        if expected := picked(split):
            assert ids(sr.tfds.load(NUMBERS, f"{split}+test[:1]")) == [*expected, 100], split
            compared += 1
        else:
            with pytest.raises(ValueError, match="split "):
                sr.tfds.load(NUMBERS, split)
    assert compared > 60
