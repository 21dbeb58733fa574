"""Time a step on 600 tiny tensors, which is nearly all Python. A GPU's step waits on this.

    python benchmarks/host_time.py [--rounds 41]

The steps take turns, and each ratio is the median of the ratios within rounds.
"""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import hydra_optim

BASELINE = "torch's fused AdamW"
CLIPPED = ("grad_clip.norm=1",)
JOBS = {
    "AdamW": (),
    "SGD": ("optimizer=sgd",),
    "clipped AdamW": CLIPPED,
    "clipped AdamW with Lookahead": (*CLIPPED, "lookahead.k=6"),
    "clipped AdamW with the average": (*CLIPPED, "weight_average.decay=0.999"),
    "clipped Lion with the average": (*CLIPPED, "weight_average.decay=0.999", "optimizer=lion"),
    "fusedlamb": ("optimizer=fusedlamb",),
    "fusednovograd": ("optimizer=fusednovograd",),
    "bf16 AdamW, stochastic": (),
    "bf16 AdamW, master": ("weight_rounding=master",),
}
STEPS_IN_A_TURN = 6


def tiny_model(dtype: torch.dtype) -> nn.Module:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(300))).to(dtype)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return model


def seconds(model: nn.Module, step: Callable[[], object]) -> float:
    total = 0.0
    for _ in range(STEPS_IN_A_TURN):
        for weight in model.parameters():
            weight.grad.fill_(0.5)  # clipping may have scaled it
        start = time.process_time()
        step()
        total += time.process_time() - start
    return total / STEPS_IN_A_TURN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    torch.set_num_threads(1)

    model = tiny_model(torch.float32)
    runs = {BASELINE: (model, torch.optim.AdamW(model.parameters(), fused=True).step)}
    for name, overrides in JOBS.items():
        model = tiny_model(torch.bfloat16 if name.startswith("bf16") else torch.float32)
        runs[name] = model, hydra_optim.build_optimizer(model, hydra_optim.compose(*overrides)).step
    gc.freeze()  # Collections then skip what the imports made.
    rounds = [
        {name: seconds(*runs[name]) for name in random.Random(seed).sample([*runs], len(runs))}
        for seed in range(1 + args.rounds)
    ][1:]
    for name in runs:
        milliseconds = 1000 * statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times[BASELINE] for times in rounds)
        print(f"{name:34}{milliseconds:7.2f} ms{ratio:7.2f}")


if __name__ == "__main__":
    main()
