"""A transform and a sink, which streamrec.toml names as module:name."""

import logging
from collections import Counter

import streamrec as sr


def keep_positive(batch: sr.Batch) -> sr.Batch:
    """Runs on a worker thread."""
    return batch.take(batch["label"] > 0)


async def log_labels(batch: sr.Batch) -> None:
    """Runs on the event loop, so it must not block. It gets each row at least once."""
    logging.getLogger(__name__).info("labels: %s", dict(Counter(batch["label"].tolist())))
