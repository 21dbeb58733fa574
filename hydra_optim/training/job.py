"""One job from start to end: skip it, resume it or start it, and record how it went."""

import json
import re
import shutil
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake, plain
from hydra_optim.training.console import escape_controls, show
from hydra_optim.training.errors import describe
from hydra_optim.training.loop import Loop
from hydra_optim.training.models import read_blueprint
from hydra_optim.training.models.timm_folder import save_timm_folder
from hydra_optim.training.randomness import seed_all
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.reports.metrics import MetricsLog, read_metrics, require_tensorboard
from hydra_optim.training.reports.plots import plot_curves
from hydra_optim.training.reports.predictions import write_predictions
from hydra_optim.training.runs.checkpoints import latest_checkpoint, load_checkpoint, save_tensors
from hydra_optim.training.runs.earlier_plan import as_planned_then
from hydra_optim.training.runs.folder import RunFolder, RunRecord
from hydra_optim.training.runs.inputs import (
    Inputs,
    class_changes,
    describe_inputs,
    refuse_other_classes,
)
from hydra_optim.training.runs.results import Status, read_result, write_result
from hydra_optim.training.settings import Settings
from hydra_optim.training.standing import Best
from hydra_optim.training.tasks.build import build_task, inputs_of, outline
from hydra_optim.training.tasks.task import Classification, Task
from hydra_optim.training.timetable import Timetable
from hydra_optim.training.trained import Trained
from hydra_optim.training.trainer import Trainer
from hydra_optim.tuning.files import replacing

# After a change to any other key of the data, scores cannot be compared with earlier ones.
_WHERE_THE_DATA_IS = ("data.root:", "data.path:", "data.val_path:", "data.download:")
_LENGTH = re.compile(r"\+*trainer\.(max_steps|epochs)=")


class _Start(NamedTuple):
    source: RunFolder
    checkpoint: Path | None
    changes: list[str]  # to the config that the source was given


