"""Private: the commit log, the destinations that hold one, and their locks and leases."""
