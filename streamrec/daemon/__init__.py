"""`streamrec serve`: several followed pipelines in one process, with metrics. It has no public names."""
