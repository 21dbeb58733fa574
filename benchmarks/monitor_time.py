"""What `Monitor` adds to a training step, in process CPU time on one thread.

python benchmarks/monitor_time.py

Each round takes a whole training step without the monitor's work and one with it, in turn. A few
percent of a step drown in the noise of forward and backward, so `optimizer.step()`, which holds all
that a monitor does, is timed apart from them.
"""

import statistics
import time

import timm
import torch
from torch import Tensor, nn

import hydra_optim

EVERY = 10


def report(name: str, model: nn.Module, batch: Tensor, rounds: int, *overrides: str) -> None:
    optimizer = hydra_optim.build_optimizer(model, hydra_optim.compose(*overrides))
    monitor = hydra_optim.Monitor(model, optimizer, every=None)

    def timed_step(measured: bool) -> tuple[float, float]:
        start = time.process_time()
        model(batch).square().mean().backward()
        if measured:
            monitor.measure_next()
        middle = time.process_time()
        optimizer.step()
        end = time.process_time()
        optimizer.zero_grad()
        return time.process_time() - start, end - middle

    timed_step(True)
    pairs = [(timed_step(False), timed_step(True)) for _ in range(rounds)]
    whole = statistics.median(plain[0] for plain, _ in pairs)
    low, added, high = statistics.quantiles(measured[1] - plain[1] for plain, measured in pairs)
    idle = idle_cost(optimizer, monitor)
    low_share, share, high_share = ((x / EVERY + idle) / whole for x in (low, added, high))
    print(
        f"| {name} | {1e3 * whole:,.1f} ms | {1e3 * added:.1f} ms | {1e6 * idle:.0f} µs "
        f"| {share:.1%} ({low_share:.1%} to {high_share:.1%}) |",
        flush=True,
    )


def idle_cost(optimizer: torch.optim.Optimizer, monitor: hydra_optim.Monitor) -> float:
    """Its two hooks, in a step that is not measured: too little to see in a difference."""
    calls, start = 10_000, time.process_time()
    for _ in range(calls):
        monitor._before_step(optimizer, (optimizer,), {})
        monitor._after_step()
    return (time.process_time() - start) / calls


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"| model | step | a measurement | a step between | added at `every={EVERY}` |")
    print("|---|---|---|---|---|")
    resnet, images = timm.create_model("resnet18"), torch.randn(16, 3, 64, 64)
    report("ResNet-18, 16 images of 64 px, AdamW", resnet, images, 11)
    report("the same with LAMB, which needs the copy", resnet, images, 11, "optimizer=fusedlamb")
    vit = timm.create_model("vit_tiny_patch16_224", img_size=64)
    report("ViT-Tiny, the same batch, layer decay", vit, images, 11, "group=layer_decay")
    mlp = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    report("MLP 784-256-10, batch 64", mlp, torch.randn(64, 784), 200)
