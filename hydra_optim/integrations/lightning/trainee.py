"""One model of a fit, with its optimizer, its scheduler and what they need from Lightning."""

import contextlib

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.validation import with_batch_size
from hydra_optim.integrations import clipping
from hydra_optim.integrations.lightning import progress
from hydra_optim.integrations.lightning.checks import deepspeed_config
from hydra_optim.integrations.lightning.clocks import ManualClock, clock_for
from hydra_optim.integrations.lightning.requests import Request
from hydra_optim.integrations.run import Run, config_of, holds
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.groups import parameters

_OUR_METRICS = ("lr/", "grad_norm/", "update_ratio/", "skipped_steps")


class Trainee:
    """`name` tells it from the others in logs and messages. It is empty if there are none."""

    def __init__(
        self, trainer: Trainer, root: nn.Module, request: Request, name: str, prints: bool
    ) -> None:
        self._trainer, self.request, self.name = trainer, request, name
        self._read_clipping()
        cfg = self._with_batch_size(request.cfg)
        if (engine := deepspeed_config(trainer)) is not None:
            cfg = clipping.hand_clipping_to_deepspeed(cfg, engine)
            engine["zero_force_ds_cpu_optimizer"] = False  # or its offload takes only its own Adam
        if prints and name:
            print(f"{name}:")
        self.run = Run(
            root, request.model_in(trainer.lightning_module), cfg, prints, request.example
        )
        self.clock = clock_for(trainer, self.run, request.total_steps, name)
        request.was_built = True
        self.fed_at: int | None = None
        """The step at which a plateau schedule last got its metric."""
        self._metric_before: object = None
        self._validated = self._validation_feeds = self._has_trained = False

    def _with_batch_size(self, cfg: object) -> object:
        self._examples: int | None = None  # unless `lr_transfer` takes our count

        def count() -> int | None:
            self._examples = progress.examples_per_step(self._trainer)
            return self._examples

        return with_batch_size(cfg, count)

    def follow_batch_size(self) -> None:
        """A tuner or a reloaded loader may have changed it."""
        if self._examples and self._examples != progress.examples_per_step(self._trainer):
            self.run.replan(
                self.request.model_in(self._trainer.lightning_module),
                self._with_batch_size(self.request.cfg),
            )

    def _check_batch_size(self) -> None:
        steps, batches = self.run.scheduler.last_epoch, progress.batches_done(self._trainer)
        batches //= self._trainer.accumulate_grad_batches
        if self._examples and isinstance(self.clock, ManualClock) and steps < 0.75 * batches:
            warn(
                f"lr_transfer assumed that a step has {self._examples} examples, but the "
                f"optimizer has taken {steps} steps in {batches} batches. Set "
                "lr_transfer.batch_size to the examples in one step."
            )
            self._examples = None

    def _read_clipping(self) -> None:
        trainer, cfg = self._trainer, self.request.cfg
        self._limits_seen: set[float | None] = set()
        self._clips = config_of(cfg).grad_clip.limits
        if (engine := deepspeed_config(trainer)) is not None and not self._clips:
            self._limits_seen.add(trainer.gradient_clip_val)
            for message in clipping.clipped_too_soon_by_deepspeed(cfg, engine):
                warn(message)
        self._check_limit(trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

    def _check_limit(self, limit: float | None, algorithm: str | None) -> None:
        if limit not in self._limits_seen:
            self._limits_seen.add(limit)
            cfg, key = self.request.cfg, "value" if algorithm == "value" else "norm"
            clipping.takes_over_clipping(cfg, "gradient_clip_val", limit)
            for message in clipping.clipped_too_soon(cfg, "gradient_clip_val", limit, key):
                warn(message)

    def clips_instead(
        self, optimizer: Optimizer, limit: float | None, algorithm: str | None
    ) -> bool:
        """Whether this is our optimizer, and its config has a limit for the run."""
        # A module may work out a new limit for each step, so it is checked only at first.
        is_checked = limit in self._limits_seen or any(
            self._limits_seen - {self._trainer.gradient_clip_val}
        )
        if (is_checked and not self._clips) or not holds(optimizer, self.run.optimizer):
            return False
        if not is_checked:
            self._check_limit(limit, algorithm)
        return self._clips

    def replan(self, request: Request) -> None:
        trainer, held = self._trainer, set(parameters(self.run.optimizer))
        if deepspeed_config(trainer) is not None:
            raise ConfigError(
                "DeepSpeed cannot take another config during training. Save a checkpoint, and "
                "resume from it with the new config."
            )
        cfg = self._with_batch_size(request.cfg)
        self.run.replan(request.model_in(trainer.lightning_module), cfg, request.example)
        if trainer.world_size > 1 and not held.issuperset(parameters(self.run.optimizer)):
            raise ConfigError(
                "The new config trains parameters that were frozen when the fit began, so the "
                "ranks would not synchronise them. Use a rule with freeze_until instead."
            )
        self.request, self.clock.total_steps = request, request.total_steps
        request.was_built = True
        self._read_clipping()

    def follow_added_groups(self) -> None:
        """BackboneFinetuning sets its group's lr at each epoch. The group goes on from that."""
        schedules, loop = self.run.scheduler.group_schedules, loop_of(self.run.optimizer)
        groups = list(enumerate(self.run.optimizer.param_groups))
        added = {id(group): index for index, group in groups[schedules.first_added :]}
        edits = loop.link.edits()
        if edits and all(edit.key == "lr" and id(edit.group) in added for edit in edits):
            for edit in edits:
                edit.group["initial_lr"] = schedules.peak_that_gives(edit.group) or edit.value
                loop.checks.jumps.allow(added[id(edit.group)])
            loop.link.forget()
            self.run.scheduler.restore()

    def batch_begins(self, module: LightningModule) -> None:
        # A module with several optimizers switches requires_grad off and on as it goes.
        with contextlib.nullcontext() if module.automatic_optimization else self.run.unfrozen():
            self.run.norms.hold(self.run.optimizer)
        if progress.is_logged(self._trainer):
            self._log(module, self.run.lrs())
            if self.request.log_updates:
                self.run.measure_next()

    def batch_ends(self, module: LightningModule) -> None:
        skips = self.run.skips() if progress.is_logged(self._trainer) else {}
        self._log(module, self.run.take_measurements() | skips)
        self._has_trained = True
        self.clock.catch_up()
        self.clock.check_pace()

    def _log(self, module: LightningModule, values: dict[str, float]) -> None:
        for key, value in values.items():
            kind, _, rest = key.partition("/")
            name = "/".join(filter(None, (kind, self.name, rest)))
            module.log(name, float(value), on_step=True, on_epoch=False)

    def validation_begins(self) -> None:
        self._metric_before = self._trainer.callback_metrics.get(self.request.monitor)

    def validation_ends(self) -> None:
        self._validated = True
        if self._trainer.callback_metrics.get(self.request.monitor) is not self._metric_before:
            self._validation_feeds = True
            self._feed_plateau()

    def epoch_ends(self) -> None:
        if self._has_trained:  # a resume may begin with an empty epoch
            self.clock.check_pace(epoch_is_over=True)
            self._check_batch_size()
        metrics, monitor = self._trainer.callback_metrics, self.request.monitor
        if self._validation_feeds or not self.run.scheduler.needs_metric:
            return
        if monitor in metrics:
            self._feed_plateau()
        elif self._validated or not self._trainer.enable_validation:
            logged = some((key for key in metrics if not key.startswith(_OUR_METRICS)), 8)
            fix = f"the plateau schedule needs it, but the module logs only: {logged or 'nothing'}."
            raise mistake("use_optim(monitor)", monitor, fix)

    def _feed_plateau(self) -> None:
        trainer, now = self._trainer, self._trainer.global_step
        if not trainer.lightning_module.automatic_optimization:  # it may step past Lightning
            now = max(now, progress.batches_done(trainer))
        # Once a step: after a resume, Lightning may validate again.
        if self.run.scheduler.needs_metric and self.fed_at != now:
            self.fed_at = now
            metric = trainer.callback_metrics[self.request.monitor]
            # Logged without sync_dist, it differs between ranks, and so would their lrs.
            metric = metric.to(trainer.strategy.root_device, torch.float32, copy=True)
            self.run.scheduler.step(trainer.strategy.reduce(metric, reduce_op="mean"))
