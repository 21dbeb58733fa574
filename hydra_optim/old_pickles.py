"""Loads the pickles of earlier releases, which wrote formats 1 and 1.1.

A pickle names classes and functions by module. `_NAMES` answers each name that is gone with the
present object, or with a stand-in that turns the old attributes into one. No stand-in outlives the
load, so what is pickled again has only present names.

This is imported before torch, and by modules that it needs. So it finds them late, by `_present`.
"""

import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "hydra_optim."
State = dict[str, Any]


def install() -> None:
    """Add our module finder last, so that it is asked only for modules that no longer exist."""
    if _Finder not in sys.meta_path:
        sys.meta_path.append(_Finder)


def serve_old_names(module: str) -> None:
    """Let a module that still exists answer for the names that it once had.

    This sets its `__getattr__` from outside, because mypy accepts any name from a module that
    defines one.
    """
    names = _NAMES[module.removeprefix(_PACKAGE)]

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        found = names[name]
        return pkgutil.resolve_name(found) if isinstance(found, str) else found

    vars(sys.modules[module])["__getattr__"] = find


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_old = name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in _NAMES
        return ModuleSpec(name, cls) if is_old else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        serve_old_names(module.__name__)


def _present(name: str) -> Any:
    return pkgutil.resolve_name(_PACKAGE + name)


def _become(stand_in: Any, name: str) -> Any:
    """Change its class in place, since the pickle may already have handed it to others."""
    stand_in.__class__ = _present(name)
    return stand_in


class _Record:
    """Holds an old object's attributes, which its owner's converter reads or drops."""


class _Nothing:
    """Loads as None, for a named tuple whose owner has no converter."""

    def __new__(cls, *_: object) -> Any:
        return None


# The user's optimizers, and the loop that they share.


def _rebuild(make: Callable[..., Any], args: Any, state: State, attached: Any) -> Any:
    if isinstance(attached, list):
        return _rebuild_1(make, args, state, attached)
    old, blanks = vars(attached), attached.blanks
    state.pop("_vectors", None)
    # The config's `weight_rounding` was not kept, only what it led to. Masters are the container's.
    is_auto = "rounding_step" in state or old["counts_on_fp32"]
    attachment = _present("optimizers.attachment:Attachment")(
        old["checks"],
        **{key: old[key] for key in ("common", "contained", "plans", "roles", "stacked")},
        rounding="auto" if is_auto else "nearest",
        rounding_step=state.pop("rounding_step", 0),
        initial_keys=frozenset(blanks.initial_keys),
        has_begun=blanks.wanted,
        only_template=blanks.only_template,
    )
    # A monitor's handles bring along a dead copy of the optimizer's hooks, which names these.
    old.update(_before_step=None, _after_step=None)
    return _present("optimizers.part:rebuild")(make, args, state, attachment)


def _rebuild_1(make: Callable[..., Any], args: Any, state: State, attached: list[_Record]) -> Any:
    """Format 1 had several attachments. The Watchdog was on the outermost optimizer alone."""
    old = {key: value for record in attached for key, value in vars(record).items()}
    if "_name" in old:
        attachment = _present("optimizers.attachment:Attachment")(
            _present("optimizers.training_loop:TrainingLoop")(),
            _present("planning.planned:Planned")(old["_name"], run=old["_run"]),
            contained=False,
            rounding="nearest",
            initial_keys=frozenset(old["_initial_keys"]),
            has_begun=old["in_use"],
            only_template=old["_all_placeholders"],
        )
        optimizer = _present("optimizers.part:rebuild")(make, args, state, attachment)
    else:
        optimizer = make(*args)
        optimizer.__setstate__(state)
    if "_planned_groups" in old:
        checks = vars(_loop_of(optimizer).checks)
        checks |= {key: old[key] for key in ("_unbuilt", "_needs_scheduler")}
        checks["planned_groups"] = old["_planned_groups"]
        if (stages := _stages_of(optimizer)) is None:
            vars(optimizer).setdefault("skipped_steps", 0)
        else:
            around = {"grad_clip": stages.clipping, "lookahead": stages.slow}
            checks["_container_only"] = [key for key, stage in around.items() if stage]
    return optimizer


class _LoopChecks:
    """Becomes the `TrainingLoop`, which the parts share as they once shared the checks."""

    def __setstate__(self, state: State) -> None:
        loop = _become(self, "optimizers.training_loop:TrainingLoop")
        loop.__init__()
        checks = vars(loop.checks)
        checks |= {key: state[key] for key in checks.keys() & state.keys() - {"schedule"}}
        checks["planned_groups"] = state["_planned_groups"]


def _loop_of(optimizer: Any) -> Any:
    return _present("optimizers.attachment:loop_of")(optimizer)


