"""TFRecord files as a Ray Dataset. Needs the `ray` extra."""

from streamrec._extras import needs_extra

with needs_extra("ray", "streamrec.ray"):
    import ray.data  # noqa: F401

from streamrec.ray._datasource import TFRecordDatasource, read_tfrecords

__all__ = ["TFRecordDatasource", "read_tfrecords"]
