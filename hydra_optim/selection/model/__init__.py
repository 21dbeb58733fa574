"""What a model holds: its modules, parameters and names, seen through any wrappers."""
