"""The average of norm layers' running statistics, which goes with that of the weights."""

import base64
import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hydra_optim.config.errors import some, warn
from hydra_optim.kernels import operators
from hydra_optim.kernels.rounding import widened
from hydra_optim.kernels.tensors import copy_local_, local
from hydra_optim.kernels.work import on_device
from hydra_optim.optimizers.stages.norm_statistics import Statistic, find_statistics
from hydra_optim.selection.model.models import WeakModel

_STEPS_BETWEEN_SEARCHES = 100


class AveragedStatistics:
    """Keeps an average of each statistic, which starts from its value at the first step.

    So the model may be loaded, cast or converted at any time before that. Where a method takes
    `weights`, they are those that have an average.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = WeakModel(model)
        self._known = find_statistics(model)
        self._loaded: dict[str, Tensor] = {}
        """A checkpoint's averages by name, until a step gives them to their layers."""
        self._searched_at: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the layers out.

        If the model is copied along, the copy shares the new model's tensors.
        """
        known = [dataclasses.replace(each, layer=None) for each in self._as_they_are()]
        for each in known:
            each.block_trains |= each.average is not None
        return vars(self) | {"_known": known, "_searched_at": None}

    def continue_from(self, old: "AveragedStatistics") -> None:
        """Take over the averages of `old`, whose model may be another one with the same layers."""
        self._known += [
            dataclasses.replace(each, average=each.average.clone())
            for each in old._as_they_are()
            if each.average is not None
        ]
        self._known, self._searched_at = self._as_they_are(), None

    def restart(self) -> None:
        self.load({})

    def load(self, saved: dict[str, Any]) -> None:
        self.start_from({name: _decoded(*text) for name, text in saved.items()})

    def start_from(self, averages: Mapping[str, Tensor]) -> None:
        """`averages` goes by the names of a state dict, and is kept without a copy."""
        self._loaded = dict(averages)
        self._known = [dataclasses.replace(each, average=None) for each in self._known]
        self._searched_at = None

    def names(self) -> list[str]:
        return [each.name for each in self._as_they_are() if each.block_trains]

    def saved(self, weights: Collection[Tensor]) -> dict[str, Any]:
        return {each.name: _encoded(average) for each, average in self._averaged(weights)}

    @torch.no_grad()
    def follow(self, step: int, weights: Collection[Tensor]) -> None:
        """Start the averages that are missing, and fit the others to their statistics."""
        # A search of the whole model at every step would cost more than the averaging.
        now = step // _STEPS_BETWEEN_SEARCHES, len(weights)
        if now == self._searched_at and all(map(_is_unchanged, self._known)):
            return
        self._known, self._loaded, self._searched_at = self._as_they_are(weights), {}, now
        for each in self._known:
            dtype = widened(each.tensor.dtype)
            if not each.block_trains:
                each.average = None
            elif each.average is not None:
                each.average = on_device(each.average, each.tensor.device, dtype)
            else:
                each.average = local(each.tensor).to(dtype, copy=True)

    @torch.no_grad()
    def move(self, share: float, skip: Tensor | None) -> None:
        """Move the averages, joined into one vector for each device so that few operators run."""
        kinds = defaultdict(list)
        for each in self._known:
            if (average := each.average) is not None:
                kinds[average.device, each.tensor.dtype].append((average, local(each.tensor)))
        for (device, _), pairs in kinds.items():
            averages = [average for average, _ in pairs]
            before = torch.cat([average.flatten() for average in averages])
            live = torch.cat([tensor.flatten() for _, tensor in pairs]).to(before.dtype)
            # What is not finite never enters an average, which could not forget it.
            moved = torch.where(before.isfinite(), before.lerp(live, share), live)
            moved = torch.where(live.isfinite(), moved, before)
            if skip is not None:
                moved = torch.where(on_device(skip, device) != 0, before, moved)
            parts = moved.split([average.numel() for average in averages])
            operators.copy_(averages, list(map(_shaped_as, parts, averages)))

    @contextlib.contextmanager
    def in_place(self, weights: Collection[Tensor]) -> Iterator[None]:
        """Give the layers their averages inside the block, and their own values back after it."""
        averaged = self._averaged(weights)
        _warn_of_non_finite([each for each, _ in averaged])
        layers = dict.fromkeys(each.layer() for each, _ in averaged if each.layer is not None)
        with contextlib.ExitStack() as undo:
            for layer in (layer for layer in layers if layer is not None):
                for name, tensor in layer.named_buffers(recurse=False):  # their counters too
                    undo.callback(_put_back, layer, name, tensor, tensor.detach().clone())
            for each, average in averaged:
                if each.layer is None:
                    undo.callback(copy_local_, each.tensor, each.tensor.detach().clone())
                copy_local_(each.tensor, average)
            yield

    def _averaged(self, weights: Collection[Tensor]) -> list[tuple[Statistic, Tensor]]:
        found = (each for each in self._as_they_are(weights) if each.block_trains)
        return [(each, each.average) for each in found if each.average is not None]

    def _as_they_are(self, weights: Collection[Tensor] = ()) -> list[Statistic]:
        """The model's statistics now, each with its average if it has one. Changes nothing."""
        if (model := self._model()) is None:
            found = [dataclasses.replace(each, average=None) for each in self._known]
        else:
            found = find_statistics(model, weights)
        averages: dict[object, Tensor] = dict(self._loaded.items())
        for each in self._known:
            if each.average is not None:
                averages |= dict.fromkeys((id(each.tensor), _place(each)), each.average)
        taken = set()
        # By the tensor first, since another layer may now have the name.
        for key_of in (lambda each: id(each.tensor), _place, lambda each: each.name):
            for each in found:
                average = averages.get(key_of(each))
                fits = average is not None and average.shape == each.tensor.shape
                if each.average is None and fits and id(average) not in taken:
                    each.average = average
                    taken.add(id(average))
        return found


