"""One model of a fit, with its optimizer, its scheduler and what they need from Lightning."""

import contextlib

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.parsing import mistake
from hydra_optim.integrations.lightning import progress
from hydra_optim.integrations.lightning.checks import deepspeed_config
from hydra_optim.integrations.lightning.clocks import clock_for
from hydra_optim.integrations.lightning.requests import Request
from hydra_optim.integrations.run import Run, hand_clipping_to_deepspeed, holds, takes_over_clipping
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
        cfg = request.cfg
        if (engine := deepspeed_config(trainer)) is not None:
            cfg = hand_clipping_to_deepspeed(cfg, engine)
            engine["zero_force_ds_cpu_optimizer"] = False  # or its offload takes only its own Adam
        if prints and name:
            print(f"{name}:")
        self.run = Run(root, request.model_in(trainer.lightning_module), cfg, prints)
        self.clock = clock_for(trainer, self.run, request.total_steps, name)
        request.was_built = True
        self.fed_at: int | None = None
        self._metric_before: object = None
        self._validated = self._validation_feeds = self._has_trained = False

    def _read_clipping(self) -> None:
        limit = self._trainer.gradient_clip_val
        self._clips = takes_over_clipping(self.request.cfg, "gradient_clip_val", limit)
        self._limits_seen = {limit}

    def clips_instead(self, optimizer: Optimizer, limit: float | None) -> bool:
        """Whether this is our optimizer, and its config clips."""
        if not (self._clips and holds(optimizer, self.run.optimizer)):
            return False
        if limit not in self._limits_seen:
            self._limits_seen.add(limit)
            takes_over_clipping(self.request.cfg, "gradient_clip_val", limit)
        return True

    def replan(self, request: Request) -> None:
        trainer, held = self._trainer, set(parameters(self.run.optimizer))
        if deepspeed_config(trainer) is not None:
            raise ConfigError(
                "DeepSpeed cannot take another config during training. Save a checkpoint, and "
                "resume from it with the new config."
            )
        self.run.replan(request.model_in(trainer.lightning_module), request.cfg)
        if trainer.world_size > 1 and not held.issuperset(parameters(self.run.optimizer)):
            raise ConfigError(
                "The new config trains parameters that the ranks would not synchronise, since "
                "they did not train when the fit began. Use a rule with freeze_until instead."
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
