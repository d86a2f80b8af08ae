"""Tables to record files and back, each in one call."""
