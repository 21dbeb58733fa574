"""The search for lrs, as a function and as a Hydra sweeper. Nothing here imports torch."""
