"""One job from start to end: skip it, resume it or start it, and record how it went."""

import json
import shlex
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from hydra_optim.config.errors import some
from hydra_optim.config.parsing import mistake, plain
from hydra_optim.training.checkpoints import latest_checkpoint
from hydra_optim.training.command_line import quoted
from hydra_optim.training.files import replacing
from hydra_optim.training.folder import Record, RunFolder
from hydra_optim.training.loop import Loop
from hydra_optim.training.randomness import seed_all
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.reports.console import show
from hydra_optim.training.reports.metrics import MetricsLog, require_tensorboard
from hydra_optim.training.reports.plots import plot_curves
from hydra_optim.training.reports.results import read_result, write_result
from hydra_optim.training.settings import Settings
from hydra_optim.training.task import build_task
from hydra_optim.training.trainer import Trainer


class Job:
    """Writes nothing until the config has proved usable and the folder its own."""

    def __init__(
        self, cfg: DictConfig, settings: Settings, folder: Path, overrides: list[str]
    ) -> None:
        self.cfg, self.settings = cfg, settings
        self.record = Record(overrides, plain(cfg, ""))
        self.ranks = Ranks.join(self.settings.trainer.device)
        self.folder = self.source = RunFolder(self.ranks.first(folder.resolve))

    def run(self) -> dict[str, Any]:
        """Returns what result.json says."""
        result, checkpoint = self.ranks.first(self._look_at_folder)
        if result:
            show(f"Already {result['status']} at step {result['steps']}: {self.folder.path}")
            return result
        loop = self._build(checkpoint)
        with ExitStack() as stack:
            metrics = self._begin(loop, stack)
            try:
                status = loop.run(self.folder, metrics)
                self.ranks.first(lambda: plot_curves(self.folder.path))
            except Exception as error:
                if self.ranks.rank == 0:
                    self.folder.record_failure(error, loop.position.step)
                raise
            at = loop.position
            scores = {} if status == "diverged" else at.scores
            self.ranks.first(lambda: write_result(self.folder.path, status, at.step, **scores))
            numbers = "".join(f", {key} {value:.4g}" for key, value in scores.items())
            self._say(f"{status.capitalize()} at step {at.step}{numbers}: {self.folder.path}")
        if status == "interrupted":
            show(f"Go on with {shlex.quote(f'resume={quoted(str(self.folder.path))}')}")
        if loop.signal:  # also one that came during the last save: a sweep must not go on
            sys.exit(128 + loop.signal)
        return {"status": status, "steps": at.step, **scores}

    def _look_at_folder(self) -> tuple[dict[str, Any] | None, Path | None]:
        """The job's result if it has come to its end, or else the checkpoint to go on from."""
        resumed = RunFolder(Path(self.settings.resume).resolve()) if self.settings.resume else None
        if resumed != self.folder:
            self.folder.refuse_another_run(self.record.config)
        result = read_result(self.folder.path)
        ended = result and result["status"] in ("finished", "diverged")
        if ended and not self.folder.changes(self.record.config):
            return result, None
        checkpoint = latest_checkpoint(self.folder.checkpoints)
        if resumed and not checkpoint:
            self.source = resumed
            checkpoint = latest_checkpoint(resumed.checkpoints)
        if resumed and (changes := self.source.changes(self.record.config)):
            show(f"Changed since {self.source.path}: {some(changes, 8)}")
        return None, checkpoint

    def _build(self, checkpoint: Path | None) -> Loop:
        limits = self.settings.trainer
        if limits.batch_size % self.ranks.count:
            fix = f"the {self.ranks.count} ranks share each batch. Give a multiple of that."
            raise mistake("trainer.batch_size", limits.batch_size, fix)
        if limits.tensorboard:
            require_tensorboard()
        seed_all(self.settings.seed)
        trainer = Trainer(build_task(self.cfg), self.cfg, limits, self.ranks)
        return Loop(trainer, self.settings, checkpoint)

    def _begin(self, loop: Loop, stack: ExitStack) -> MetricsLog | None:
        if self.ranks.rank:
            return None
        stack.enter_context(self.folder.claim(self.record, self.source))
        plan, step, limits = loop.trainer.plan, loop.position.step, self.settings.trainer
        with replacing(self.folder.path / "plan.json") as file:
            file.write(json.dumps(plan.to_dict(), indent=1).encode())
        where = str(self.ranks.device)
        if self.ranks.distributed:
            where = f"{self.ranks.count} {self.ranks.device.type} ranks ({limits.strategy})"
        elif limits.strategy == "fsdp":
            where += ", unsharded: trainer.strategy=fsdp needs torchrun"
        self._say(f"{plan}\nSteps {step} to {limits.max_steps} on {where}: {self.folder.path}")
        return stack.enter_context(closing(MetricsLog(self.folder.path, step, limits.tensorboard)))

    def _say(self, text: str) -> None:
        if self.ranks.rank == 0:
            show(text)
            self.folder.log(text)
