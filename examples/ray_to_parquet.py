"""Convert TFRecord files to Parquet on Ray: python ray_to_parquet.py SOURCE SCHEMA DEST

SCHEMA is what `streamrec schema SOURCE --json` prints. Needs the `ray` extra. It joins the cluster that
RAY_ADDRESS names, or else starts one on this machine.
"""

import os
import sys

import ray

import streamrec as sr
from streamrec.ray import read_tfrecords


def main(source: str, schema: str, destination: str) -> None:
    ray.init()
    dataset = read_tfrecords(source, sr.load_schema(schema))
    dataset.write_parquet(os.path.abspath(destination) if "://" not in destination else destination)
    print(f"wrote {destination}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
