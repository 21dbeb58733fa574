"""The adapter for Lightning."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.integrations.run import (
    Run,
    copied,
    copied_state,
    freeze,
    hand_clipping_to_deepspeed,
    keeps_copies,
    load_training_weights,
    takes_over_clipping,
)
from hydra_optim.selection.model.models import Model
from hydra_optim.selection.model.wrappers import note_fsdp1

__all__ = ["OptimMixin"]

_OURS = ("lr/", "grad_norm/", "update_ratio/")


class OptimMixin(LightningModule):
    """Makes a `LightningModule` train as a config says. Call `use_optim`, and nothing else.

    >>> import hydra_optim
    >>> class Module(OptimMixin, LightningModule):
    ...     def __init__(self, net, cfg):
    ...         super().__init__()
    ...         self.net = net
    ...         self.use_optim(cfg, self.net)
    >>> module = Module(torch.nn.Linear(2, 2), hydra_optim.compose("schedule=cosine"))
    """

    _optim: "OptimCallback | None" = None

    def use_optim(
        self,
        cfg: object,
        model: Model | None = None,
        monitor: str = "val_loss",
        log_updates: bool = True,
    ) -> None:
        """Call where the layers are made: in `__init__`, `setup` or `configure_model`.

        Args:
            cfg: The config, as for `build_optimizer`.
            model: What the rules name and the optimizer trains. By default, this whole module.
            monitor: The logged metric that a plateau schedule follows.
            log_updates: Whether logged steps are measured by a `Monitor`.

        Raises:
            ConfigError: From `fit`, for a mistake in the config, a `monitor` that is never logged,
                or a `configure_optimizers` of your own that does not call this class's.
        """
        private_api.check("lightning_trainer", LightningModule())  # `self` may be half built
        if self._optim is None:
            self._optim = OptimCallback()
            # On the instance, so that a subclass may override these two without calling super().
            vars(self).update(
                configure_callbacks=functools.partial(_configure_callbacks, self, self._optim),
                on_save_checkpoint=functools.partial(_on_save_checkpoint, self, self._optim),
            )
        self._optim.cfg, self._optim.model, self._optim.monitor = cfg, model, monitor
        self._optim.log_updates = log_updates
        if self._trainer is not None and self._trainer.state.fn == "fit":  # callbacks are set up
            callbacks = vars(self._trainer)["callbacks"]
            if self._optim not in callbacks:
                callbacks.insert(0, self._optim)
            self._optim.setup(self._trainer, self, "fit")

    def configure_optimizers(self) -> Any:
        if self._optim is None:
            raise ConfigError(f"{type(self).__name__} has no config. Call self.use_optim(cfg).")
        run = self._optim.build(self.trainer, self)
        interval = {"interval": "step"} if self.automatic_optimization else {}
        return [run.optimizer], [{"scheduler": run.scheduler, **interval}]

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        # Lightning also asks after a batch that was skipped to end the epoch.
        if scheduler.last_epoch < self.trainer.global_step:
            super().lr_scheduler_step(scheduler, metric)

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if not (self._optim and self._optim.clips):
            super().clip_gradients(optimizer, *args, **kwargs)


def _configure_callbacks(module: LightningModule, ours: Callback) -> list[Callback]:
    own = type(module).configure_callbacks(module) or []
    return [ours, *(own if isinstance(own, Sequence) else [own])]


def _on_save_checkpoint(
    module: LightningModule, ours: "OptimCallback", checkpoint: dict[str, Any]
) -> None:
    """A callback would not hear of checkpoints that hold only weights."""
    if ours.run and ours.run.has_eval_weights and not _on_deepspeed(module.trainer):
        with ours.run.weights(evaluating=True):
            weights = module.trainer.strategy.lightning_module_state_dict()
            checkpoint["state_dict"].update(copied(weights))
    if ours.run and ours.evaluating:
        if "optimizer_states" in checkpoint:  # they share memory with what is about to be swapped
            checkpoint["optimizer_states"] = copied_state(checkpoint["optimizer_states"])
        ours.run.switch(evaluating=True)
    type(module).on_save_checkpoint(module, checkpoint)


class OptimCallback(Callback):
    """The mixin's hooks. In a callback, they are out of the way of the module's own."""

    cfg: object
    model: Model | None
    monitor: str
    log_updates: bool

    def __init__(self) -> None:
        self.run: Run | None = None
        self.clips = self.evaluating = self._engine_saves_weights = False
        self._loaded: dict[str, Any] = {}
        self._metric_before: object = None
        self._validated = self._validation_feeds = False
        self._fed_at: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None}  # a copy of the module is not in training

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.run, self._loaded, self._fed_at = None, {}, None
            self._validated = self._validation_feeds = False
            if isinstance(trainer.strategy, DDPStrategy | FSDPStrategy):  # they wrap, then we build
                freeze(pl_module if self.model is None else self.model, self.cfg)

    def build(self, trainer: Trainer, module: LightningModule) -> Run:
        root: nn.Module = module
        if isinstance(trainer.strategy, FSDPStrategy) and trainer.model is not None:
            note_fsdp1(root := trainer.model)
        model, cfg = module if self.model is None else self.model, self.cfg
        self.clips = takes_over_clipping(cfg, "gradient_clip_val", trainer.gradient_clip_val)
        self._engine_saves_weights = _on_deepspeed(trainer)
        if _on_deepspeed(trainer):
            cfg = hand_clipping_to_deepspeed(cfg, vars(trainer.strategy)["config"])
        self.run = Run(root, model, cfg, prints=trainer.is_global_zero and self.run is None)
        self.run.schedule(*_count_steps(trainer))
        return self.run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run is None:
            raise ConfigError(
                f"{type(pl_module).__name__}.configure_optimizers hides that of OptimMixin, so the "
                "config is not used. Remove it, or return super().configure_optimizers()."
            )
        if saved := self._loaded.pop("training_weights", None):
            load_training_weights(self.run.root, saved)
        _resume_loaders(trainer)
        self.run.begin(trainer.optimizers[0])
        self._catch_up(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self.run is not None
        self.run.norms.hold(self.run.optimizer)
        every = vars(trainer)["log_every_n_steps"]
        if every and (trainer.global_step + 1) % every == 0:
            pl_module.log_dict(self.run.lrs(), on_step=True, on_epoch=False)
            if self.log_updates:
                self.run.measure_next()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self.run is not None
        pl_module.log_dict(self.run.take_measurements(), on_step=True, on_epoch=False)
        self._catch_up(trainer)

    def _catch_up(self, trainer: Trainer) -> None:
        """Lightning steps no scheduler in manual optimization, and a second `fit` has a new one."""
        assert self.run is not None
        if all(
            config.scheduler is not self.run.scheduler for config in trainer.lr_scheduler_configs
        ):
            return  # a callback, such as StochasticWeightAveraging, has put its own in place
        for _ in range(trainer.global_step - self.run.scheduler.last_epoch):
            self.run.scheduler.step()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.run is not None
        if self._validation_feeds or not self.run.scheduler.needs_metric:
            return
        if self.monitor in trainer.callback_metrics:
            self._feed_plateau(trainer)
        elif self._validated or not trainer.enable_validation:
            logged = some((key for key in trainer.callback_metrics if not key.startswith(_OURS)), 8)
            fix = f"the plateau schedule needs it, but the module logs only: {logged or 'nothing'}."
            raise mistake("use_optim(monitor)", self.monitor, fix)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.run is not None
        self.run.end()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metric_before = trainer.callback_metrics.get(self.monitor)
        self._enter(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()
        if self.run and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated = True
            if trainer.callback_metrics.get(self.monitor) is not self._metric_before:
                self._validation_feeds = True
                self._feed_plateau(trainer)

    def _feed_plateau(self, trainer: Trainer) -> None:
        assert self.run is not None
        # Once a step: after a resume, Lightning may validate again.
        if self.run.scheduler.needs_metric and self._fed_at != trainer.global_step:
            self._fed_at = trainer.global_step
            metric = trainer.callback_metrics[self.monitor]
            # Logged without sync_dist, it differs between ranks, and so would their lrs.
            metric = metric.to(trainer.strategy.root_device, torch.float32, copy=True)
            self.run.scheduler.step(trainer.strategy.reduce(metric, reduce_op="mean"))

    def _enter(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.evaluating = True
        if _on_deepspeed(trainer) and trainer.state.fn != "fit":  # a new engine has the weights
            self.run = None
            if keeps_copies(self.cfg):
                warn(
                    "Under DeepSpeed, only validation during fit is on the average or the slow "
                    "weights. This is on the training weights."
                )
        if self.run:
            self.run.switch(evaluating=True)

    def _leave(self, *_: Any, **__: Any) -> None:
        self.evaluating = False
        if self.run:
            self.run.switch(evaluating=False)

    on_test_start = on_predict_start = _enter
    on_test_end = on_predict_end = on_exception = _leave

    def state_dict(self) -> dict[str, Any]:
        """Lightning asks for this just before the optimizer's, which needs the training weights."""
        state: dict[str, Any] = {"fed_at": self._fed_at}
        if self.run:
            self.run.switch(evaluating=False)  # until on_save_checkpoint
            if self.run.has_eval_weights and not self._engine_saves_weights:
                state["training_weights"] = self.run.training_weights()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded, self._fed_at = dict(state_dict), state_dict["fed_at"]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}


