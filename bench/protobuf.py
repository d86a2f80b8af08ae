"""Driving scenarios, a protobuf message of their own, into columns: streamrec, a Python loop and ptars.

A scenario has 80 tracks of 90 states with ten scalars each, and 150 map polylines of 20 to 180 points.
streamrec reads and checks the files. The peers are handed the payloads in memory, and get every core.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import ptars
import pyarrow as pa

import streamrec as sr
from bench._measure import CACHE, CORES, in_turns
from bench._report import Report, at_least, parse_arguments
from tests.support.messages import message_class

SCENARIOS = 96
REPEATS = 5  # The long file has the scenarios this often. The short one shows what starting a read costs.
LOOP_SHARE = 15  # The loop gets this part of the long file, and its rate does not depend on that.
TRACKS, STATES, POLYLINES = 80, 90, 150
BATCH_SIZE = 4
TARGETS = {"Python loop": 15, "ptars": 3}

STATE = {
    **dict.fromkeys(("x", "y", "z"), "double"),
    **dict.fromkeys(("length", "width", "height", "heading", "speed_x", "speed_y"), "float"),
    "valid": "bool",
}
DTYPES = {"double": np.float64, "float": np.float32, "bool": bool}
Scenario = message_class(
    {
        "Scenario": [
            "string id = 1",
            "repeated double seconds = 2",
            "repeated Track tracks = 3",
            "repeated Polyline polylines = 4",
        ],
        "Track": ["int32 id = 1", "Kind kind = 2", "repeated State states = 3"],
        "State": [f"{kind} {name} = {number}" for number, (name, kind) in enumerate(STATE.items(), 1)],
        "Polyline": ["int64 id = 1", "Kind kind = 2", "repeated Point points = 3"],
        "Point": ["double x = 1", "double y = 2", "double z = 3"],
    },
    "proto2",
    {"Kind": range(4)},
)
_payloads = []  # Forked processes inherit these, so that a peer does not pay for sending them.


def _scenario(rng):
    scenario = Scenario(id=rng.bytes(8).hex(), seconds=np.arange(STATES) / 10)
    for number in range(TRACKS):
        states = scenario.tracks.add(id=number, kind=number % 4).states
        for values in rng.normal(size=(STATES, len(STATE))).tolist():
            states.add(**dict(zip(STATE, [*values[:-1], values[-1] > -1], strict=True)))
    for number in range(POLYLINES):
        points = scenario.polylines.add(id=number, kind=number % 4).points
        for x, y, z in rng.normal(size=(rng.integers(20, 181), 3)).tolist():
            points.add(x=x, y=y, z=z)
    return scenario.SerializeToString()


def _loop(payloads):
    """The quickest loop that we found: one `np.fromiter` for each column."""
    scenarios = [Scenario.FromString(payload) for payload in payloads]
    columns = {
        "id": [scenario.id for scenario in scenarios],
        "seconds": np.concatenate([np.array(scenario.seconds) for scenario in scenarios]),
    }
    point = dict.fromkeys("xyz", "double")
    for outer, inner, fields in (("tracks", "states", STATE), ("polylines", "points", point)):
        parents = [parent for scenario in scenarios for parent in getattr(scenario, outer)]
        columns[f"{outer}/id"] = np.array([parent.id for parent in parents])
        columns[f"{outer}/kind"] = np.array([parent.kind for parent in parents])
        columns[f"{outer}/lengths"] = np.array([len(getattr(parent, inner)) for parent in parents])
        items = [item for parent in parents for item in getattr(parent, inner)]
        for name, kind in fields.items():
            values = map(attrgetter(name), items)
            columns[f"{outer}/{inner}/{name}"] = np.fromiter(values, DTYPES[kind], len(items))
    return columns


_handler = ptars.HandlerPool([Scenario.DESCRIPTOR.file]).get_for_message(Scenario.DESCRIPTOR)


def _loop_batch(start):
    return len(_loop(_payloads[start : start + BATCH_SIZE])["id"])


def _ptars_batch(start):
    return _handler.list_to_record_batch(_payloads[start : start + BATCH_SIZE]).num_rows


def _peer(mapper, batch, count):
    return sum(mapper(batch, range(0, count, BATCH_SIZE)))


def _ours(path, **options):
    with sr.read_batches(path, sr.Protobuf(Scenario), batch_size=BATCH_SIZE, **options) as batches:
        return sum(batch.num_rows for batch in batches)


def _check(path):
    """All three give the same numbers."""
    with sr.read_batches(path, sr.Protobuf(Scenario), batch_size=BATCH_SIZE) as batches:
        ours = next(batches)
    looped, table = _loop(_payloads[:BATCH_SIZE]), _handler.list_to_record_batch(_payloads[:BATCH_SIZE])
    for name in (name for name in ours if name.count("/") == 2):
        outer, inner, leaf = name.split("/")
        values = ours[name].values.values.values
        np.testing.assert_array_equal(values, looped[name])
        assert table[outer].flatten().field(inner).flatten().field(leaf).equals(pa.array(values))


def main():
    arguments = parse_arguments(__doc__, ["scenarios"])
    report = Report("protobuf", arguments.scale)
    rng = np.random.default_rng(0)
    few = BATCH_SIZE * max(round(SCENARIOS * arguments.scale / BATCH_SIZE), 1)
    _payloads.extend([_scenario(rng) for _ in range(few)] * REPEATS)
    many = len(_payloads)
    looped = min(BATCH_SIZE * CORES * max(many // LOOP_SHARE // BATCH_SIZE // CORES, 1), many)
    with (
        ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as processes,
        ThreadPoolExecutor(CORES) as threads,
        tempfile.TemporaryDirectory(dir=CACHE) as folder,
    ):
        processes.submit(int).result()  # The fork comes before there are any threads.
        path, short = Path(folder, "long.tfrecord"), Path(folder, "short.tfrecord")
        for file, count in (path, many), (short, few):
            with sr.RecordWriter(file) as writer:
                writer.write_many(_payloads[:count])
        _check(path)
        contenders = {
            "streamrec": (partial(_ours, path), many),
            "streamrec, one worker": (partial(_ours, path, workers=1), many),
            "streamrec, short file": (partial(_ours, short), few),
            "Python loop": (partial(_peer, map, _loop_batch, looped), looped),
            "Python loop, processes": (partial(_peer, processes.map, _loop_batch, looped), looped),
            "ptars, one thread": (partial(_peer, map, _ptars_batch, few), few),
            "ptars, threads": (partial(_peer, threads.map, _ptars_batch, few), few),
            "ptars, processes": (partial(_peer, processes.map, _ptars_batch, many), many),
        }
        results = in_turns(list(contenders.values()))
    rates = {name: result["rate"] for name, result in zip(contenders, results, strict=True)}
    report.save("scenarios", rates)
    megabytes = sum(map(len, _payloads)) / len(_payloads) / 1e6
    report.table(f"Scenarios of {megabytes:.2f} MB", "", "a second", "MB/s", first_width=24)
    for name, rate in rates.items():
        report.row(name, rate, rate * megabytes)
    report.table("streamrec against each peer at its best", "", "ratio", "target", "")
    for peer, target in TARGETS.items():
        best = max(rate for name, rate in rates.items() if name.startswith(peer))
        report.row(peer, *at_least(rates["streamrec"] / best, target))


if __name__ == "__main__":
    main()
