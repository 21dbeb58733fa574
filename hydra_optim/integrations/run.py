"""What the adapters share: a run's optimizer and scheduler, and the duties around them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import hydra_optim
from hydra_optim.config.errors import ConfigError, OptimWarning, some, warn
from hydra_optim.config.schema import OptimConfig
from hydra_optim.config.validation import read_config
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.attachment import built_parts, loop_of
from hydra_optim.optimizers.freezing import came_frozen
from hydra_optim.optimizers.frozen_norms import FrozenNorms
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.part import follow_tensors
from hydra_optim.optimizers.stages.stages import stages_of
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.stand_in import stand_in_like
from hydra_optim.schedules.lr_scheduler import Scheduler
from hydra_optim.selection.examples import Example
from hydra_optim.selection.model.models import Model, as_module
from hydra_optim.selection.model.wrappers import reshard, without_wrappers


class Run:
    """One model's optimizer and scheduler inside someone else's trainer.

    It gives the values to log, and switches the model between its training weights and its
    *evaluation weights*: the average, Lookahead's slow weights, or a schedule-free optimizer's.
    `root` is the module that the trainer saves and shards. It is `model`, or holds it.
    """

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
        plan = plan_of(model, cfg, example)
        if prints:
            print(plan)
        self.optimizer = hydra_optim.build_optimizer(model, cfg, example=example)
        self._switched: contextlib.ExitStack | None = None
        self._last_weights: list[Tensor] | None = None
        self._wrapper = self.optimizer
        self._monitor: hydra_optim.Monitor | None = None
        self._follow_plan(model, cfg, plan)

    def _follow_plan(self, model: Model, cfg: object, plan: Plan) -> None:
        self._model, self.cfg, self._config = model, cfg, plan._config
        # What the model itself froze may be a momentum teacher, whose statistics must move.
        left_alone = {plan._tensors[name] for name in came_frozen(plan)}
        # By id, since a trainer may swap the tensors, and the old ones must then be freed.
        self.planned_ids = {id(t) for t in plan._tensors.values() if t not in left_alone}
        self.norms = FrozenNorms(as_module(model), left_alone)
        self.is_schedule_free = any(hasattr(part, "eval") for part in innermost(self.optimizer))
        self._keeps_eval_weights = keeps_copies(cfg) or self.is_schedule_free
        self.configured_lr = next(iter(plan._targets.values())).setting("lr")

    def replan(self, model: Model, cfg: object, example: Example | None = None) -> None:
        self._example = example = example or self._example
        self.norms.release()
        hydra_optim.replan(self.optimizer, model, cfg, example=example)
        if self._monitor is not None:
            self._monitor.remove()
            self._monitor = None
        self._follow_plan(model, cfg, plan_of(model, cfg, example))

    def schedule(self, total_steps: int | None, steps_per_epoch: int | None) -> Scheduler:
        with advice_for_a_trainer("Give the trainer max_steps", "the training data has no length"):
            self.scheduler = hydra_optim.build_scheduler(
                self.optimizer, self.cfg, total_steps, steps_per_epoch
            )
        return self.scheduler

    def schedule_fits(self, total_steps: int | None, steps_per_epoch: float | None) -> bool:
        """Whether the schedule could have this length. It is tried on a copy of the groups."""
        try:
            with warnings.catch_warnings(action="ignore"):
                stand_in = stand_in_like(self.optimizer)
                hydra_optim.build_scheduler(stand_in, self.cfg, total_steps, steps_per_epoch)
        except ConfigError:
            return False
        return True

    def lrs(self) -> dict[str, float]:
        """What every logged step has: each group's lr, and the count of skipped steps."""
        groups = enumerate(self.optimizer.param_groups)  # one that was added may have no name
        lrs = {f"lr/{g.get('name', i)}": float(g["lr"]) for i, g in groups if g["lr"] is not None}
        return lrs | self.skips()

    def skips(self) -> dict[str, float]:
        return count_of_skips(self.optimizer, self._config)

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

    def refuse_another_optimizer(self, stepped: object) -> None:
        """`stepped` is the optimizer as the trainer holds it, once it has wrapped everything."""
        if not holds(stepped, self.optimizer):
            *_, other = _with_inner(stepped)
            raise ConfigError(
                f"The trainer would step {type(other).__name__} in place of the optimizer that "
                "the config describes. Remove the setting, callback or method that makes it."
            )

    def warn_of_untrained(self, trainable: Mapping[str, Tensor]) -> None:
        """`trainable` is what the trainer would have trained. Frozen parameters do not count."""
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
        if self._keeps_eval_weights and self._last_weights is None:
            self._last_weights = self._sample()

    def break_off(self) -> None:
        """Like `end`, but after an exception, which may have left the device unusable."""
        with contextlib.suppress(RuntimeError):
            self.end()

    @property
    def has_other_weights(self) -> bool:
        """Whether weights were loaded after training. The averages are not of those."""
        if self._last_weights is None or self._switched is not None:
            return False
        now = self._sample()
        return len(now) != len(self._last_weights) or not all(
            torch.equal(old.to(new.dtype), new)  # a cast is no load
            for old, new in zip(self._last_weights, now, strict=True)
        )

    @property
    def has_eval_weights(self) -> bool:
        return self._keeps_eval_weights and not self.has_other_weights

    def _sample(self) -> list[Tensor]:
        weights = (
            local(weight.detach()).flatten() for weight in as_module(self._model).parameters()
        )
        return [flat[:: 1 + len(flat) // 256].to("cpu", copy=True) for flat in weights]

    def switch(self, evaluating: bool) -> bool:
        """Give the model its evaluation or its training weights. Returns which it had."""
        was_evaluating = self._switched is not None
        if self._switched is not None and not evaluating:
            stack, self._switched = self._switched, None
            stack.close()
        elif evaluating and not was_evaluating and self.has_eval_weights:
            self.put_eval_weights_in_place()
        return was_evaluating

    def put_eval_weights_in_place(self) -> None:
        if self._switched is None:
            reshard(self.root)
            stack = contextlib.ExitStack()
            stack.enter_context(hydra_optim.eval_weights(self._wrapper))
            stack.callback(reshard, self.root)
            self._switched = stack

    def give_up_eval_weights(self) -> None:
        """For when a callback of the trainer decides which weights are scored and saved."""
        self._keeps_eval_weights = False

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

        # Another library's wrapper may have no hooks.
        if not (self._keeps_eval_weights and built_parts(self.optimizer)):
            return contextlib.nullcontext()
        return self.optimizer.register_state_dict_pre_hook(hook, prepend=True)


def holds(wrapper: object, optimizer: Optimizer) -> bool:
    """Whether `wrapper` is or wraps `optimizer`. Sharing its groups is not enough."""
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


def freeze(model: Model, cfg: object, example: Example | None) -> None:
    with _quiet():
        hydra_optim.freeze(model, cfg, example=example)


def plan_of(model: Model, cfg: object, example: Example | None) -> Plan:
    with _quiet():
        return hydra_optim.resolve(model, cfg, example=example)


def config_of(cfg: object) -> OptimConfig:
    with _quiet():
        return read_config(cfg)


def keeps_copies(cfg: object) -> bool:
    config = config_of(cfg)
    return bool(config.lookahead.k) or config.weight_average.decay is not None


def count_of_skips(optimizer: Optimizer, config: OptimConfig) -> dict[str, float]:
    """For a logged step. It is empty if the config never skips one."""
    can_skip = config.clips or config.grad_clip.is_on
    return {"skipped_steps": getattr(optimizer, "skipped_steps", 0)} if can_skip else {}


def batch_size_of(loader: object) -> int | None:
    """None if the loader does not tell."""
    holders = loader, getattr(loader, "batch_sampler", None)
    sizes = (getattr(holder, "batch_size", None) for holder in holders)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


@contextlib.contextmanager
def advice_for_a_trainer(how_to_give_length: str, why_no_epochs: str) -> Iterator[None]:
    """Reword errors that say what to give `build_scheduler`, which a trainer's user never calls."""
    try:
        yield
    except ConfigError as error:
        text = str(error).replace("Give build_scheduler total_steps", how_to_give_length)
        epochs = "give build_scheduler the steps_per_epoch, or write"
        raise ConfigError(text.replace(epochs, f"{why_no_epochs}, so write")) from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Read the config without warnings, since `build_optimizer` will give each of them."""
    with warnings.catch_warnings(action="ignore", category=OptimWarning):
        yield
