"""The six main workloads: streamrec, tf.data at its best, and the ceiling."""

from bench import _ours, _tfdata
from bench._measure import in_subprocess
from bench._report import Report, at_least, parse_arguments
from bench._workloads import MAIN, prepare

TARGETS = {"tabular": 10, "tokens": 7, "embeddings": 10, "images": 8, "tabular.gz": 7, "tokens.gz": 3.5}
ORDERED_SHARE = 0.8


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
        if arguments.only_us and name in report.results:
            result = report.results[name]
        else:
            result = {"tf.data": _tfdata.at_its_best(job), "ceiling": in_subprocess(_ours.ceiling, job)}
        result["ordered"] = in_subprocess(_ours.read, job)
        result["unordered"] = in_subprocess(_ours.read, job, {"ordered": False})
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
