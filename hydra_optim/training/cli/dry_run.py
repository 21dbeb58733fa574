"""`dry_run` and `explain`: what a run would do, worked out on the meta device."""

from pathlib import Path

from omegaconf import DictConfig

import hydra_optim
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import plain
from hydra_optim.config.validation import with_batch_size
from hydra_optim.schedules.preview import Preview, preview_schedule
from hydra_optim.training.console import show
from hydra_optim.training.data import read_source
from hydra_optim.training.reports.plots import plot_schedule
from hydra_optim.training.reports.subject import Subject
from hydra_optim.training.settings import Settings, TrainerSettings
from hydra_optim.training.tasks.build import outline_model
from hydra_optim.training.timetable import Timetable
from hydra_optim.training.trained import earlier_inputs


def dry_run(cfg: DictConfig, settings: Settings, folder: Path) -> None:
    limits = settings.trainer
    earlier = earlier_inputs(limits.init) if limits.init else None
    cfg = with_batch_size(cfg, lambda: limits.examples_per_step)
    plan = hydra_optim.resolve(outline_model(cfg, earlier), cfg)
    explanation = None if settings.explain is None else plan.explain(settings.explain)
    if settings.dry_run and limits.only_scores:
        show(f"{plan}\nWith trainer.max_steps=0, nothing would be trained.")
    elif settings.dry_run:
        steps, values = _preview(plan, cfg, limits)
        path, drawn = folder / "schedule.png", ", ".join(values)
        plot_schedule(values.pop("lr"), steps, path, Subject.of(plain(cfg, "")), values)
        show(f"{plan}\nEach group's {drawn} over the run: {path}")
    if explanation is not None:
        show(explanation)


def _preview(plan: hydra_optim.Plan, cfg: DictConfig, limits: TrainerSettings) -> Preview:
    """The data is loaded only if something is given in epochs."""
    if not limits.epochs:
        try:
            return preview_schedule(plan, cfg, limits.max_steps)
        except ConfigError as error:
            if "steps_per_epoch" not in str(error):
                raise
    timetable = Timetable(limits, len(read_source(cfg).load().train))
    show(f"{timetable.steps:,} steps, of which an epoch takes {float(timetable.epoch):.6g}")
    return preview_schedule(plan, cfg, timetable.steps, float(timetable.epoch))
