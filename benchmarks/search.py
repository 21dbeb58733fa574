"""Compare `tune` at 16 runs with Optuna's TPE and random search at 16, and with a grid of 64.

python benchmarks/search.py --repeats 5

Each repeat searches with a training seed of its own, and each method's choice is then trained with
fresh seeds. Finished runs are kept in --cache, so the command can be stopped and given again.
"""

import argparse
import itertools
import json
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import optuna
import torch
from search_tasks import TASKS, Task

import hydra_optim

BUDGET = 16
DECADES = 3
FRESH_SEEDS = 3

Objective = Callable[[dict], float]


class Runs:
    """Trains each config once for each seed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self.losses = dict(map(json.loads, path.read_text().splitlines()))

    def loss(self, task: str, cfg: dict, seed: int) -> float:
        key = json.dumps([task, cfg, seed])
        if key not in self.losses:
            self.losses[key] = TASKS[task].run(cfg, seed)
            with self.path.open("a") as file:
                print(json.dumps([key, self.losses[key]]), file=file)
        return self.losses[key] if math.isfinite(self.losses[key]) else math.inf


def with_lrs(task: Task, base: float, *own: float) -> dict:
    """The other methods also search each part's own lr, which suits them better than ratios."""
    cfg = task.config()
    cfg["optimizer"]["lr"] = base
    for rule, lr in zip(cfg["group"].values(), own, strict=True):
        rule["lr_mult"] = lr / base
    return cfg


def grid(task: Task, objective: Objective, repeat: int) -> dict:
    lrs = [task.lowest_lr * 10**decade for decade in range(DECADES + 1)]
    return min(
        (with_lrs(task, *point) for point in itertools.product(lrs, repeat=3)), key=objective
    )


def sampled(make_sampler: Callable[[int], optuna.samplers.BaseSampler]) -> Callable[..., dict]:
    def search(task: Task, objective: Objective, repeat: int) -> dict:
        base, low = task.optimizer["lr"], task.lowest_lr
        start = {"base": base} | {name: base * mult for name, mult in task.parts.items()}

        def score(trial: optuna.Trial) -> float:
            lrs = [trial.suggest_float(name, low, low * 10**DECADES, log=True) for name in start]
            return objective(with_lrs(task, *lrs))

        study = optuna.create_study(sampler=make_sampler(repeat))
        study.enqueue_trial(start)  # as `tune` does, it begins with the config
        study.optimize(score, n_trials=BUDGET)
        return with_lrs(task, *(study.best_params[name] for name in start))

    return search


METHODS = {
    "no search": lambda task, objective, repeat: task.config(),
    "grid, 64": grid,
    "random, 16": sampled(lambda seed: optuna.samplers.RandomSampler(seed)),
    "TPE, 16": sampled(lambda seed: optuna.samplers.TPESampler(seed=seed)),
    "`tune`, 16": lambda task, objective, repeat: (
        hydra_optim.tune(objective, task.config(), budget=BUDGET).cfg
    ),
}


def fresh_losses(runs: Runs, task: str, method: str, repeat: int) -> list[float]:
    choice = METHODS[method](TASKS[task], lambda cfg: runs.loss(task, cfg, repeat), repeat)
    first = 1000 + repeat * FRESH_SEEDS
    return [runs.loss(task, choice, seed) for seed in range(first, first + FRESH_SEEDS)]


def print_table(losses: dict[tuple[str, str], list[list[float]]], methods: list[str]) -> None:
    """Each cell is the mean over the repeats and its standard error."""

    def row(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    def cell(repeats: list[list[float]]) -> str:
        means = [statistics.fmean(seeds) for seeds in repeats]
        if not all(map(math.isfinite, means)):
            return f"diverged in {sum(map(math.isinf, means))}"
        return f"{statistics.fmean(means):.3f} ± {statistics.stdev(means) / len(means) ** 0.5:.3f}"

    row("method, runs", *TASKS)
    row(*["---"] * (1 + len(TASKS)))
    for method in methods:
        row(method, *(cell(losses[task, method]) for task in TASKS))
    if "grid, 64" in methods:
        variances = [map(statistics.variance, losses[task, "grid, 64"]) for task in TASKS]
        row("seed noise", *(f"{statistics.fmean(each) ** 0.5:.3f}" for each in variances))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="at least 2")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "search.jsonl"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    runs, losses = Runs(args.cache), {}
    for repeat, task, method in itertools.product(range(args.repeats), TASKS, args.methods):
        losses.setdefault((task, method), []).append(fresh_losses(runs, task, method, repeat))
    print(f"torch {torch.__version__}, Optuna {optuna.__version__}, {args.repeats} repeats\n")
    print_table(losses, args.methods)


if __name__ == "__main__":
    main()
