"""The dtypes and stages that are counted, and how."""

import torch

PRECISIONS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "master": (torch.bfloat16, {"weight_rounding": "master"}),
}
STAGES = {
    "plain": {},
    "clipped": {"grad_clip": {"norm": 1.0}},
    "lookahead": {"lookahead": {"k": 1}},  # so that every step syncs
    "average": {"weight_average": {"decay": 0.99}},
}
ALL_STAGES = {key: value for keys in STAGES.values() for key, value in keys.items()}
SLACK = 0.05
"""Bytes a parameter, for tables, norms and scalars."""


def two_steps(gpus, optimizer):
    """The counts of the first, which makes the state, and of the second."""
    with gpus.counting() as first:
        optimizer.step()
    with gpus.counting() as second:
        optimizer.step()
    return first, second
