"""Does a rule's lr ratio reach the weights? Measures every optimizer class that we know of.

    python benchmarks/lr_ratio_survey.py

Two equal layers get equal gradients, and a rule gives one a tenth of the lr. A class follows the
rule if that layer moves a tenth as far. Classes that do not must say so when they are built.
"""

import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from torch import nn

import hydra_optim
from hydra_optim.planning.traits import traits_of

SETTLE, STEPS = 20, 60
"""Movement is measured between these steps, since some classes begin with a jump."""
FOLLOWS = (0.07, 0.14)


class Outcome(NamedTuple):
    ratio: float | None
    """None if it was refused, or cannot step in a plain loop."""
    said: str


def classes() -> Iterator[tuple[str, type]]:
    seen = set()
    for package in (torch.optim, timm.optim, pytorch_optimizer, schedulefree):
        for name, cls in inspect.getmembers(package, inspect.isclass):
            ours = issubclass(cls, torch.optim.Optimizer) and not inspect.isabstract(cls)
            if ours and cls not in seen and cls is not torch.optim.Optimizer:
                seen.add(cls)
                yield f"{package.__name__}.{name}", cls


def measure(cls: type, **arguments: object) -> Outcome:
    """At a small lr, so that the weights hardly change; failing that, at the class's own."""
    outcome = _measure(cls, {"lr": 1e-4} | arguments)
    return outcome if follows(outcome) or "lr" in arguments else _measure(cls, arguments, outcome)


def _measure(cls: type, arguments: dict[str, object], before: Outcome | None = None) -> Outcome:
    torch.manual_seed(0)
    start, slopes = 0.1 * torch.randn(16, 16), 1 + 0.3 * torch.randn(STEPS, 16, 16)
    model = nn.ParameterDict({name: nn.Parameter(start.clone()) for name in ("fast", "slow")})

    model.to(torch.float32 if cls.__name__ == "FAdam" else torch.float64)

    @torch.enable_grad()
    def backward(slope: torch.Tensor) -> torch.Tensor:
        model.zero_grad()
        loss = sum((weight * slope + weight.square() / 2).sum() for weight in model.values())
        loss.backward(create_graph="hessian" in cls.__name__.lower() or cls.__name__ == "SophiaH")
        return loss + 1000  # AliG needs it to be positive

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            optimizer = hydra_optim.build_optimizer(model, _config(cls, arguments))
            getattr(optimizer, "train", lambda: None)()
            for step, slope in enumerate(slopes):
                if step == SETTLE:
                    settled = {name: weight.detach().clone() for name, weight in model.items()}
                backward(slope)
                closure = functools.partial(backward, slope)
                optimizer.step(closure) if traits_of(cls).needs_closure else optimizer.step()
        except Exception as error:
            return before or Outcome(None, f"{type(error).__name__}: {error}")
    fast, slow = ((model[name] - settled[name]).norm().item() for name in ("fast", "slow"))
    said = [str(w.message) for w in caught if w.category is hydra_optim.OptimWarning]
    return Outcome(slow / fast if fast else None, " ".join(said))


def _config(cls: type, arguments: dict[str, object]) -> dict[str, object]:
    takes = inspect.signature(cls).parameters
    required = {"base_optimizer": torch.optim.SGD, "num_data": 100, "num_iterations": 1000}
    node = {"_target_": cls} | {k: v for k, v in required.items() if k in takes}
    rules: dict[str, object] = {"slow": {"select": {"name": "slow"}, "lr_mult": 0.1}}
    if cls.__module__ == "pytorch_optimizer.optimizer.muon":
        rules["muon"] = {"select": "all", "options": {"use_muon": True}}
    return {"optimizer": node | arguments, "group": rules}


def follows(outcome: Outcome) -> bool:
    return outcome.ratio is not None and FOLLOWS[0] < outcome.ratio < FOLLOWS[1]


if __name__ == "__main__":
    outcomes = {name: measure(cls) for name, cls in classes()}
    for name, outcome in outcomes.items():
        if not follows(outcome) or outcome.said:
            ratio = "-" if outcome.ratio is None else f"{outcome.ratio:.3f}"
            print(f"{name:45} {ratio:>6}  {outcome.said[:150]}")
    print(f"{sum(map(follows, outcomes.values()))} of {len(outcomes)} classes follow the rule.")
