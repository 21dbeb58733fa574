"""A weight average that other code has kept, which `adopt` gives to ours."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, nearest, some
from hydra_optim.config.parsing import mistake
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import AVERAGE, COUNTER_OF, StateDict, names_of
from hydra_optim.optimizers.stages.stages import containers_in
from hydra_optim.optimizers.stages.weight_copies import trains
from hydra_optim.selection.model.wrappers import bare_name


class OldAverage:
    """Making one checks that the state dict fits, and changes nothing."""

    def __init__(self, state_dict: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        if not isinstance(state_dict, Mapping):
            raise mistake("average", type(state_dict).__name__, "expected its state_dict().")
        averages = (stages.average for stages in containers_in(optimizer).values())
        if (ours := next(filter(None, averages), None)) is None:
            raise ConfigError("adopt was given an average, but weight_average.decay is not set.")
        self._ours, self._names = ours, names_of(optimizer)
        tensors = {str(key): t for key, t in state_dict.items() if isinstance(t, Tensor)}
        self._tensors = {bare_name(name): t for name, t in tensors.items()} | tensors
        self._check_weights()

    def _check_weights(self) -> None:
        trained = (name for weight, name in self._names.items() if trains(weight))
        if missing := [name for name in trained if name not in self._tensors]:
            hint = some(nearest(missing[0], self._tensors))
            raise ConfigError(
                f"The average has no {some(missing)}. Give a state dict with the model's own "
                f"names.{f' Its nearest names are {hint}.' if hint else ''}"
            )
        for weight, name in self._names.items():
            average = self._tensors.get(name, weight)
            if (average.shape, type(average.data)) != (weight.shape, type(weight.data)):
                raise ConfigError(
                    f"The average of {name} is a {type(average.data).__name__} of shape "
                    f"{list(average.shape)}, but the optimizer has a {type(weight.data).__name__} "
                    f"of shape {list(weight.shape)}. Give that of the same model, sharded alike."
                )

    def add_weights(self, aligned: StateDict, steps: int | None) -> None:
        """Write copies into a state dict that the optimizer is about to load."""
        if steps is None and (self._ours.warmup or self._ours.every > 1):
            raise ConfigError(
                "weight_average.warmup and weight_average.every go by the number of steps, which "
                "the old optimizer has not counted. Give it to adopt as steps=."
            )
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise mistake("steps", steps, "expected the number of finished steps, 1 or more.")
        for group in aligned["param_groups"]:
            group[COUNTER_OF[AVERAGE]] = steps or 1
        for index, name in enumerate(self._names.values()):
            if name in self._tensors:
                copy = self._ours.fitted(None, self._tensors[name])
                aligned["state"].setdefault(index, {})[AVERAGE] = copy

    def give_statistics(self) -> None:
        """After that load. Those that the old average lacks start from the model's."""
        if statistics := self._ours.statistics:
            names = filter(self._tensors.__contains__, statistics.names())
            copies = {name: self._ours.fitted(None, local(self._tensors[name])) for name in names}
            statistics.start_from(copies)
