"""TFRecord files as a Ray Dataset. Needs the `ray` extra."""

from streamrec._extras import needs_extra

with needs_extra("ray", "streamrec.ray"):
    import ray.data

from streamrec.ray._datasink import TFRecordDatasink, write_tfrecords
from streamrec.ray._datasource import TFRecordDatasource, read_tfrecords

del needs_extra, ray

__all__ = ["TFRecordDatasink", "TFRecordDatasource", "read_tfrecords", "write_tfrecords"]
