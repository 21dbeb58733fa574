"""The clock for each way in which a module steps its optimizer."""

import functools
import math
import types
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

from hydra_optim.config.errors import warn
from hydra_optim.integrations.lightning import progress
from hydra_optim.integrations.lightning.clock import Clock, Length
from hydra_optim.integrations.lightning.progress import Position
from hydra_optim.integrations.run import Run, config_of, holds
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.groups import is_template_step
from hydra_optim.schedules.lr_scheduler import Scheduler


def clock_for(trainer: Trainer, run: Run, total_steps: int | None, name: str) -> Clock:
    schedule = config_of(run.cfg).schedule  # a mapping names one of torch's schedulers
    if schedule.get("own_clock") if isinstance(schedule, dict) else schedule and schedule.own_clock:
        return UsersClock(trainer, run, total_steps, name)
    module = trainer.lightning_module
    # With its own optimizer_step, a module decides when to step, as in manual optimization.
    decides = type(module).optimizer_step is not LightningModule.optimizer_step
    counts_own = decides and total_steps and not isinstance(trainer.strategy, DeepSpeedStrategy)
    automatic = module.automatic_optimization and not counts_own
    return (AutomaticClock if automatic else ManualClock)(trainer, run, total_steps, name)


class UsersClock(Clock):
    """The module steps the scheduler when it likes."""

    _how_to_give_length = "Give use_optim total_steps, the number of the scheduler's steps"
    _why_no_epochs = "with own_clock, durations count the scheduler's steps"

    def measure(self, position: Position) -> Length:
        return Length(self.total_steps)


class AutomaticClock(Clock):
    """There is one optimizer, so all the steps that Lightning counts are its own."""

    _was_stepped = False
    _left_out = 0
    """How often the module's own `optimizer_step` took no step."""

    def measure(self, position: Position) -> Length:
        trainer, done = self.trainer, self.trainer.global_step
        limits = [trainer.max_steps] if trainer.max_steps > 0 else []
        if (batches := progress.batches_per_epoch(trainer)) is None:
            return Length(self.total_steps or min(limits, default=None))
        per_epoch = max(1, progress.steps_in(trainer, position.epoch, batches))
        # A load may find the epoch beyond its new end. Lightning then gives it one more batch.
        in_epoch = min(
            position.batch // progress.accumulation(trainer, position.epoch), per_epoch - 1
        )
        if (epochs := position.epochs_left(trainer)) is not None:
            left = sum(progress.steps_in(trainer, epoch, batches) for epoch in epochs)
            limits.append(max(1, done + max(0, left - in_epoch)))
        epochs_done = position.epoch + in_epoch / per_epoch
        changes, step, epoch = [], done - in_epoch, position.epoch
        for later in progress.accumulation_changes(trainer, position):
            step, epoch = step + (later - epoch) * per_epoch, later
            changes.append((step, epoch))
            per_epoch = max(1, progress.steps_in(trainer, epoch, batches))
        total = self.total_steps or min(limits, default=None)
        return Length(total, per_epoch, epochs_done, tuple(changes))

    def catch_up(self) -> None:
        self._advance(self.trainer.global_step - self.run.scheduler.last_epoch)

    def step_begins(self, optimizer: Optimizer) -> None:
        self._was_stepped = True

    def _notice_left_out(self) -> None:
        was_stepped = self._was_stepped or loop_of(self.run.optimizer).link.rested
        done = self.run.scheduler.last_epoch
        self._left_out += self.trainer.global_step > done and not was_stepped
        self._was_stepped = False
        # A few, such as those left out for a bad loss, do no harm.
        if self._left_out > 10 + (done - self._left_out) / 20:
            self._warn_once(
                f"optimizer_step has left out {self._left_out} steps, and the schedule has counted "
                "them. To count only those that are taken, give use_optim total_steps, their "
                "number in the whole run."
            )

    def lightning_steps(self) -> None:
        # It also asks after a batch that was skipped to end the epoch, and a tuner counts anew.
        if self._is_in_tuner():
            self._advance(1)
        else:
            self._notice_left_out()
            self.catch_up()

    def _steps_missed(self, total: int, epoch_is_over: bool) -> tuple[float, str] | None:
        """A module may end each epoch early, or take several batches from the loader at once."""
        trainer = self.trainer
        if not epoch_is_over or trainer.should_stop:
            return None
        next_epoch = Position(progress.epochs_counted(trainer), 0)
        at_most = self.measure(next_epoch).total_steps or total
        return max(0, total - at_most), f"will take {at_most} at most, since an epoch was short"


