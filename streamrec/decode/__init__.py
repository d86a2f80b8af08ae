"""Private: feature specs, columns and payload decoders."""
