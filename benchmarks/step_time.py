"""Time the optimizer step beside its peers.

    python benchmarks/step_time.py [--device cuda] [--models resnet50] [--jobs fusedlamb]

A job's contenders take turns on the same weights and gradients, in a new order each round. Every
ratio is the median of the ratios within rounds. Writes a table, its data and a plot.
"""

import argparse
import copy
import gc
import itertools
import json
import platform
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import timm
import torch
from contenders import APEX, BASELINE, JOBS, OURS, TIMM, Contender, Job, contenders
from matplotlib.figure import Figure
from torch.profiler import ProfilerActivity, profile

MODELS = ["resnet50", "vit_base_patch16_224", "mobilenetv3_large_100"]
FLOOR = "streaming floor"


class Bench:
    """One model's weights, and gradients whose norm is above 1, so that clipping has work to do."""

    def __init__(self, name: str, device: str) -> None:
        torch.manual_seed(0)
        self.model = timm.create_model(name).to(device)
        self.params = list(self.model.parameters())
        self.grads = [0.01 * torch.randn_like(param) for param in self.params]
        for param in self.params:
            param.grad = torch.empty_like(param)
        self.half = copy.deepcopy(self.model).bfloat16()
        for param, grad in zip(self.half.parameters(), self.grads, strict=True):
            param.grad = grad.bfloat16()  # no bf16 job clips, so these stay as they are
        self.on_gpu = device != "cpu"

    def stepper(self, contender: Contender) -> tuple[Callable[[], None], torch.optim.Optimizer]:
        optimizer, then = contender.build(), contender.then and contender.then()

        def step() -> None:
            if contender.clips:
                torch.nn.utils.clip_grad_norm_(self.params, 1.0)
            optimizer.step()
            if then:
                then()

        return step, optimizer

    def floor(self) -> Callable[[], None]:
        """Streams AdamW's 28 bytes a parameter: `add_` moves 12 for each element."""
        size = sum(param.numel() for param in self.params) * 28 // 12
        target, source = self.params[0].new_zeros(size), self.params[0].new_ones(size)
        return lambda: target.add_(source)

    def restore(self) -> None:
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad.copy_(grad)

    def milliseconds(self, step: Callable[[], None], period: int) -> float:
        total = 0.0
        for _ in range(period):
            self.restore()
            start = self._now()
            step()
            total += self._now() - start
        return 1e3 * total / period

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def kernel_milliseconds(self, step: Callable[[], None], period: int) -> float:
        """How long the GPU is busy. For the rest of a step it waits for Python."""
        self.restore()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(period):
                step()
            self._now()
        return sum(event.self_device_time_total for event in trace.key_averages()) / 1e3 / period

    def breakdown(self, step: Callable[[], None], steps: int) -> str:
        """Each operator's share of a step: of the GPU's busy time, or of the time on the CPU."""
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self.on_gpu
        spent: Counter[str] = Counter()
        for _ in range(steps):
            self.restore()
            with profile(activities=activities) as trace:
                step()
                self._now()
            for event in trace.key_averages():
                if event.device_type.name == "CPU":
                    name = (
                        event.key
                        if event.key.startswith("aten::")
                        else "Python and our own kernels"
                    )
                    own = event.self_device_time_total if self.on_gpu else event.self_cpu_time_total
                    spent[name.removeprefix("aten::")] += own
        return ", ".join(f"{name} {own / spent.total():.0%}" for name, own in spent.most_common(6))

    def extra_megabytes(self, contender: Contender, period: int) -> float:
        """The most that a step holds beyond the optimizer's state, kept scratch included."""
        gc.collect()  # Or an earlier contender's state might be freed while we count.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            step, optimizer = self.stepper(contender)
            self.milliseconds(step, period)
            with torch.profiler.record_function("warm"):
                self.milliseconds(step, period)
        events = sorted(trace.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        warm = next(event.start_ns() for event in events if event.name() == "warm")
        device = "CUDA" if self.on_gpu else "CPU"
        changes = [e for e in events if e.name() == "[memory]" and e.device_type().name == device]
        held = list(itertools.accumulate(event.nbytes() for event in changes))
        peak = max(held[sum(event.start_ns() < warm for event in changes) - 1 :])
        state = {t.data_ptr(): t.nbytes for t in _tensors(optimizer.state_dict())}
        return max(0, peak - sum(state.values())) / 1e6


def _tensors(tree: object) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(branch)


def measure(bench: Bench, job: Job, rounds: int) -> list[dict]:
    entrants = contenders(job, bench.model, bench.half)
    memory = {name: bench.extra_megabytes(c, job.period) for name, c in entrants.items()}
    steps = {FLOOR: bench.floor()} | {name: bench.stepper(c)[0] for name, c in entrants.items()}

    times: dict[str, list[float]] = {name: [] for name in steps}
    for round_ in range(-2, rounds):  # Two rounds make the state and warm the allocator.
        for name in random.Random(round_).sample(list(steps), len(steps)):
            taken = bench.milliseconds(steps[name], job.period)
            if round_ >= 0:
                times[name].append(taken)

    def ratio(name: str, other: str) -> list[float]:
        return quartiles([a / b for a, b in zip(times[name], times[other], strict=True)])

    return [
        {
            "contender": name,
            "profile": bench.breakdown(step, 2 * job.period) if name == OURS else None,
            "ms": quartiles(times[name]),
            "of_fused": ratio(name, BASELINE),
            "faster_than_timm": ratio(TIMM, name),
            "of_apex": ratio(name, APEX) if APEX in times else None,
            "kernel_ms": bench.kernel_milliseconds(step, job.period) if bench.on_gpu else None,
            "extra_mb": memory.get(name),
        }
        for name, step in steps.items()
    ]


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


COLUMNS = {
    "ms": "ms (quartiles)",
    "of_fused": "× fused (quartiles)",
    "faster_than_timm": "× faster than timm",
    "of_apex": "× apex",
    "kernel_ms": "GPU busy, ms",
    "extra_mb": "extra MB",
}


def table(rows: list[dict]) -> str:
    def cell(row: dict, key: str) -> str:
        if not isinstance(value := row[key], list):
            return "" if value is None else f"{value:.2f}"
        spread = f" ({value[0]:.2f}–{value[2]:.2f})" if "quartiles" in COLUMNS[key] else ""
        return f"{value[1]:.2f}{spread}"

    keys = [key for key in COLUMNS if any(row[key] is not None for row in rows)]
    lines = [["job", "contender", *(COLUMNS[key] for key in keys)], ["---"] * (len(keys) + 2)]
    lines += [[row["job"], row["contender"], *(cell(row, key) for key in keys)] for row in rows]
    profiles = [f"- {row['job']}: {row['profile']}" for row in rows if row["profile"]]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *profiles])