def _stages_of(optimizer: Any) -> Any:
    return _present("optimizers.stages.stages:stages_of")(optimizer)


def _built_parts(optimizer: Any) -> dict[Any, Any]:
    return dict(_present("optimizers.attachment:built_parts")(optimizer))


# Containers.


class _Container:
    """Format 1.1's container, or any of format 1's wrappers."""

    def __setstate__(self, state: State) -> None:
        stages = _present("optimizers.stages.stages:Stages")()
        parts, order = (_read_container if "_parts" in state else _read_wrapper)(state, stages)
        name = "Lookahead" if stages.slow else "Container"
        container = _become(self, f"optimizers.container:{name}")
        loop = _loop_of(next(iter(parts.values())))
        _present("optimizers.container:Container").__init__(container, parts, stages, loop)
        vars(container).update(state, _order=order)  # what is left of `state` is the user's own
        if stages.clipping:
            stages.skips = _skips(vars(stages.clipping).pop("_skipped", 0), container)


class _Clipping:
    def __setstate__(self, state: State) -> None:
        clipping = _become(self, "optimizers.stages.clipping:Clipping")
        clipping.__init__(state["config"], {})
        clipping.norm = state["norm"]
        clipping._skipped = state["_skipped"] + state["_skipped_on_device"]  # for its container


class _Average:
    def __setstate__(self, state: State) -> None:
        average = _become(self, "optimizers.stages.average:Average")
        vars(average).update(state, every=1, _share=0.0, statistics=None)


def _device_count(total: Any = None) -> int:
    return 0 if total is None else int(total)


def _skips(total: int, container: Any) -> Any:
    cls, count = map(_present, ("optimizers.stages.skips:Skips", "optimizers.stages.skips:Count"))
    return cls(count(total), cls.loaded(None, container).step)


def _read_container(state: State, stages: Any) -> tuple[State, list[str]]:
    for key in ("clipping", "slow", "average", "placed"):
        setattr(stages, key, state.pop(f"_{key}"))
    for copies in stages.copies:
        del copies.in_template
        copies.step = 0
    del state["_checks"], state["_rounds"]
    parts = state.pop("_parts")
    if masters := state.pop("_masters"):
        for part in parts.values():
            _take_masters(part, masters.tensors)
    return parts, [name for name, _ in vars(state.pop("_order"))["_seen"]]


def _take_masters(part: Any, masters: dict[Any, Any]) -> None:
    _built_parts(part)[part].rounding = "master"
    # Before the first step they only filled a checkpoint's layout.
    if any(group.get("master_step") for group in part.param_groups):
        for weight in (weight for group in part.param_groups for weight in group["params"]):
            if weight in masters:
                part.state[weight]["master_weight"] = masters[weight]


def _read_wrapper(state: State, stages: Any) -> tuple[State, list[str]]:
    """Format 1 built Clipped(Lookahead(Combined(...))). Each takes over from the one inside it."""
    if "optimizers" in state:
        parts, order = state.pop("optimizers"), [name for name, _ in state.pop("_order")]
        _enclose(parts)
        return parts, order

    inner = state.pop("optimizer")
    attachments = list(_built_parts(inner).values())
    if not attachments or attachments[0].loop.planned_groups:
        parts, order = {"default": inner}, []  # a whole optimizer, which the user has wrapped
    elif (inner_stages := _stages_of(inner)) is not None:
        parts, order = vars(inner)["_parts"], list(vars(inner)["_order"])
        stages.slow, stages.placed = inner_stages.slow, inner_stages.placed
    else:
        parts, order = {attachments[0].common.optimizer: inner}, []
        _enclose(parts)

    if "_clip" in state:
        stages.clipping = _present("optimizers.stages.clipping:Clipping")(state.pop("_clip"), {})
        stages.clipping.norm = state.pop("grad_norm")
        del state["_alarm"]
    else:
        settings = {key: state.pop(key) for key in ("k", "alpha", "slow_init")}
        config = _present("config.schema:LookaheadConfig")(**settings)
        stages.slow = _present("optimizers.stages.lookahead:SlowWeights")(config, "nearest")
        stages.slow.tensors = state.pop("_slow")
        stages.placed = stages.slow if state.pop("_swapped") else None
    return parts, order


def _enclose(parts: State) -> None:
    attachments = [_built_parts(part)[part] for part in parts.values()]
    for attachment in attachments:
        attachment.loop, attachment.contained = attachments[0].loop, True


# Schedulers.


