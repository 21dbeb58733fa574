"""From a run's first step, or its checkpoint, to its last."""

import math
import statistics
from contextlib import closing
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hydra_optim.training.console import ProgressDisplay, progress
from hydra_optim.training.randomness import (
    keeping_random_state,
    mix,
    random_state,
    seed_all,
    set_random_state,
)
from hydra_optim.training.reports.metrics import MetricsLog
from hydra_optim.training.runs.checkpoints import save_checkpoint
from hydra_optim.training.runs.folder import RunFolder
from hydra_optim.training.runs.results import Status
from hydra_optim.training.runs.signals import DeferredSignals
from hydra_optim.training.settings import Settings
from hydra_optim.training.standing import Best, Standing
from hydra_optim.training.tasks.batches import training_batches, validation_batches
from hydra_optim.training.tasks.task import Batch
from hydra_optim.training.trainer import Trainer

_SHOWN = ("val_loss", "val_accuracy")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    examples: int = 0  # seen by all ranks together: the place in the data
    losses: list[float] = field(default_factory=list)  # since the last logged step
    scores: dict[str, float] = field(default_factory=dict)  # of the last evaluation


class Loop:
    def __init__(self, trainer: Trainer, settings: Settings, state: dict[str, Any]) -> None:
        """`state` is a checkpoint's contents, or empty for a new run."""
        self.trainer, self.settings, self.ranks = trainer, settings, trainer.ranks
        self.timetable, self.position, self.standing = trainer.timetable, Position(), Standing()
        self.signals = DeferredSignals()
        self.error: str | None = None
        """Why the run has diverged, unless it is by a loss that is not finite."""
        if state:
            self.position = Position(**{key.name: state[key.name] for key in fields(Position)})
            self.standing.load_state_dict(state, with_best=settings.trainer.select == "best")
            trainer.load_state_dict(state)
        # All ranks drew the same weights, but each needs its own dropout.
        seed_all(mix(settings.seed, self.position.step, self.ranks.rank))
        if len(state.get("random", ())) == self.ranks.count:
            set_random_state(state["random"][self.ranks.rank], self.ranks.device)

    @property
    def out_of_patience(self) -> bool:
        return self.standing.stale >= (self.settings.trainer.patience or math.inf)

    @property
    def has_ended(self) -> bool:
        return self.position.step >= self.timetable.steps or self.out_of_patience

    def result(self) -> Best:
        """What `trainer.select` asks for. All ranks must call this together."""
        at = self.position
        return self.standing.best or Best(at.step, at.scores, self.trainer.evaluated_weights())

    def run(self, folder: RunFolder, metrics: MetricsLog | None) -> Status:
        """`metrics` is None on the ranks that do not write."""
        at, limits = self.position, self.settings.trainer
        batches = training_batches(self.trainer.task, self.settings, self.ranks, at.examples)
        with closing(batches), self.signals, progress(self.timetable.steps, at.step) as bar:
            if at.step == 0 and (limits.eval_every or limits.only_scores):
                with keeping_random_state(self.ranks.device):
                    scores = self._evaluate(counts=True)
                # Batch statistics that were never fitted can overflow, and training still work.
                if math.isfinite(scores["val_loss"]):
                    self._report(scores, bar, metrics)
                elif limits.only_scores:
                    return "diverged"
            bar.start_clock()
            while not self.has_ended:
                passes = [next(batches) for _ in range(limits.accumulate)]
                try:
                    loss, row = self._step(passes)
                except FloatingPointError as error:
                    self.error = str(error)
                    return "diverged"
                if row is None or not math.isfinite(row.get("val_loss", 0)):
                    return "diverged"
                bar.update(at.step, loss)
                self._report(row, bar, metrics)

                if stop := max(self.ranks.gather(self.signals.number)):
                    self.signals.number = stop
                if stop or self.has_ended or self.timetable.ends(limits.checkpoint_every, at.step):
                    # The loss would show it only a step later, when this checkpoint is the last.
                    if not self.trainer.has_finite_weights():
                        return "diverged"
                    self._save(folder)
                if stop:
                    return "interrupted"
        return "finished"

    def _step(self, passes: list[Batch]) -> tuple[float, dict[str, float] | None]:
        """The loss, and this step's row of metrics: empty unless it is logged or evaluated.

        There is no row if the loss ends the run.
        """
        at, limits = self.position, self.settings.trainer
        logged = self.timetable.is_due(limits.log_every, at.step + 1)
        loss, row = self.trainer.step(passes, measure=logged and limits.log_every is not None)
        if self.trainer.is_fatal(loss):
            return loss, None
        at.step += 1
        at.examples += limits.batch_size * limits.accumulate
        if math.isfinite(loss):
            at.losses.append(loss)
        if logged:
            mean = {"train_loss": statistics.fmean(at.losses)} if at.losses else {}
            row = mean | row | self.trainer.skips()
            at.losses.clear()
        if self.timetable.is_due(limits.eval_every, at.step):
            # Not the extra evaluation at the end, which a longer run would not have had.
            regular = self.timetable.ends(limits.eval_every, at.step)
            row |= self._evaluate(counts=regular)
            if regular:
                self.trainer.feed_plateau(at.scores)
        return loss, row

    def _evaluate(self, counts: bool) -> dict[str, float]:
        batches = validation_batches(self.trainer.task, self.settings, self.ranks.device)
        scores = self.position.scores = self.trainer.evaluate(batches)
        if math.isfinite(scores["val_loss"]):
            if counts:
                self.standing.count(scores)
            if self.settings.trainer.select == "best":
                self.standing.offer(self.position.step, scores, self.trainer.evaluated_weights)
        return scores

    def _report(
        self, row: dict[str, float], bar: ProgressDisplay, metrics: MetricsLog | None
    ) -> None:
        if row and metrics:
            metrics.write(self.position.step, row)
        if "val_loss" in row:
            bar.scored(self.position.step, {key: row[key] for key in _SHOWN})

    def _save(self, folder: RunFolder) -> None:
        state = asdict(self.position) | self.standing.state_dict() | self.trainer.state_dict()
        state["random"] = self.ranks.gather(random_state(self.ranks.device))
        self.ranks.first(lambda: save_checkpoint(folder.checkpoints, state))
