"""Folders that TensorFlow Datasets wrote, RLDS among them, read by their own metadata."""

from streamrec.tfds._load import Info, info, load

__all__ = ["Info", "info", "load"]
