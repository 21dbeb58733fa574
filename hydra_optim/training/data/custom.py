"""The user's own datasets, by `_target_`."""

import operator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import parse
from hydra_optim.training.data.source import Examples, LabelledSource, Splits, UnsplitSource
from hydra_optim.training.kind_or_target import UserTarget


@dataclass(kw_only=True)
class CustomData(LabelledSource, UnsplitSource):
    """The fields are the trainer's. All other keys of the node are the target's."""

    if TYPE_CHECKING:  # not a field, or the config could set it
        _target: UserTarget

    @classmethod
    def from_node(cls, node: dict[str, Any]) -> Self:
        ours = {field.name for field in fields(cls)}
        source = parse(cls, {key: node[key] for key in node if key in ours}, "data")
        source._target = UserTarget({key: node[key] for key in node if key not in ours}, "data")
        return source

    def load(self) -> Splits:
        made = self._target.call(image_size=self.image_size)
        origin = str(self._target)
        if isinstance(made, tuple | list) and len(made) == 2 and all(map(_is_dataset, made)):
            return describe_splits(made[0], made[1], origin)
        if not _is_dataset(made) or isinstance(made, dict):
            raise ConfigError(
                f"{origin} gave a {type(made).__name__}. Return a dataset with __len__ and "
                "__getitem__, or a pair of them: (train, validation)."
            )
        indices = range(len(made))
        held = self.hold_out(indices)
        train = Subset(made, [index for index in indices if index not in held])
        return describe_splits(train, Subset(made, sorted(held)), origin)


def describe_splits(train: Examples, val: Examples, origin: str) -> Splits:
    """Check what datasets that we did not write hold, and find their classes."""
    for examples in (train, val):
        if not len(examples):
            raise ConfigError(f"{origin} gave too few examples to both train and validate.")
        _check_example(examples[0], origin)
    if isinstance(train[0][1], str):
        return Splits(train, val, None)
    names = getattr(_whole(train), "classes", None)
    if names is None:
        names = range(1 + max(_highest_label(train), _highest_label(val)))
    # ImageNet's classes are tuples of synonyms.
    return Splits(train, val, [str(name[0] if isinstance(name, tuple) else name) for name in names])


def _is_dataset(value: object) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _check_example(example: object, origin: str) -> None:
    match example:
        case [Image.Image() | Tensor(), target] if isinstance(target, str) or _is_index(target):
            return
        case tuple() | list():
            found = f"({', '.join(type(part).__name__ for part in example)})"
        case _:
            found = type(example).__name__
    raise ConfigError(
        f"{origin} gave an example of type {found}. Return a pair: a PIL image or a tensor, "
        "then an integer class index or a caption."
    )


def _is_index(target: Any) -> bool:
    try:
        operator.index(target)
    except TypeError:
        return False
    return True


def _whole(examples: Examples) -> Any:
    return _whole(examples.dataset) if isinstance(examples, Subset) else examples  # type: ignore[arg-type]


def _highest_label(examples: Examples) -> int:
    labels = getattr(_whole(examples), "targets", None)
    if labels is None:
        labels = (examples[index][1] for index in range(len(examples)))
    return max(map(int, labels))
