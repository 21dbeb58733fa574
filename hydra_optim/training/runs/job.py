"""One job from start to end: skip it, resume it or start it, and record how it went."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from hydra_optim.config.errors import some
from hydra_optim.config.parsing import mistake, plain
from hydra_optim.training.errors import describe
from hydra_optim.training.loop import Loop
from hydra_optim.training.randomness import seed_all
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.reports.console import printable, show
from hydra_optim.training.reports.metrics import MetricsLog, read_metrics, require_tensorboard
from hydra_optim.training.reports.plots import plot_curves
from hydra_optim.training.reports.results import Status, read_result, write_result
from hydra_optim.training.runs.atomic_files import replacing
from hydra_optim.training.runs.checkpoints import latest_checkpoint, load_checkpoint
from hydra_optim.training.runs.folder import Record, RunFolder
from hydra_optim.training.settings import Settings
from hydra_optim.training.tasks.task import build_task
from hydra_optim.training.trainer import Trainer


class _Start(NamedTuple):
    source: RunFolder
    checkpoint: Path | None
    changes: list[str]  # to the config that the source was given


class Job:
    """Writes nothing until the config has proved usable and the folder its own."""

    def __init__(
        self, cfg: DictConfig, settings: Settings, folder: Path, overrides: list[str]
    ) -> None:
        self.cfg, self.settings = cfg, settings
        self.ranks = Ranks.join(settings.trainer.device)
        self.folder = RunFolder(self.ranks.first(folder.resolve))
        self.resumed = RunFolder.named(settings.resume) if settings.resume else None
        origin = str(self.resumed.path) if self.resumed else None
        if self.resumed == self.folder:
            origin = self.folder.recorded().origin
        self.record = Record(overrides, plain(cfg, ""), origin)
        self._metrics: MetricsLog | None = None

    def run(self) -> dict[str, Any]:
        """Returns what result.json says."""
        if result := self.ranks.first(self._earlier_result):
            show(f"Already {result['status']} at step {result['steps']}: {self.folder.path}")
            return result
        start = self.ranks.first(self._find_start)
        loop = self._build(start)
        with ExitStack() as stack:
            self.ranks.first(lambda: self._begin(loop, start, stack))
            try:
                status = loop.run(self.folder, self._metrics)
                result = self.ranks.first(lambda: self._end(loop, status))
            except Exception as error:
                self._fail(error, loop.position.step)
                raise
        if loop.signals.number:  # even one during the last save: a sweep must not go on
            sys.exit(128 + loop.signals.number)
        return result

    def _earlier_result(self) -> dict[str, Any] | None:
        if self.resumed != self.folder:
            self.folder.refuse_another_run(self.record)
        result = read_result(self.folder.path)
        ended = result and result["status"] in ("finished", "diverged")
        return result if ended and not self.folder.changes(self.record.config) else None

    def _find_start(self) -> _Start:
        source, checkpoint = self.folder, latest_checkpoint(self.folder.checkpoints)
        if self.resumed and not checkpoint:
            source, checkpoint = self.resumed, latest_checkpoint(self.resumed.checkpoints)
        if checkpoint:
            read_metrics(source.path)  # if it is unreadable, say so before anything is written
        return _Start(
            source, checkpoint, source.changes(self.record.config) if self.resumed else []
        )

    def _build(self, start: _Start) -> Loop:
        limits = self.settings.trainer
        if limits.batch_size % self.ranks.count:
            fix = f"the {self.ranks.count} ranks share each batch. Give a multiple of that."
            raise mistake("trainer.batch_size", limits.batch_size, fix)
        if limits.tensorboard:
            require_tensorboard()
        state = load_checkpoint(start.checkpoint) if start.checkpoint else {}
        # With no step left, the old weights would pass for the result of the new config.
        if start.changes and state and state["step"] >= limits.max_steps:
            fix = f"the run is already at step {state['step']}. Give more than that."
            raise mistake("trainer.max_steps", limits.max_steps, fix)
        seed_all(self.settings.seed)
        trainer = Trainer(build_task(self.cfg), self.cfg, limits, self.ranks)
        return Loop(trainer, self.settings, state)

    def _begin(self, loop: Loop, start: _Start, stack: ExitStack) -> None:
        stack.enter_context(self.folder.claim(self.record, start.source))
        plan, step, limits = loop.trainer.plan, loop.position.step, self.settings.trainer
        with replacing(self.folder.path / "plan.json") as file:
            file.write(json.dumps(plan.to_dict(), indent=1).encode())
        self._metrics = MetricsLog(self.folder.path, step, limits.tensorboard)
        stack.callback(self._metrics.close)

        self._say(str(plan))
        if start.changes:
            self._say(f"Changed from step {step} on: {some(start.changes, 8)}")
        where = str(self.ranks.device)
        if self.ranks.distributed:
            where = f"{self.ranks.count} {self.ranks.device.type} ranks ({limits.strategy})"
        elif limits.strategy == "fsdp":
            where += " (unsharded: fsdp needs torchrun)"
        self._say(f"Steps {step} to {limits.max_steps} on {where}: {self.folder.path}")

    def _end(self, loop: Loop, status: Status) -> dict[str, Any]:
        at, val_examples = loop.position, len(loop.trainer.task.val_set)
        plot_curves(self.folder.path, val_examples)
        scores = {} if status == "diverged" else at.scores
        write_result(self.folder.path, status, at.step, **scores, val_examples=val_examples)
        numbers = "".join(f", {key} {value:.4g}" for key, value in scores.items())
        self._say(f"{status.capitalize()} at step {at.step}{numbers}: {self.folder.path}")
        if status == "interrupted":
            self._say("To go on, give that folder to resume=")
        return {"status": status, "steps": at.step, **scores}

    def _fail(self, error: Exception, step: int) -> None:
        if self.ranks.rank == 0:
            self.folder.record_failure(error, step)
        else:
            self.folder.log_failure(error)
        if self.ranks.count > 1:  # the ranks are out of step now, so not even a sweep can go on
            self.ranks.abandon(printable(describe(error)))

    def _say(self, text: str) -> None:
        self.folder.log(text)
        show(text)
