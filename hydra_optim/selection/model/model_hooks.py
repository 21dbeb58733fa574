"""Asking a model about itself: `no_weight_decay()`, `lower_lr_kvs` and the like."""

import math
import numbers
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.model.inventory import Inventory, Node
from hydra_optim.selection.model.patterns import glob_test, vocabulary, words
from hydra_optim.selection.model.wrappers import without_wrappers

_DECAY = vocabulary("decay wd")
_REFUSAL = vocabulary("no skip disable exclude without")


@dataclass(frozen=True)
class _Answer:
    """What one module gave, and how to name it in a message."""

    node: Node
    value: object
    source: str

    def refuse(self, item: object, expected: str) -> ConfigError:
        shown = "a tensor" if isinstance(item, Tensor) else reprlib.repr(item)
        return ConfigError(f"{self.source} gave {shown}; expected {expected}.")

    def items(self) -> list[object]:
        if self.value is None:
            return []
        if isinstance(self.value, Mapping):
            return [v if isinstance(v, Tensor) else k for k, v in self.value.items()]
        if isinstance(self.value, Iterable) and not isinstance(
            self.value, str | Tensor | nn.Module
        ):
            return list(self.value)
        return [self.value]

    def relative_names(self, inventory: Inventory) -> Iterator[tuple[int, str]]:
        start = len(self.node.prefix)
        return ((slot, inventory.names[slot][start:]) for slot in self.node.span)

    def containing(self, word: str, inventory: Inventory) -> set[int]:
        return {slot for slot, name in self.relative_names(inventory) if word in name}


def nodes_with(inventory: Inventory, attribute: str) -> list[Node]:
    """The modules that have this attribute themselves.

    `hasattr` would also count wrappers that forward to a child, such as peft's, and the child's
    names would then be read relative to the wrong module.
    """
    defining = {
        cls for cls in inventory.classes if any(attribute in vars(base) for base in cls.__mro__)
    }
    return [
        node
        for node in inventory.nodes
        if type(module := node.module) in defining
        or attribute in module.__dict__
        or attribute in module._parameters
        or attribute in module._modules
    ]


def _ask(inventory: Inventory, attribute: str, key: str) -> Iterator[_Answer]:
    if attribute in vars(nn.Module) and attribute not in ("parameters", "named_parameters"):
        # Calling `half` or `eval` to see what it gives would change the model.
        raise ConfigError(
            f"{key}: {attribute!r} belongs to torch.nn.Module. "
            "Name a method or attribute that your model defines."
        )
    for node in nodes_with(inventory, attribute):
        source = f"{key}: model.{node.prefix}{attribute}"
        try:
            value = getattr(node.module, attribute)
            if callable(value) and not isinstance(value, nn.Module):
                value = value()
            if isinstance(value, Iterator):
                value = list(value)
        except Exception as error:
            raise ConfigError(
                f"{source} raised {type(error).__name__}: {error}. It must work without arguments."
            ) from error
        yield _Answer(node, value, source)


def listed_by(inventory: Inventory, attribute: str, key: str) -> set[int]:
    """The slots that the hook gives as parameters, modules, named pairs or globs."""
    slots: set[int] = set()
    tensors: set[int] = set()
    for answer in _ask(inventory, attribute, key):
        globs = []
        for item in answer.items():
            if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Tensor):
                item = item[1]
            if isinstance(item, str):
                globs.append(without_wrappers(item))
            elif isinstance(item, nn.Module):
                tensors.update(map(id, item.parameters()))
            elif id(item) in inventory.by_tensor_id:
                tensors.add(id(item))
            else:
                raise answer.refuse(
                    item, "the model's parameters, (name, parameter) pairs or names"
                )
        if globs:
            test = glob_test(globs)
            slots.update(slot for slot, name in answer.relative_names(inventory) if test(name))
    if tensors:
        slots |= inventory.where(lambda slot: id(slot.parameter.tensor) in tensors)
    return slots


def keywords_of(inventory: Inventory, attribute: str, key: str) -> set[int]:
    """The slots whose names contain a substring that the hook gives."""
    slots: set[int] = set()
    for answer in _ask(inventory, attribute, key):
        for word in answer.items():
            if not isinstance(word, str):
                raise answer.refuse(word, "substrings of parameter names")
            slots |= answer.containing(word, inventory)
    return slots


def factors_of(
    inventory: Inventory, attribute: str, key: str
) -> list[tuple[str, float, frozenset[int]]]:
    """Each substring and factor that the hook gives, with the indices of its parameters."""
    # Pooled, so that a parent that repeats its child's table does not square the factors.
    slots: dict[tuple[str, float], set[int]] = {}
    for answer in _ask(inventory, attribute, key):
        table = {} if answer.value is None else answer.value
        if not isinstance(table, Mapping):
            raise answer.refuse(table, "a mapping from substrings to factors")
        for word, factor in table.items():
            is_number = isinstance(factor, numbers.Real) and not isinstance(factor, bool)
            if not (isinstance(word, str) and is_number and 0 <= factor < math.inf):
                raise answer.refuse({word: factor}, "a substring and a finite factor of 0 or more")
            found = answer.containing(word, inventory)
            slots.setdefault((word, float(factor)), set()).update(found)
    return [(word, factor, inventory.indices(found)) for (word, factor), found in slots.items()]


def is_marked_no_decay(tensor: Tensor) -> bool:
    """Mamba sets `_no_weight_decay = True` on a tensor, and S4 `_optim = {"weight_decay": 0}`."""
    return any(_refuses_decay(name, value) for name, value in vars(tensor).items())


def _refuses_decay(name: object, value: object, levels: int = 2) -> bool:
    if isinstance(value, Mapping):
        return levels > 0 and any(_refuses_decay(*item, levels - 1) for item in value.items())
    said = words(str(name))
    if not (said & _DECAY and isinstance(value, numbers.Real)) or said & {"lr", "layer", "ema"}:
        return False
    return bool(value) == bool(said & _REFUSAL)
