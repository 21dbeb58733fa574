"""Runs a user's `example`, and keeps the flow that it showed."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, first_line
from hydra_optim.selection.flow.graph import Graph, mask_of
from hydra_optim.selection.flow.recorder import Recorder
from hydra_optim.selection.flow.source import is_torchs
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.models import Model, as_module
from hydra_optim.selection.model.snapshot import Snapshot
from hydra_optim.selection.model.wrappers import abandon_forward, reshard
from hydra_optim.selection.roles.structure import Structure

Example = Callable[[], object]

_FORM = "Give a function without arguments, such as example=lambda: loss_of(model, batch)."


@dataclass(frozen=True, eq=False)
class Recording:
    """What a run showed. It holds no tensor and no module, so it outlives sharding and casts."""

    names: list[str]
    graph: Graph

    def graph_of(self, inventory: Inventory) -> Graph | None:
        """The recorded graph, or None if the model has gained or lost parameters since."""
        return self.graph if inventory.names == self.names else None

    def __deepcopy__(self, memo: object) -> "Recording":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the graph is no stored format


class RunOnce:
    """An example that is used for several plans. It runs again only if the model has changed."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.recording: Recording | None = None

    def __call__(self) -> object:
        return self.example()


def run_once(example: Example | None) -> RunOnce | None:
    _check_form(example)
    return None if example is None else RunOnce(example)


def record(model: Model, example: Example | None) -> Recording | None:
    if example is None:
        return None
    _check_form(example)
    once = example if isinstance(example, RunOnce) else RunOnce(example)
    reshard(module := as_module(model))
    inventory = Inventory(module)
    if once.recording is None or once.recording.graph_of(inventory) is None:
        once.recording = Recording(inventory.names, _run(inventory, once.example))
    return once.recording


def _check_form(example: object) -> None:
    if example is not None and (not callable(example) or isinstance(example, nn.Module)):
        raise ConfigError(f"example: got a {type(example).__name__}. {_FORM}")


def _run(inventory: Inventory, example: Example) -> Graph:
    private_api.check("recording")
    if any(hasattr(parameter.tensor, "ds_shape") for parameter in inventory.parameters):
        raise ConfigError(
            "example: a run cannot be recorded once DeepSpeed's ZeRO-3 has cut up the model. "
            "Leave the example out, and define in `roles` whatever a warning then names."
        )
    weights = mask_of(Structure(inventory).weights_and_tables)
    with Snapshot(inventory) as snapshot, _uncompiled(), torch.enable_grad():
        for node in inventory.nodes:
            # torch's own layers connect in the same way in both modes, and a batch norm that
            # is held still may be unable to train on this batch.
            if node.children or not is_torchs(type(node.module).__init__):
                node.module.training = True
        recorder = Recorder(inventory, weights, snapshot)
        try:
            graph = recorder.run(example)
        except Exception as error:
            abandon_forward(inventory.model)
            raise ConfigError(_failure(error, inventory, recorder.skipped_backward)) from error
    if not graph.before:
        raise ConfigError(
            "example ran, but gave no data to any parameter of this model. It must call the very "
            "model that is planned, and not a copy, and must run it rather than return a function."
        )
    return graph


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes seconds
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def _failure(error: Exception, inventory: Inventory, skipped_backward: bool) -> str:
    if isinstance(error, TypeError) and _is_at_the_call(error):
        advice = _FORM
    elif skipped_backward:
        advice = "Its backward() is skipped, so there are no gradients. End it at the loss."
    elif any(parameter.tensor.is_meta for parameter in inventory.parameters):
        advice = "The meta device has no values. If the code needs them, use a real device."
    else:
        advice = "It must run the model once, in training mode, on the device where it is now."
    return f"example raised {type(error).__name__}: {first_line(error)}. {advice}"


def _is_at_the_call(error: Exception) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and last.tb_frame.f_code is Recorder.run.__code__
