"""The role survey. run.py says how to run it."""
