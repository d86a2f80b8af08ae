"""A shuffle of steps whose window is large for the memory limit."""

import streamrec as sr


def episodes_in(path, count=120):
    frames = [[b"%d %d" % (episode, step) + bytes(1000) for step in range(10)] for episode in range(count)]
    with sr.RecordWriter(path) as writer:
        writer.write_many(sr.encode_examples({"steps/frame": frames}))
    return sr.dataset(path, {"steps/frame": sr.VarLen("bytes")})


def test_the_memory_limit_does_not_change_the_rows(tmp_path):
    steps = episodes_in(tmp_path / "episodes").flatten("steps", {"steps/frame": [-1, 0]})

    def rows(**options):
        with sr.read_batches(steps, batch_size=50, shuffle=True, shuffle_bytes=400_000, **options) as batches:
            found = [(batch["steps/frame"].tolist(), batch.cursor) for batch in batches]
        return [row for frames, _ in found for row in frames], found[10][1] if len(found) > 20 else None

    (expected, cursor), (tight, _) = rows(), rows(memory_limit=1 << 20)
    assert len(expected) == 1200
    assert tight == expected
    assert rows(memory_limit=1 << 20, resume=cursor)[0] == expected[550:]


def test_rows_do_not_keep_their_window_alive(tmp_path):
    steps = episodes_in(tmp_path / "episodes").flatten("steps")
    options = {"shuffle": True, "shuffle_bytes": 1 << 20, "memory_limit": 1 << 20}
    with sr.read_batches(steps, batch_size=50, **options) as batches:
        held = [sum(map(len, batch["steps/frame"]._buffers)) for batch in batches]
    assert len(held) == 24
    assert max(held) < 200_000
