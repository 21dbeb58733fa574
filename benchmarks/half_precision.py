"""Fine-tune distilgpt2 in fp32, and in bf16 under each `weight_rounding`.

python benchmarks/half_precision.py

The text is Python's own help topics. All runs see the same batches with no dropout, and are scored
in fp32 on held-out text, so that only the training differs.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hydra_optim

MODEL = "distilbert/distilgpt2"
LENGTH, BATCH, HELD_OUT = 64, 2, 32
RUNS = [("float32", "auto"), *(("bfloat16", r) for r in ("stochastic", "master", "nearest"))]


def passages() -> Tensor:
    words = " ".join(sorted(set(topics.values()))).split()
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(words), verbose=False)["input_ids"]
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def score(model: nn.Module, held_out: Tensor) -> float:
    model.float()
    return torch.stack([model(rows, labels=rows).loss for rows in held_out.split(8)]).mean().item()


def fine_tune(model: nn.Module, rounding: str, batches: Tensor) -> int:
    """Returns the bytes in the weights and the optimizer's state."""
    cfg = hydra_optim.compose("optimizer=adamw", "optimizer.lr=2e-5", f"weight_rounding={rounding}")
    optimizer = hydra_optim.build_optimizer(model, cfg)
    for rows in batches:
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    return sum(tensor.nbytes for tensor in (*model.parameters(), *state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps, rows = parser.parse_args().steps, passages()
    held_out, batches = rows[:HELD_OUT], rows[HELD_OUT:][: steps * BATCH].view(-1, BATCH, LENGTH)
    start = score(AutoModelForCausalLM.from_pretrained(MODEL), held_out)
    print(f"Loss before: {start:.3f}\n")
    print("| weights | rounding | loss | share of fp32's gain | MB |\n|---|---|---|---|---|")
    gains = []
    for dtype, rounding in RUNS:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        size = fine_tune(model, rounding, batches)
        loss = score(model, held_out)
        gains.append(start - loss)
        share = gains[-1] / gains[0]
        print(f"| {dtype} | {rounding} | {loss:.3f} | {share:.1%} | {size / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
