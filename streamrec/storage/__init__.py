"""Private: listing, reading and writing bytes."""
