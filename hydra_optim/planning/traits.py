"""All that we know of particular optimizer classes, in one table.

It is here, not in `optimizers/`, because a plan already checks its rules against the class.
"""

import fnmatch
import functools
import inspect
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

Switched = bool | str
"""Whether a fact holds, or the name of the option that makes it hold."""


@dataclass(frozen=True)
class Traits:
    """The defaults describe a class that behaves as Adam does."""

    needs_whole_tensors: bool = False
    """It takes norms or products over a whole tensor: on any shard it fails or is silently off."""
    steps_each_matrix: bool = False
    """It updates each matrix by itself, so we can show it one at a time: gathered, or unstacked."""
    has_own_adamw: bool = False
    """It is timm's Muon, which steps with AdamW what it will not orthogonalise."""
    needs_tensor_norms: bool = False
    """It is right on FSDP2's tensors, but not on the flat pieces of FSDP1 and ZeRO."""
    needs_one_tensor_kind: bool = False
    """It takes one norm over all its tensors, so they must all be sharded or all be plain."""
    needs_plain_tensors: bool = False
    """Its kernels take the flat pieces of FSDP1 and ZeRO, but not FSDP2's tensors."""
    needs_closure: bool = False
    """It evaluates the model itself."""
    sets_own_step_size: Switched = False
    """A tenth of the lr does not move a group a tenth as far. `benchmarks/` has the survey."""
    ignores_lr: Switched = False
    """Not even a schedule reaches its weights."""
    needs_momentum_from_start: bool = False
    """It makes its buffer in the first step or never, so a curve must not give it an exact 0."""
    lr_may_be_null: bool = False
    """Given `lr=None`, it chooses its own."""
    group_options: tuple[str, ...] = ()
    """Switches that it reads from its groups, though its constructor does not name them."""
    whole_options: tuple[str, ...] = ()
    """Arguments that it ignores in a group, and may not even follow in its constructor."""
    keeps_fp32_state: bool = False
    """Its state is fp32 whatever the parameters are, and torch's loader would round it."""
    sparse_gradients: Literal["only", "without decay"] | None = None
    """Whether it takes them. A class that does not says so itself."""
    decouples_decay: bool = False
    """Its decay takes lr × decay of a weight. Asked only if a trial step on the CPU fails."""
    rounds_for_itself: Switched = False
    """It keeps small updates to bf16 weights."""
    fused_flag: Literal["adam", "sgd"] | None = "adam"
    """Whose limits hold for its `fused=True`, if it takes that. None: never choose it."""
    scales_as: Literal["adam", "muon", "sgd"] | None = None
    """Whose rule its best lr follows when the width or the batch size changes, if that is known."""
    refusal: str | None = None
    """Why it cannot be used at all, and what to use."""
    same_as: str | None = None
    """The name that it shares with the other back ends of its algorithm."""
    kernel: str | None = None
    """Its step is exactly that of this record in `optimizers/update/algorithms.py`."""


_KIN_OF_ADAM = (
    *("adam", "adamw", "*adam8bit", "*adamw8bit", "*adamw4bit", "*fusedadam", "fused_adam"),
    *("nadam", "nadamw", "radam", "adamax", "adamp", "adabelief", "adan", "ademamix", "lion"),
    *("rmsprop", "rmsproptf", "stableadamw", "adamwschedulefree", "deepspeedcpuadam"),
)

