"""Images stay encoded through a dataset's stages, and are decoded into the batches."""

import numpy as np
import pytest

import streamrec as sr
from streamrec.decode import _pixels
from tests.support.corpora import ids_of, read
from tests.support.images import picture, png, write_images

SPECS = {"id": sr.Fixed("int64"), "image": sr.Image((4, 5, 3))}


def test_only_the_rows_that_are_delivered_are_decoded(tmp_path, monkeypatch):
    pixels, decoded, decode_file = [picture(n, 4, 5) for n in range(20)], [], _pixels.decode_file
    write_images(tmp_path / "a", list(map(png, pixels)))
    monkeypatch.setattr(_pixels, "decode_file", lambda *args: decoded.append(decode_file(*args)))

    def evens(batch):
        assert isinstance(batch["image"], sr.EncodedImages)
        return {"frame": batch["image"].take(batch["id"] % 2 == 0)}

    data = sr.mix([sr.dataset(tmp_path / "a", SPECS).map(evens)] * 2)
    assert data.count() == 20 and not decoded
    with sr.read_batches(data, batch_size=4, skip=2) as stream:
        frames = np.concatenate([batch["frame"] for batch in stream])
    assert np.array_equal(frames, np.repeat(pixels[2::2], 2, axis=0)) and len(decoded) == 18


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_frames_of_episodes_are_flattened_with_windows(tmp_path, shuffle):
    episodes = [[picture(10 * id + step, 4, 5) for step in range(id + 1)] for id in range(5)]
    write_images(tmp_path / "a", [list(map(png, frames)) for frames in episodes])
    specs = {"id": sr.Fixed("int64"), "image": sr.VarLen(SPECS["image"])}
    data = sr.dataset(tmp_path / "a", specs).flatten("image", {"image": [-1, 0]})
    rows, _ = read(data, batch_size=4, shuffle=shuffle)
    assert sorted((row["id"], row["image"]) for row in rows) == sorted(
        (id, [frames[max(step - 1, 0)].tolist(), frames[step].tolist()])
        for id, frames in enumerate(episodes)
        for step in range(id + 1)
    )


def test_broken_images_meet_on_error_and_batches_stay_full(tmp_path):
    bad = [0, 5, 6, 7, 8, 9, 10, 17, 29]
    records = write_images(tmp_path / "a", [b"?" if n in bad else png(picture(n, 4, 5)) for n in range(30)])
    data, good, skips = sr.dataset(tmp_path / "a", SPECS).map(dict), sorted({*range(30)} - {*bad}), []
    options = {"batch_size": 4, "on_error": "skip", "on_skip": skips.append}
    with sr.read_batches(data, **options) as stream:
        assert [batch["id"].tolist() for batch in stream] == [good[n : n + 4] for n in range(0, 21, 4)]
    assert [skip.payload for skip in skips] == [records[n] for n in bad]

    starts, rows, more, cursor = [skip.start for skip in skips], [], True, None
    skips.clear()
    while more:
        more, cursor = read(data, resume=cursor, batches=1, **options)
        rows += more
    assert [row["id"] for row in rows] == good and [skip.start for skip in skips] == starts

    assert ids_of(data, max_errors=9, **options) == good
    with pytest.raises(sr.LimitError, match="max_errors=8"):
        read(data, max_errors=8, **options)
    with sr.read_batches(data, batch_size=8, skip=1) as stream:
        assert next(stream)["id"].tolist() == [1, 2, 3, 4]
        with pytest.raises(sr.DecodeError, match="feature 'image'") as caught:
            next(stream)
    assert (caught.value.path, caught.value.offset) == (str(tmp_path / "a"), starts[1])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("has_stages", [False, True])
def test_each_epoch_of_a_repeated_read_has_crops_of_its_own(tmp_path, shuffle, has_stages):
    write_images(tmp_path / "a", [png(picture(0))] * 7)
    data = sr.dataset(tmp_path / "a", {"image": sr.Image(resize=(3, 3), crop="random")})
    data, options = data.map(dict) if has_stages else data, {"batch_size": 5, "shuffle": shuffle}
    whole, _ = read(data, repeat=3, **options)
    assert len(set(map(str, whole))) == 21
    assert whole == [row for epoch in range(3) for row in read(data, epoch=epoch, **options)[0]]
    cursor = read(data, repeat=3, batches=2, **options)[1]
    assert read(data, repeat=3, resume=cursor, **options)[0] == whole[10:]
