"""`schema` suggesting Image and Serialized, and `head --html`."""

import base64
import json
from html.parser import HTMLParser

import numpy as np
import pytest

import streamrec as sr
from tests.support.commands import run, strict_json
from tests.support.datasets import example
from tests.support.frames import frames
from tests.support.images import jpeg, picture, png, write_images

imagecodecs = pytest.importorskip("imagecodecs", reason="needs the images extra")


def tensor(*shape, dtype="float32"):
    return sr.array_to_tensor(np.ones(shape, dtype)).SerializeToString()


def printed(text):
    names = {"sr": sr}
    exec(text[text.rindex("\n\n") :], names)
    return names


def test_schema_suggests_what_decodes_the_bytes(tmp_path):
    photo, grey = jpeg(picture(0)), png(picture(0, 5, 6, 1, np.uint16))
    rows = {
        "photo": ([photo], [png(picture(1))], sr.Image((37, 53, 3))),
        "sizes": ([photo], [jpeg(picture(0, 8, 8, 1))], sr.Image()),
        "depth": ([grey], [grey], sr.Image((5, 6, 1), "uint16")),
        "clip": ([photo] * 2, [photo] * 2, sr.VarLen(sr.Image((37, 53, 3)))),
        "optional": ([photo], "bytes", sr.VarLen(sr.Image((37, 53, 3)))),
        "tensor": ([tensor(2, 3)], [tensor(2, 3)], sr.Serialized("float32", (2, 3))),
        "shapes": ([tensor(2)], [tensor(3)], sr.Serialized("float32")),
        "dtypes": ([tensor(2)], [tensor(2, dtype="int32")], sr.Fixed("bytes")),
        "both": ([photo], [tensor(2)], sr.Fixed("bytes")),
        "once": ([photo], [b"text"], sr.Fixed("bytes")),
        "empty": ([b""], [b""], sr.Fixed("bytes")),
    }
    path, expected = tmp_path / "a", {name: row[2] for name, row in rows.items()}
    path.write_bytes(frames([example(**{name: row[n] for name, row in rows.items()}) for n in (0, 1)]))
    plain = run("schema", path).stdout
    assert '"photo": sr.Fixed("bytes"),  # With --decode: sr.Image((37, 53, 3))\n' in plain
    assert plain.count("# With --decode") == 7
    assert printed(run("schema", path, "--decode").stdout)["features"] == expected
    (tmp_path / "schema.json").write_text(run("schema", path, "--decode", "--json").stdout)
    assert sr.load_schema(tmp_path / "schema.json") == expected
    lines = run("cat", path, "--schema", tmp_path / "schema.json").stdout.splitlines()
    last = strict_json(lines[1])["features"]
    assert last["photo"] == picture(1).tolist() and np.shape(last["clip"]) == (2, 37, 53, 3)
    document = strict_json(run("schema", path, "--json").stdout)
    assert document["features"]["photo"]["spec"] == "Fixed"
    assert document["observed"]["features"]["photo"]["content"] == {"spec": "Image", "shape": [37, 53, 3]}


def test_schema_suggests_images_for_the_steps_of_a_sequence(tmp_path):
    records = sr.encode_examples({"id": [1]}, sequence={"frames": [[jpeg(picture(0))] * 3]})
    (tmp_path / "a").write_bytes(frames(records))
    specs = printed(run("schema", tmp_path / "a", "--decode").stdout)["sequence"]
    assert specs == {"frames": sr.Image((37, 53, 3))}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            kind, _, content = dict(attributes)["src"].partition(";base64,")
            assert kind in ("data:image/jpeg", "data:image/png")
            self.images.append(base64.b64decode(content, validate=True))

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_images_beside_text_that_stays_text(tmp_path):
    photo, clip = jpeg(picture(0)), [png(picture(n, 4, 4)) for n in range(15)]
    name, path = "<script>alert(1)</script>", tmp_path / "<b>é&amp;.tfrecord"
    record = example(clip=clip, image=[photo], label=[7], **{name: ["<i>ü".encode(), b"<svg>\xff"]})
    path.write_bytes(frames([record, photo, example(image=[photo[:20]])]))
    assert run("head", path, "--html", tmp_path / "page.html").stdout == ""
    page = Page(tmp_path / "page.html")
    assert page.images == [*clip[::2], photo, photo]
    assert not page.tags & {"script", "b", "i", "svg", "link"}
    assert all(text in page.text for text in (name, str(path), "<i>ü", "8 of 15 images", "labelint64[1]7"))


def test_with_a_schema_the_page_shows_what_the_specs_give(tmp_path):
    pixels = [picture(n, 10, 30) for n in range(2)]
    write_images(tmp_path / "a", [[png(p) for p in pixels]])
    item = {"spec": "Image", "resize": [10, 10], "crop": "center"}
    schema = {"version": 1, "features": {"image": {"spec": "VarLen", "dtype": item}}}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    run("head", tmp_path / "a", "--schema", tmp_path / "schema.json", "--html", tmp_path / "page.html")
    shown = [imagecodecs.png_decode(file) for file in Page(tmp_path / "page.html").images]
    assert np.array_equal(shown, [p[:, 10:20] for p in pixels])


def test_the_page_replaces_only_a_page_and_only_when_it_is_whole(tmp_path):
    data, page = tmp_path / "a", tmp_path / "page.html"
    data.write_bytes(content := frames([example(text=[b"<html>"])] * 2))
    assert "is not an HTML page" in run("head", "--html", data, data, status=2).stderr
    assert data.read_bytes() == content
    for count in 2, 1:
        run("head", data, "--html", page, "-n", count)
        assert page.read_text().count("<h2>") == count
    data.write_bytes(content[:-3])
    assert str(data) in run("head", data, "--html", page, status=1).stderr
    assert "absent" in run("head", tmp_path / "absent", "--html", page, status=1).stderr
    assert page.read_text().count("<h2>") == 1 and len(list(tmp_path.iterdir())) == 2
