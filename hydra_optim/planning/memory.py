"""The bytes of a plan's weights, gradients and state, from shapes and dtypes alone."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hydra_optim.config.schema import OptimConfig
from hydra_optim.planning.groups import GroupPlan, ParameterPlan
from hydra_optim.planning.state_size import WeightKind, state_bytes
from hydra_optim.planning.targets import Target
from hydra_optim.selection.model.inventory import Inventory

Memory = dict[str, int | None]

_HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Storage:
    """What a plan must note of the tensors, since it does not keep them alive."""

    dtypes: dict[str, torch.dtype | None]
    """Each tensor's dtype. None for a packed tensor, whose shape and dtype do not give its size."""
    on_anothers_memory: frozenset[str]
    sparse_gradients: frozenset[str]

    @classmethod
    def of(cls, inventory: Inventory) -> "Storage":
        dtypes, repeated, first = {}, set(), dict[object, str]()
        for info in inventory.parameters:
            tensor = info.tensor
            dtypes[info.name] = None if _is_packed(tensor) else tensor.dtype
            if (place := _place(tensor)) and first.setdefault(place, info.name) != info.name:
                repeated.add(info.name)
        sparse = frozenset(
            info.name
            for info in inventory.parameters
            if isinstance(info.owners[0], (nn.Embedding, nn.EmbeddingBag))
            and all(getattr(owner, "sparse", False) for owner in info.owners)
        )
        return cls(dtypes, frozenset(repeated), sparse)


def _place(tensor: Tensor) -> tuple[int, int] | None:
    """Its address and size. None if it has no memory, as when an engine has taken that away."""
    is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    if is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.numel() and tensor.data_ptr():
        return tensor.data_ptr(), tensor.nbytes
    return None


def _is_packed(tensor: Tensor) -> bool:
    if type(tensor) is nn.Parameter:
        return tensor.layout != torch.strided
    is_wrapper = hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "placements")
    return is_wrapper or hasattr(tensor, "quant_state") or hasattr(tensor, "SCB")  # bitsandbytes'


def memory_of(
    parameters: Mapping[str, ParameterPlan],
    groups: Sequence[GroupPlan],
    targets: Mapping[str, Target],
    config: OptimConfig,
    storage: Storage | None,
) -> Memory:
    memory: Memory = dict.fromkeys(("weights", "gradients", "state"))
    if storage is None:
        return memory
    dtypes = {name: dtype for name, dtype in storage.dtypes.items() if dtype is not None}
    trained = {name for group in groups for name in group.param_names}

    def size(names: Iterable[str], least: int = 0) -> int:
        return sum(math.prod(parameters[n].shape) * max(dtypes[n].itemsize, least) for n in names)

    if len(dtypes) == len(parameters):
        memory["weights"] = size(dtypes.keys() - storage.on_anothers_memory)
    if not trained <= dtypes.keys() or trained & storage.sparse_gradients:
        return memory
    memory["gradients"] = size(trained)

    has_masters = config.weight_rounding == "master"
    masters = {name for name in trained if has_masters and dtypes[name] in _HALF}
    state = size(masters - storage.on_anothers_memory, least=4)
    if config.lookahead.k is not None:
        state += size(trained, least=4 if has_masters else 0)
    if config.weight_average.decay is not None:
        state += size(trained, least=4)

    def as_stepped(name: str) -> WeightKind:
        parameter, dtype = parameters[name], torch.float32 if name in masters else dtypes[name]
        return WeightKind(parameter.shape, dtype, bool(parameter._outcome.not_on_muon))

    for name, target in targets.items():
        own = [(g, Counter(map(as_stepped, g.param_names))) for g in groups if g.optimizer == name]
        if (found := state_bytes(target, own, config)) is None:
            return memory
        state += found
    return memory | {"state": state}


def memory_note(memory: Memory) -> list[tuple[str, list[str]]]:
    """The line about memory in the plan's table."""
    texts = [f"{name} {_readable(size)}" for name, size in memory.items()]
    return [("memory:", texts)] if set(memory.values()) != {None} else []


def _readable(size: float | None) -> str:
    if size is None:
        return "unknown"
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
