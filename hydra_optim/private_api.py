"""Every private name of a dependency that we use, and what happens when one is gone.

Code that uses such a name first calls `check` with its key in `FEATURES`. It does so where the
feature is set up: not at import, and not in a step. tests/test_private_api.py holds this table
against the installed dependencies and against our source.
"""

import dis
import enum
import functools
import inspect
import pkgutil
import re
import sys
import warnings
from types import CodeType
from typing import Any, NamedTuple


class Use(enum.Enum):
    """What we do with a name. Losing one of the first two is an error, as we could not go on.

    Nothing would fail without the last two, so we look for them in the dependency's code. That
    code may only have moved, so losing one is a warning.
    """

    NAME = enum.auto()  # we import it, call it, or read it from a class
    ATTRIBUTE = enum.auto()  # we read or write it on an instance, which `check` is given
    THEY_READ = enum.auto()  # we override or set it, for their code to call or read
    THEY_SET = enum.auto()  # we look for it, as with `hasattr` or a default for `getattr`


NAME, ATTRIBUTE, THEY_READ, THEY_SET = Use


class Feature(NamedTuple):
    purpose: str  # completes "hydra_optim needs it to ..."
    names: dict[str, Use]  # each as `module:name` or `module:Class.name`
    for_speed: bool = False  # otherwise it is for correctness
    if_imported: str | None = None  # until this module is imported, nobody can use the feature
    since: tuple[int, ...] = ()  # the first version of the dependency that has these names


_MODULE = "torch.nn:Module"
_FSDP1 = "torch.distributed.fsdp:FullyShardedDataParallel"
_FLAT = "torch.distributed.fsdp._flat_param"
_COMPILED = "torch._dynamo.eval_frame:OptimizedModule"
_CHECKPOINTED = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:ActivationWrapper"
_OPTIMIZER = "torch.optim:Optimizer"
_BOTH = ("pre", "post")
_HOOKS = [
    f"{event}_{when}" for event in ("step", "state_dict", "load_state_dict") for when in _BOTH
]
_FOREACH = ("add_", "addcmul_", "clamp_max_", "clamp_min_", "copy_", "lerp_", "mul", "mul_", "norm")
_ZERO3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_ZERO3_METHODS = (
    "_set_fp32_optimizer_param_groups",
    "_clear_fp32_optimizer_param_groups",
    "_partition_all_parameters",
    "_reassign_or_swap_out_partitioned_parameters",
    "_post_step",
)
_FIT_LOOP = "lightning.pytorch.loops.fit_loop:_FitLoop"
_EPOCH_LOOP = "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop"
_TRAINER = "transformers.trainer:Trainer"

