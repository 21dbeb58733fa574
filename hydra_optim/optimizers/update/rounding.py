"""`weight_rounding`: how updates that are smaller than a bf16 or fp16 weight's spacing reach it."""

import torch
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.config.errors import some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers.attachment import Attachment, attached_to
from hydra_optim.optimizers.update.algorithms import Algorithm, algorithm_of, unsupported_option
from hydra_optim.planning.traits import holds, traits_of


def rounding_of(part: Optimizer) -> str:
    """`stochastic`, `master` or `nearest`: what its half-precision weights get, if it has any."""
    return rounding_under(attached_to(part).rounding, algorithm_of(part))


def rounding_under(asked: str, algorithm: Algorithm | None) -> str:
    """What the config's `weight_rounding` comes to. Only our kernels can round stochastically."""
    if asked in ("auto", "stochastic"):
        return "stochastic" if algorithm and algorithm.passes else "nearest"
    return asked


def state_dtype(dtype: torch.dtype, rounding: str) -> torch.dtype:
    """The dtype of the moments of a weight of this dtype."""
    if dtype not in HALF or rounding == "nearest":
        return dtype
    return torch.float32 if rounding == "master" else kernels.moment_dtype(dtype)


def check_rounding(optimizer: Optimizer, attachment: Attachment, half_dtypes: list[str]) -> None:
    """Warn or raise if these weights will lose small updates, unless the config accepts that."""
    asked, name = attachment.rounding, type(optimizer).__name__
    if asked == "master" and getattr(optimizer, "is_second_order", False):
        fix = (
            f"{name} differentiates through the weights themselves, so it cannot use master "
            "weights. Keep the model in fp32."
        )
        raise mistake("weight_rounding", asked, fix)
    if asked == "nearest" or rounding_under(asked, algorithm_of(optimizer)) != "nearest":
        return
    if attachment.warned_of_rounding:
        return
    if asked == "auto" and holds(traits_of(optimizer).rounds_for_itself, optimizer):
        return
    culprit = f"{name} with {option}" if (option := unsupported_option(optimizer)) else name
    fix = "Set weight_rounding=master, which keeps an fp32 copy"
    if asked == "stochastic":
        raise mistake("weight_rounding", asked, f"there is no kernel for {culprit}. {fix}.")
    attachment.warned_of_rounding = True
    warn(
        f"{culprit} will lose small updates to {some(half_dtypes)} weights. {fix}, "
        "or weight_rounding=nearest to accept the loss."
    )
