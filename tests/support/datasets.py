"""Small Example files for the tests of commands and adapters."""

from streamrec import _proto
from tests.support.frames import frames


def feature(values):
    """A Feature of these values. None has no kind, and a kind's name gives its empty list."""
    message = _proto.Feature()
    if isinstance(values, str):
        getattr(message, f"{values}_list").SetInParent()
    elif values is not None:
        kind = {int: message.int64_list, float: message.float_list, bytes: message.bytes_list}
        kind[type(values[0])].value.extend(values)
    return message


def example(**features):
    listed = {name: feature(values) for name, values in features.items()}
    return _proto.Example(features={"feature": listed}).SerializeToString(deterministic=True)


def sequence_example(context, **steps):
    return _proto.SequenceExample(
        context={"feature": {name: feature(values) for name, values in context.items()}},
        feature_lists={
            "feature_list": {name: {"feature": map(feature, found)} for name, found in steps.items()}
        },
    ).SerializeToString(deterministic=True)


def numbered(number):
    return example(id=[number], tokens=[number] * (number % 3) or "int64", name=[b"n%d\0" % number])


def write_numbered(folder, *sizes):
    """Files of these many records, whose `id` counts up from 0 across them."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"part-{n}.tfrecord" for n in range(len(sizes))]
    for n, path in enumerate(paths):
        path.write_bytes(frames(map(numbered, range(sum(sizes[:n]), sum(sizes[: n + 1])))))
    return paths
