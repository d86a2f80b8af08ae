"""PyTorch datasets over TFRecord files. Needs the `torch` extra."""

from streamrec._extras import needs_extra

with needs_extra("torch", "streamrec.torch"):
    import torch  # noqa: F401

from streamrec.torch._counts import Counts
from streamrec.torch._dataset import Dataset
from streamrec.torch._indexed import IndexedDataset
from streamrec.torch._tensors import Masked, Ragged, to_tensors

__all__ = ["Counts", "Dataset", "IndexedDataset", "Masked", "Ragged", "to_tensors"]