def _place(statistic: Statistic) -> object:
    """How a buffer is known again once it has been replaced, as by `.to()`."""
    if statistic.weight is None:
        return statistic.name
    return id(statistic.weight), statistic.attribute


def _is_unchanged(statistic: Statistic) -> bool:
    tensor, average = statistic.tensor, statistic.average
    fits = average is None or (average.shape, average.device) == (tensor.shape, tensor.device)
    return fits and statistic.is_in_its_layer


def _shaped_as(vector: Tensor, like: Tensor) -> Tensor:
    return vector if like.ndim == 1 else vector.view(like.shape)


def _put_back(layer: nn.Module, name: str, tensor: Tensor, values: Tensor) -> None:
    """Restore a buffer, even if the layer has since replaced it, or was moved or cast."""
    if tensor.shape == values.shape:
        copy_local_(tensor, values)
    if (present := getattr(layer, name, None)) is not tensor and present is not None:
        setattr(layer, name, tensor.to(present.device, present.dtype))


def _warn_of_non_finite(statistics: list[Statistic]) -> None:
    """Warn of statistics that are not finite, since their averages silently stop moving."""
    by_device = defaultdict(list)
    for each in statistics:
        by_device[each.tensor.device].append(local(each.tensor).detach().flatten())
    if not all(torch.cat(vectors).isfinite().all() for vectors in by_device.values()):
        names = (each.name for each in statistics if not local(each.tensor).isfinite().all())
        warn(
            f"{some(names)}: these running statistics are not finite, so their averages no longer "
            "follow the training. Call reset_running_stats() on their layers, or resume from an "
            "earlier checkpoint."
        )


def _encoded(tensor: Tensor) -> tuple[str, list[int], str]:
    values = tensor.cpu().numpy()
    values = values.astype(values.dtype.newbyteorder("<"))
    return values.dtype.str, list(values.shape), base64.b64encode(values.tobytes()).decode()


def _decoded(dtype: str, shape: list[int], text: str) -> Tensor:
    values = np.frombuffer(base64.b64decode(text), dtype).reshape(shape)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("=")))
