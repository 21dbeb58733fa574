"""From a run's first step, or its checkpoint, to its last."""

import math
import statistics
from contextlib import closing
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hydra_optim.training.data.batches import training_batches, validation_batches
from hydra_optim.training.randomness import mix, random_state, seed_all, set_random_state
from hydra_optim.training.reports.console import progress
from hydra_optim.training.reports.metrics import MetricsLog
from hydra_optim.training.reports.results import Status
from hydra_optim.training.runs.checkpoints import save_checkpoint, save_tensors
from hydra_optim.training.runs.folder import RunFolder
from hydra_optim.training.runs.signals import DeferredSignals
from hydra_optim.training.settings import Settings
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
        self.position = Position()
        self.signals = DeferredSignals()
        if state:
            self.position = Position(**{key.name: state[key.name] for key in fields(Position)})
            trainer.load_state_dict(state)
        # All ranks drew the same weights, but each needs its own dropout.
        seed_all(mix(settings.seed, self.position.step, self.ranks.rank))
        if len(state.get("random", ())) == self.ranks.count:
            set_random_state(state["random"][self.ranks.rank], self.ranks.device)

    def run(self, folder: RunFolder, metrics: MetricsLog | None) -> Status:
        """`metrics` is None on the ranks that do not write."""
        at, limits = self.position, self.settings.trainer
        batches = training_batches(self.trainer.task, self.settings, self.ranks, at.examples)
        with closing(batches), self.signals, progress(limits.max_steps, at.step) as bar:
            while at.step < limits.max_steps:
                loss, row = self._step([next(batches) for _ in range(limits.accumulate)])
                if not (math.isfinite(loss) and math.isfinite(row.get("val_loss", 0))):
                    return "diverged"
                if row and metrics:
                    metrics.write(at.step, row)

                if stop := max(self.ranks.gather(self.signals.number)):
                    self.signals.number = stop
                if stop or self._is_due(limits.checkpoint_every, at.step):
                    # The loss would show it only a step later, when this checkpoint is the last.
                    if not math.isfinite(self.trainer.norm(self.trainer.model.parameters())):
                        return "diverged"
                    self._save(folder)
                if stop:
                    return "interrupted"
                bar.update(at.step, loss=loss, **{key: row[key] for key in _SHOWN if key in row})
        weights = self.trainer.evaluated_weights()
        self.ranks.first(lambda: save_tensors(folder.path / "weights.pt", weights))
        return "finished"

    def _step(self, passes: list[Batch]) -> tuple[float, dict[str, float]]:
        """The loss, and this step's row of metrics: empty unless it is logged or evaluated."""
        at, limits = self.position, self.settings.trainer
        logged = self._is_due(limits.log_every, at.step + 1)
        loss, row = self.trainer.step(passes, measure=logged and limits.log_every is not None)
        if not math.isfinite(loss):
            return loss, {}
        at.step += 1
        at.examples += limits.batch_size * limits.accumulate
        at.losses.append(loss)
        if logged:
            row = {"train_loss": statistics.fmean(at.losses), **row}
            at.losses.clear()
        if self._is_due(limits.eval_every, at.step):
            batches = validation_batches(self.trainer.task, self.settings, self.ranks.device)
            at.scores = self.trainer.evaluate(batches)
            row |= at.scores
            # Not the extra evaluation at the end, which a longer run would not have had.
            if limits.eval_every and at.step % limits.eval_every == 0:
                self.trainer.feed_plateau(at.scores)
        return loss, row

    def _is_due(self, interval: int | None, step: int) -> bool:
        return step == self.settings.trainer.max_steps or bool(interval and step % interval == 0)

    def _save(self, folder: RunFolder) -> None:
        state = asdict(self.position) | self.trainer.state_dict()
        state["random"] = self.ranks.gather(random_state(self.ranks.device))
        self.ranks.first(lambda: save_checkpoint(folder.checkpoints, state))
