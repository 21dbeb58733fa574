"""The search as a function."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, SupportsFloat

from hydra_optim.config.errors import warn
from hydra_optim.config.parsing import mistake
from hydra_optim.tuning.addresses import Config
from hydra_optim.tuning.findings import PLOT, Found, write_preset
from hydra_optim.tuning.folder import SearchFolder
from hydra_optim.tuning.loop import run_search
from hydra_optim.tuning.space import Space
from hydra_optim.tuning.trial import Trial


def tune(
    objective: Callable[[Config], SupportsFloat],
    cfg: Config,
    budget: int = 16,
    *,
    mode: Literal["min", "max"] = "min",
    keys: Iterable[str] | None = None,
    folder: str | os.PathLike[str] | None = None,
    bounds: Mapping[str, Sequence[float | str | None]] | None = None,
) -> Found[Config]:
    """Search for the best lrs, starting from those in `cfg`. It needs no ranges.

    Args:
        objective: Trains with the copy of `cfg` that it is given, and returns a score. A run that
            returns NaN or inf, or raises at some values only, counts as diverged, and the search
            backs away from it.
        cfg: A DictConfig, a dict or a dataclass. It is not changed.
        budget: The most calls of `objective`, counting those already in `folder`.
        mode: Whether a lower or a higher score is better.
        keys: The dotted keys of positive numbers. By default `optimizer.lr`, and every `lr`,
            `lr_mult` and `layer_decay` that the rules set. A beta moves by its distance from 1, and
            whole numbers and durations keep their unit.
        folder: Where to keep each run's score, so that the same call goes on after a kill. It also
            gets a preset with the result, and a plot.
        bounds: The lowest and highest value of any searched key: `{"optimizer.lr": (1e-5, 1e-2)}`.

    Returns:
        The result, with `.cfg`, `.overrides`, `.best` and `.trials`. Print it for a report.

    Raises:
        ConfigError: There is nothing to search, `folder` holds another search, `objective`
            returns no number, or every run diverges.
        Exception: What `objective` raised, if the machine failed, as with an OSError or a lack of
            memory, or if it raises at lower lrs too. The same call with `folder` goes on.

    >>> import math
    >>> from hydra_optim import compose
    >>> found = tune(lambda cfg: math.log(cfg.optimizer.lr / 0.02) ** 2, compose(), budget=10)
    >>> round(found.cfg.optimizer.lr, 2)
    0.02
    """
    if not callable(objective):
        raise mistake("objective", objective, "expected a function: tune(objective, cfg).")

    def run(space: Space, trials: list[Trial]) -> Iterator[tuple[Trial, Exception | None]]:
        for trial in trials:
            yield trial.attempt(partial(objective, space.applied(cfg, trial.values)))

    record = None if folder is None else SearchFolder(Path(folder).expanduser().absolute())
    search = run_search(run, cfg, record, budget=budget, mode=mode, keys=keys, bounds=bounds)
    found = Found.of(search, cfg)
    if errors := [trial.error for trial in found.trials if trial.error]:
        warn(f"{len(errors)} of the runs raised, and counted as diverged. The first: {errors[0]}")
    if record:
        from hydra_optim.tuning.sensitivity_plot import plot_sensitivity  # matplotlib loads slowly

        write_preset(record.folder, found.cfg, [axis.address for axis in search.space.axes], [])
        plot_sensitivity(search, record.folder / PLOT)
    return found
