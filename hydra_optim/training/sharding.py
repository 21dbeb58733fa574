"""FSDP2: spreading a model over the ranks, and its state to and from whole tensors."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake
from hydra_optim.integrations.weights import share_of
from hydra_optim.training.ranks import Ranks

# A smaller block is gathered with the root: alone, it would cost more latency than it saves memory.
MIN_BLOCK_SIZE = 100_000


def shard(model: nn.Module, ranks: Ranks) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            fix = f"FSDP2 cannot shard the scalar {name}. Give it the shape (1,), or use ddp."
            raise mistake("trainer.strategy", "fsdp", fix)
    if ranks.group is None:
        mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    else:
        mesh = DeviceMesh.from_group(ranks.group, ranks.device.type)
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for block in _blocks(model):
        tied = any(uses[parameter] > 1 for parameter in block.parameters())
        if not tied and sum(p.numel() for p in block.parameters()) >= MIN_BLOCK_SIZE:
            fully_shard(block, mesh=mesh)
    # Otherwise an evaluation leaves the root gathered, and the next step trains on stale weights.
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists of layers."""
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_list:
            yield child
        else:
            yield from _blocks(child)


def gather_model(model: nn.Module) -> dict[str, Any]:
    """The whole weights on rank 0, and nothing on the others."""
    options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    return dcp.get_model_state_dict(model, options=options)


def gather_optimizer(optimizer: Optimizer, ranks: Ranks) -> dict[str, Any]:
    """The state as one process would hold it, so that a checkpoint suits any number of ranks."""

    def whole(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        gathered = value.full_tensor()
        return gathered.cpu() if ranks.rank == 0 else None

    saved = optimizer.state_dict()
    state = {
        index: {key: whole(value) for key, value in entry.items()}
        for index, entry in saved["state"].items()
    }
    return saved | {"state": state}


def scatter_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load whole tensors: each that has its parameter's shape is cut as that parameter is."""
    parameters = {
        name: parameter
        for group in optimizer.param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
    }
    state = {
        index: {key: share_of(value, parameters.get(name)) for key, value in entry.items()}
        for group in saved["param_groups"]
        for index, name in zip(group["params"], group["param_names"], strict=True)
        if (entry := saved["state"].get(index))
    }
    optimizer.load_state_dict(saved | {"state": state})
