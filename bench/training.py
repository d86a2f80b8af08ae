"""The tabular workload through a DataLoader, shuffled, and on Ray, each against what people use today."""

import subprocess
import sys
import tempfile
from pathlib import Path

from bench import _ours
from bench._measure import CACHE, CORES, best_pass, in_subprocess
from bench._report import Report, at_least, parse_arguments
from bench._workloads import prepare

# The other readers would take many minutes a pass on the whole workload, so they get this share of it.
PEER_SHARE = 0.02
# Its generated protos clash with TensorFlow's, so it is kept out of the environment.
_TFRECORD_FOLDER = CACHE / "tfrecord-package"
_TFRECORD_PACKAGES = ["tfrecord==1.14.6", "crc32c"]


def _drain_loader(loader, job):
    return best_pass(lambda: sum(len(batch["label"]) for batch in loader), job["rows"])


def our_loader(job, workers):
    from torch.utils.data import DataLoader

    from streamrec.torch import Dataset

    dataset = Dataset(job["paths"], _ours.decoder(job), job["batch_size"])
    return _drain_loader(DataLoader(dataset, None, num_workers=workers, persistent_workers=workers > 0), job)


def their_loader(job, workers):
    sys.path.append(str(_TFRECORD_FOLDER))
    from tfrecord.tools.tfrecord2idx import create_index
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import ChainDataset, DataLoader

    kinds = {name: "int" if spec["dtype"] == "int64" else "float" for name, spec in job["features"].items()}
    with tempfile.TemporaryDirectory() as folder:
        datasets = []
        for path in job["paths"]:
            index = str(Path(folder, Path(path).name))
            create_index(path, index)  # Without one, every worker reads every record.
            datasets.append(TFRecordDataset(path, index, kinds))
        loader = DataLoader(
            ChainDataset(datasets), job["batch_size"], num_workers=workers, persistent_workers=workers > 0
        )
        return _drain_loader(loader, job)


def on_ray(job, peer_job):
    from tests.support.ray_cluster import local_cluster

    with local_cluster(store_bytes=1 << 30):
        import ray

        from streamrec.ray import read_tfrecords

        def ours(job):
            features = _ours.decoder(job)
            return best_pass(
                lambda: read_tfrecords(job["paths"], features).materialize().count(), job["rows"]
            )

        def their_pass():
            return ray.data.read_tfrecords(peer_job["paths"]).materialize().count()

        return {"whole": ours(job), "share": ours(peer_job), "peer": best_pass(their_pass, peer_job["rows"])}


def main():
    arguments = parse_arguments(__doc__, ["loader", "shuffle", "ray"])
    report = Report("training", arguments.scale)
    job = prepare(["tabular"], arguments.scale)["tabular"]
    peer_job = prepare(["tabular"], arguments.scale * PEER_SHARE)["tabular"]
    print(f"The other readers get {peer_job['rows']:,} records, and streamrec {job['rows']:,} unless noted.")
    report.table("Records a second", "", "streamrec", "the other", "ratio", "target", "", first_width=50)

    def compare(name, ours, theirs, target):
        report.save(name, {"streamrec": ours, "other": theirs})
        ratio = ours["rate"] / theirs["rate"]
        report.row(
            name, ours["rate"], theirs["rate"], *(at_least(ratio, target) if target else [f"{ratio:.2f}x"])
        )

    if "loader" in arguments.names:
        if not _TFRECORD_FOLDER.exists():
            install = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--target",
                _TFRECORD_FOLDER,
            ]
            subprocess.run([*install, *_TFRECORD_PACKAGES], check=True)
        for workers in (0, CORES):
            ours, theirs = (
                in_subprocess(our_loader, job, workers),
                in_subprocess(their_loader, peer_job, workers),
            )
            compare(f"DataLoader, {workers} workers / tfrecord package", ours, theirs, 50)
    if "shuffle" in arguments.names:
        compare("shuffled / unshuffled", *in_subprocess(_ours.compare, job, {"shuffle": True}, {}), 0.6)
    if "ray" in arguments.names:
        results = in_subprocess(on_ray, job, peer_job)
        compare("Ray / ray.data.read_tfrecords", results["whole"], results["peer"], 10)
        compare("  both on the smaller share", results["share"], results["peer"], None)


if __name__ == "__main__":
    main()
