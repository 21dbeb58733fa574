"""The weights that a model is best scored with."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers.attachment import built_parts, loop_of
from hydra_optim.optimizers.groups import AVERAGE, COUNTER_OF, parameters
from hydra_optim.optimizers.stages.stages import containers_in
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.planned import Planned


def eval_weights(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Inside the block the model has the weights to evaluate; after it, training goes on unharmed.

    The weights to evaluate are the `weight_average`, with the averaged statistics of norm layers.
    Without an average they are Lookahead's slow weights, and without those a schedule-free
    optimizer's average. With none of these, nothing changes.

    Args:
        optimizer: What `build_optimizer` gave, or a trainer's wrapper around it.

    Raises:
        ConfigError: For a wrapper inside which our optimizer cannot be found.
        RuntimeError: From `step()`, `state_dict()` or `load_state_dict()`, while the average or
            the slow weights are in place.

    >>> import hydra_optim
    >>> model = torch.nn.Linear(1, 1)
    >>> cfg = hydra_optim.compose("weight_average.decay=0.99")
    >>> with eval_weights(hydra_optim.build_optimizer(model, cfg)):
    ...     scores = model(torch.ones(1))
    """
    if not hasattr(optimizer, "param_groups"):
        raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
    if (change := _change(optimizer)) is None:
        _refuse_hidden_copies(optimizer)
        return contextlib.nullcontext()
    return loop_of(optimizer).sharding(optimizer).other_weights(optimizer, change)


def _change(optimizer: Optimizer) -> contextlib.AbstractContextManager[None] | None:
    containers = containers_in(optimizer)
    for container, stages in containers.items():
        if stages.average:
            return stages.in_place(container, stages.average)
    for container, stages in containers.items():
        if stages.slow:
            return stages.in_place(container, stages.slow)
    if parts := [part for part in innermost(optimizer) if _is_schedule_free(part)]:
        return _schedule_free_average(next(iter(containers), parts[0]), parts)
    return None


def _refuse_hidden_copies(optimizer: Optimizer) -> None:
    """Raise if the groups show that there are copies, although no container could be found."""
    group = optimizer.param_groups[0]
    run = (Planned.of(group) or Planned()).run
    keeps_copies = COUNTER_OF[AVERAGE] in group or "k" in json.loads(run.get("lookahead") or "{}")
    if keeps_copies and not built_parts(optimizer):
        raise ConfigError(
            f"{type(optimizer).__name__} has the groups of an optimizer with an average or slow "
            "weights, but that optimizer cannot be found inside it. Give eval_weights the one "
            "that build_optimizer gave."
        )


@contextlib.contextmanager
def _schedule_free_average(switch: Any, parts: list[Optimizer]) -> Iterator[None]:
    # Keep the training weights, since the class's own way back to them would round.
    held = {weight: weight.detach().clone() for part in parts for weight in parameters(part)}
    switch.eval()
    try:
        yield
    finally:
        switch.train()
        with torch.no_grad():
            for weight, value in held.items():
                weight.copy_(value)


def _is_schedule_free(optimizer: Optimizer) -> bool:
    """Whether it is schedule-free and in train mode. In eval mode its average is in place."""
    training = optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", True))
    return hasattr(optimizer, "eval") and bool(training)
