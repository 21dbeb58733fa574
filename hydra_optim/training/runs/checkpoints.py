"""Checkpoint files: whole or absent, checked when read, and unable to run code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from hydra_optim.config.errors import warn
from hydra_optim.training.errors import RunError
from hydra_optim.training.runs.checksums import append_checksum, is_intact
from hydra_optim.tuning.files import replacing

FORMAT = 1


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Write a checkpoint, then delete all but it and the one before it."""
    folder.mkdir(exist_ok=True)
    path = folder / f"step-{state['step']:09}.pt"
    save_tensors(path, {"format": FORMAT, **state})
    earlier = [other for other in _checkpoints(folder) if other < path]
    for stale in [*earlier[:-1], *folder.glob(".*.partial")]:
        stale.unlink()


def save_tensors(path: Path, contents: dict[str, Any]) -> None:
    try:
        with replacing(path) as file:
            torch.save(contents, file)
            append_checksum(file)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch hides the system's reason behind an assertion of its own.
        reason = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(
            f"Could not write {path}: {reason}. Earlier checkpoints are unharmed. "
            "Make room on the disk, then resume the run."
        ) from error


def latest_checkpoint(folder: Path) -> Path | None:
    """The newest that is intact, or None if the run has not yet saved one."""
    damaged: list[Path] = []
    for path in reversed(_checkpoints(folder)):
        if is_intact(path):
            if damaged:
                warn(f"{damaged[0]} is truncated or damaged. Going back to {path.name}.")
            return path
        damaged.append(path)
    if damaged:
        raise RunError(
            f"{damaged[0]} is truncated or damaged, and no earlier checkpoint is intact. "
            "Copy it again or, to start the run over, delete its checkpoints folder."
        )
    return None


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise RunError(
            f"{path} holds more than tensors and plain data. It was not loaded, because that "
            "could run code. Use a checkpoint that this trainer wrote."
        ) from error
    found = state.get("format") if isinstance(state, dict) else None
    if found != FORMAT:
        raise RunError(
            f"{path} has format {found}, and this version reads format {FORMAT}. "
            "Upgrade hydra_optim if a newer version wrote it."
        )
    return dict(state)


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.pt"))
