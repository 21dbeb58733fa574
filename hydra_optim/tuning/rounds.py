"""A search from its start, or its record, to the end of its budget."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.parsing import mistake
from hydra_optim.tuning.folder import SearchFolder
from hydra_optim.tuning.search import Search
from hydra_optim.tuning.space import Space
from hydra_optim.tuning.trial import Trial

Runner = Callable[[Space, list[Trial]], Iterable[tuple[Trial, BaseException | None]]]
"""Runs trials, and gives each back with its outcome and with what it raised."""


def run_search(
    run: Runner,
    cfg: Any,
    record: SearchFolder | None,
    *,
    budget: int,
    mode: str,
    keys: Iterable[str] | None,
    batch: int = 1,
) -> Search:
    """Returns a search in which at least one run has a score."""
    for name, count in {"budget": budget, "batch": batch}.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise mistake(name, count, "expected a whole number of runs, at least 1.")
    if mode not in ("min", "max"):
        raise mistake("mode", mode, f"say which scores are better. {suggest(mode, ['min', 'max'])}")
    search, first_error = Search(Space.of(cfg, keys), mode), None
    save = record.save if record else lambda trial: None
    with record.claim(search, cfg) if record else nullcontext():
        while (left := budget - len(search.ended)) > 0:
            waiting = [trial for trial in search.trials.values() if trial.status == "waiting"]
            if not (trials := waiting[:left] or search.propose(min(batch, left), budget)):
                break
            for trial in trials:
                save(trial)
            for trial, error in run(search.space, trials):
                search.trials[trial.number] = trial
                save(trial)
                first_error = first_error or (None if search.scored else error)
        if search.scored:
            return search
        if all(trial.error for trial in search.ended):
            if record:  # nothing was learnt, and the fix may well change the config
                record.discard()
            raise first_error or ConfigError(f"No run gave a score: {search.ended[0].error}")
    last = " ".join(search.space.overrides(search.ended[-1].values))
    raise ConfigError(
        f"None of {len(search.ended)} runs gave a finite score, not even with {last}. "
        "Check that the config trains at all, or start from lower lrs."
    )
