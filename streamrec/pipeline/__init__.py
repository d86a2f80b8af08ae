"""Private: readers, workers, batching, backpressure and cursors."""
