"""The data flow between a model's layers. The reader or the recorder fills it."""

import enum
import re
from collections.abc import Iterable, Iterator

from hydra_optim.selection.flow.values import (
    FROM_ELSEWHERE,
    FROM_INPUT,
    UNKNOWN,
    UPSAMPLED,
    Data,
    blend,
)
from hydra_optim.selection.model.inventory import Inventory, Node
from hydra_optim.selection.model.patterns import vocabulary

UPSAMPLING = vocabulary("upsample upsampling interpolate unpool")


def mask_of(slots: Iterable[int]) -> int:
    if isinstance(slots, range):
        return ((1 << len(slots)) - 1) << slots.start
    listed = list(slots)
    bits = bytearray(max(listed, default=0) // 8 + 1)
    for slot in listed:
        bits[slot >> 3] |= 1 << (slot & 7)
    return int.from_bytes(bits, "little")


def slots_in(mask: int) -> Iterator[int]:
    return (digit.start() for digit in re.finditer("1", f"{mask:b}"[::-1]))


class Use(enum.Enum):
    """What was done with a parameter."""

    LOOKED_UP = enum.auto()
    MULTIPLIED = enum.auto()  # as a matrix or a kernel
    JOINED = enum.auto()  # concatenated or added to the data, or itself taken as data
    OTHER = enum.auto()


class Graph:
    """What has gone into the data by the time that it reaches each slot."""

    def __init__(self, inventory: Inventory, weights: int, is_recorded: bool = False) -> None:
        self.weights = weights
        self.is_recorded = is_recorded
        self.before: dict[int, Data] = {}
        """The data that comes to each slot. A slot that the code never reaches is absent."""
        self.output = UNKNOWN
        self.count = 0
        """How often a layer was used."""
        self.used_as = dict.fromkeys(Use, 0)
        self.multiplied: dict[int, Data] = {}
        """For a table that was looked up, what it was then multiplied with."""
        self.reading_input = 0
        """The slots that are seen to read the input at one use, whatever they read at others."""
        self.giving_input = 0
        """The weights that feed those at the other uses, as a generator feeds a discriminator."""
        self.unread: set[Node] = set()
        """Modules with several parts, and no code that we can read to say how they connect."""
        self.entered_blindly: set[Node] = set()
        """Those of `unread` whose first part is only assumed to read the input."""
        self.failure = ""
        """Why the reader had to give up, if it had to."""
        self.sequences = 0
        """The tables that a run looked up with rows of the input's ids, and not with labels."""
        self._aliases = _aliases(inventory)
        self._aliased = mask_of(self._aliases)

    def use(self, slots: Iterable[int], data: Data, how: Use = Use.OTHER) -> Data:
        """Pass the data through one layer."""
        self.count += 1
        own = self.with_aliases(mask_of(slots))
        for slot in slots_in(own):
            known = self.before.get(slot)
            if known is None:
                self.before[slot] = data
            elif not data.layers & own:  # else a loop has come round, which adds no depth
                self.before[slot] = known | data
            if how is Use.MULTIPLIED and self.used_as[Use.LOOKED_UP] >> slot & 1:
                self.multiplied[slot] = self.multiplied.get(slot, UNKNOWN) | data
        self.used_as[how] |= own
        nearest = data.nearest if how is Use.JOINED else own & self.weights or data.nearest
        return Data(data.layers | own, data.gradient | own, 0, data.marks, nearest)

    def with_aliases(self, mask: int) -> int:
        for slot in slots_in(mask & self._aliased):
            mask |= self._aliases[slot]
        return mask

    def upsampled(self, data: Data) -> Data:
        """Mark features as upsampled. A resized input or table of positions starts no decoder."""
        has_features = (data.layers & self.weights).bit_count() > 1
        return data | Data(marks=UPSAMPLED) if has_features else data

    def only(self, how: Use) -> set[int]:
        """The slots that were used in this way, and in no other."""
        mask = self.used_as[how]
        for other in set(Use) - {how}:
            mask &= ~self.used_as[other]
        return set(slots_in(mask))


class DataFlow:
    """What roles and depth ask of a graph."""

    def __init__(self, graph: Graph, weights: set[int]) -> None:
        self.weights = mask_of(weights)
        self.is_recorded = graph.is_recorded
        self.failure = graph.failure
        self.sequences = set(slots_in(graph.sequences))
        self.only_joined = graph.only(Use.JOINED)
        self.only_looked_up = graph.only(Use.LOOKED_UP)
        self.before = graph.before
        self.unread = graph.unread
        self.entered_blindly = graph.entered_blindly
        self.with_aliases = graph.with_aliases
        self._reading_input = graph.reading_input
        self._reaching: dict[range, Data] = {}
        output = graph.output
        self.output_weights = set(slots_in(output.nearest))
        """The weights that reach the output directly, whatever else they feed."""
        self.tied_heads = self.output_weights & graph.multiplied.keys()
        """Tables that also give the output, as in `x @ table.T`."""
        self._fed = self.before | {slot: graph.multiplied[slot] for slot in self.tied_heads}
        fed = _union(data for slot, data in self._fed.items() if slot in weights)
        self.feeding_weights = set(slots_in(fed.gradient & self.weights))
        last = output.gradient & ~fed.gradient | graph.giving_input
        self.last_weights = set(slots_in(last & self.weights))
        """The weights that reach the output, and have no other weight after them."""
        self.output_weights.update(slots_in(graph.giving_input))

    def reads_input(self, slot: int) -> bool:
        data = self.before.get(slot, UNKNOWN)
        is_first = data.marks == FROM_INPUT and not data.layers & self.weights
        return is_first or bool(self._reading_input >> slot & 1)

    def has_unknown_source(self, slot: int) -> bool:
        data = self.before.get(slot)
        return not data or (bool(data.marks & FROM_ELSEWHERE) and not data.gradient & self.weights)

    def reaching(self, slots: range) -> Data:
        """All the data that comes to any of these slots."""
        if slots not in self._reaching:
            self._reaching[slots] = _union(self.before.get(slot) for slot in slots)
        return self._reaching[slots]

    def shows_order(self, one: Node, other: Node) -> bool:
        """Whether code that we could read runs them both."""
        around = next(node for node in one.upwards() if node.holds(other))
        reached = (any(slot in self.before for slot in node.span) for node in (one, other))
        return around not in self.unread and one.module is not other.module and all(reached)

    def fed_by(self, slots: Iterable[int]) -> set[int]:
        """The weights outside these slots through which a gradient comes to them."""
        own = self.with_aliases(mask_of(slots))
        others = self.weights & ~own
        return {s for s, data in self._fed.items() if data.gradient & own and others >> s & 1}


def _union(pasts: Iterable[Data | None]) -> Data:
    """Blend each distinct past once, since a layer's slots share one and masks are long."""
    return blend({id(past): past for past in pasts}.values())


def _aliases(inventory: Inventory) -> dict[int, int]:
    """For a module that the model holds in several places, the slots that are one and the same."""
    same: dict[tuple[int, int], list[int]] = {}
    for index, tie in inventory.ties.items():
        for slot in tie:
            same.setdefault((index, id(inventory.slots[slot].owner.module)), []).append(slot)
    return {slot: mask_of(slots) for slots in same.values() for slot in slots}
