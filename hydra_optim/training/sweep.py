"""The address under which presets and users' configs name the sweep callback."""

from hydra_optim.training.runs.sweeps import RecordJobs

__all__ = ["RecordJobs"]
