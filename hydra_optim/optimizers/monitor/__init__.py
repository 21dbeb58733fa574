"""Measures how fast each part of a model learns, in any training loop."""

from hydra_optim.optimizers.monitor.monitor import GroupsAndRules, Monitor

__all__ = ["GroupsAndRules", "Monitor"]
