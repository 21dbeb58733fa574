"""Time the kernels alone, as multiples of torch's fused fp32 AdamW. Python is included.

    python benchmarks/kernel_time.py [--device cuda] [--models resnet50] [--rounds 15]

HYDRA_OPTIM_KERNELS chooses the set. The steps take turns, and each ratio is the median of the
ratios within rounds. `step_time.py` times whole optimizers, beside their peers.
"""

import argparse
import logging
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import timm
import torch

from hydra_optim import kernels
from hydra_optim.kernels import Column, Extras, Formula, Pass, Rounding

BASELINE = "torch's fused AdamW"
SYNC_EVERY = 6
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
APEX = {**ADAM, "bias_correction": True, "grad_averaging": True}


def steps_of(model: str, device: str) -> dict[str, Callable[[], object]]:
    with torch.device("meta"):
        shapes = [param.shape for param in timm.create_model(model).parameters()]
    params, grads, moments, squares, spare = (
        [torch.rand(shape, device=device).mul_(0.01) for shape in shapes] for _ in range(5)
    )
    four = params, grads, moments, squares
    bf16 = [[tensor.bfloat16() for tensor in column] for column in four]
    fp16 = [[tensor.half() for tensor in column] for column in four[:2]] + bf16[2:]
    masters = [param.clone() for param in params]
    counts, running = (torch.full((len(shapes),), 10.0, device=device) for _ in range(2))
    stochastic = Extras(rounding=Rounding(range(len(shapes)), step=10))

    baseline = torch.optim.AdamW(params, fused=True, **ADAM)
    for param, grad, moment, square in zip(*four, strict=True):
        param.grad = grad
        step = torch.tensor(10.0, device=device)
        baseline.state[param] = {"step": step, "exp_avg": moment, "exp_avg_sq": square}

    def clip(**more: object) -> Extras:
        norm = torch.linalg.vector_norm(kernels.norms(grads))
        return replace(Extras(divisor=norm.clamp(min=1), skip=~norm.isfinite()), **more)

    def adamw(columns: list, extras: Extras) -> None:
        kernels.adam_(*columns, counts, **ADAM, decoupled=True, extras=extras)

    def lion(extras: Extras) -> None:
        columns = {Column.PARAM: params, Column.GRAD: grads, Column.MOMENT: moments}
        formula = Formula(beta1=0.9, grad_weight=0.1, beta2=0.99)
        kernels.elementwise_(
            Pass.LION, columns, formula, lr=1e-4, weight_decay=0.1, decoupled=True, extras=extras
        )

    sgd = {"lr": 1e-3, "momentum": 0.9, "dampening": 0, "weight_decay": 0.01, "nesterov": False}
    return {
        BASELINE: baseline.step,
        "norms": lambda: kernels.norms(grads),
        "AdamW": lambda: adamw(four, Extras()),
        "clipped AdamW": lambda: adamw(four, clip()),
        "clipped AdamW, syncing": lambda: adamw(four, clip(slow=spare, alpha=0.5)),
        "clipped AdamW, averaged": lambda: adamw(four, clip(averages=spare, average_weight=1e-3)),
        "SGD": lambda: kernels.sgd_(*four[:3], None, **sgd),
        "Lion": lambda: lion(Extras()),
        "clipped Lion, averaged": lambda: lion(clip(averages=spare, average_weight=1e-3)),
        "LAMB": lambda: kernels.lamb_(
            *four, counts, **APEX, adam_w_mode=True, use_nvlamb=False, extras=clip()
        ),
        "NovoGrad": lambda: kernels.novograd_(
            *four[:3], running, counts, **APEX, reg_inside_moment=False, init_zero=False
        ),
        "bf16 AdamW, stochastic": lambda: adamw(bf16, stochastic),
        "fp16 AdamW, stochastic": lambda: adamw(fp16, stochastic),
        "bf16 AdamW, masters": lambda: adamw([*bf16[:2], *four[2:]], Extras(masters=masters)),
        "fp16 AdamW, masters": lambda: adamw([*fp16[:2], *four[2:]], Extras(masters=masters)),
    }


def seconds(step: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=["resnet50", "vit_base_patch16_224"])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    for model in args.models:
        steps = steps_of(model, args.device)
        rounds = [
            {
                name: seconds(steps[name], args.device)
                for name in random.sample([*steps], len(steps))
            }
            for _ in range(1 + args.rounds)
        ][1:]
        for times in rounds:
            plain, syncing = times["clipped AdamW"], times["clipped AdamW, syncing"]
            times["clipped AdamW, Lookahead"] = plain + (syncing - plain) / SYNC_EVERY
        print(f"\n{model}, {torch.get_num_threads()} threads")
        for name in rounds[0]:
            milliseconds = 1000 * statistics.median(times[name] for times in rounds)
            ratio = statistics.median(times[name] / times[BASELINE] for times in rounds)
            print(f"  {name:28}{milliseconds:8.1f} ms{ratio:7.2f}")


if __name__ == "__main__":
    main()
