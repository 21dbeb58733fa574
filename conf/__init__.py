"""The presets. This file makes them importable, as `pkg://hydra_optim.conf`."""
