"""The command line, for train.py and `hydra-optim`. Nothing here imports torch."""

import math
import os
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.errors import ConfigError, OptimWarning
from hydra_optim.config.overrides import quoted
from hydra_optim.config.parsing import plain
from hydra_optim.config.store import PRESETS
from hydra_optim.training.cli.arguments import prepare, settings_among
from hydra_optim.training.console import escape_controls
from hydra_optim.training.errors import RunError, describe
from hydra_optim.training.launching import launch
from hydra_optim.training.own_files import importable, preset_options, search_folders
from hydra_optim.training.runs.folder import RunFolder
from hydra_optim.training.settings import ACTIONS, Settings, read_settings, refuse_unread_keys
from hydra_optim.training.sweep import summarised


def main(arguments: list[str] | None = None) -> None:
    """Run a command line, by default the process's own."""
    try:
        prepared = prepare(sys.argv[1:] if arguments is None else arguments)
        with _short_warnings(), _on_this_rank(prepared) as argv, summarised():
            launch(run_job, argv)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(escape_controls(f"Error: {describe(error)}"), file=sys.stderr)
        if not isinstance(error, ConfigError | RunError):
            print("Set HYDRA_FULL_ERROR=1 to see the traceback.", file=sys.stderr)
        sys.exit(1)


def run_job(cfg: DictConfig) -> float | None:
    """One job of a sweep, or a single run. A search maximises the accuracy that it returns."""
    context = HydraConfig.get()
    folder = RunFolder(Path(context.runtime.output_dir))
    in_sweep = context.mode == RunMode.MULTIRUN
    overrides = cast(list[str], OmegaConf.to_container(context.overrides.task, resolve=False))
    try:
        result = _run(cfg, folder.path, settings_among(overrides), preset_options(context))
    except Exception as error:
        if in_sweep and not folder.holds_run() and not folder.has_recorded(error):
            folder.record_failure(error, step=0)
        raise
    if result.get("status") == "diverged" and not in_sweep:
        if "error" in result:
            raise RunError(result["error"])
        if cfg.trainer.max_steps == 0:
            raise RunError("The loss of these weights is not finite.")
        raise RunError(
            f"The loss is not finite after step {result['steps']}. "
            "Try a lower optimizer.lr, a longer schedule.warmup, or grad_clip.norm=1."
        )
    return math.nan if result.get("status") == "diverged" else result.get("val_accuracy")


# For the sweeper lr_ratios. A config file cannot set a key of one sweeper alone.
run_job.score_mode = "max"  # type: ignore[attr-defined]


def _run(cfg: DictConfig, folder: Path, overrides: list[str], options: list[str]) -> dict[str, Any]:
    refuse_unread_keys(cfg)
    settings = read_settings(cfg)
    if settings.resume and not overrides:
        # The recorded values, whatever has become of the presets that they came from.
        record = RunFolder.named(settings.resume).recorded()
        cfg = OmegaConf.create(record.config | {key: cfg[key] for key in ACTIONS})
        settings, overrides = read_settings(cfg), record.overrides
        options = options or record.options
    modules = search_folders(options)
    if run := _run_of_init(cfg, settings, overrides):
        record = run.recorded()
        cfg = OmegaConf.create({**plain(cfg, ""), "model": record.config["model"]})
        modules += search_folders(record.options)

    # These import torch, which takes seconds: longer than a typo should wait for its answer.
    with importable(modules):
        if settings.dry_run or settings.explain is not None:
            from hydra_optim.training.cli.dry_run import dry_run

            dry_run(cfg, settings, folder)
            return {}
        from hydra_optim.training.job import Job

        return Job(cfg, settings, folder, overrides, options).run()


def _run_of_init(cfg: DictConfig, settings: Settings, overrides: list[str]) -> RunFolder | None:
    """The run whose model to take: that of `trainer.init`, unless the user chose one."""
    chosen = any(re.match(r"[+~]*model[.=]", text) for text in overrides)
    default = OmegaConf.load(PRESETS / "model/two_tower.yaml")
    if not settings.trainer.init or chosen or cfg.get("model") != default:
        return None
    return RunFolder.holding(settings.resume or settings.trainer.init)


@contextmanager
def _on_this_rank(arguments: list[str]) -> Iterator[list[str]]:
    """torchrun starts Hydra on every rank, and only the first may print or make folders."""
    if os.environ.get("RANK", "0") == "0":
        yield arguments
        return
    with ExitStack() as stack:
        scratch = quoted(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        warnings.simplefilter("ignore", OptimWarning)
        yield [*arguments, f"hydra.run.dir={scratch}", f"hydra.sweep.dir={scratch}"]


@contextmanager
def _short_warnings() -> Iterator[None]:
    """The library's warnings are about the config, so they need no line of source code."""
    seen: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if not issubclass(category, OptimWarning):
            show_as_usual(message, category, *rest, **named)
        elif str(message) not in seen:
            seen.add(str(message))
            print(escape_controls(f"Warning: {message}"), file=sys.stderr)

    with warnings.catch_warnings():
        show_as_usual, warnings.showwarning = warnings.showwarning, show
        yield
