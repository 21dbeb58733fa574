"""The processes of a run: one, or as many as torchrun started."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from hydra_optim.config.parsing import mistake

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """All ranks must call `sum`, `gather` and `first` together. Alone, these cost nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1
    distributed: bool = False
    group: dist.ProcessGroup | None = None
    """None for the default group."""

    @classmethod
    def join(cls, device_name: str) -> "Ranks":
        launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        device = _device(device_name, int(os.environ.get("LOCAL_RANK", 0)) if launched else 0)
        if not launched:
            return cls(device)
        # Once a process: a group cannot be made again for the next job of a sweep.
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(dist.destroy_process_group)
        group = _group_for(device.type, dist.group.WORLD)
        return cls(device, dist.get_rank(), dist.get_world_size(), distributed=True, group=group)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.distributed:
            dist.all_reduce(values, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.distributed:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, action: Callable[[], T]) -> T:
        """Do this on rank 0 alone. All get its result, or its error: none is left waiting."""
        if not self.distributed:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except Exception as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, group=self.group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def abandon(self, message: str) -> NoReturn:
        """Exit without a word to the other ranks, which may be waiting in any collective."""
        atexit.unregister(dist.destroy_process_group)
        sys.exit(f"Error on rank {self.rank}: {message}")


@functools.cache
def _group_for(device_type: str, world: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """An earlier job, or the user's script, may have made a default group with only NCCL."""
    # Not by `get_backend`, which says "undefined" after a bare `init_process_group()`.
    served = {pair.partition(":")[0] for pair in dist.get_backend_config(world).split(",")}
    if device_type in served:
        return None
    backend = dist.get_default_backend_for_device(device_type)
    return cast(dist.ProcessGroup, dist.new_group(backend=backend))


def _device(name: str, local_rank: int) -> torch.device:
    try:
        device = torch.device(_automatic() if name == "auto" else name)
    except RuntimeError:
        expected = "expected auto, cpu, cuda, cuda:N, xpu or mps."
        raise mistake("trainer.device", name, expected) from None
    if device.type == "cpu":
        return torch.device("cpu")
    found = torch.accelerator.device_count() if device.type == _accelerator() else 0
    index = local_rank if device.index is None else device.index
    if index >= found:
        raise mistake(
            "trainer.device",
            name,
            f"this needs {device.type} device {index}, and torch finds {found} such devices. "
            "Use trainer.device=cpu, or fewer ranks.",
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def _accelerator() -> str:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found.type if found else "cpu"


def _automatic() -> str:
    # torch has no collectives for MPS.
    usable = ("cuda", "xpu") if "WORLD_SIZE" in os.environ else ("cuda", "xpu", "mps")
    return _accelerator() if _accelerator() in usable else "cpu"