FEATURES = {
    # Hydra
    "compose": Feature(
        "compose a config outside a Hydra app",
        {
            "hydra._internal.config_loader_impl:ConfigLoaderImpl.load_configuration": NAME,
            "hydra._internal.utils:create_config_search_path": NAME,
        },
    ),
    "command_line": Feature(
        "read the trainer's command line", {"hydra._internal.utils:get_args_parser": NAME}
    ),
    "job_errors": Feature(
        "report the error of a job", {"hydra.core.utils:JobReturn._return_value": NAME}
    ),
    "whitelist": Feature(
        "follow an app's whitelist of targets",
        {"hydra._internal.execution_policy:_get_active_execution_whitelist": NAME},
        since=(1, 4),
    ),
    # Models
    "module_tree": Feature(
        "list a model's layers and parameters",
        {
            f"{_MODULE}._modules": ATTRIBUTE,
            f"{_MODULE}._parameters": ATTRIBUTE,
            f"{_MODULE}._buffers": ATTRIBUTE,
        },
    ),
    "layer_kinds": Feature(
        "recognise norm layers and convolutions",
        {"torch.nn.modules.batchnorm:_NormBase": NAME, "torch.nn.modules.conv:_ConvNd": NAME},
    ),
    "timm_depths": Feature(
        "count layers by a model's group_matcher",
        {"timm.models._manipulate:group_with_matcher": NAME},
    ),
    "recording": Feature(
        "record an example's run, and undo what it writes",
        {
            "torch.utils._python_dispatch:TorchDispatchMode": NAME,
            "torch:Tensor._base": NAME,
            "torch:ops.aten.add_.Tensor._schema": NAME,
        },
    ),
    # Wrappers around models
    "find_compiled": Feature(
        "recognise a compiled model", {_COMPILED: THEY_SET}, if_imported="torch._dynamo"
    ),
    "unwrap_compiled": Feature(
        "see inside a compiled model", {f"{_COMPILED}._orig_mod": ATTRIBUTE}
    ),
    "find_checkpointed": Feature(
        "recognise activation checkpointing",
        {_CHECKPOINTED: THEY_SET},
        if_imported="torch.distributed.algorithms",
    ),
    "unwrap_checkpointed": Feature(
        "see inside a layer with activation checkpointing",
        {f"{_CHECKPOINTED}._checkpoint_wrapped_module": ATTRIBUTE},
    ),
    "find_flattened": Feature(
        "recognise the parameters that FSDP1 has flattened",
        {
            f"{_FLAT}:FlatParameter._is_flat_param": THEY_SET,
            "torch.distributed.fsdp._common_utils:_fsdp_flattened": THEY_SET,
        },
        if_imported="torch.distributed.fsdp",
    ),
    "unwrap_fsdp1": Feature(
        "see inside a model under FSDP1, and shard its weights again after a forward pass",
        {
            f"{_FSDP1}._fsdp_wrapped_module": ATTRIBUTE,
            f"{_FSDP1}._flat_param": ATTRIBUTE,
            f"{_FSDP1}._is_root": ATTRIBUTE,
            f"{_FSDP1}._handle": ATTRIBUTE,
            f"{_FLAT}:FlatParamHandle.reshard": NAME,
            f"{_FLAT}:FlatParamHandle.needs_unshard": NAME,
            f"{_FLAT}:FlatParamHandle.uses_sharded_strategy": NAME,
        },
    ),
    "fsdp1_shapes": Feature(
        "read the shapes of parameters under FSDP1",
        {f"{_FLAT}:FlatParameter._params": ATTRIBUTE, f"{_FLAT}:FlatParameter._shapes": ATTRIBUTE},
    ),
    "zero3_shapes": Feature(
        "read the shapes of parameters under ZeRO-3",
        {"deepspeed.runtime.zero.partition_parameters:ds_shape": THEY_SET},
        if_imported="deepspeed",
    ),
    # The step
    "tensor_guards": Feature(
        "read the layouts of many tensors at once",
        {"torch._C._dynamo.guards:TensorGuards": NAME},
        for_speed=True,
    ),
    "multi_tensor_operators": Feature(
        "do arithmetic on many tensors at once",
        {f"torch:_foreach_{name}": NAME for name in _FOREACH},
        for_speed=True,
    ),
    "fused_operators": Feature(
        "take a whole step in one kernel",
        {f"torch:_fused_{name}_": NAME for name in ("adam", "adamw", "sgd")},
        for_speed=True,
    ),
    "muon_coefficients": Feature(
        "take the step of timm's Muon for many matrices together",
        {"timm.optim.muon:_COEFFICIENTS": NAME},
        for_speed=True,
    ),
    "optimizer_hooks": Feature(
        "run each of an optimizer's hooks once",
        {f"{_OPTIMIZER}._optimizer_{name}_hooks": ATTRIBUTE for name in _HOOKS}
        | {f"torch.optim.optimizer:_global_optimizer_{when}_hooks": NAME for when in _BOTH},
    ),
    "grad_scaler": Feature(
        "have GradScaler unscale the gradients before a fused step",
        {"torch.amp.grad_scaler:_step_supports_amp_scaling": THEY_SET},
    ),
    "torch_scheduler": Feature(
        "notice that one of torch's schedulers is attached",
        {"torch.optim.lr_scheduler:_wrapped_by_lr_sched": THEY_SET},
    ),
    "tensor_version": Feature(
        "notice that a tensor has been written to", {"torch:Tensor._version": NAME}
    ),
    "ddp_parameters": Feature(
        "find the parameters that DDP synchronises",
        {"torch.nn.parallel:DistributedDataParallel._module_parameters": ATTRIBUTE},
    ),
    "default_store": Feature(
        "have all ranks choose the same kernels",
        {"torch.distributed.distributed_c10d:_get_default_store": NAME},
    ),
    "dtensor_parts": Feature(
        "step this rank's part of a sharded tensor",
        {
            "torch.distributed.tensor:DTensor._local_tensor": NAME,
            "torch.distributed.tensor._utils:compute_local_shape_and_global_offset": NAME,
        },
    ),
    "zero_marks": Feature(
        "recognise that ZeRO has cut the parameters into pieces",
        {
            "deepspeed.utils.mixed_precision_linkage:_hp_mapping": THEY_SET,
            "deepspeed.runtime.zero.partition_parameters:ds_id": THEY_SET,
        },
        if_imported="deepspeed",
    ),
    "zero3_weights": Feature(
        "put evaluation weights in place under ZeRO-3",
        {f"{_ZERO3}.{name}": NAME for name in _ZERO3_METHODS},
    ),
    # Other people's optimizers and schedulers
    "timm_lookahead": Feature(
        "see inside timm's Lookahead",
        {"timm.optim.lookahead:Lookahead._base_optimizer": THEY_SET},
        if_imported="timm",
    ),
    "lightning_optimizer": Feature(
        "see inside Lightning's wrappers of an optimizer",
        {
            "lightning.pytorch.core.optimizer:LightningOptimizer._optimizer": THEY_SET,
            "lightning.fabric.wrappers:_FabricOptimizer._optimizer": THEY_SET,
        },
        if_imported="lightning",
    ),
    "nested_schedulers": Feature(
        "compare a plan with a SequentialLR or a ChainedScheduler",
        {"torch.optim.lr_scheduler:SequentialLR._schedulers": THEY_SET},
    ),
    "mmengine_scheduler": Feature(
        "compare a plan with mmengine's schedulers in mid-run",
        {"mmengine.optim.scheduler.param_scheduler:_ParamScheduler._global_step": THEY_SET},
        if_imported="mmengine",
    ),
    "accelerate_scheduler": Feature(
        "let accelerate count the scheduler's steps",
        {"accelerate.scheduler:AcceleratedScheduler._step_count": THEY_READ},
        if_imported="accelerate",
    ),
    # Lightning
    "lightning_trainer": Feature(
        "find the trainer in use_optim", {"lightning.pytorch:LightningModule._trainer": ATTRIBUTE}
    ),
    "lightning_logging": Feature(
        "know which batches Lightning logs",
        {f"{_EPOCH_LOOP}._batches_that_stepped": ATTRIBUTE},
    ),
    "lightning_pruning": Feature(
        "know whether pruning will drop its masks",
        {"lightning.pytorch.callbacks.pruning:ModelPruning._make_pruning_permanent": THEY_SET},
    ),
    "lightning_loaders": Feature(
        "count the steps of a fit, and then restore its data loaders",
        {
            f"{_FIT_LOOP}.setup_data": ATTRIBUTE,
            f"{_FIT_LOOP}._combined_loader_states_to_load": ATTRIBUTE,
            f"{_FIT_LOOP}._load_combined_loader_states": ATTRIBUTE,
            f"{_FIT_LOOP}._data_fetcher": ATTRIBUTE,
        },
    ),
    # The Hugging Face Trainer
    "trainer_steps": Feature(
        "hold frozen norm layers still, and log each group's lr and updates",
        {f"{_TRAINER}._prepare_inputs": THEY_READ, f"{_TRAINER}._get_learning_rate": THEY_READ},
    ),
    "trainer_restart": Feature(
        "make a new scheduler when train() is called again",
        {f"{_TRAINER}._created_lr_scheduler": THEY_READ},
    ),
    "trainer_plateau": Feature(
        "give evaluations to a plateau schedule", {f"{_TRAINER}._evaluate": THEY_READ}
    ),
    "trainer_checkpoints": Feature(
        "save and load the training weights beside those for evaluation",
        {
            f"{_TRAINER}._save_optimizer_and_scheduler": THEY_READ,
            f"{_TRAINER}._load_from_checkpoint": THEY_READ,
            f"{_TRAINER}._load_best_model": THEY_READ,
        },
    ),
    "trainer_resume": Feature(
        "read a checkpoint's optimizer state on the host, rather than on each rank's GPU",
        {f"{_TRAINER}._load_optimizer_and_scheduler": THEY_READ},
    ),
    "trainer_fsdp_best": Feature(
        "load the best checkpoint's evaluation weights under FSDP",
        {f"{_TRAINER}._load_optimizer_and_scheduler": NAME},
    ),
}

