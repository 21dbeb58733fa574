"""What each way of sharding makes impossible, and what it changes after we have built."""

from collections.abc import Collection

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import GradClip, OptimConfig
from hydra_optim.kernels import foreach
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import is_sharded
from hydra_optim.optimizers.flat_shards import is_flat
from hydra_optim.optimizers.groups import parameters
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.traits import Traits, traits_of


def obstacle(name: str, traits: Traits, tensors: Collection[Tensor], zero: bool) -> str | None:
    """Why the class `name` would be wrong on these tensors, and what to do."""
    flattens = zero or any(hasattr(tensor, "ds_id") for tensor in tensors)
    engine = "DeepSpeed's ZeRO" if flattens else "FSDP1" if any(map(is_flat, tensors)) else None
    whole_on_fsdp2 = not traits.needs_whole_tensors or traits.steps_each_matrix
    sharded = set(map(is_sharded, tensors))
    if engine and (traits.needs_whole_tensors or traits.needs_tensor_norms):
        reason = f"{engine} cuts them into flat pieces"
        instead = "FSDP2 or DDP" if whole_on_fsdp2 else "DDP"
    elif True in sharded and not whole_on_fsdp2:
        reason, instead = "it needs each one whole", "DDP"
    elif traits.needs_one_tensor_kind and len(sharded) > 1:
        reason, instead = "only some of its tensors are sharded", "DDP"
    else:
        return None
    return f"{name} cannot work on sharded tensors: {reason}. Use {instead}, or AdamW or SGD."


def follow_sharding(part: Optimizer, zero: bool) -> None:
    """Check and choose again, since accelerate and DeepSpeed shard after we have built."""
    tensors, traits = list(parameters(part)), traits_of(part)
    if reason := obstacle(type(part).__name__, traits, tensors, zero):
        raise ConfigError(f"optimizer: {reason}")
    if True not in (sharded := set(map(is_sharded, tensors))):
        return
    can_fuse = traits.fused_flag is None or foreach.can_fuse(tensors, traits.fused_flag)
    for group in part.param_groups:
        if group.get("fused") and not (can_fuse and len(sharded) == 1):
            group["fused"] = None
        if "foreach" in group and len(sharded) > 1:  # torch's multi-tensor code fails on a mixture
            group["foreach"] = False


def check_for_fsdp1(part: Optimizer, config: OptimConfig) -> None:
    half = any(is_flat(weight) and weight.dtype in HALF for weight in parameters(part))
    if half and config.weight_average.decay is not None and config.weight_rounding != "master":
        fix = (
            "FSDP1 can only save state of one dtype, and the average of half-precision weights is "
            "fp32. Set weight_rounding=master, or use FSDP2."
        )
        raise mistake("weight_average.decay", config.weight_average.decay, fix)


def check_for_zero(parts: Collection[Optimizer], clip: GradClip | None) -> None:
    for part in parts:
        for inner in innermost(part):
            follow_sharding(inner, zero=True)
    if clip and clip.norm is not None:
        fix = (
            "DeepSpeed's ZeRO steps one piece of the model at a time, so only it knows the norm. "
            f'Remove grad_clip.norm, and set "gradient_clipping": {clip.norm:g} in its config.'
        )
        raise mistake("grad_clip.norm", clip.norm, fix)
