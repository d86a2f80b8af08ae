"""The spec Image: its pixels, its crops, and broken files."""

import asyncio
import io
import json
import pickle
import re
import struct
import threading

import numpy as np
import pytest

import streamrec as sr
from streamrec.decode import _image_codecs, _pixels
from streamrec.decode._choose import make_decoder
from streamrec.decode._schema import schema_document
from streamrec.engine import _scheduler
from tests.support.images import chunk, jpeg, picture, png, write_images
from tests.support.kernels import kernel  # noqa: F401

ID = sr.Fixed("int64")


def read(path, spec, **options):
    with sr.read_batches(path, {"id": ID, "image": spec}, **options) as batches:
        return list(batches)


def by_id(batches):
    return {int(n): image for batch in batches for n, image in zip(batch["id"], batch["image"], strict=True)}


@pytest.fixture
def decode(tmp_path):
    def decode(files, spec, **options):
        write_images(tmp_path / "images.tfrecord", files)
        (batch,) = read(tmp_path / "images.tfrecord", spec, batch_size=len(files), **options)
        return batch["image"]

    return decode


def pngs():
    colours = np.random.default_rng(0).bytes(768)
    files = {
        f"{channels} channels of {np.dtype(dtype)}, {interlaced=}": png(
            picture(channels, channels=channels, dtype=dtype), interlaced=interlaced
        )
        for channels in (1, 2, 3, 4)
        for dtype in (np.uint8, np.uint16)
        for interlaced in (False, True)
    }
    for bits in 1, 2, 4, 8:
        values, palette = picture(bits, channels=1) >> 8 - bits, chunk(b"PLTE", colours[: 3 << bits])
        files[f"grey of {bits} bits"] = png(values, bits=bits)
        files[f"palette of {bits} bits"] = png(values, palette, bits=bits, palette=True)
        clear = chunk(b"tRNS", b"\x07\x80")
        files[f"clear palette of {bits} bits"] = png(values, palette, clear, bits=bits, palette=True)
    grey, colour = picture(0, channels=1), picture(0)
    files["a clear grey"] = png(grey, chunk(b"tRNS", grey[0, 0].astype(">u2").tobytes()))
    files["a clear colour"] = png(colour, chunk(b"tRNS", colour[0, 0].astype(">u2").tobytes()))
    files["gamma"] = png(colour, chunk(b"gAMA", struct.pack(">I", 45455)))
    files["sRGB"] = png(colour, chunk(b"sRGB", b"\0"))
    files["a palette in sRGB"] = png(grey, chunk(b"sRGB", b"\0"), chunk(b"PLTE", colours), palette=True)
    files["a bad profile"] = png(colour, chunk(b"iCCP", b"name\0\0not zlib"))
    return files