def _on_deepspeed(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def _count_steps(trainer: Trainer) -> tuple[int | None, int | None]:
    """The optimizer steps of the run and of an epoch, where they can be known."""
    private_api.check("lightning_loaders", trainer.fit_loop)
    trainer.fit_loop.setup_data()
    limits = [trainer.max_steps] if trainer.max_steps > 0 else []
    if not 0 < (batches := trainer.num_training_batches) < math.inf:
        return min(limits, default=None), None
    callbacks = vars(trainer)["callbacks"]
    varying = next((c for c in callbacks if isinstance(c, GradientAccumulationScheduler)), None)

    def steps_in(epoch: int) -> int:
        size = varying.get_accumulate_grad_batches(epoch) if varying else None
        whole = math.floor if trainer.strategy.handles_gradient_accumulation else math.ceil
        return whole(batches / (size or trainer.accumulate_grad_batches))

    if (epochs := trainer.max_epochs or 0) > 0:
        limits.append(sum(map(steps_in, range(epochs))))
    return min(limits, default=None), steps_in(0)


def _resume_loaders(trainer: Trainer) -> None:
    """Lightning restores stateful loaders as it sets them up, and counting steps did that early."""
    loop: Any = trainer.fit_loop
    if loop._combined_loader_states_to_load:
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)
