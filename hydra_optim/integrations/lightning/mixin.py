"""What a user's module inherits."""

import functools
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake, number
from hydra_optim.integrations.lightning.callback import OptimCallback
from hydra_optim.integrations.lightning.requests import Request
from hydra_optim.selection.examples import Example, run_once
from hydra_optim.selection.model.models import Model


class OptimMixin(LightningModule):
    """Makes a `LightningModule` train with the optimizer and the schedule of a config.

    Name it first among your module's bases, and call `use_optim` in place of writing
    `configure_optimizers`. It also logs each group's lr. If the config has an average of the
    weights, or Lookahead, those are the weights that get validated and saved.

    >>> import hydra_optim, torch
    >>> class Module(OptimMixin, LightningModule):
    ...     def __init__(self, net, cfg):
    ...         super().__init__()
    ...         self.net = net
    ...         self.use_optim(cfg, self.net)
    >>> module = Module(torch.nn.Linear(2, 2), hydra_optim.compose("schedule=cosine"))
    """

    _optim: OptimCallback | None = None

    def use_optim(
        self,
        cfg: object,
        model: Model | None = None,
        monitor: str = "val_loss",
        log_updates: bool = True,
        total_steps: int | None = None,
        *,
        example: Example | None = None,
    ) -> None:
        """Train `model` as `cfg` says.

        Call this where the layers are made: in `__init__`, `setup` or `configure_model`.

        In manual optimization, call it once for each model. `self.optimizers()` gives their
        optimizers in the order of the calls.

        A second call for the same parameters replaces the first. During training, such a call
        changes the optimizer from the next batch on, as `replan` does.

        Args:
            cfg: The config, as for `build_optimizer`.
            model: The module to train, or a mapping of names to modules. The rules see parameter
                names as this model has them. By default it is this whole module.
            monitor: The name of the logged metric that a `plateau` schedule follows.
            log_updates: Whether to log each rule's gradient norm and update-to-weight ratio.
            total_steps: The schedule's length, in steps of this optimizer. By default it comes
                from the trainer, which in manual optimization assumes one step for each batch.
            example: A function that runs the model once, as for `resolve`. It is called in `fit`,
                so it must put its batch on `self.device`.

        Raises:
            ConfigError: `total_steps` is not a whole number above 0. Other mistakes are found in
                `fit`: one in the config, a `monitor` that is never logged, or a
                `configure_optimizers` of your own that does not call `super()`.
        """
        private_api.check("lightning_trainer", LightningModule())  # `self` may be half built
        if type(monitor) is int:  # type: ignore[comparison-overlap]
            fix = "expected a metric's name. If this is the run's length, write total_steps=."
            raise mistake("use_optim(monitor)", monitor, fix)
        if total_steps is not None:
            total_steps = _whole_steps(total_steps)
        if self._optim is None:
            self._optim = OptimCallback()
            # On the instance, so that a subclass may override these two without calling super().
            vars(self).update(
                configure_callbacks=functools.partial(_configure_callbacks, self, self._optim),
                on_save_checkpoint=functools.partial(_on_save_checkpoint, self, self._optim),
            )
        request = Request(cfg, model, monitor, log_updates, total_steps, run_once(example))
        self._optim.add(request, self)
        trainer = self._trainer
        if trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped:
            self._optim.join(trainer, self)

    def configure_optimizers(self) -> Any:
        if self._optim is None:
            raise ConfigError(f"{type(self).__name__} has no config. Call self.use_optim(cfg).")
        runs = self._optim.build(self.trainer, self)
        interval = {"interval": "step"} if self.automatic_optimization else {}
        schedulers = [{"scheduler": run.scheduler, **interval} for run in runs]
        return [run.optimizer for run in runs], schedulers

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        for trainee in self._optim.trainees if self._optim and metric is None else ():
            if trainee.run.scheduler is scheduler:
                trainee.clock.lightning_steps()
                return
        super().lr_scheduler_step(scheduler, metric)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        trainees = self._optim.trainees if self._optim else ()
        given = optimizer, gradient_clip_val, gradient_clip_algorithm
        if not any(each.clips_instead(*given) for each in trainees):
            super().clip_gradients(*given)


def _whole_steps(given: object) -> int:
    if not (steps := number(given, "use_optim(total_steps)", {"min": 1})).is_integer():
        raise mistake("use_optim(total_steps)", given, "expected a whole number of steps.")
    return int(steps)


def _configure_callbacks(module: LightningModule, ours: Callback) -> list[Callback]:
    own = type(module).configure_callbacks(module) or []
    return [ours, *(own if isinstance(own, Sequence) else [own])]


def _on_save_checkpoint(
    module: LightningModule, ours: OptimCallback, checkpoint: dict[str, Any]
) -> None:
    """A callback would not hear of checkpoints that hold only weights."""
    with ours.finishing(module.trainer, checkpoint):
        type(module).on_save_checkpoint(module, checkpoint)