def jpegs():
    pillow = pytest.importorskip("PIL.Image", reason="needs pillow")

    def saved(pixels, mode, **options):
        file = io.BytesIO()
        pillow.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()).save(file, "JPEG", **options)
        return file.getvalue()

    files = {name: jpeg(picture(1), name) for name in ("444", "422", "420", "440", "411")}
    plain, inks = files["420"], saved(picture(4, channels=4), "CMYK")
    scan = plain.index(b"\xff\xda")
    return files | {
        "grey": jpeg(picture(2, channels=1)),
        "one pixel": jpeg(picture(2, 1, 1)),
        "progressive": saved(picture(3), "RGB", progressive=True),
        "restarts": saved(picture(3), "RGB", restart_marker_rows=1),
        "stored as RGB": saved(picture(3), "RGB", keep_rgb=True),
        "a thumbnail": saved(picture(3), "RGB", exif=b"Exif\0\0" + jpeg(picture(5, 8, 8))),
        "CMYK": inks,
        "CMYK, not inverted": inks.replace(b"Adobe", b"Other"),
        "bytes after the end": plain + b"more",
        "an unknown version": plain.replace(b"JFIF\0\1", b"JFIF\0\7"),
        "padding before the end": plain[:-2] + bytes(20) + plain[-2:],
        "stray bytes": plain[:scan] + b"\1\2\3" + plain[scan:],
    }


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [None, 1, 3, 4])
def test_pixels_equal_those_of_tensorflow(tf, decode, channels, dtype, caplog):
    files = pngs() | jpegs()
    found = decode(list(files.values()), sr.Image((None, None, channels), dtype))
    assert not caplog.records
    differing, refused = [], set()
    for (name, file), pixels in zip(files.items(), found, strict=True):
        try:
            expected = tf.io.decode_image(file, channels or 0, dtype).numpy()
        except tf.errors.InvalidArgumentError:
            refused.add(name)
            continue
        if channels == 4 and re.fullmatch("(grey|palette) of [124] bits", name):
            expected[..., 3] = np.iinfo(dtype).max  # TensorFlow adds an alpha of 1, 3 or 15.
        if expected.dtype != pixels.dtype or not np.array_equal(expected, pixels):
            differing.append(name)
    assert differing == []
    assert refused <= {4: set(jpegs()), 1: {"CMYK", "CMYK, not inverted"}}.get(channels, set())


def test_real_frames_equal_those_of_tensorflow(tf, corpus):
    path, name = next(corpus.glob("tfds/**/*.tfrecord*")), "steps/observation/image_0"
    with sr.read_batches(path, {name: sr.VarLen("bytes")}, limit=1) as files:
        expected = [tf.io.decode_image(file, 3) for batch in files for file in batch[name].values]
    with sr.read_batches(path, {name: sr.VarLen(sr.Image())}, limit=1) as batches:
        (found,) = [batch[name].values.stack() for batch in batches]
    assert len(found) > 1 and np.array_equal(found, expected)


@pytest.mark.parametrize("size", [(37, 53), (16, 16), (80, 7), (1, 1), (74, 106)])
def test_resize_is_that_of_tensorflow(tf, decode, size, kernel):  # noqa: F811
    for channels, dtype in (1, np.uint8), (2, np.uint16), (3, np.uint8), (4, np.uint8):
        pixels = picture(0, channels=channels, dtype=dtype)
        (found,) = decode([png(pixels)], sr.Image((None, None, channels), dtype, resize=size))
        error = np.abs(found - tf.image.resize(pixels, size).numpy()).max()
        assert error <= (0.53 if dtype == np.uint8 else 0.5 + 1e-6 * np.iinfo(dtype).max)


def test_depth_is_read_from_the_bytes_of_an_rgba_png(decode, kernel):  # noqa: F811
    depth = np.random.default_rng(0).random((4, 6, 1), np.float32)
    files = [png(depth.view(np.uint8))]
    assert np.array_equal(decode(files, sr.Image((4, 6, 1), "float32"))[0], depth)
    halved = decode(files, sr.Image((4, 6, 1), "float32", resize=(2, 3)))[0]
    assert np.allclose(halved, depth.reshape(2, 2, 3, 2, 1).mean((1, 3)))


def test_the_kind_of_column_follows_from_the_spec(decode):
    pixels = [picture(n) for n in range(3)]
    files = [png(p) for p in pixels]
    assert isinstance(each := decode(files, sr.Image()), sr.Arrays)
    dense = decode(files, sr.Image((37, 53, 3)))
    assert dense.flags.writeable and np.array_equal(dense, pixels) and np.array_equal(each.stack(), pixels)
    clips = decode([files[:2], [], files[2:]], sr.VarLen(sr.Image((37, 53, 3))))
    assert clips.row_splits.tolist() == [0, 2, 2, 3] and np.array_equal(clips.values, pixels)


