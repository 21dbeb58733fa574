"""DeepSpeed's ZeRO.

It replaces each group's parameters by flat fp32 *pieces*, calls `step()` once for each piece, and
copies the result to the model. What works element by element, as AdamW and Lookahead do, is right
on pieces.
"""

import contextlib
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.optimizers.groups import Group, parameters
from hydra_optim.optimizers.loop_checks import checks_of
from hydra_optim.optimizers.weight_copies import WeightCopies
from hydra_optim.planning.optimizer_wrappers import layers


def is_in_pieces(groups: Sequence[Group], optimizer: Optimizer) -> bool:
    """Whether DeepSpeed has replaced the parameters in the `groups` of `optimizer`."""
    if "deepspeed" not in sys.modules:
        return False
    if any(isinstance(tensor, nn.Parameter) for group in groups for tensor in group["params"]):
        return False
    model = checks.model() if (checks := checks_of(optimizer)) else None
    weights = model.parameters() if model is not None else ()
    return any(hasattr(weight, "_hp_mapping") or hasattr(weight, "ds_id") for weight in weights)


@contextlib.contextmanager
def named_pieces(optimizer: Optimizer) -> Iterator[bool]:
    """Name any pieces, for a save or a load. A piece's state fits only one of the same members."""
    if not is_in_pieces(groups := optimizer.param_groups, optimizer):
        yield False
        return
    members = [{key: group[key] for key in ("param_names", "param_shapes")} for group in groups]
    for group, own in zip(groups, members, strict=True):
        label = f"{group['name']} ({zlib.crc32(repr(own).encode()):x})"
        group["param_names"] = [f"piece {i} of {label}" for i in range(len(group["params"]))]
        group["param_shapes"] = [tuple(piece.shape) for piece in group["params"]]
    try:
        yield True
    finally:
        for group, own in zip(optimizer.param_groups, members, strict=True):  # a load has new ones
            group.update(own)


class Rounds:
    """Makes the calls for all pieces count as one step."""

    def __init__(self) -> None:
        self.shown: list[Group] | None = None
        """Stages 1 and 2 choose a piece by setting `param_groups` to its group alone."""
        self._stepped: set[Tensor] = set()

    @contextlib.contextmanager
    def one_call(self, optimizer: Optimizer, copies: list[WeightCopies]) -> Iterator[None]:
        shown = set(map(id, self.shown or optimizer.param_groups))
        self.shown = None
        hidden = [(g, g["params"]) for g in optimizer.param_groups if id(g) not in shown]
        for group, _ in hidden:
            group["params"] = []
        if not self._stepped.isdisjoint(parameters(optimizer)):
            self._stepped.clear()
        counted = [(each, dict(each.tensors)) for each in copies if self._stepped]
        self._stepped.update(parameters(optimizer))
        for each, _ in counted:
            each.set_steps(optimizer, each.steps(optimizer) - 1)
        try:
            yield
        finally:
            for each, earlier in counted:  # a first step drops the copies that it finds
                each.tensors = earlier | each.tensors
            for group, pieces in hidden:
                group["params"] = pieces


def reaching_model(
    optimizer: Optimizer, change: AbstractContextManager[None]
) -> AbstractContextManager[None]:
    """`change`, which alters the optimizer's tensors for a while, with the model following."""
    if not is_in_pieces(optimizer.param_groups, optimizer):
        return change
    for layer in layers(optimizer):
        if not isinstance(layer, Optimizer):
            return _through_engine(layer, change)
    raise ConfigError(
        "DeepSpeed keeps the model's weights apart from ours, and only it can replace them. "
        "Use hydra_optim.eval_weights(engine.optimizer)."
    )


@contextlib.contextmanager
def _through_engine(engine: Any, change: AbstractContextManager[None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_copy_to_model, engine)
        if hasattr(engine, "update_lp_params"):
            stack.enter_context(change)
        else:  # stage 3, whose groups are empty between steps
            engine._set_fp32_optimizer_param_groups()
            try:
                stack.enter_context(change)
            finally:
                engine._clear_fp32_optimizer_param_groups()
        _copy_to_model(engine)
        yield


def _copy_to_model(engine: Any) -> None:
    if hasattr(engine, "update_lp_params"):
        engine.update_lp_params()
        return
    engine._partition_all_parameters()
    for index in range(len(engine.fp16_groups)):
        engine._reassign_or_swap_out_partitioned_parameters(index)
    engine._post_step(set())
