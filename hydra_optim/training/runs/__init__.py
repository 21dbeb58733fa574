"""A run on disk: its folder, its checkpoints, and sweeps of runs."""
