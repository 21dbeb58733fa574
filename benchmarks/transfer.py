"""Does the best lr of a narrow model stay the best at a larger width, and at a larger batch?

python benchmarks/transfer.py [width] [batch] [search] --plot docs/transfer.png

Finished runs are kept in --cache, so the command can be stopped and given again. Two processes with
different --tasks can share that file.
"""

import argparse
import functools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.axes import Axes
from omegaconf import OmegaConf
from transfer_tasks import TASKS

import hydra_optim
from hydra_optim.tuning.figures import figure, label_log_axis, legend_below

GROUPS = {"AdamW": "no_decay", "Muon": "muon"}
BATCH_RATIO = 4
FIRST_LR = 8e-3

Losses = dict[float, list[float]]
"""Each seed's loss, by lr."""


class Runs:
    """Trains each config once, and remembers its loss and the processor's seconds."""

    def __init__(self, path: Path, base_width: int) -> None:
        self.path, self.base_width = path, base_width
        path.touch()
        self.done = dict(map(json.loads, path.read_text().splitlines()))

    def init_scale(self, width: int) -> float:
        """Makes the base's weights as large, for their fan-in, as those at `width`.

        Both libraries draw them with a deviation of 0.02 at any width.
        """
        return math.sqrt(width / self.base_width)

    def result(
        self,
        task: str,
        cfg: dict,
        width: int,
        seed: int,
        transfer: bool,
        batch_ratio: int = 1,
        init_scale: float = 1,
    ) -> tuple[float, float]:
        transfer = transfer and (width, batch_ratio) != (self.base_width, 1)
        base_width = transfer and self.base_width
        key = json.dumps([task, cfg, width, seed, base_width, batch_ratio, init_scale])
        if key not in self.done:
            if transfer:
                with torch.device("meta"):
                    base = TASKS[task].model(self.base_width)
                sizes = {"base_batch_size": 1, "batch_size": batch_ratio}
                cfg = cfg | {"lr_transfer": {"base_model": base, **sizes}}
            start = time.process_time()
            loss = TASKS[task].run(cfg, width, seed, batch_ratio, init_scale)
            self.done[key] = loss, time.process_time() - start
            with self.path.open("a") as file:
                print(json.dumps([key, self.done[key]]), file=file)
        return self.done[key]


@functools.cache
def config(group: str, lr: float) -> dict:
    cfg = hydra_optim.compose(f"group={group}", f"optimizer.lr={lr}")
    whole = OmegaConf.to_container(cfg, resolve=True)
    kept = {key: whole[key] for key in ("optimizer", "group")}
    return kept | {"grad_clip": {"norm": 1}, "schedule": {"kind": "linear", "warmup": 0.1}}


def around_the_best(loss_at: Callable[[float], list[float]], start: float, margin: int) -> Losses:
    """Doubles and halves the lr from `start`, until the best has `margin` others on each side."""
    losses = {0: loss_at(start)}
    while True:
        best = best_of(losses)
        nearest_first = sorted(range(best - margin, best + margin + 1), key=lambda n: abs(n - best))
        if (power := next((n for n in nearest_first if n not in losses), None)) is None:
            return {start * 2**n: losses[n] for n in sorted(losses)}
        losses[power] = loss_at(start * 2**power)


def sweep(
    runs: Runs, task: str, group: str, seeds: int, start: float, margin: int, **run
) -> Losses:
    def loss_at(lr: float) -> list[float]:
        return [runs.result(task, config(group, lr), seed=s, **run)[0] for s in range(seeds)]

    return around_the_best(loss_at, start, margin)


def best_of(losses: Losses) -> float:
    return min(losses, key=lambda lr: statistics.fmean(losses[lr]))


def cells(losses: Losses, base_lr: float) -> str:
    """The best lr, its loss, and how much worse the base's lr is, with the standard error."""
    best = best_of(losses)
    lowest = statistics.fmean(losses[best])
    gaps = [(a - b) / lowest for a, b in zip(losses[base_lr], losses[best], strict=True)]
    worse = f"{statistics.fmean(gaps):.1%}"
    if len(gaps) > 1 and 0 < sum(gaps) < math.inf:
        worse += f" ± {100 * statistics.stdev(gaps) / len(gaps) ** 0.5:.1f}"
    return f"{best:g} ({lowest:.3f}) | {worse}"


def compare(runs: Runs, options: argparse.Namespace, heading: str, settings: dict) -> dict:
    """A table, with a row for each of the `settings`. Returns the curves."""
    print(f"\n| model | optimizer | {heading} | base's best lr | without: best lr (loss) ", end="")
    print("| base's is worse by | with: best lr (loss) | base's is worse by |\n" + "|---" * 8 + "|")
    curves = {}
    for task in options.tasks:
        for name, group in GROUPS.items():
            go = functools.partial(sweep, runs, task, group)
            base = go(options.seeds, FIRST_LR, margin=2, width=runs.base_width, transfer=False)
            curves[task, name] = found = {transfer: {"base": base} for transfer in (False, True)}
            for label, run in settings.items():
                for transfer, each in found.items():
                    seeds = options.seeds if transfer else options.seeds_without
                    each[label] = go(seeds, best_of(base), margin=1, transfer=transfer, **run)
                both = " | ".join(cells(each[label], best_of(base)) for each in found.values())
                print(f"| {task} | {name} | {label} | {best_of(base):g} | {both} |", flush=True)
    return curves


