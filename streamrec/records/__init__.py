"""Private: frames, codecs, indexes and resynchronisation."""
