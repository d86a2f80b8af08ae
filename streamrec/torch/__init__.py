"""PyTorch datasets over TFRecord files. Needs the `torch` extra."""

from streamrec._extras import needs_extra

with needs_extra("torch", "streamrec.torch"):
    import torch

from streamrec.torch._counts import Counts
from streamrec.torch._dataset import Dataset
from streamrec.torch._indexed import IndexedDataset
from streamrec.torch._tensors import Masked, Ragged, to_tensors

del needs_extra, torch

__all__ = ["Counts", "Dataset", "IndexedDataset", "Masked", "Ragged", "to_tensors"]
