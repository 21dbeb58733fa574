"""`dry_run` and `explain`: what a run would do, worked out on the meta device."""

from pathlib import Path

from omegaconf import DictConfig

import hydra_optim
from hydra_optim.config.parsing import plain
from hydra_optim.schedules.preview import preview_schedule
from hydra_optim.training.reports.console import show
from hydra_optim.training.reports.plots import plot_schedule
from hydra_optim.training.reports.subject import Subject
from hydra_optim.training.settings import Settings
from hydra_optim.training.tasks.task import outline_model


def dry_run(cfg: DictConfig, settings: Settings, folder: Path) -> None:
    plan = hydra_optim.resolve(outline_model(cfg), cfg)
    explanation = None if settings.explain is None else plan.explain(settings.explain)
    if settings.dry_run:
        steps, lrs = preview_schedule(plan, cfg, settings.trainer.max_steps)
        plot_schedule(lrs, steps, folder / "schedule.png", Subject.of(plain(cfg, "")))
        show(f"{plan}\nEach group's lr over the run: {folder / 'schedule.png'}")
    if explanation is not None:
        show(explanation)
