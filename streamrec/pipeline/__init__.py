"""Private: readers, workers, batching, backpressure, cursors and the sink protocol."""
