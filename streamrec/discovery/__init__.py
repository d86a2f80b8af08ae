"""Private: finding the files of a source, and watching for new ones."""
