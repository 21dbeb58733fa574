"""Which layers feed which, read from the source of `forward` without running it."""
