"""Loads whole tensors from the host into a model, wherever its own lie and however they are cut."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, distribute_tensor

from hydra_optim.selection.model.wrappers import fsdp1_wrappers, saved_name, without_wrappers

# Every rank has the whole tensor, so none need send it. torch 2.6 has no such option.
_UNSENT: dict[str, Any] = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}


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
