"""Time what config costs outside the optimizer step: planning, a dry run, a scheduler step.

python benchmarks/overhead.py
"""

import resource
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import hydra_optim


def report(
    what: str,
    action: Callable[[], object],
    rounds: int,
    before: Callable[[], object] = lambda: None,
) -> None:
    times = []
    for _ in range(rounds):
        before()
        start = time.perf_counter()
        action()
        times.append(1e3 * (time.perf_counter() - start))
    low, middle, high = statistics.quantiles(times, n=4, method="inclusive")
    print(f"| {what} | {middle:.4g} ms ({low:.4g}–{high:.4g}) |", flush=True)


def stack(tensors: int) -> nn.Module:
    """A model whose blocks hold ten tensors each."""

    def block() -> nn.Module:
        layers = {name: nn.Linear(8, 8) for name in ("qkv", "proj", "up", "down")}
        return nn.ModuleDict({"norm": nn.LayerNorm(8), **layers})

    with torch.device("meta"):
        return nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(tensors // 10))})


def planning(tensors: int, rounds: int) -> None:
    selectors = [
        *({"name": f"blocks.{digit}*"} for digit in range(1, 6)),
        *({"regex": rf"{digit}\.(up|down)\."} for digit in range(4)),
        *({"contains": word} for word in ("qkv", "proj", "7.norm")),
        *({"role": role} for role in ("no_decay", "bias", "norm")),
        {"module": "Linear"},
        {"min_ndim": 2},
        {"blocks": "-4:"},
        {"any": [{"name": "*.up"}, {"max_ndim": 1}]},
        "all",
    ]
    rules = {f"rule{i}": {"select": s, "lr_mult": 1 + i / 100} for i, s in enumerate(selectors)}
    cfg = {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-3}, "group": rules}
    model = stack(tensors)
    what = f"plan {tensors:,} tensors under {len(rules)} rules"
    report(what, lambda: hydra_optim.resolve(model, cfg), rounds)


def dry_run() -> None:
    """Llama 2 70B's shape, on the meta device."""
    shape = LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    cfg = hydra_optim.compose("optimizer=adamw", "group=layer_decay")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with torch.device("meta"):
        model = LlamaForCausalLM(shape)
    size = sum(param.numel() for param in model.parameters())
    what = f"plan and print a model of {size / 1e9:.0f} billion parameters"
    report(what, lambda: str(hydra_optim.resolve(model, cfg)), rounds=5)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before  # In kB, on Linux.
    print(f"| peak memory added by that model and its plan | {growth / 1e3:.0f} MB |")


def scheduler_step(groups: int) -> None:
    model = nn.ParameterList(torch.zeros(1) for _ in range(groups))
    rules = {f"rule{i}": {"select": {"name": str(i)}, "lr_mult": 1 + i} for i in range(groups)}
    cfg = {
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-3},
        "group": rules,
        "schedule": {"kind": "cosine", "warmup": 100},
    }
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps=1000)
    what = f"scheduler step over {len(optimizer.param_groups)} groups"
    report(what, scheduler.step, rounds=1000, before=optimizer.step)


if __name__ == "__main__":
    print("| what | median (quartiles) |\n| --- | --- |")
    dry_run()  # First, since a process's peak memory never falls.
    planning(10_000, rounds=9)
    planning(100_000, rounds=3)
    scheduler_step(100)
