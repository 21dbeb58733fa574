"""Time the loop checks against the training step that they watch, on one thread.

python benchmarks/check_time.py
"""

import statistics
import time
import timeit

import timm
import torch
from torch import Tensor, nn

import hydra_optim
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.checks.parameters import STEPS_BETWEEN_LOOKS


def report(name: str, model: nn.Module, batch: Tensor, steps: int) -> None:
    cfg = hydra_optim.compose("schedule=cosine")
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps=10**6)
    loop = loop_of(optimizer)
    sharding = loop.sharding(optimizer)

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def only_checks() -> None:
        with loop.step(optimizer, sharding):
            pass
        loop.scheduler_stepped(scheduler)
        loop.link.edits()
        loop.link.remember(optimizer.param_groups, scheduler.group_schedules.keys)

    step()
    timed = ((step, steps), (only_checks, 20 * STEPS_BETWEEN_LOOKS))
    rounds = [
        [1e6 * timeit.timeit(action, timer=time.process_time, number=n) / n for action, n in timed]
        for _ in range(7)
    ]
    whole, part = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {whole:,.0f} µs | {part:.1f} µs | {part / whole:.2%} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| model | step | checks | share |\n| --- | --- | --- | --- |")
    mlp = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    report("MLP 784-256-10, batch 64", mlp, torch.randn(64, 784), steps=50)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32)
    report("ViT-Tiny at 32 pixels, batch 8", vit, torch.randn(8, 3, 32, 32), steps=2)
