"""What the adapters share: a run's optimizer and scheduler, and the duties around them."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

import hydra_optim
from hydra_optim.config.errors import ConfigError, OptimWarning, some, warn
from hydra_optim.config.schema import OptimConfig
from hydra_optim.config.validation import read_config
from hydra_optim.integrations.whole_weights import load_whole_weights
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.attachment import built_parts, loop_of
from hydra_optim.optimizers.freezing import came_frozen
from hydra_optim.optimizers.frozen_norms import FrozenNorms
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.part import follow_tensors
from hydra_optim.optimizers.stages.stages import stages_of
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.plan import Plan
from hydra_optim.schedules.lr_scheduler import Scheduler
from hydra_optim.selection.examples import Example
from hydra_optim.selection.model.models import Model, as_module
from hydra_optim.selection.model.wrappers import fsdp1_wrappers, reshard, without_wrappers

FORMAT = 1


class Run:
    """`root` is the module that the trainer saves and shards. It is `model`, or holds it."""

    scheduler: Scheduler

    def __init__(
        self,
        root: nn.Module,
        model: Model,
        cfg: object,
        prints: bool,
        example: Example | None = None,
    ) -> None:
        self.root, self._example = root, example
        with _quiet():
            plan = hydra_optim.resolve(model, cfg, example=example)
        if prints:
            print(plan)
        self.optimizer = hydra_optim.build_optimizer(model, cfg, example=example)
        self._in_place: contextlib.ExitStack | None = None
        self._last_weights: list[Tensor] | None = None
        self._wrapper = self.optimizer
        self._monitor: hydra_optim.Monitor | None = None
        self._take_up(model, cfg, plan)

    def _take_up(self, model: Model, cfg: object, plan: Plan) -> None:
        self._model, self.cfg = model, cfg
        # What the model itself froze may be a momentum teacher, whose statistics must move.
        left_alone = {plan._tensors[name] for name in came_frozen(plan)}
        # By id, since a trainer may swap the tensors, and the old ones must then be freed.
        self.planned_ids = {id(t) for t in plan._tensors.values() if t not in left_alone}
        self.norms = FrozenNorms(as_module(model), left_alone)
        self.is_schedule_free = any(hasattr(part, "eval") for part in innermost(self.optimizer))
        self._averages = keeps_copies(cfg) or self.is_schedule_free
        self._skips = plan._config.clips or plan._config.grad_clip.is_on
        self.configured_lr = next(iter(plan._targets.values())).setting("lr")

    def replan(self, model: Model, cfg: object, example: Example | None = None) -> None:
        self._example = example = example or self._example
        self.norms.release()
        hydra_optim.replan(self.optimizer, model, cfg, example=example)
        if self._monitor is not None:
            self._monitor.remove()
            self._monitor = None
        with _quiet():
            self._take_up(model, cfg, hydra_optim.resolve(model, cfg, example=example))

    def schedule(self, total_steps: int | None, steps_per_epoch: int | None) -> Scheduler:
        with own_advice("Give the trainer max_steps", "the training data has no length"):
            self.scheduler = hydra_optim.build_scheduler(
                self.optimizer, self.cfg, total_steps, steps_per_epoch
            )
        return self.scheduler

    def schedule_fits(self, total_steps: int | None, steps_per_epoch: float | None) -> bool:
        """Whether the schedule could have this length. It is tried on a copy of the groups."""
        groups = [{**group, "params": [torch.zeros(())]} for group in self.optimizer.param_groups]
        for group in groups:
            group.pop("param_names", None)
            group["lr"] = None if group["lr"] is None else float(group["lr"])
        try:
            with warnings.catch_warnings(action="ignore"):
                twin = Optimizer(groups, dict(self.optimizer.defaults))
                hydra_optim.build_scheduler(twin, self.cfg, total_steps, steps_per_epoch)
        except ConfigError:
            return False
        return True

    def lrs(self) -> dict[str, float]:
        """What every logged step has: each group's lr, and the count of skipped steps."""
        groups = enumerate(self.optimizer.param_groups)  # one that was added may have no name
        lrs = {f"lr/{g.get('name', i)}": float(g["lr"]) for i, g in groups if g["lr"] is not None}
        return lrs | self.skips()

    def skips(self) -> dict[str, float]:
        return {"skipped_steps": getattr(self.optimizer, "skipped_steps", 0)} if self._skips else {}

    def measure_next(self) -> None:
        """All ranks must ask. Nothing is measured under an engine that steps its own copies."""
        if not loop_of(self.optimizer).sharding(self.optimizer).steps_the_model:
            return
        if self._monitor is None:  # not sooner: a trainer may swap the tensors as it starts
            self._monitor = hydra_optim.Monitor(self._model, self.optimizer, every=None)
        self._monitor.measure_next()

    def take_measurements(self) -> dict[str, float]:
        """Each rule's gradient norm and update ratio, once. The lrs are logged by group."""
        if self._monitor is None:
            return {}
        metrics, self._monitor.metrics = self._monitor.metrics, {}
        return {key: value for key, value in metrics.items() if not key.startswith("lr/")}

    def begin(self, wrapper: Optimizer) -> None:
        """`wrapper` is the optimizer as the trainer holds it."""
        if self.has_other_weights and (stages := stages_of(self.optimizer)):
            for copies in stages.copies:  # or they would pull the model back
                copies.set_steps(self.optimizer, 0)
        self._wrapper, self._last_weights = wrapper, None
        for part in built_parts(self.optimizer):  # refuse now what the first step would
            follow_tensors(part)
        getattr(self.optimizer, "train", lambda: None)()  # a schedule-free one insists

    def check_is_what_trains(self, stepped: object, trainable: Mapping[str, Tensor]) -> None:
        """Call when training starts, once the trainer has wrapped all that it will.

        Args:
            stepped: The optimizer as the trainer holds it.
            trainable: What the trainer would have trained. Frozen parameters do not count.
        """
        if not holds(stepped, self.optimizer):
            *_, other = _with_inner(stepped)
            raise ConfigError(
                f"The trainer would step {type(other).__name__} in place of the optimizer that "
                "the config describes. Remove the setting, callback or method that makes it."
            )
        known = self.planned_ids | set(map(id, parameters(self.optimizer)))
        left_out = [n for n, p in trainable.items() if p.requires_grad and id(p) not in known]
        if left_out:
            warn(
                f"Nothing trains {some(map(without_wrappers, left_out))}: the optimizer was built "
                "without them. Make them part of the model that the config is used for, before "
                "training starts. If they should stay as they are, call requires_grad_(False) "
                "on them."
            )

    def end(self) -> None:
        self.norms.release()
        if self._averages and self._last_weights is None:
            self._last_weights = self._sample()

    def break_off(self) -> None:
        """After an exception, which may have left the device unusable."""
        with contextlib.suppress(RuntimeError):
            self.end()

    @property
    def has_other_weights(self) -> bool:
        """Whether weights were loaded after training. The averages are not of those."""
        if self._last_weights is None or self._in_place is not None:
            return False
        now = self._sample()
        return len(now) != len(self._last_weights) or not all(
            torch.equal(old.to(new.dtype), new)  # a cast is no load
            for old, new in zip(self._last_weights, now, strict=True)
        )

    @property
    def has_eval_weights(self) -> bool:
        return self._averages and not self.has_other_weights

    def _sample(self) -> list[Tensor]:
        weights = (
            local(weight.detach()).flatten() for weight in as_module(self._model).parameters()
        )
        return [flat[:: 1 + len(flat) // 256].to("cpu", copy=True) for flat in weights]

    def switch(self, evaluating: bool) -> bool:
        """Give the model its evaluation or its training weights. Returns which it had."""
        was_evaluating = self._in_place is not None
        if self._in_place is not None and not evaluating:
            stack, self._in_place = self._in_place, None
            stack.close()
        elif evaluating and not was_evaluating and self.has_eval_weights:
            self.put_eval_weights_in_place()
        return was_evaluating

    def put_eval_weights_in_place(self) -> None:
        if self._in_place is None:
            reshard(self.root)
            stack = contextlib.ExitStack()
            stack.enter_context(hydra_optim.eval_weights(self._wrapper))
            stack.callback(reshard, self.root)
            self._in_place = stack

    def give_up_eval_weights(self) -> None:
        """Someone else's average is what the model is scored and saved with."""
        self._averages = False

    @contextlib.contextmanager
    def unfrozen(self) -> Iterator[None]:
        """All that the optimizer holds requires gradients, whatever a loop has switched off."""
        off = [weight for weight in parameters(self.optimizer) if not weight.requires_grad]
        for weight in off:
            weight.requires_grad_(True)
        try:
            yield
        finally:
            for weight in off:
                weight.requires_grad_(False)

    @contextlib.contextmanager
    def weights(self, evaluating: bool) -> Iterator[None]:
        before = self.switch(evaluating)
        try:
            yield
        finally:
            self.switch(before)

    def before_state_is_read(
        self, leave: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Any]:
        """A user's hook may save the optimizer too, which needs the training weights."""

        def hook(_: Optimizer) -> None:
            leave()

        if not (self._averages and built_parts(self.optimizer)):  # another's may have no hooks
            return contextlib.nullcontext()
        return self.optimizer.register_state_dict_pre_hook(hook, prepend=True)

    def training_weights(self, every_rank: bool = False) -> dict[str, Any]:
        """What a resume needs beside a checkpoint of the evaluation weights. All ranks must ask."""
        options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=not every_rank)
        # Under FSDP1, torch fails to leave them out on the ranks that get no weights.
        options.ignore_frozen_params = not fsdp1_wrappers(self.root)
        weights = dcp.get_model_state_dict(self.root, options=options)
        for name, weight in self.root.named_parameters(remove_duplicate=False):
            if options.ignore_frozen_params and not weight.requires_grad:
                weights.pop(without_wrappers(name), None)  # torch keeps a tied one's second name
        return {"format": FORMAT, "weights": copied(weights)}


def holds(wrapper: object, optimizer: Optimizer) -> bool:
    """Sharing its groups is not enough: an optimizer that was made from them does that too."""
    return any(layer is optimizer for layer in _with_inner(wrapper))


def _with_inner(wrapper: object) -> list[object]:
    found = [wrapper]
    for layer in found:
        for value in getattr(layer, "__dict__", {}).values():
            values = value.values() if isinstance(value, dict) else [value]
            for inner in value if isinstance(value, list | tuple) else values:
                if hasattr(inner, "param_groups") and not any(inner is each for each in found):
                    found.append(inner)
    return found


def load_training_weights(root: nn.Module, saved: Mapping[str, Any]) -> None:
    if saved["format"] > FORMAT:
        raise ConfigError(f"This checkpoint has format {saved['format']}. Upgrade hydra_optim.")
    load_whole_weights(root, saved["weights"], strict=False)


def copied(weights: Mapping[str, Any]) -> dict[str, Any]:
    """On the host, and safe from the next switch. Tied weights stay one tensor."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    copies: dict[object, Tensor] = {}
    for name, tensor in tensors.items():
        plain = type(tensor) is Tensor and tensor.layout == torch.strided
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if plain else name
        if key not in copies:
            copies[key] = tensor.to("cpu", copy=True) if plain else copy.deepcopy(tensor)
        tensors[name] = copies[key]
    return {**weights, **tensors}


def copied_state(state: Any) -> Any:
    """A deep copy whose tensors are on the host, since a device may have room for only one."""
    if type(state) in (Tensor, DTensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        entries = copy.copy(state)
        for key, value in state.items():
            entries[key] = copied_state(value)
        return entries
    if type(state) in (list, tuple):
        return type(state)(map(copied_state, state))
    return copy.deepcopy(state)


def freeze(model: Model, cfg: object, example: Example | None) -> None:
    with _quiet():
        hydra_optim.freeze(model, cfg, example=example)


def config_of(cfg: object) -> OptimConfig:
    with _quiet():
        return read_config(cfg)


def keeps_copies(cfg: object) -> bool:
    config = config_of(cfg)
    return bool(config.lookahead.k) or config.weight_average.decay is not None


def batch_size_of(loader: object) -> int | None:
    """None if the loader does not tell."""
    holders = loader, getattr(loader, "batch_sampler", None)
    sizes = (getattr(holder, "batch_size", None) for holder in holders)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


@contextlib.contextmanager
def own_advice(how_to_give_length: str, why_no_epochs: str) -> Iterator[None]:
    """The scheduler's advice is for those who build it themselves."""
    try:
        yield
    except ConfigError as error:
        text = str(error).replace("Give build_scheduler total_steps", how_to_give_length)
        epochs = "give build_scheduler the steps_per_epoch, or write"
        raise ConfigError(text.replace(epochs, f"{why_no_epochs}, so write")) from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """For another reading of the config: `build_optimizer` gives each warning once."""
    with warnings.catch_warnings(action="ignore", category=OptimWarning):
        yield
