"""The address under which presets and users' configs name the launch callback."""

from hydra_optim.training.cli.launch import LaunchHooks

__all__ = ["LaunchHooks"]
