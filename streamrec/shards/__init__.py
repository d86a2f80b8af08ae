"""Writing a set of record files that appears only once all of it is whole."""
