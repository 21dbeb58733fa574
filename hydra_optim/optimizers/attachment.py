"""All that we keep on a user's optimizer, whose class stays the one that they named."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import old_pickles
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import Selector
from hydra_optim.kernels.layouts import Layouts, layouts_of
from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers.groups import Group, parameters
from hydra_optim.optimizers.members import members_now, resized_error
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.training_loop import TrainingLoop
from hydra_optim.planning.groups import ParameterPlan
from hydra_optim.planning.optimizer_wrappers import ATTACHMENT, layers
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.traits import traits_of
from hydra_optim.selection.examples import Recording

old_pickles.serve_old_names(__name__)


class TensorFacts(NamedTuple):
    """What we have worked out about an optimizer's tensors, valid while their layouts stay."""

    ids: list[int]
    layouts: Layouts
    sharding: Sharding
    class_flags: dict[str, Any]
    half_dtypes: list[str]
    resized: list[tuple[Tensor, str, tuple[int, ...]]]
    """Each tensor whose state is for another shape, with its name and that shape."""

    def holds_for(self, ids: list[int], layouts: Layouts) -> bool:
        return not self.resized and ids == self.ids and layouts.equals(self.layouts)

    def kinds(self) -> dict[int, tuple[torch.device, torch.dtype]]:
        """Each tensor's device and dtype, by its id."""
        kinds: dict[Any, list[int]] = self.layouts.kinds
        return {self.ids[row]: kind[:2] for kind, rows in kinds.items() for row in rows}


@dataclass(eq=False)
class Attachment:
    """Our data on a *part*, which is an instance of the user's class that we have built."""

    loop: TrainingLoop
    common: Planned
    """The planned settings that all its groups share, including groups that are added later."""
    contained: bool
    """Whether a container steps it."""
    plans: dict[str, ParameterPlan] = field(default_factory=dict)
    """Each parameter's own entry in the plan, by name: its group may merge several rules."""
    roles: dict[str, Selector] = field(default_factory=dict)
    recording: Recording | None = None
    """The recorded run of an `example`, so that a monitor and `replan` find the same roles."""
    stacked: frozenset[str] = frozenset()
    """The names of stacked matrices, for a class that updates each matrix by itself."""

    rounding: str = "nearest"
    """The config's `weight_rounding`."""
    rounding_step: int = 0
    """How many steps have rounded stochastically. It chooses their random bits."""
    warned_of_rounding: bool = False

    initial_keys: frozenset[str] = frozenset()
    """What the class puts in the state before any step, as Adahessian does."""
    has_begun: bool = False
    """Until a step or a load, the state dict stays empty, as a new torch optimizer's is."""
    only_template: bool = False
    """Whether all its state is from a template step (see `is_template_step`), and so unusable."""

    inputs: StepInputs | None = None
    """What the container hands over for the step that it is calling."""

    # These go by tensor ids, which do not keep a replaced tensor's memory. A copy starts anew.
    names: dict[int, str] = field(default_factory=dict)
    facts: TensorFacts | None = None
    facts_of_state: TensorFacts | None = None
    """The tensors as they were when their state was last written."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"inputs": None, "names": {}, "facts": None, "facts_of_state": None}

    def read_tensors(self, optimizer: Optimizer) -> TensorFacts:
        """Bring the groups' names and shapes up to date with the tensors that they hold now.

        Raises:
            ConfigError: If they are now sharded in a way that the class cannot work with.
        """
        tensors = parameters(optimizer)
        ids, layouts = list(map(id, tensors)), layouts_of(tensors)
        if self.facts and self.facts.holds_for(ids, layouts):
            return self.facts

        sharding, resized = self.loop.sharding(optimizer), []
        if reason := sharding.obstacle(type(optimizer).__name__, traits_of(optimizer), tensors):
            raise ConfigError(f"optimizer: {reason}")
        for group in optimizer.param_groups if sharding.steps_the_model else ():
            group.update(members_now(group, self.names, optimizer.state, sharding))
            resized += _resized(group) if sharding.keeps_shapes else []
        if sharding.steps_the_model:
            self.remember_names(optimizer)
        dtypes = {tensors[rows[0]].dtype for rows in layouts.kinds.values()}
        half = [str(dtype).removeprefix("torch.") for dtype in HALF if dtype in dtypes]
        flags = sharding.class_flags(tensors)
        return TensorFacts(ids, layouts, sharding, flags, half, resized)

    def remember_names(self, optimizer: Optimizer) -> None:
        self.names = {
            id(weight): name
            for group in optimizer.param_groups
            for weight, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }

    def refuse_resized(self) -> None:
        """Raise for a resized tensor. As in torch, that happens only once it has a gradient."""
        for weight, name, shape in self.facts.resized if self.facts else ():
            if weight.grad is not None:
                raise resized_error(name, "optimizer state", shape, tuple(weight.shape))


def _resized(group: Group) -> list[tuple[Tensor, str, tuple[int, ...]]]:
    members = zip(group["params"], group["param_names"], group["param_shapes"], strict=True)
    return [(weight, name, shape) for weight, name, shape in members if weight.shape != shape]


def attachment_of(optimizer: object) -> Attachment | None:
    """None for a container, for a trainer's wrapper, and for an optimizer that we did not build."""
    attachment: Attachment | None = vars(optimizer).get(ATTACHMENT)
    return attachment


def attached_to(part: Optimizer) -> Attachment:
    """The attachment of an optimizer that is known to be a part."""
    attachment: Attachment = vars(part)[ATTACHMENT]
    return attachment


def built_parts(optimizer: Optimizer) -> dict[Optimizer, Attachment]:
    """The optimizers that we built, under whatever wraps them."""
    found = ((layer, attachment_of(layer)) for layer in layers(optimizer))
    return {layer: attachment for layer, attachment in found if attachment}


def loop_of(optimizer: Optimizer) -> TrainingLoop:
    """The loop of the optimizer that we built. Any other optimizer gets a new, empty one."""
    return next((each.loop for each in built_parts(optimizer).values()), None) or TrainingLoop()


def require_built(optimizer: object) -> dict[Optimizer, Attachment]:
    if hasattr(optimizer, "param_groups") and (parts := built_parts(optimizer)):  # type: ignore[arg-type]
        return parts
    raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