def with_scaled_init(runs: Runs, options: argparse.Namespace) -> dict:
    """Tunes on a base whose linear layers start with larger weights. Returns the base's curves."""
    width = options.widths[-1]
    scale = runs.init_scale(width)
    print(f"\n| model | optimizer | best lr of a base with weights ×{scale:g} ", end="")
    print(f"| width {width}: best lr (loss) | base's is worse by |\n" + "|---" * 5 + "|")
    curves = {}
    for task in options.tasks:
        for name, group in GROUPS.items():
            go = functools.partial(sweep, runs, task, group, options.seeds)
            base = go(FIRST_LR, margin=2, width=runs.base_width, transfer=False, init_scale=scale)
            wide = go(best_of(base), margin=1, width=width, transfer=True)
            print(f"| {task} | {name} | {best_of(base):g} | {cells(wide, best_of(base))} |")
            curves[task, name] = base
    return curves


def draw(axes: Axes, losses: Losses, label: str, **style) -> None:
    means = {lr: statistics.fmean(each) for lr, each in losses.items()}
    axes.plot(list(means), list(means.values()), label=label, marker=".", **style)
    axes.plot(best := best_of(losses), means[best], marker="o", **style)


def plot(curves: dict, scaled: dict, base_width: int, path: Path) -> None:
    with figure(path, 3 * len(curves), 5.6) as drawing:
        panels = drawing.subplots(2, len(curves), sharex="col", sharey="col", squeeze=False)
        for column, ((task, name), found) in zip(panels.T, curves.items(), strict=True):
            for axes, (transfer, widths) in zip(column, found.items(), strict=True):
                for index, (width, losses) in enumerate(widths.items()):
                    label = f"width {base_width if width == 'base' else width}"
                    draw(axes, losses, label, color=f"C{index}")
                label = f"width {base_width}, larger initial weights"
                draw(axes, scaled[task, name], label, color="0.4", linestyle="--")
                how = "with lr_transfer" if transfer else "one lr for all"
                axes.set(title=f"{task}, {name}: {how}", xscale="log")
                label_log_axis(axes.xaxis, decades=2)
            column[-1].set_xlabel("optimizer.lr")
        for axes in panels[:, 0]:
            axes.set_ylabel("validation loss")
        legend_below(drawing, columns=len(widths) + 1)


def whole_use(runs: Runs, task: str, width: int, seeds: int) -> None:
    """Searches three lrs at the base and at full width. Each choice is scored on fresh seeds."""
    start = config("no_decay", 1e-3)
    rules = {role: {"select": {"role": role}, "lr_mult": 1} for role in ("embedding", "head")}
    start = start | {"group": start["group"] | rules}
    print(f"\n| {task}, width {width} | loss | processor seconds |\n|---|---|---|")
    base = {"width": runs.base_width}
    for label, searched in (
        ("no search", None),
        ("16 runs at the base, then one with lr_transfer", base),
        ("the same, with larger initial weights", base | {"init_scale": runs.init_scale(width)}),
        ("16 runs at full width", {"width": width}),
    ):
        spent, transfer = [], bool(searched) and searched["width"] != width

        def objective(cfg: dict, searched: dict = searched, spent: list = spent) -> float:
            loss, seconds = runs.result(task, cfg, seed=0, transfer=False, **searched)
            spent.append(seconds)
            return loss if math.isfinite(loss) else math.nan

        chosen = hydra_optim.tune(objective, start, budget=16).cfg if searched else start
        fresh = [runs.result(task, chosen, width, 100 + s, transfer) for s in range(seeds)]
        losses = [loss for loss, _ in fresh]
        cost = sum(spent) + (0 if searched and not transfer else fresh[0][1])
        spread = f" ± {statistics.stdev(losses):.3f}" if seeds > 1 else ""
        print(f"| {label} | {statistics.mean(losses):.3f}{spread} | {cost:.0f} |", flush=True)


def main() -> None:
    parts = ("width", "batch", "search")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, metavar="|".join(parts))
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 64, 256])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seeds-without", type=int, default=1, help="for runs with no lr_transfer")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "transfer.jsonl"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    base, *larger = options.widths
    runs = Runs(options.cache, base)
    if "width" in options.parts:
        curves = compare(runs, options, "width", {width: {"width": width} for width in larger})
        scaled = with_scaled_init(runs, options)
        if options.plot:
            plot(curves, scaled, base, options.plot)
    if "batch" in options.parts:
        ratios = (BATCH_RATIO, BATCH_RATIO**2)
        compare(
            runs, options, "batch", {f"×{n}": {"width": base, "batch_ratio": n} for n in ratios}
        )
    if "search" in options.parts:
        whole_use(runs, options.tasks[0], larger[-1], options.seeds)


if __name__ == "__main__":
    main()