_found: dict[str, bool] = {}


def optional(path: str) -> Any:
    """The object at `module:name`, or None. Use it for names that only make us faster."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def check(key: str, instance: object = None) -> bool:
    """Whether all of a feature's names exist. Warns or raises if correct results need one.

    A feature is looked at once in a process, so a warning comes once. An error comes each time.
    """
    if key in _found:
        return _found[key]
    feature = FEATURES[key]
    if feature.if_imported and feature.if_imported not in sys.modules:
        return True
    package = re.split("[.:]", next(iter(feature.names)))[0]
    version = str(optional(f"{package}:__version__"))
    if tuple(map(int, re.findall(r"\d+", version))) < feature.since:
        return False
    gone = {path: use for path, use in feature.names.items() if not _is_there(path, use, instance)}
    if gone and not feature.for_speed:
        message = (
            f"{package} {version} does not have or use {', '.join(gone).replace(':', '.')}, which "
            f"hydra_optim needs to {feature.purpose}. Upgrade hydra_optim, or install an earlier "
            f"{package}."
        )
        if {NAME, ATTRIBUTE} & set(gone.values()):
            raise RuntimeError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    _found[key] = not gone
    return not gone


def _is_there(path: str, use: Use, instance: object) -> bool:
    if use is NAME:
        try:
            pkgutil.resolve_name(path)  # not `optional`, since the value itself may be None
        except (ImportError, AttributeError):
            return False
        return True
    module, _, inside = path.partition(":")
    class_name, _, name = inside.rpartition(".")
    if use is ATTRIBUTE:
        return name in dir(instance)  # a wrapper would pass `hasattr` on to what it wraps
    if (owner := optional(f"{module}:{class_name}")) is None:
        return False
    modules = {base.__module__ for base in owner.__mro__} if inspect.isclass(owner) else {module}
    action = "LOAD_" if use is THEY_READ else "STORE_"
    codes = [code for each in modules if (code := _code_of(each))]
    # A module that was compiled to a binary cannot be searched, which is no reason to warn.
    return not codes or any(_mentions(code, name, action) for code in codes)


@functools.cache
def _code_of(module: str) -> CodeType | None:
    loader = getattr(sys.modules[module].__spec__, "loader", None)
    return loader.get_code(module) if loader and hasattr(loader, "get_code") else None


def _mentions(code: CodeType, name: str, action: str) -> bool:
    """Whether it loads or stores this name, or has it as a string, as `setattr` takes it."""
    if name in code.co_names and any(
        step.argval == name and step.opname.startswith(action)
        for step in dis.get_instructions(code)
    ):
        return True
    return any(
        _mentions(value, name, action) if isinstance(value, CodeType) else value == name
        for value in code.co_consts
    )
