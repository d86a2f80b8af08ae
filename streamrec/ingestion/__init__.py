"""Private: `ingest`, its loop of writing and committing, and the sink protocol."""