class ManualClock(Clock):
    """The module steps its optimizers when it likes. The length assumes once a batch for each."""

    def __init__(self, trainer: Trainer, run: Run, total_steps: int | None, name: str) -> None:
        super().__init__(trainer, run, total_steps, name)
        self._unfinished = 0
        """Steps that Lightning began and we did not see, such as those that loss scaling skips."""
        self._measured_pace: float | None = None
        self._batches: int | None = None

    def build_scheduler(self, earlier: Clock | None) -> None:
        super().build_scheduler(earlier)
        scheduler, optimizer = self.run.scheduler, self.run.optimizer
        done = earlier.run.scheduler.last_epoch if earlier else self.even_share_of_steps()
        for _ in range(done):
            scheduler.step()
        # The module may step the scheduler too, as Lightning's manual tells it to.
        vars(scheduler)["step"] = functools.partial(_take_only_metrics, scheduler)
        if not isinstance(self.trainer.strategy, DeepSpeedStrategy):  # it steps piece by piece
            self._follow(optimizer)

    def _follow(self, optimizer: Optimizer) -> None:
        """Around its step, so that all hooks see the lr that was used."""
        own_step = optimizer.step

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            counts = not is_template_step(optimizer)
            loss = own_step(*args, **kwargs)
            if counts:
                self._unfinished = 0
                self._advance(1)
            return loss

        vars(optimizer)["step"] = types.MethodType(step, optimizer)

    def even_share_of_steps(self) -> int:
        return self.trainer.global_step // max(1, len(self.trainer.optimizers))

    def take_over_steps(self) -> None:
        """After a load of a checkpoint that was written without the adapter."""
        self._advance(self.even_share_of_steps() - self.run.scheduler.last_epoch)

    def keep_own_share(self) -> None:
        """After a load of a scheduler that has counted the steps of all optimizers."""
        scheduler, share = self.run.scheduler, self.even_share_of_steps()
        if (saved := scheduler.last_epoch) != self.trainer.global_step:
            return
        metrics = [(min(step, share), metric) for step, metric in scheduler.state_dict()["metrics"]]
        scheduler.load_state_dict({"last_epoch": share, "metrics": metrics})
        loop_of(self.run.optimizer).checks.jumps.allow_all()
        if scheduler.group_schedules.counts_steps():
            warn(
                f"The checkpoint's schedule has counted the steps of all optimizers, and so ran "
                f"too fast. It goes back from step {saved} to step {share}, and its lr with it. "
                "For a run without this jump, start again."
            )

    def step_begins(self, optimizer: Optimizer) -> None:
        self._unfinished += holds(optimizer, self.run.optimizer)

    def catch_up(self) -> None:
        steps, self._unfinished = self._unfinished, 0
        self._advance(steps)

    def _batches_in_run(self, position: Position) -> int | None:
        batches = progress.batches_per_epoch(self.trainer)
        if batches is None or (epochs := position.epochs_left(self.trainer)) is None:
            return None
        left = len(epochs) * batches - min(position.batch, batches - 1)
        return max(1, progress.batches_done(self.trainer) + max(0, left))

    def measure(self, position: Position) -> Length:
        trainer = self.trainer
        self._batches = self._batches_in_run(position)
        limits = [self._batches] if self._batches else []
        if trainer.max_steps > 0:  # which counts the steps of all optimizers
            limits.append(math.ceil(trainer.max_steps / max(1, len(trainer.optimizers))))
        total = self.total_steps or min(limits, default=None)
        if (batches := progress.batches_per_epoch(trainer)) is None:
            return Length(total)
        per_epoch = batches * self._pace(position)
        epochs_done = position.epoch + min(position.batch, batches - 1) / batches
        is_even = not epochs_done or _is_near(self._done, epochs_done * per_epoch)
        return Length(total, per_epoch, None if is_even or not self._done else epochs_done)

    @property
    def _done(self) -> int:
        scheduler = getattr(self.run, "scheduler", None)
        return scheduler.last_epoch if scheduler else 0

    def _pace(self, position: Position) -> float:
        """Steps for each batch: as the length implies, until the steps that were taken differ."""
        in_run, batches = self._batches_in_run(position), progress.batches_done(self.trainer)
        implied = self.total_steps / in_run if self.total_steps and in_run else 1.0
        pace = self._measured_pace or implied
        if batches and self._done and not _is_near(self._done, batches * pace):
            self._measured_pace = pace = self._done / batches
        return pace

    def _read_settings(self, position: Position) -> object:
        return super()._read_settings(position), round(self._pace(position), 6)

    def _steps_missed(self, total: int, epoch_is_over: bool) -> tuple[float, str] | None:
        trainer, done = self.trainer, self._done
        batches = progress.batches_done(trainer)
        share = max(batches / (self._batches or math.inf), trainer.global_step / trainer.max_steps)
        share = min(share, 1)  # the last batch may go past max_steps
        if not share or not (epoch_is_over or batches >= 100 or done >= total / 2):
            return None
        evidence = f"has taken {done} in {batches} batches, and at that pace will take "
        return share * total - done, f"{evidence}{round(done / share)}"


def _is_near(steps: int, expected: float) -> bool:
    return abs(steps - expected) <= max(1, 0.02 * steps)


def _take_only_metrics(scheduler: Scheduler, metric: float | torch.Tensor | None = None) -> None:
    if metric is not None:
        Scheduler.step(scheduler, metric)
