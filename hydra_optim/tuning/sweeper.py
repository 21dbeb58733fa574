"""The search as Hydra jobs, for the `lr_ratios` sweeper."""

import itertools
import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.overrides import parse_override
from hydra_optim.tuning.addresses import dotted, leaves
from hydra_optim.tuning.findings import PLOT, Found, write_preset
from hydra_optim.tuning.folder import SearchFolder
from hydra_optim.tuning.loop import run_search
from hydra_optim.tuning.space import Space
from hydra_optim.tuning.trial import Trial

log = logging.getLogger(__name__)

_ROUNDS = 4  # each round learns from the one before, so a search needs a few


class Sweep:
    def __init__(
        self, context: HydraContext, task: TaskFunction, config: DictConfig, arguments: list[str]
    ) -> None:
        if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
            raise ConfigError(
                f"WORLD_SIZE={ranks}: each rank would run a search of its own. Start lr_ratios "
                "without torchrun, and use a launcher to run its jobs side by side."
            )
        private_api.check("job_errors")
        self.config, self.default_mode = config, getattr(task, "score_mode", "min")
        self.cfg = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        self.record = SearchFolder(Path(config.hydra.sweep.dir).absolute())
        self.fixed = OverridesParser.create(context.config_loader).parse_overrides(arguments)
        for each in self.fixed:
            if each.is_sweep_override():
                raise ConfigError(
                    f"{each.input_line}: lr_ratios chooses its own values, and takes no ranges or "
                    "lists. Give one value; the search starts there."
                )
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=_Recorded(task, self.record), config=config
        )

    def run(
        self,
        budget: int,
        mode: str | None,
        keys: list[str] | None,
        batch: int | None,
        bounds: Any = None,
    ) -> None:
        from hydra_optim.tuning.sensitivity_plot import plot_sensitivity  # jobs need no matplotlib

        folder = self.record.folder
        if not self.record.exists and (folder / "multirun.yaml").exists():
            raise ConfigError(f"{folder} holds another sweep. Use another hydra.sweep.dir.")
        log.info("If this is interrupted, repeat the command with hydra.sweep.dir=%s", folder)
        batch = self._default_batch(budget) if batch is None else batch
        try:
            search = run_search(
                self._launch,
                self.cfg,
                self.record,
                budget=budget,
                mode=mode or self.default_mode,
                keys=keys,
                bounds=bounds,
                batch=batch,
            )
        finally:
            if not self.record.exists:
                (folder / "multirun.yaml").unlink(missing_ok=True)
        found = Found.of(search, self.cfg, self._still_needed(search.space))
        # The command line beats a preset, so what it says about a searched key moves into the file.
        absorbed = [each.key_or_group for each in self.fixed if _sets_an_axis(each, search.space)]
        addresses = [
            address
            for address, _ in leaves(found.cfg)
            if any(_is_within(dotted(address), key) for key in (*search.space.start, *absorbed))
        ]
        others = [_text(each) for each in self.fixed if not _sets_an_axis(each, search.space)]
        loading = write_preset(folder, found.cfg, addresses, others)
        plot_sensitivity(search, folder / PLOT, subject=self.config.hydra.job.name)
        print(
            f"\n{found}\nOr as a preset:\n  {loading}\nHow much each lr matters:\n  {folder / PLOT}"
        )

    def _default_batch(self, budget: int) -> int:
        launcher = self.config.hydra.launcher
        if launcher._target_.endswith(".BasicLauncher"):
            return 1
        slots = launcher.get("n_jobs") or -1  # joblib's, where a negative number means all cores
        return max(1, min(math.ceil(budget / _ROUNDS), slots if slots > 0 else budget))

    def _still_needed(self, space: Space) -> list[str]:
        """The fixed overrides, but for those that a trial's own replace."""
        return [_text(each) for each in self.fixed if each.get_key_element() not in space.start]

    def _launch(
        self, space: Space, trials: list[Trial]
    ) -> Iterator[tuple[Trial, BaseException | None]]:
        OmegaConf.save(self.config, self.record.folder / "multirun.yaml")
        # A launcher numbers its jobs in a row, and after a kill the trials may have gaps.
        for _, pairs in itertools.groupby(enumerate(trials), lambda p: p[1].number - p[0]):
            row = [trial for _, trial in pairs]
            jobs = [
                self._still_needed(space)
                + [_text(parse_override(text)) for text in space.overrides(trial.values)]
                for trial in row
            ]
            for trial, job in zip(row, self.launcher.launch(jobs, row[0].number), strict=True):
                ended = self.record.trial(trial.number)
                if ended.status == "waiting" and not ended.error:
                    raise ConfigError(
                        f"Job {trial.number} left no score in {self.record.folder}. The jobs must "
                        "be able to write to that folder. If a job was killed, repeat the command "
                        "with that folder as hydra.sweep.dir."
                    )
                # The public property raises, and prints a line of its own.
                yield ended, job._return_value if job.status is JobStatus.FAILED else None


@dataclass(frozen=True)
class _Recorded:
    """The app's function, which leaves its score in the record from wherever it runs."""

    task: TaskFunction
    record: SearchFolder

    def __call__(self, cfg: DictConfig) -> Any:
        trial = self.record.trial(int(HydraConfig.get().job.num))
        trial, error = trial.attempt(lambda: self.task(cfg))
        self.record.save(trial)
        if error:
            raise error
        return math.nan if trial.score is None else trial.score


def _text(override: Override) -> str:
    return cast(str, override.input_line)


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _sets_an_axis(override: Override, space: Space) -> bool:
    """As `optimizer.lr=1` and `optimizer={lr:1}` do, but not the preset in `optimizer=sgd`."""
    key = override.key_or_group
    if isinstance(override.value(), list):  # of values if it has positions, and else of presets
        return any(re.match(rf"{re.escape(key)}\.\d+(\.|$)", each) for each in space.start)
    is_section = isinstance(override.value(), dict)
    return key in space.start or (is_section and any(_is_within(each, key) for each in space.start))
