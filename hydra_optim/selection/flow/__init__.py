"""Which layers feed which, read from the source of `forward` or recorded from a run."""
