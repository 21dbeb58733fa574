"""The weights that a model is best scored with."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers.flat_shards import require_wrapper
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.loop_checks import checks_of
from hydra_optim.optimizers.zero import reaching_model
from hydra_optim.planning.optimizer_wrappers import innermost, is_optimizer, layers
from hydra_optim.selection.model.wrappers import reshard


def eval_weights(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Inside the block the model has the weights to evaluate; after it, training goes on unharmed.

    They are the `weight_average`, else Lookahead's slow weights, else a schedule-free optimizer's
    average. With none of these, the block changes nothing.

    Args:
        optimizer: What `build_optimizer` gave, or a trainer's wrapper around it.

    Raises:
        RuntimeError: From `step()`, `state_dict()` or `load_state_dict()`, while the average or
            the slow weights are in place.

    >>> import hydra_optim
    >>> model = torch.nn.Linear(1, 1)
    >>> cfg = hydra_optim.compose("weight_average.decay=0.99")
    >>> with eval_weights(hydra_optim.build_optimizer(model, cfg)):
    ...     scores = model(torch.ones(1))
    """
    if not is_optimizer(optimizer):
        raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
    # Not by class: Lightning's wrapper makes itself a subclass of what it wraps.
    containers: list[Any] = [layer for layer in layers(optimizer) if "_parts" in vars(layer)]
    for kind in ("_average", "_slow"):
        for container in containers:
            if copies := getattr(container, kind):
                return reaching_model(optimizer, container._in_place(copies))
    if parts := [part for part in innermost(optimizer) if _is_schedule_free(part)]:
        return reaching_model(optimizer, _schedule_free_average(optimizer, parts))
    return contextlib.nullcontext()


@contextlib.contextmanager
def _schedule_free_average(optimizer: Optimizer, parts: list[Any]) -> Iterator[None]:
    checks = checks_of(optimizer)
    model = checks.model() if checks else None
    require_wrapper(optimizer, model)
    # Their way back to the training weights rounds, so those are kept instead.
    held = {weight: weight.detach().clone() for part in parts for weight in parameters(part)}
    reshard(model)
    containers = (layer for layer in layers(optimizer) if "_parts" in vars(layer))
    switch: Any = next(containers, parts[0])
    switch.eval()
    try:
        yield
    finally:
        reshard(model)
        switch.train()
        with torch.no_grad():
            for weight, value in held.items():
                weight.copy_(value)


def _is_schedule_free(optimizer: Optimizer) -> bool:
    """And in training: one that is not yet has its average in place."""
    training = optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", True))
    return hasattr(optimizer, "eval") and bool(training)
