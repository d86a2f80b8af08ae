"""Private: reading splits, and decoding their records, on the workers. stages/_read.py shows a whole read."""