def test_the_steps_of_a_sequence_are_decoded(tmp_path):
    pixels = [picture(n) for n in range(3)]
    steps = {"frames": [[png(pixels[0])], [png(pixels[1]), png(pixels[2])]]}
    with sr.RecordWriter(tmp_path / "a") as writer:
        writer.write_many(sr.encode_examples({"id": [0, 1]}, sequence=steps))
    with sr.read_batches(tmp_path / "a", sr.SequenceExample({}, {"frames": sr.Image((37, 53, 3))})) as read:
        (frames,) = [batch["frames"] for batch in read]
    assert frames.row_splits.tolist() == [0, 1, 3] and np.array_equal(frames.values, pixels)


def test_a_central_crop_keeps_the_proportions(decode):
    wide, tall = picture(0, 10, 30), picture(1, 31, 20)
    found = decode([png(wide), png(tall)], sr.Image(resize=(10, 20), crop="center"))
    assert np.array_equal(found, [wide[:, 5:25], tall[10:20]])


def coordinates(height, width):
    """Each pixel holds its own row and column."""
    return png(np.stack(np.mgrid[:height, :width], axis=-1).astype(np.uint8))


def test_random_crops_have_the_usual_distribution(decode, kernel):  # noqa: F811
    found = decode([coordinates(60, 60)] * 400, sr.Image((60, 60, 2), resize=(64, 64), crop="random"))
    first, last = found[:, 0, 0].astype(int), found[:, -1, -1].astype(int)
    heights, widths = (np.abs(last - first) + 1).T
    areas, ratios = heights * widths / 3600, widths / heights
    assert 0.07 < areas.min() < 0.12 and areas.max() > 0.9 and 0.42 < areas.mean() < 0.55
    assert 0.7 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.43
    assert 160 < (first[:, 1] > last[:, 1]).sum() < 240 and (first[:, 0] < last[:, 0]).all()
    assert np.allclose((first + last).mean(0) / 2, 29.5, atol=2)


def test_a_crop_follows_from_the_row_and_the_seed(tmp_path):
    write_images(path := tmp_path / "a", [jpeg(picture(0))] * 24)
    spec = sr.Image(resize=(8, 8), crop="random")

    def crops(**options):
        return {n: image.tobytes() for n, image in by_id(read(path, spec, **options)).items()}

    expected = crops(batch_size=24, workers=1, seed=1)
    assert len(set(expected.values())) == 24
    assert crops(batch_size=5, workers=4, seed=1, shuffle=True) == expected
    cursor = read(path, spec, batch_size=10, seed=1)[0].cursor
    assert crops(batch_size=3, seed=1, resume=cursor) == {n: expected[n] for n in range(10, 24)}
    for others in crops(seed=2), crops(seed=1, epoch=1):
        assert not set(others.values()) & set(expected.values())


def test_the_frames_of_a_row_share_their_crop(decode):
    clips = decode([[jpeg(picture(0))] * 3] * 2, sr.VarLen(sr.Image(resize=(8, 8), crop="random")))
    assert all((clip == clip[0]).all() for clip in clips) and (clips[0] != clips[1]).any()


def claiming(height, width):
    file = jpeg(picture(0))
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]