def plot(results: dict[str, list[dict]], title: str, path: Path) -> None:
    shown = {
        model: [row for row in rows if row["contender"] not in (BASELINE, FLOOR)]
        for model, rows in results.items()
    }
    height = 1.5 + 0.26 * max(map(len, shown.values()))
    figure = Figure(figsize=(2.5 + 3.2 * len(shown), height), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, (model, rows) in zip(panels, shown.items(), strict=True):
        jobs = list(dict.fromkeys(row["job"] for row in rows))
        places = [index + 0.6 * jobs.index(row["job"]) for index, row in enumerate(rows)]
        low, middle, high = torch.tensor([row["of_fused"] for row in rows]).T
        colours = ["tab:blue" if row["contender"].startswith(OURS) else "silver" for row in rows]
        spread = torch.stack([middle - low, high - middle]).numpy()
        bars = axes.barh(places, middle.numpy(), xerr=spread, color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set_yticks(places, [f"{row['job']}: {row['contender']}" for row in rows], fontsize=8)
        axes.set(title=model, xlim=(0, 1.18 * float(high.max())), ylim=(places[-1] + 1, -1))
    figure.suptitle(title, fontsize=10)
    figure.supxlabel(f"step time as a multiple of {BASELINE} (median and quartiles)", fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm names")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    gc.freeze()  # Collections then skip what the imports made.
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    title = f"{hardware}, torch {torch.__version__}, {args.rounds} rounds"
    results, report = {}, [title]
    print(title)
    for model in args.models:
        bench = Bench(model, args.device)
        results[model] = [
            {"job": job, **row}
            for job in args.jobs
            for row in measure(bench, JOBS[job], args.rounds)
        ]
        largest = max(param.nbytes for param in bench.params) / 1e6
        heading = f"## {model}: {len(bench.params)} tensors, the largest {largest:.2f} MB"
        report.append(f"{heading}\n\n{table(results[model])}")
        print(f"\n{report[-1]}", flush=True)

    args.out.mkdir(parents=True, exist_ok=True)
    stem = args.out / f"step_time_{args.device}"
    stem.with_suffix(".md").write_text("\n\n".join(report) + "\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps({"title": title, "results": results}))
    plot(results, title, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