class Job:
    """Writes nothing until the config has proved usable and the folder its own."""

    def __init__(
        self,
        cfg: DictConfig,
        settings: Settings,
        folder: Path,
        overrides: list[str],
        options: list[str],
    ) -> None:
        self.cfg, self.settings = cfg, settings
        self.ranks = Ranks.join(settings.trainer.device)
        self.folder = RunFolder(self.ranks.first(folder.resolve))
        self.resumed = RunFolder.named(settings.resume) if settings.resume else None
        origin = str(self.resumed.path) if self.resumed else None
        if self.resumed == self.folder:
            origin = self.folder.recorded().origin
        self.record = RunRecord(overrides, plain(cfg, ""), origin, options)
        self._inputs = Inputs()
        self._stamp = self.folder.stamp()
        self._notes: list[str] = []  # said once the folder is ours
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
                chosen = loop.result() if status == "finished" else None
                result = self.ranks.first(lambda: self._end(loop, status, chosen))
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
        elif self.resumed and (read_result(source.path) or {}).get("status") == "finished":
            keep = source.recorded().config["trainer"].get("keep", "all")
            if keep != "all":
                raise ConfigError(
                    f"resume: {source.path} has no checkpoint, as it had trainer.keep={keep}. "
                    "Start a new run. If the old one kept its model, give it to trainer.init."
                )
        return _Start(
            source, checkpoint, source.changes(self.record.config) if self.resumed else []
        )

    def _build(self, start: _Start) -> Loop:
        limits = self.settings.trainer
        if limits.batch_size % self.ranks.count:
            count = self.ranks.count
            fix = f"the {count} ranks share each batch. Give a multiple of {count}."
            raise mistake("trainer.batch_size", limits.batch_size, fix)
        if limits.tensorboard:
            require_tensorboard()
        state = load_checkpoint(start.checkpoint) if start.checkpoint else {}
        seed_all(self.settings.seed)
        task = self._resumed_task(start.source) if state else self._new_task()
        if not limits.only_scores:
            task.augment(self.settings.augment)
        if state and self._scores_change(start) and state.pop("stale", None) is not None:
            self._notes.append("The data has changed, so earlier scores no longer count as best.")
        self._check_length(Timetable(limits, len(task.train_set)), state if start.changes else {})
        cfg, pinned = (
            as_planned_then(self.cfg, task.model, start.source) if state else (self.cfg, [])
        )
        if pinned:
            self._notes.append(
                f"These rules would now select other parameters, so they keep those that they had "
                f"in this run: {some(pinned)}"
            )
        return Loop(Trainer(task, cfg, limits, self.ranks), self.settings, state)

    def _check_length(self, timetable: Timetable, changed_run: dict[str, Any]) -> None:
        limits = self.settings.trainer
        lengths = [text for text in self.record.overrides if _LENGTH.match(text)]
        if limits.epochs and not limits.only_scores and lengths and "max_steps" in lengths[-1]:
            warn(
                f"{lengths[-1]} is not used, because trainer.epochs={limits.epochs:g} decides. "
                "Change that, or add trainer.epochs=null."
            )
        # With no step left, the old weights would pass for the result of the new config.
        if changed_run and changed_run["step"] >= timetable.steps:
            key = "epochs" if limits.epochs and not limits.only_scores else "max_steps"
            fix = f"the run is already at step {changed_run['step']}. Give more than that."
            raise mistake(f"trainer.{key}", getattr(limits, key), fix)
        if not limits.patience or limits.only_scores:
            return
        if (stale := changed_run.get("stale", 0)) >= limits.patience:
            fix = f"the run has already had {stale} evaluations without a gain. Give more, or null."
            raise mistake("trainer.patience", limits.patience, fix)
        if (evaluations := timetable.count(limits.eval_every, timetable.steps)) < limits.patience:
            warn(
                f"trainer.patience={limits.patience} can never stop this run, because its number "
                f"of evaluations is {evaluations}. Evaluate more often, with trainer.eval_every."
            )

    def _new_task(self) -> Task:
        limits = self.settings.trainer
        init = Trained.read(limits.init) if limits.init else None
        task = build_task(self.cfg, init.inputs if init else None, limits.only_scores)
        self._inputs = inputs_of(task, self.cfg)
        if init:
            source, head = init.load_into(task.model, self._inputs.classes, self.cfg)
            self._notes.append(f"Weights from {source}")
            if head:
                why = class_changes(init.inputs, self._inputs) or "their number differs"
                self._notes.append(f"The head is replaced ({head}), as the classes differ: {why}")
                if limits.only_scores:
                    warn("trainer.init: these are the scores of a new, untrained head.")
        return task

    def _resumed_task(self, source: RunFolder) -> Task:
        before = source.recorded().inputs or Inputs()
        # Only after trainer.init does the config not tell the preprocessing.
        task = build_task(self.cfg, before if self.settings.trainer.init else None)
        self._inputs = inputs_of(task, self.cfg)
        refuse_other_classes(before, self._inputs)
        return task

    def _scores_change(self, start: _Start) -> bool:
        limits, before = self.settings.trainer, start.source.recorded().inputs or self._inputs
        keys = (key for key in start.changes if not key.startswith(_WHERE_THE_DATA_IS))
        return bool(limits.patience or limits.select == "best") and (
            before.val_examples != self._inputs.val_examples
            or any(key.startswith("data.") for key in keys)
        )

    def _begin(self, loop: Loop, start: _Start, stack: ExitStack) -> None:
        record = replace(self.record, inputs=self._inputs)
        stack.enter_context(self.folder.claim(record, start.source, self._stamp))
        plan, step, limits = loop.trainer.plan, loop.position.step, self.settings.trainer
        self._metrics = MetricsLog(self.folder.path, step, limits.tensorboard)
        stack.callback(self._metrics.close)

        if not limits.only_scores:
            with replacing(self.folder.path / "plan.json") as file:
                file.write(json.dumps(plan.to_dict(), indent=1).encode())
            self._say(str(plan))
        for text in (describe_inputs(self._inputs, limits.only_scores), *self._notes):
            self._say(text)
        if start.changes:
            self._say(f"Changed from step {step} on: {some(start.changes, 8)}")
        where = str(self.ranks.device)
        if self.ranks.distributed:
            where = f"{self.ranks.count} {self.ranks.device.type} ranks ({limits.strategy})"
        elif limits.strategy == "fsdp":
            where += " (unsharded: fsdp needs torchrun)"
        what = "Scoring"
        if steps := loop.timetable.steps:
            epochs = f"trainer.epochs={limits.epochs:g}" if limits.epochs else ""
            epochs = epochs or f"{float(steps / loop.timetable.epoch):.3g} epochs"
            what = f"Steps {step} to {steps} ({epochs})"
        self._say(f"{what} on {where}: {self.folder.path}")

    def _end(self, loop: Loop, status: Status, chosen: Best | None) -> dict[str, Any]:
        at, limits, task = loop.position, self.settings.trainer, loop.trainer.task
        scores = {} if status == "diverged" else at.scores
        outcome = f"{status.capitalize()} at step {at.step}"
        error = {"error": loop.error} if loop.error else {}
        facts: dict[str, Any] = dict(error)
        if chosen:
            self._save_result(chosen.weights)
            scores = chosen.scores
            if limits.patience:
                facts["stopped_early"] = at.step < loop.timetable.steps
            if facts.get("stopped_early"):
                outcome += (
                    f", early, after {loop.standing.stale} evaluations with no higher accuracy"
                )
            if limits.select == "best":
                facts["best_step"] = chosen.step
                outcome += f". The best is step {chosen.step}"
        if not limits.only_scores:
            plot_curves(self.folder.path, len(task.val_set), facts.get("best_step"))
        elif isinstance(task, Classification):
            write_predictions(self.folder.path, task)
        facts["val_examples"] = len(task.val_set)
        write_result(self.folder.path, status, at.step, **scores, **facts)
        if chosen and limits.keep != "all":  # only now, so that a kill still finds one or the other
            shutil.rmtree(self.folder.checkpoints, ignore_errors=True)

        numbers = "".join(f", {key} {value:.4g}" for key, value in scores.items() if chosen)
        self._say(f"{outcome}{numbers}: {self.folder.path}")
        if status == "interrupted":
            self._say("To go on, run train.py with resume= and that folder.")
        return {"status": status, "steps": at.step, **scores, **error}

    def _save_result(self, weights: dict[str, Any]) -> None:
        keep, args = self.settings.trainer.keep, read_blueprint(self.cfg).timm_args()
        if args is not None and keep != "scores":
            bare = outline(self.cfg, self._inputs)[0]
            save_timm_folder(self.folder.model, bare, args, weights, self._inputs)
        elif args is not None:
            shutil.rmtree(self.folder.model, ignore_errors=True)  # of an earlier finish
        if keep == "all" or (keep == "model" and args is None):
            save_tensors(self.folder.weights, weights)
        else:
            self.folder.weights.unlink(missing_ok=True)

    def _fail(self, error: Exception, step: int) -> None:
        if self.ranks.rank == 0:
            self.folder.record_failure(error, step)
        else:
            self.folder.log_failure(error)
        if self.ranks.count > 1:  # the ranks are out of step now, so not even a sweep can go on
            self.ranks.abandon(escape_controls(describe(error)))

    def _say(self, text: str) -> None:
        self.folder.log(text)
        show(text)