GOOD = jpeg(picture(0))
BROKEN = {
    "found no bytes": b"",
    "found a GIF file": b"GIF89a" + bytes(20),
    "bytes that start with b'<html>'": b"<html>",
    "header is damaged or cut short": GOOD[:40],
    "the JPEG cannot be decoded": GOOD[:-200],
    "the JPEG cannot be decoded: .*premature end": GOOD[:-200] + b"\xff\xd9",
    "the PNG cannot be decoded": png(picture(0))[:-200],
    "the PNG cannot be decoded: ": png(picture(0)).replace(b"IDATx", b"IDATy"),
    "has no pixels": claiming(0, 53),
    r"are \(37, 53\), found \(53, 37\)": jpeg(picture(0, 53, 37)),
    "bytes are too few for an image of 11000 by 11000": claiming(11000, 11000),
    "60000 by 60000 is past the limit of 134217728 pixels": claiming(60000, 60000),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_image_is_named_after_the_rows_before_it(tmp_path, message):
    records = write_images(path := tmp_path / "a", [GOOD, GOOD, BROKEN[message], GOOD, b""])
    seen = []
    with (
        pytest.raises(sr.LimitError if "limit" in message else sr.DecodeError, match=message) as caught,
        sr.read_batches(path, {"id": ID, "image": sr.Image((37, 53, 3))}) as batches,
    ):
        for batch in batches:
            seen += batch["id"].tolist()
    place = caught.value.path, caught.value.offset, caught.value.index
    assert seen == [0, 1] and place == (str(path), len(records[0]) + len(records[1]) + 32, 2)
    assert "feature 'image'" in str(caught.value)


@pytest.mark.parametrize("shuffle", [False, True])
def test_broken_images_are_skipped_and_batches_stay_full(tmp_path, shuffle):
    pixels = [picture(n) for n in range(20)]
    files = [[png(p)] for p in pixels]
    bad = {0: [BROKEN["the JPEG cannot be decoded"]], 3: [GOOD, GOOD], 4: [b""], 19: [claiming(60000, 60000)]}
    records = write_images(tmp_path / "a", [bad.get(n, file) for n, file in enumerate(files)])
    skips = []
    options = {"batch_size": 8, "on_error": "skip", "on_skip": skips.append, "shuffle": shuffle}
    batches = read(tmp_path / "a", sr.Image((37, 53, 3)), **options)
    assert [batch.num_rows for batch in batches] == [8, 8]
    assert sorted(found := by_id(batches)) == [n for n in range(20) if n not in bad]
    assert all(np.array_equal(image, pixels[n]) for n, image in found.items())
    assert sorted((skip.error.index, skip.payload) for skip in skips) == [(n, records[n]) for n in bad]


def test_ingest_stores_pixels_and_reports_broken_images(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
    records = write_images(tmp_path / "a", [GOOD, GOOD[:-200], GOOD])
    specs, sink = {"id": ID, "image": sr.Image(resize=(4, 4))}, sr.sinks.Parquet(tmp_path / "out")
    skips = []
    asyncio.run(sr.ingest(tmp_path / "a", sink, specs, on_error="skip", on_skip=skips.append))
    assert [(skip.payload, skip.start) for skip in skips] == [(records[1], len(records[0]) + 16)]
    stored = parquet.read_table(tmp_path / "out").to_pydict()
    assert stored["id"] == [0, 2] and np.shape(stored["image"]) == (2, 4, 4, 3)


def test_damaged_files_are_decoded_or_rejected_and_nothing_else(tmp_path):
    rng, files = np.random.default_rng(0), []
    for file in [GOOD, *list(pngs().values())[::3]] * 30:
        damaged = bytearray(file)
        for place in rng.integers(0, rng.choice([40, 200, len(file)]), 2):
            damaged[place % len(file)] = rng.integers(256)
        files.append(bytes(damaged))
    write_images(tmp_path / "a", files)
    skips = []
    batches = read(tmp_path / "a", sr.Image(resize=(4, 4)), on_error="skip", on_skip=skips.append)
    assert skips and len(by_id(batches)) + len(skips) == len(files)


def rows_that_decode(path, files):
    write_images(path, files)
    return by_id(read(path, sr.Image(), on_error="skip", on_skip=lambda skip: None))


@pytest.mark.parametrize("name", ["420", "progressive", "restarts", "a thumbnail"])
def test_a_cut_jpeg_is_rejected_unless_only_its_end_marker_is_missing(tmp_path, name):
    whole = jpegs()[name]
    found = rows_that_decode(tmp_path / "a", [whole[:size] for size in range(len(whole) + 1)])
    assert {len(whole) - 2, len(whole)} <= found.keys()
    assert min(found) >= len(whole) - 2
    assert all(np.array_equal(pixels, found[len(whole)]) for pixels in found.values())


@pytest.mark.parametrize("name", ["420", "an unknown version", "stray bytes"])
def test_a_cut_jpeg_is_rejected_although_it_was_given_an_end_or_filled_with_zeros(tmp_path, name):
    whole = jpegs()[name]
    cuts = [whole[:size] for size in range(len(whole) - 3)]
    files = [whole, *(cut + ending for cut in cuts for ending in (b"\xff\xd9", bytes(5000)))]
    assert list(rows_that_decode(tmp_path / "a", files)) == [0]


def test_a_code_that_no_table_has_is_noticed_in_a_small_jpeg(tmp_path):
    scan = GOOD.index(b"\xff\xda") + 14
    write_images(tmp_path / "a", [GOOD[:scan] + b"\xff\0" * 2 + GOOD[scan + 4 :]])
    with pytest.raises(sr.DecodeError, match="bad Huffman code"):
        read(tmp_path / "a", sr.Image())


def test_a_transform_gets_pixels_also_when_it_is_tried_again(tmp_path):
    write_images(tmp_path / "a", [GOOD] * 6)
    spec = sr.Image(resize=(8, 8), crop="random")

    def transform(batch):
        assert 3 not in batch["id"]
        return {"id": batch["id"], "image": batch["image"] / 2}

    found = by_id(read(tmp_path / "a", spec, transform=transform, on_error="skip", on_skip=lambda skip: None))
    expected = by_id(read(tmp_path / "a", spec))
    assert list(found) == [0, 1, 2, 4, 5] and all((2 * found[n] == expected[n]).all() for n in found)


def test_the_workers_share_the_images_of_one_batch(decode, monkeypatch):
    together = threading.Barrier(3, timeout=60)

    def decode_file(*arguments):
        together.wait()
        _image_codecs.decode_file(*arguments)

    monkeypatch.setattr(_pixels, "decode_file", decode_file)
    pixels = [picture(n) for n in range(6)]
    assert np.array_equal(decode([png(p) for p in pixels], sr.Image((37, 53, 3)), workers=3), pixels)


def test_pixels_count_towards_the_memory_limit(tmp_path, monkeypatch):
    write_images(tmp_path / "a", [png(np.zeros((8, 8, 3), np.uint8))] * 40)
    decoded, ahead = [], []
    monkeypatch.setattr(_pixels, "decode_file", lambda *arguments: decoded.append(1))
    specs = {"image": sr.Image(resize=(1024, 1024))}
    with sr.read_batches(tmp_path / "a", specs, batch_size=1, workers=16, memory_limit=32 << 20) as batches:
        ahead = [len(decoded) - number for number, _ in enumerate(batches, 1)]
    assert len(ahead) == 40 and max(ahead) * (3 << 20) <= 16 << 20


def test_images_that_wait_to_be_resized_count_too(tmp_path, monkeypatch):
    write_images(tmp_path / "a", [jpeg(np.zeros((1024, 1024, 3), np.uint8))] * 24)
    running, counts = [], []

    def decode_file(*arguments):
        running.append(1)
        counts.append(len(running))
        _image_codecs.decode_file(*arguments)
        running.pop()

    monkeypatch.setattr(_pixels, "decode_file", decode_file)
    read(tmp_path / "a", sr.Image(resize=(4, 4)), batch_size=8, workers=8, memory_limit=16 << 20)
    assert len(counts) == 24 and max(counts) <= 2


def test_few_batches_of_large_images_are_decoded_ahead_after_small_ones(tmp_path, monkeypatch):
    small, large = jpeg(picture(0, 64, 64)), png(np.zeros((1000, 1000, 3), np.uint8))
    write_images(tmp_path / "a", [small] * 100 + [large] * 60)
    decoded = []
    monkeypatch.setattr(_pixels, "decode_file", lambda *arguments: decoded.append(1))
    with sr.read_batches(tmp_path / "a", {"image": sr.Image()}, batch_size=1, workers=2) as batches:
        ahead = [len(decoded) - number for number, _ in enumerate(batches, 1)]
    assert len(ahead) == 160 and max(ahead[100:]) <= 6


def test_the_most_compact_files_are_not_taken_for_cut_ones(decode):
    pillow = pytest.importorskip("PIL.Image", reason="needs pillow")
    files = []
    for mode, kind, options in (
        ("L", "JPEG", {"optimize": True}),
        ("L", "JPEG", {"progressive": True}),
        ("1", "PNG", {"optimize": True}),
    ):
        pillow.new(mode, (4096, 4096)).save(file := io.BytesIO(), kind, **options)
        files.append(file.getvalue())
    assert not decode(files, sr.Image((None, None, 1), resize=(2, 2))).any()


def test_a_batch_of_too_many_pixels_is_refused_before_it_is_decoded(tmp_path):
    write_images(tmp_path / "a", [claiming(11000, 11000) + bytes(1 << 17)] * 20)
    with pytest.raises(sr.LimitError, match="limit of 4294967296 bytes; lower batch_size") as caught:
        read(tmp_path / "a", sr.Image(), on_error="skip")
    assert caught.value.path == str(tmp_path / "a")


def test_the_map_style_dataset_decodes_and_names_broken_images(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    from streamrec.torch import IndexedDataset

    write_images(tmp_path / "a", [png(picture(0)), b""])
    whole = IndexedDataset(tmp_path / "a", {"image": sr.Image((37, 53, 3))})
    assert np.array_equal(whole[[0]]["image"][0], picture(0))
    with pytest.raises(sr.DecodeError, match="record 1"):
        whole[[0, 1]]
    cropped, crops = IndexedDataset(tmp_path / "a", {"image": sr.Image(resize=(8, 8), crop="random")}), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        crops.append(cropped[[0]]["image"].tolist())
    assert crops[0] == crops[1] != crops[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (28, 28)}, r"must be \(height, width, channels\)"),
        ({"shape": (3, 28, 28)}, "channels, which come last"),
        ({"dtype": "int32"}, "uint8, uint16 or float32"),
        ({"dtype": "float32"}, "convert it in a transform"),
        ({"resize": 224}, r"must be \(height, width\)"),
        ({"resize": (0, 4)}, "at least one pixel"),
        ({"resize": (None, 4)}, "needs a height and a width"),
        ({"crop": "random"}, "crop needs resize"),
        ({"crop": "centre", "resize": (4, 4)}, "crop must be"),
    ],
)
def test_wrong_specs_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sr.Image(**arguments)


