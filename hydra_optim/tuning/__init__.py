"""The search for lrs, as a function and as a Hydra sweeper. Nothing here imports torch.

The trainer uses `files`, `figures` and `leftovers` too.
"""
