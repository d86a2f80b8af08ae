"""Private: the stages, which choose and reorder a read's rows, and the read that puts them together."""
