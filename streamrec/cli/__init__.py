"""Private: the `streamrec` command."""
