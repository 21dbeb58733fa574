"""Every question whose answer depends on how the model is sharded."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.schema import GradClip, OptimConfig
from hydra_optim.kernels import foreach
from hydra_optim.optimizers.groups import Group, gradients_in
from hydra_optim.optimizers.sharding.owners import Owners
from hydra_optim.planning.traits import Traits
from hydra_optim.selection.model.models import WeakModel
from hydra_optim.selection.model.wrappers import reshard


class Sharding:
    """The answers for plain tensors, as under DDP. An engine overrides those that it changes."""

    steps_the_model: ClassVar[bool] = True
    """False if the groups hold the engine's own copies in place of the model's parameters."""
    keeps_shapes: ClassVar[bool] = True
    """False if a tensor's `shape` is that of this rank's piece."""

    def __init__(self, model: WeakModel) -> None:
        self.model = model

    def is_in_use(self, groups: Sequence[Group]) -> bool:
        """Whether these groups' tensors are sharded by this engine."""
        return True

    def obstacle(self, name: str, traits: Traits, tensors: Sequence[Tensor]) -> str | None:
        """Why the optimizer class `name` would be wrong on these tensors, and what to do."""
        return None

    def check_config(self, config: OptimConfig, tensors: Sequence[Tensor]) -> None:
        """At the build, raise a ConfigError for what cannot work under this engine."""

    def check_clipping(self, clips: Mapping[str, GradClip]) -> None:
        """Raise a ConfigError for a `grad_clip` that we cannot do under this engine.

        It is called at each step, since the engine may have come after the build.
        """

    def class_flags(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """The `fused` and `foreach` without which a class would fail on these tensors."""
        return {}

    def begins_step(self, optimizer: Optimizer, stepped: set[int]) -> bool:
        """Whether this call of `step()` is the first of its training step.

        The caller keeps `stepped` from call to call.
        """
        return True

    def holds(self, weight: Tensor) -> bool:
        """Whether this rank has any of the weight, and so saves and loads its state."""
        return True

    def saved_members(self, group: Group) -> Group:
        """The `param_names` and `param_shapes` of a checkpoint, if not the model's own."""
        return {}

    def gradient_norm(self, groups: Sequence[Group], norm_type: float) -> Tensor | None:
        """The norm of all gradients, equal on every rank. None if there are no gradients."""
        grads = gradients_in(groups)
        return foreach.total_norm(grads, norm_type) if grads else None

    def whole_norms(
        self, norms: Tensor, weights: list[Tensor], groups: Sequence[Group], norm_type: float = 2
    ) -> Tensor:
        """Turn the norms of this rank's parts into those of whole weights.

        Each weight has a row.
        """
        return norms

    def owners(self, weight: Tensor, is_stack: bool) -> Owners:
        """The ranks that divide the matrices of such weights between them."""
        return Owners()

    def gathered(self, tensor: Tensor, by_matrix: bool) -> Tensor:
        """The whole tensor. `by_matrix` allows this rank's part, if that has whole matrices."""
        return tensor

    def store_gathered(self, whole: Tensor, tensor: Tensor, by_matrix: bool) -> None:
        """Write back what `gathered` gave."""
        tensor.copy_(whole)

    def other_weights(
        self, optimizer: Optimizer, change: AbstractContextManager[None]
    ) -> AbstractContextManager[None]:
        """Enter `change`, which alters the optimizer's tensors, and make the model follow."""
        return change


def cannot_work(name: str, reason: str, instead: str) -> str:
    return (
        f"{name} cannot work on sharded tensors: {reason}. Use {instead}, or change to AdamW or "
        "SGD."
    )


def obstacle_to_flat_pieces(engine: str, name: str, traits: Traits) -> str | None:
    if not (traits.needs_whole_tensors or traits.needs_tensor_norms):
        return None
    works_on_fsdp2 = traits.steps_each_matrix or not traits.needs_whole_tensors
    instead = "FSDP2 or DDP" if works_on_fsdp2 else "DDP"
    return cannot_work(name, f"{engine} cuts them into flat pieces", instead)


@contextlib.contextmanager
def resharded(model: WeakModel, change: AbstractContextManager[None]) -> Iterator[None]:
    """Enter `change`, and make FSDP drop the whole weights that a forward pass has gathered."""
    reshard(model())
    with change:
        try:
            yield
        finally:
            reshard(model())
