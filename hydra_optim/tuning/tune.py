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
    """Search for the best lrs, starting from those in `cfg`. You need not give any ranges.

    Args:
        objective: Your function. It gets a copy of `cfg` with the values to try, trains with it,
            and returns a score. If it returns NaN or inf, or raises only at some values, that run
            counts as diverged, and the search moves away from its values.
        cfg: A DictConfig, a dict or a dataclass. It is not changed.
        budget: How often `objective` may be called. Runs that `folder` already has count too.
        mode: `"min"` if a lower score is better, as for a loss, or else `"max"`.
        keys: The dotted keys to search. Each must hold a positive number or duration. By default
            they are `optimizer.lr`, and every `lr`, `lr_mult` and `layer_decay` that a rule sets.
            For a beta or a momentum, the search scales the distance from 1. Whole numbers stay
            whole, and durations keep their unit.
        folder: Where to keep each run's score. If the search is interrupted, the same call goes on
            from there. At the end, the folder also gets a plot, and a preset with the result.
        bounds: The lowest and the highest value to try, for any of the searched keys, as in
            `{"optimizer.lr": (1e-5, 1e-2)}`.

    Returns:
        The result. Print it for a report. `.cfg` is a copy of the config with the best values, and
        `.overrides` gives them for the command line. `.best` is their run, and `.trials` has all.

    Raises:
        ConfigError: There is nothing to search, `folder` holds another search, `objective`
            returns no number, or every run diverges.
        Exception: What `objective` raised, if the values are not to blame. That is so if the
            machine failed, as with an OSError or a lack of memory, or if it raises at lower lrs
            too. Remove the cause, and the same call goes on from `folder`.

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
        warn(
            f"{len(errors)} of the runs raised an error, and so counted as diverged. The first "
            f"was: {errors[0]}"
        )
    if record:
        from hydra_optim.tuning.sensitivity_plot import plot_sensitivity  # matplotlib loads slowly

        write_preset(record.folder, found.cfg, [axis.address for axis in search.space.axes], [])
        plot_sensitivity(search, record.folder / PLOT)
    return found
