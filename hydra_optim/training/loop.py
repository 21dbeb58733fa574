"""From a run's first step, or its checkpoint, to its last."""

import math
import signal
import statistics
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from hydra_optim.training.batches import training_batches, validation_batches
from hydra_optim.training.checkpoints import load_checkpoint, save_checkpoint, save_tensors
from hydra_optim.training.folder import RunFolder
from hydra_optim.training.randomness import mix, random_state, seed_all, set_random_state
from hydra_optim.training.reports.console import progress
from hydra_optim.training.reports.metrics import MetricsLog
from hydra_optim.training.reports.results import Status
from hydra_optim.training.settings import Settings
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
    def __init__(self, trainer: Trainer, settings: Settings, checkpoint: Path | None) -> None:
        self.trainer, self.settings, self.ranks = trainer, settings, trainer.ranks
        self.position = Position()
        self.signal = 0
        state = load_checkpoint(checkpoint) if checkpoint else {}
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
        with (
            closing(batches),
            self._deferring_signals(),
            progress(limits.max_steps, at.step) as bar,
        ):
            while at.step < limits.max_steps:
                logged = self._is_due(limits.log_every, at.step + 1)
                passes = [next(batches) for _ in range(limits.accumulate)]
                loss, row = self.trainer.step(passes, measure=logged and bool(limits.log_every))
                if not math.isfinite(loss):
                    return "diverged"
                at.step += 1
                at.examples += limits.batch_size * limits.accumulate
                at.losses.append(loss)

                if logged:
                    row = {"train_loss": statistics.fmean(at.losses), **row}
                    at.losses.clear()
                if self._is_due(limits.eval_every, at.step):
                    row |= self._evaluate()
                    if not math.isfinite(at.scores["val_loss"]):
                        return "diverged"
                    if limits.eval_every and at.step % limits.eval_every == 0:
                        self.trainer.feed_plateau(at.scores)
                if row and metrics:
                    metrics.write(at.step, row)

                if stop := max(self.ranks.gather(self.signal)):
                    self.signal = stop
                if stop or self._is_due(limits.checkpoint_every, at.step):
                    self._save(folder)
                if stop:
                    return "interrupted"
                bar.update(at.step, loss=loss, **{k: row[k] for k in _SHOWN if k in row})
        weights = self.trainer.evaluated_weights()
        self.ranks.first(lambda: save_tensors(folder.path / "weights.pt", weights))
        return "finished"

    def _is_due(self, interval: int | None, step: int) -> bool:
        return step == self.settings.trainer.max_steps or bool(interval and step % interval == 0)

    def _evaluate(self) -> dict[str, float]:
        batches = validation_batches(self.trainer.task, self.settings, self.ranks.device)
        self.position.scores = self.trainer.evaluate(batches)
        return self.position.scores

    def _save(self, folder: RunFolder) -> None:
        state = asdict(self.position) | self.trainer.state_dict()
        state["random"] = self.ranks.gather(random_state(self.ranks.device))
        self.ranks.first(lambda: save_checkpoint(folder.checkpoints, state))

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the step to end. A second Ctrl-C does not."""

        def defer(number: int, frame: object) -> None:
            if self.signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        previous = {number: signal.signal(number, defer) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
