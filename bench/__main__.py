"""The six main workloads: streamrec, tf.data at its best, and the ceiling."""

from functools import partial
from operator import itemgetter

from bench import _ours, _tfdata
from bench._measure import in_subprocess
from bench._report import Report, at_least, parse_arguments
from bench._workloads import MAIN, prepare

TARGETS = {"tabular": 10, "tokens": 7, "embeddings": 10, "images": 8, "tabular.gz": 7, "tokens.gz": 3.5}
ORDERED_SHARE = 0.8
ROUNDS = 2


def _measure(job, earlier):
    """Each contender's best of two rounds: the machine's speed drifts from one minute to the next."""
    contenders = {
        "ordered": partial(in_subprocess, _ours.read, job),
        "unordered": partial(in_subprocess, _ours.read, job, {"ordered": False}),
        "tf.data": partial(_tfdata.at_its_best, job),
        "ceiling": partial(in_subprocess, _ours.ceiling, job),
    }
    kept = {who: earlier[who] for who in ("tf.data", "ceiling")} if earlier else {}
    rounds = [{who: kept.get(who) or run() for who, run in contenders.items()} for _ in range(ROUNDS)]
    return {who: max((found[who] for found in rounds), key=itemgetter("rate")) for who in contenders}


def main():
    arguments = parse_arguments(
        __doc__, MAIN, only_us="take tf.data and the ceiling from the last run, where there was one"
    )
    report = Report("main", arguments.scale)
    jobs = prepare(arguments.names, arguments.scale)
    report.table(
        "Records a second" + (" (tf.data and the ceiling may be from an earlier run)" * arguments.only_us),
        *("workload", "ordered", "unordered", "tf.data", "ceiling", "our MB", "tf.data MB"),
        *("unordered/tf", "ordered/tf", "target", ""),
        first_width=11,
    )
    for name, job in jobs.items():
        earlier = report.results.get(name) if arguments.only_us else None
        result = _measure(job, earlier)
        report.save(name, result)
        rates = [result[who]["rate"] for who in ("ordered", "unordered", "tf.data", "ceiling")]
        ordered, unordered, peer, _ = rates
        memory = (
            max(result["ordered"]["peak_mb"], result["unordered"]["peak_mb"]),
            result["tf.data"]["peak_mb"],
        )
        report.row(
            name, *rates, *memory, f"{unordered / peer:.2f}x", *at_least(ordered / peer, TARGETS[name])
        )
    report.table("The cost of order, on plain files", "workload", "ordered/unordered", "target", "")
    for name, job in jobs.items():
        if not job["compression"]:
            result = report.results[name]
            report.row(
                name, *at_least(result["ordered"]["rate"] / result["unordered"]["rate"], ORDERED_SHARE)
            )


if __name__ == "__main__":
    main()