class _Scheduler:
    def __setstate__(self, state: State) -> None:
        """As after `load_state_dict`, except that the groups keep their values."""
        if course := state.pop("course", None):
            lr, decay = state["_schedules"]
            run, step, metrics = course.run, course.step, course.metrics
            state["_loop"] = state.pop("_checks")
        else:
            lr, timeline = state.pop("_node", state.pop("_schedule")), state.pop("_decay")
            decay, step, metrics = (
                timeline and timeline.schedule,
                state.pop("last_epoch"),
                state.pop("_metrics"),
            )
            run = _present("schedules.span:Span")(state.pop("_total_steps"))
            state["_loop"] = _loop_of(state["optimizer"])
        schedules = _present("config.schedule_validation:RunSchedules")(lr, decay)
        replayed = _present("schedules.lr_scheduler:schedules_for")(
            state["optimizer"], schedules, run
        )
        replayed.replay(step, metrics)
        for key in ("_timelines", "_tracks", "_stand_in", "_inner", "_doubts"):
            state.pop(key, None)
        vars(_become(self, "schedules.lr_scheduler:Scheduler")).update(
            state,
            _schedules=schedules,
            group_schedules=replayed,
            _warned=list(replayed.warnings()),
            _added=_present("schedules.added_groups:AddedGroups")(),
        )


def _moved_to(module: str, *names: str, **renamed: str) -> dict[str, str]:
    pairs = {name: name for name in names} | renamed
    return {old: f"{_PACKAGE}{module}:{new}" for old, new in pairs.items()}


# By old module and name. A module that still exists must call `serve_old_names`.
_NAMES: dict[str, dict[str, Any]] = {
    # Both formats.
    "optimizers.attachment": {"_rebuild": _rebuild, **_moved_to("optimizers.part", _blank="blank")},
    "optimizers.clipping": {
        "Clipped": _Container,
        "_DeviceAlarm": _Record,
        "Clipping": _Clipping,
        "_DeviceCount": _device_count,
    },
    "optimizers.lookahead": {"Lookahead": _Container},
    "schedules.foreign": {
        "ForeignScheduler": _Scheduler,
        "ForeignCourse": _Record,
        **_moved_to("schedules.torch_schedules", "_StandIn"),
    },
    "schedules.scheduler": {"Scheduler": _Scheduler, "_Track": _Record},
    # Format 1.
    "optimizers.building": {
        **_moved_to("optimizers.build", "build_optimizer"),
        **_moved_to("optimizers.freezing", "freeze"),
    },
    "optimizers.combining": {"Combined": _Container},
    "optimizers.fusing": {"FusedGuard": _Record},
    "optimizers.naming": {"Naming": _Record},
    "optimizers.pausing": {"TimedFreeze": _Record},
    "optimizers.placeholders": {"Placeholders": _Record},
    "optimizers.watchdog": {"Watchdog": _Record},
    "planning.grouping": _moved_to("planning.groups", "GroupPlan", "ParameterPlan"),
    "planning.resolving": _moved_to("planning.resolve", "resolve"),
    "planning.stacking": _moved_to("planning.rules", "Factor", "Hit", "Outcome", "Product"),
    "schedules.building": _moved_to("schedules.build", "build_scheduler"),
    # Format 1.1.
    "optimizers.batches": {"_Vectors": _Record},
    "optimizers.evaluation": _moved_to("optimizers.stages.eval_weights", "eval_weights"),
    "optimizers.kernel_choice": {"FusedInputs": _Record},
    "optimizers.loop_checks": {"LoopChecks": _LoopChecks},
    "optimizers.master_weights": {"MasterWeights": _Record},
    "optimizers.parameter_watch": _moved_to("optimizers.checks.parameters", "ParameterWatch"),
    "optimizers.rounding": {
        **{name: f"torch.optim:{name}" for name in ("Adam", "AdamW", "SGD")},
        **{name: f"timm.optim:{name}" for name in ("Lamb", "NvNovoGrad")},
    },
    "optimizers.schedule_watch": {"ScheduleWatch": _Record},
    "optimizers.state.blanks": {"Blanks": _Record},
    "optimizers.state.joint": {"GroupOrder": _Record},
    "optimizers.step": {"Container": _Container},
    "optimizers.update_norms": {
        "FlatPieces": _Nothing,
        **_moved_to("optimizers.monitor.update_norms", "StepNorms"),
    },
    "optimizers.weight_copies": {
        "Average": _Average,
        **_moved_to("optimizers.stages.lookahead", "SlowWeights"),
    },
    "optimizers.zero": {"Rounds": _Record},
    "schedules.course": {"_Track": _Record, "Course": _Record},
    "selection.models": _moved_to("selection.model.models", "Collection", "WeakModel"),
    "training.runs.trained": _moved_to("training.trained", "Loaded", "load_model"),
}
