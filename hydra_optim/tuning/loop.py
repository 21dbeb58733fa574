"""A search from its start, or its record, to the end of its budget."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.parsing import mistake
from hydra_optim.tuning.folder import SearchFolder
from hydra_optim.tuning.leftovers import add_note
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
    bounds: Any = None,
    batch: int = 1,
) -> Search:
    """Returns a search in which at least one run within the bounds has a score."""
    for name, count in {"budget": budget, "batch": batch}.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise mistake(name, count, "expected a whole number of runs, at least 1.")
    if mode not in ("min", "max"):
        raise mistake("mode", mode, f"say which scores are better. {suggest(mode, ['min', 'max'])}")
    search, errors = Search(Space.of(cfg, keys, bounds), mode), dict[int, BaseException | None]()
    save = record.save if record else lambda trial: None
    with record.claim(search, cfg) if record else nullcontext():
        broken: list[Trial] = []
        while not broken and (left := budget - len(search.ended)) > 0:
            waiting = [trial.again() for trial in search.waiting[: min(batch, left)]]
            if not (trials := waiting or search.propose(min(batch, left), budget)):
                break
            for trial in trials:
                save(trial)
            for trial, error in run(search.space, trials):
                errors[trial.number] = error
                search.add(trial)
                save(trial)
                broken += [trial] if trial.status == "waiting" else []
            if search.fails_whatever_the_values:
                broken = search.unexplained + broken
        if not search.scored and all(trial.error for trial in search.ended):
            if record:  # nothing was learnt, and the fix may well change the config
                record.discard()
            first = (broken or search.ended)[0]
            raise errors.get(first.number) or ConfigError(f"No run gave a score: {first.error}")
        if not search.scored and len(search.unexplained) > 1:
            broken = search.unexplained + broken
        for trial in broken:
            save(trial.again())
    if broken:
        raise _stop(broken, errors, record)
    if not search.eligible:
        raise _no_answer(search)
    return search


def _stop(
    broken: list[Trial], errors: dict[int, BaseException | None], record: SearchFolder | None
) -> BaseException:
    """The objective's own error, if it has reached this process, with what to do next."""
    numbers = ", ".join(str(trial.number) for trial in broken)
    resume = "If you give tune a folder, a search can go on from where it stopped."
    if record:
        resume = f"Remove the cause, and search again in {record.folder} to go on from there."
    advice = (
        f"The search stopped, because run {numbers} failed in a way that is not divergence. "
        f"{resume} If the values are to blame, return NaN for such a run, or set `bounds`."
    )
    if error := next(filter(None, (errors.get(trial.number) for trial in broken)), None):
        add_note(error, advice)
        return error
    return ConfigError(f"{broken[0].error}\n{advice}")


def _no_answer(search: Search) -> ConfigError:
    if search.scored:
        return ConfigError(
            f"None of the {len(search.ended)} runs so far gave a score within these bounds. "
            "Give a larger budget, or wider bounds."
        )
    last = " ".join(search.space.overrides(search.placed[-1].values))
    is_bounded = any(axis.low for axis in search.space.axes)
    return ConfigError(
        f"None of {len(search.ended)} runs gave a finite score, not even with {last}. "
        "Check that the config trains at all, or start from lower lrs"
        f"{', with lower bounds' if is_bounded else ''}."
    )
