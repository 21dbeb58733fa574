"""Copies weights to the host for a checkpoint, and loads them into a model that may be sharded."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, distribute_tensor

from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.model.wrappers import fsdp1_wrappers, saved_name, without_wrappers

FORMAT = 1

# Every rank has the whole tensor, so none need send it. torch 2.6 has no such option.
_UNSENT: dict[str, Any] = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}


def training_weights(root: nn.Module, every_rank: bool = False) -> dict[str, Any]:
    """What a resume needs beside a checkpoint of the evaluation weights. All ranks must ask."""
    options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=not every_rank)
    # Under FSDP1, torch fails to leave them out on the ranks that get no weights.
    options.ignore_frozen_params = not fsdp1_wrappers(root)
    weights = dcp.get_model_state_dict(root, options=options)
    for name, weight in root.named_parameters(remove_duplicate=False):
        if options.ignore_frozen_params and not weight.requires_grad:
            weights.pop(without_wrappers(name), None)  # torch keeps a tied one's second name
    return {"format": FORMAT, "weights": weights_on_host(weights)}


def load_training_weights(root: nn.Module, saved: Mapping[str, Any]) -> None:
    if saved["format"] > FORMAT:
        raise ConfigError(
            f"This checkpoint has format {saved['format']}, which a newer version wrote. "
            "Upgrade hydra_optim."
        )
    load_whole_weights(root, saved["weights"], strict=False)


def weights_on_host(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, which the next switch of weights cannot change. Tied weights stay one tensor."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    copies: dict[object, Tensor] = {}
    for name, tensor in tensors.items():
        plain = type(tensor) is Tensor and tensor.layout == torch.strided
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if plain else name
        if key not in copies:
            copies[key] = tensor.to("cpu", copy=True) if plain else copy.deepcopy(tensor)
        tensors[name] = copies[key]
    return {**weights, **tensors}


def state_on_host(state: Any) -> Any:
    """A deep copy whose tensors are on the host, since a device may have room for only one."""
    if type(state) in (Tensor, DTensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        entries = copy.copy(state)
        for key, value in state.items():
            entries[key] = state_on_host(value)
        return entries
    if type(state) in (list, tuple):
        return type(state)(map(state_on_host, state))
    return copy.deepcopy(state)


def load_whole_weights(model: nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    """All ranks must call this, each with all the weights.

    torch's `full_state_dict=True` would first copy them all to a device, and allows only one.
    """
    if fsdp1_wrappers(model):
        _load_into_fsdp1(model, weights, strict)
        return
    live = dcp.get_model_state_dict(model)
    shares = {name: share_of(value, live.get(name)) for name, value in weights.items()}
    dcp.set_model_state_dict(model, shares, options=dcp.StateDictOptions(strict=strict))


def share_of(whole: Any, like: object) -> Any:
    """This rank's part of a tensor that is to be cut as `like` is. It waits on the host."""
    if isinstance(like, DTensor) and isinstance(whole, Tensor) and whole.shape == like.shape:
        return distribute_tensor(whole.detach(), like.device_mesh, like.placements, **_UNSENT).cpu()
    return whole


def _load_into_fsdp1(model: nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    """FSDP1 gathers one unit at a time, and copies into that."""
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    keys = {without_wrappers(name): saved_name(name) for name, _ in tensors}
    renamed = {keys.get(name, name): value for name, value in weights.items()}
    whole = StateDictType.FULL_STATE_DICT, FullStateDictConfig(offload_to_cpu=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FSDP.state_dict_type", FutureWarning)
        with FullyShardedDataParallel.state_dict_type(model, *whole):
            model.load_state_dict(renamed, strict=strict)
