"""Objectives whose best lrs are known. None of them trains anything."""

import json
import math

BEST = {"base": 2e-2, "vision": 5e-4, "text": 3e-5}


def config(lr=1e-3, **rules):
    rules = rules or {"vision": {"lr_mult": 0.1}, "text": {"lr_mult": 0.1}}
    group = {name: {"select": "all", **rule} for name, rule in rules.items()}
    return {"optimizer": {"_target_": "torch.optim.AdamW", "lr": lr}, "group": group}


def own_lrs(cfg):
    base = cfg["optimizer"]["lr"]
    return {"base": base} | {
        name: base * cfg["group"][name]["lr_mult"] for name in ("vision", "text")
    }


def bowl(cfg):
    """The squared distance from BEST, in decades."""
    return sum(math.log10(lr / BEST[name]) ** 2 for name, lr in own_lrs(cfg).items())


class Counted:
    def __init__(self, objective, killed_at=None):
        self.objective, self.killed_at, self.calls = objective, killed_at, []

    def __call__(self, cfg):
        if len(self.calls) == self.killed_at:
            raise KeyboardInterrupt
        self.calls.append(cfg)
        return self.objective(cfg)


def write_record(folder, cfg, key, runs):
    """A search of one key, as the first releases stored it. A run is a value and its outcome."""
    axes = [{"address": [key], "start": float(cfg[key]), "base": None}]
    texts = {name: repr(value) for name, value in cfg.items()}
    header = {"format": 1, "mode": "min", "axes": axes, "config": texts}
    (folder / "search.json").write_text(json.dumps(header))
    (folder / "trials").mkdir()
    for number, (value, outcome) in enumerate(runs):
        trial = {"number": number, "values": {key: value}, "score": None, "error": None}
        if isinstance(outcome, str):
            trial |= {"status": "failed", "error": outcome}
        else:
            trial |= {"status": "waiting" if outcome is None else "finished", "score": outcome}
        (folder / f"trials/{number}.json").write_text(json.dumps(trial))
