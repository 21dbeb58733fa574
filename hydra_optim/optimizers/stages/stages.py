"""The stages of one container, and what they do together."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.schema import OptimConfig
from hydra_optim.kernels.layouts import Described, sharing_memory
from hydra_optim.optimizers.checks import graphs
from hydra_optim.optimizers.groups import RECENT_NORMS, SKIPS, STATISTICS, Notes, parameters
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.stages.average import Average
from hydra_optim.optimizers.stages.clipping import Clipping
from hydra_optim.optimizers.stages.lookahead import SlowWeights
from hydra_optim.optimizers.stages.skips import Skips
from hydra_optim.optimizers.stages.weight_copies import WeightCopies
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.planning.optimizer_wrappers import innermost, layers


@dataclass(eq=False)
class Stages:
    clipping: Clipping | None = None
    slow: SlowWeights | None = None
    average: Average | None = None
    skips: Skips | None = None
    """The count of skips, which stays if `replan` removes clipping. A user's Lookahead has none."""
    placed: WeightCopies | None = None
    """The copies that the model has now, inside `eval_weights` or `slow_weights`."""
    _with_state: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, config: OptimConfig, model: nn.Module) -> "Stages":
        lookahead, average = config.lookahead, config.average_in_effect
        return cls(
            Clipping.of(config),
            None if lookahead.k is None else SlowWeights(lookahead, config.weight_rounding),
            None if average.decay is None else Average(average, model),
            Skips(),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_with_state": set()}

    def __bool__(self) -> bool:
        return bool(self.clipping or self.copies)

    @property
    def copies(self) -> list[WeightCopies]:
        """The slow weights and the average, in the order in which they follow an update."""
        return [copies for copies in (self.slow, self.average) if copies]

    def continue_from(self, old: "Stages", optimizer: Optimizer) -> None:
        """For `replan` and `adopt`: take over the state that belongs to no single parameter."""
        theirs = old.average and old.average.current_statistics(optimizer, old.dropped(optimizer))
        if theirs and self.average and self.average.statistics:
            self.average.statistics.continue_from(theirs)
        if self.clipping and old.clipping:
            self.clipping.continue_from(old.clipping)
        if self.skips and old.skips:
            self.skips = copy.copy(old.skips)

    def notes(self, optimizer: Optimizer) -> Notes:
        """The state that belongs to no single parameter, as plain data for a checkpoint."""
        notes = {}
        if self.average:
            notes[STATISTICS] = self.average.saved_statistics(optimizer, self.dropped(optimizer))
        if self.clipping and self.clipping.recent:
            notes[RECENT_NORMS] = self.clipping.recent.saved()
        if self.skips and ((self.clipping and self.skips.step) or self.skips.count().total):
            notes[SKIPS] = self.skips.saved()
        return {key: value for key, value in notes.items() if value}

    def load_notes(self, optimizer: Optimizer, notes: Notes) -> None:
        """Load what `notes` gave. Anything that the checkpoint lacks starts again."""
        if self.skips:
            self.skips = Skips.loaded(notes.get(SKIPS), optimizer)
        if self.clipping and self.clipping.recent:
            self.clipping.recent.load(notes.get(RECENT_NORMS, {}))
        if self.average and self.average.statistics:
            self.average.statistics.load(notes.get(STATISTICS, {}))

    def begin_step(self, optimizer: Optimizer) -> None:
        """Call it once in a training step, even if an engine calls `step()` several times."""
        if graphs.is_capturing():
            self._refuse_capture()
        dropped = self.dropped(optimizer)
        for copies in self.copies:
            if dropped:
                copies.tensors = {w: c for w, c in copies.tensors.items() if id(w) not in dropped}
            copies.begin_step(optimizer)
        self._with_state -= dropped
        if self.skips:
            self.skips.begin_step()

    def _refuse_capture(self) -> None:
        decided_in_python = {
            "grad_clip's present count of skipped steps": self.clipping,
            "Lookahead's present place between two syncs": self.slow,
            "the average's present decay": self.average and self.average.varies,
        }
        if fixed := [what for what, is_on in decided_in_python.items() if is_on]:
            raise graphs.refusal(fixed[0])

    def measure(
        self, optimizer: Optimizer, sharding: Sharding, can_skip: Callable[[], bool]
    ) -> StepInputs:
        if not (self.clipping and self.skips):
            return StepInputs()
        return self.clipping.measure(optimizer, sharding, self.skips, can_skip)

    def before_update(self, optimizer: Optimizer, inputs: StepInputs, sharding: Sharding) -> None:
        """Take the copies that are missing, and tell the update which are due."""
        if not self.copies:
            return
        weights = Described(parameters(optimizer))
        if self.slow:
            inputs.slow = self.slow.due(optimizer, weights)
        if self.average:
            inputs.averages = self.average.due(optimizer, weights)
        if inputs.slow or inputs.averages:
            inputs.shared = set(map(id, sharing_memory(weights)))
        for copies in self.copies:
            if sharding.steps_the_model and len(copies.tensors) > len(weights):  # replaced weights
                copies.tensors = {w: copies.tensors[w] for w in weights if w in copies.tensors}

    def after_update(self, optimizer: Optimizer, inputs: StepInputs, begins_step: bool) -> None:
        for copies in self.copies:
            copies.finish(optimizer, inputs)
            copies.set_steps(optimizer, copies.step)
        if self.skips:
            self.skips.end_step()
        if self.average and begins_step:
            self.average.move_statistics(inputs)
        if self.copies and not self._with_state.issuperset(map(id, parameters(optimizer))):
            self.note_state(optimizer)

    def note_state(self, optimizer: Optimizer) -> None:
        self._with_state = _ids_with_state(optimizer) if self.copies else set()

    def dropped(self, optimizer: Optimizer) -> set[int]:
        """The ids of weights whose state someone has dropped. Their copies go with it."""
        return self._with_state - _ids_with_state(optimizer) if self._with_state else set()

    def require_training_weights(self, action: str) -> None:
        if self.placed is not None:
            raise RuntimeError(
                f"{action} cannot run inside eval_weights() or slow_weights(), where the model "
                "does not have its training weights. Call it outside the block."
            )

    @contextlib.contextmanager
    def in_place(self, optimizer: Optimizer, copies: WeightCopies) -> Iterator[None]:
        """Give the optimizer's tensors the values of these copies for a while."""
        if self.placed is copies:
            yield
            return
        if self.placed is not None:
            raise RuntimeError(
                "The model cannot have the average and the slow weights at once. Do not nest "
                "eval_weights() and slow_weights()."
            )
        with copies.in_place(optimizer, self.dropped(optimizer)):
            self.placed = copies
            try:
                yield
            finally:
                self.placed = None


def _ids_with_state(optimizer: Optimizer) -> set[int]:
    return {
        id(key)
        for part in innermost(optimizer)
        for key, entry in part.state.items()
        if type(entry) is not Tensor and entry  # some classes keep a tensor beside the entries
    }


def stages_of(optimizer: object) -> Stages | None:
    """The stages of a container, else None.

    Lightning's wrapper only inherits a container's class.
    """
    stages: Stages | None = vars(optimizer).get("_stages")
    return stages


def containers_in(*optimizers: Optimizer) -> dict[Optimizer, Stages]:
    """The containers inside these optimizers and their wrappers, outermost first."""
    found = ((layer, stages_of(layer)) for each in optimizers for layer in layers(each))
    return {layer: stages for layer, stages in found if stages is not None}