def test_it_survives_pickle_repr_and_the_schema_file(tmp_path):
    specs = {
        "a": sr.Image(),
        "b": sr.Image((None, 9, 1), "uint16", (4, 5), "center"),
        "c": sr.VarLen(sr.Image(resize=(2, 2))),
        "d": sr.Nested(sr.Image((8, 8, None)), "values", "lengths"),
    }
    (tmp_path / "schema.json").write_text(json.dumps(schema_document(make_decoder(specs)._describe())))
    assert sr.load_schema(tmp_path / "schema.json") == specs == pickle.loads(pickle.dumps(specs))
    assert eval(repr(specs), {name: getattr(sr, name) for name in ("Image", "VarLen", "Nested")}) == specs


def test_offers_of_help_do_not_pile_up_while_the_workers_are_busy(tmp_path, monkeypatch):
    write_images(tmp_path / "a", [jpeg(picture(0, 16, 16))] * 600)
    offer, waiting = _scheduler.Scheduler.offer, []

    def counting(scheduler, *arguments):
        offer(scheduler, *arguments)
        waiting.append(sum(entry[0] == _scheduler._OFFERED for entry in list(scheduler._queue)))

    monkeypatch.setattr(_scheduler.Scheduler, "offer", counting)
    read(tmp_path / "a", sr.Image(), batch_size=2, workers=2)
    assert len(waiting) == 300 and max(waiting) <= 2
