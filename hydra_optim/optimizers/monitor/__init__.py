"""`Monitor`, which logs lrs, gradient norms and update ratios."""

from hydra_optim.optimizers.monitor.monitor import GroupsAndRules, Monitor

__all__ = ["GroupsAndRules", "Monitor"]