# `package.Class`, as a glob in any case. A class has the facts of every row that it or a base
# class matches; nearer classes and later rows win.
_TABLE: dict[str, dict[str, Any]] = {
    "*.*AdamW*": {"decouples_decay": True},
    "*.*Lion*": {"decouples_decay": True},
    "*.*Muon*": {"decouples_decay": True},
    # Their step has about the size of the lr in each element, whatever the size of the gradient.
    **{f"*.{name}": {"scales_as": "adam"} for name in _KIN_OF_ADAM},
    **{f"*.{name}": {"scales_as": "sgd"} for name in ("SGD", "FusedSGD", "fused_sgd")},
    **{f"{package}.muon": {"scales_as": "muon"} for package in ("timm", "torch")},
    "*.*Lamb*": {"needs_tensor_norms": True},
    "*.*Lars*": {"needs_tensor_norms": True},
    "*.*NovoGrad*": {"needs_tensor_norms": True},
    "*.*Prodigy*": {"sets_own_step_size": True},
    "*.*SAM": {"needs_closure": True},
    "*.*SGD*": {"fused_flag": "sgd"},
    "*.A2Grad": {"ignores_lr": True},
    "*.AdaBound": {"sets_own_step_size": True},  # its bounds are the same for every group
    "*.Adafactor": {"needs_whole_tensors": True, "lr_may_be_null": True},
    "*.Adagrad": {"fused_flag": None},  # not on every device, and a model may be moved later
    "*.Adahessian": {"needs_whole_tensors": True},
    "*.AdamP": {"needs_whole_tensors": True},
    "*.AliG": {"needs_closure": True, "ignores_lr": True},
    "*.ApolloDQN": {"sets_own_step_size": "warmup_steps"},
    "*.BSAM": {"sets_own_step_size": True},
    "*.DAdapt*": {"sets_own_step_size": True},
    "*.Lamb": {"needs_one_tensor_kind": True},
    "*.LBFGS": {"needs_whole_tensors": True},
    "*.MADGRAD": {"sets_own_step_size": True},  # its step goes with lr ** (2 / 3)
    "*.Muon": {"needs_whole_tensors": True, "group_options": ("use_fallback",)},
    "*.NvNovoGrad": {"needs_whole_tensors": True},
    "*.RMSprop*": {"needs_momentum_from_start": True},
    "*.Rprop": {"ignores_lr": True},  # but for the size of its first step
    "*.SGDP": {"needs_whole_tensors": True},
    "*.SparseAdam": {"sparse_gradients": "only"},
    "bitsandbytes.*": {
        "whole_options": ("optim_bits", "min_8bit_size", "is_paged"),
        "needs_plain_tensors": True,
    },
    "optimi.*": {"rounds_for_itself": "kahan_sum"},
    "pytorch_optimizer.AdaFactor": {"ignores_lr": "relative_step"},
    "pytorch_optimizer.StableAdamW": {"rounds_for_itself": "kahan_sum"},
    "timm.Adafactor": {"keeps_fp32_state": True},
    "timm.Muon": {"steps_each_matrix": True, "has_own_adamw": True, "kernel": "muon"},
    "timm.Lamb": {"same_as": "timm.Lamb", "kernel": "timm_lamb"},
    "timm.Lars": {"sparse_gradients": "without decay"},
    "timm.Lion": {"kernel": "lion"},
    "timm.NvNovoGrad": {"same_as": "timm.NvNovoGrad", "kernel": "timm_novograd"},
    "torchao.*": {"rounds_for_itself": "bf16_stochastic_round"},
    "torch.Adam": {"same_as": "Adam", "kernel": "adam"},
    "torch.AdamW": {"same_as": "AdamW", "kernel": "adam"},
    "torch.Muon": {"steps_each_matrix": True, "kernel": "muon"},
    "torch.SGD": {"same_as": "SGD", "kernel": "sgd", "sparse_gradients": "without decay"},
    "torch.ZeroRedundancyOptimizer": {
        "refusal": "keeps each rank's state out of its groups and its state dict. To shard the "
        "state, name the inner optimizer here and use fully_shard or DeepSpeed's ZeRO."
    },
    "apex.FusedAdam": {"same_as": "Adam"},
    "apex.FusedLAMB": {"same_as": "FusedLAMB"},
    "apex.FusedNovoGrad": {"same_as": "FusedNovoGrad"},
    "apex.FusedSGD": {"same_as": "SGD"},
    "hydra_optim.NativeLamb": {"same_as": "FusedLAMB", "kernel": "apex_lamb"},
    "hydra_optim.NativeNovoGrad": {"same_as": "FusedNovoGrad", "kernel": "apex_novograd"},
}
_ABOUT_THE_STEP = ("same_as", "scales_as", "kernel")  # someone else's subclass may have changed it


def traits_of(target: object) -> Traits:
    """The traits of an optimizer, of its class, or of a factory as far as its name tells."""
    named: Any = target if isinstance(target, type) or inspect.isfunction(target) else type(target)
    return _traits_of(named)


@functools.cache
def _traits_of(target: Any) -> Traits:
    facts: dict[str, Any] = {}
    for cls in reversed(getattr(target, "__mro__", (target,))):
        package = _package(cls)
        if package != "hydra_optim":
            facts = {key: fact for key, fact in facts.items() if key not in _ABOUT_THE_STEP}
        for pattern, row in _TABLE.items():
            if fnmatch.fnmatchcase(f"{package}.{cls.__name__}".lower(), pattern.lower()):
                facts |= row
    if isinstance(target, type) and issubclass(target, Optimizer):
        closure = inspect.signature(target.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            facts["needs_closure"] = True
    return Traits(**facts)


def holds(fact: Switched, optimizer: Optimizer) -> bool:
    """Whether a trait that may depend on an option holds for this instance."""
    if isinstance(fact, bool):
        return fact
    setting = optimizer.defaults.get(fact, getattr(optimizer, fact, False))
    return setting is None or bool(setting)  # None leaves it to the class, which turns it on


def algorithm(optimizer: Optimizer) -> str:
    """A name that is equal for the back ends of one algorithm. Checkpoints store it."""
    cls, name = type(optimizer), traits_of(optimizer).same_as
    if name is None:
        return cls.__name__ if _package(cls) == "torch" else f"{_package(cls)}.{cls.__name__}"
    switches = (
        optimizer.defaults.get("decoupled_weight_decay"),
        vars(optimizer).get("adam_w_mode"),
    )
    return "AdamW" if name == "Adam" and any(switches) else name


def _package(target: Any) -> str:
    return str(target.__module__).partition(".")[0]
