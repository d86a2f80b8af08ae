"""TFRecord files as sources for Grain. Needs the `grain` extra."""

from streamrec._extras import needs_extra

with needs_extra("grain", "streamrec.grain"):
    import grain

from streamrec.grain._iter_dataset import IterDataset, merge_states
from streamrec.grain._source import RandomAccessSource

del needs_extra, grain

__all__ = ["IterDataset", "RandomAccessSource", "merge_states"]
