"""Reads checkpoints that apex's own classes wrote, which keep some state in the groups."""

from typing import Any

import torch

ALGORITHMS = ("Adam", "AdamW", "FusedLAMB", "FusedNovoGrad")


def to_torch_format(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Give each parameter its group's step count and its own NovoGrad norm."""
    if not any("step" in group for group in state_dict["param_groups"]):
        return state_dict
    state = {index: dict(entry) for index, entry in state_dict["state"].items()}
    groups = [dict(group) for group in state_dict["param_groups"]]
    for group in groups:
        step, norms = group.pop("step", 0), group.pop("exp_avg_sq", None)
        entries = [state[index] for index in group["params"] if state.get(index)]
        for entry in entries:
            entry.setdefault("step", torch.tensor(float(step)))
        if norms is not None:
            # One vector for the group's fp16 parameters and one for its fp32 ones, by position.
            for dtype, vector in zip((torch.float16, torch.float32), norms, strict=True):
                alike = [entry for entry in entries if entry["exp_avg"].dtype == dtype]
                for entry, norm in zip(alike, vector, strict=True):
                    entry["exp_avg_norm"] = norm
    return {**state_dict, "state": state, "param_groups": groups}
