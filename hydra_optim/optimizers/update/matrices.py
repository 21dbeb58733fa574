"""The matrices that Muon finds in its weights, and in which round and on which rank it takes each.

A weight is one *piece*, unless it is a stack of experts or a rule splits it.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.optimizers.attachment import attachment_of
from hydra_optim.optimizers.groups import USE_MUON, Entry, Group, names_in
from hydra_optim.optimizers.sharding import Box, Owners, Piece, Sharding
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.planning.muon import FALLBACK, is_stack, why_timm_falls_back
from hydra_optim.planning.planned import Split
from hydra_optim.planning.traits import traits_of
from hydra_optim.selection.model.inventory import Inventory

ROUND = 1 << 24
"""The elements that a rank orthogonalises together, unless one matrix has more."""


class Cut(NamedTuple):
    """How a weight is cut into pieces."""

    is_stack: bool = False
    split: Split | None = None

    def boxes(self, shape: Sequence[int], domain: Box | None = None) -> list[Box]:
        """The pieces' boxes. For a stack, only those of the experts in `domain`."""
        axes = [[range(size)] for size in shape]
        if self.is_stack:
            axes[0] = [range(expert, expert + 1) for expert in (domain or axes[0])[0]]
        if self.split:
            ends = itertools.accumulate(self.split.sizes(shape) or (), initial=0)
            axes[self.split.axis] = list(itertools.starmap(range, itertools.pairwise(ends)))
        return list(itertools.product(*axes))

    def matrices_shape(self, shape: Sequence[int], group: Group) -> tuple[int, int, int]:
        """How many matrices a piece of this shape is, and their rows and columns."""
        if self.is_stack:
            return 1, shape[1], shape[2]
        if group.get("conv_mode") == "batched":  # one for each place in a convolution's kernel
            return math.prod(shape[2:]), shape[0], shape[1]
        return 1, shape[0], math.prod(shape[1:])

    def matrices(self, piece: Tensor, group: Group) -> Tensor:
        """A view of the piece as a stack of matrices."""
        count, rows, columns = self.matrices_shape(piece.shape, group)
        return piece.view(rows, columns, count).permute(2, 0, 1)


UNCUT = Cut()


def stacked_names(model: nn.Module) -> frozenset[str]:
    return frozenset(info.name for info in Inventory(model).parameters if is_stack(info))


def cuts_in(optimizer: Optimizer, groups: Iterable[Group]) -> dict[int, Cut]:
    """How each weight is cut, by its id."""
    stacked = attachment.stacked if (attachment := attachment_of(optimizer)) else ()
    cuts = {}
    for group in groups:
        split, names = Split.of(group), names_in(group)
        for weight in group["params"]:
            name = names[id(weight)]
            if split and weight.grad is not None and not split.sizes(weight.shape):
                raise ConfigError(
                    f"split={split.parts} does not fit {name}, which now has the shape "
                    f"{list(weight.shape)}. Correct the rule, and call hydra_optim.replan."
                )
            cuts[id(weight)] = Cut(weight.ndim == 3 and name in stacked, split)
    return cuts


def falls_back(optimizer: Optimizer, group: Group, weight: Tensor, cut: Cut, entry: Entry) -> bool:
    """Whether timm's Muon gives it to its own AdamW. It decides once, and keeps the answer."""
    if cut.split or not traits_of(optimizer).has_own_adamw:
        return False
    if USE_MUON in entry:
        return not entry[USE_MUON]
    if group.get(FALLBACK) or USE_MUON in group:
        return bool(group.get(FALLBACK) or not group[USE_MUON])
    return why_timm_falls_back(weight.shape[1:] if cut.is_stack else weight.shape) is not None


def sort_out(batches: list[Batch], by_class: bool) -> list[Batch]:
    """Give separate batches to weights for Muon's own AdamW, and to cut ones for the class."""
    return [part for batch in batches for part in _sorted_out(batch, by_class)]


def _sorted_out(batch: Batch, by_class: bool) -> list[Batch]:
    optimizer, cuts = batch.optimizer, cuts_in(batch.optimizer, batch.groups)
    takes_more_axes = traits_of(optimizer).has_own_adamw
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for row, weight in enumerate(batch.weights):
        cut, entry = cuts[id(weight)], optimizer.state.get(weight, {})
        is_adams = falls_back(optimizer, batch.group, weight, cut, entry)
        if not is_adams and (weight.ndim < 2 or (weight.ndim > 2 and not takes_more_axes)):
            raise ConfigError(
                f"optimizer: Muon cannot orthogonalise {batch.name(weight)}, of shape "
                f"{list(weight.shape)}. Give it to AdamW."
            )
        kinds.setdefault((is_adams, cut != UNCUT and (is_adams or by_class)), []).append(row)
    batches = []
    for (is_adams, _), rows in kinds.items():
        batches.append(part := batch.select(rows))
        part.falls_back, part.is_cut = is_adams, any(cuts[id(w)] != UNCUT for w in part.weights)
    return batches


@dataclass
class Round:
    """Some weights of a batch, whose updates are in memory together."""

    owners: Owners
    cuts: dict[int, Cut] = field(default_factory=dict)
    """How each weight is cut, by its row in the batch."""
    pieces: list[Piece] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    """The owner of each piece."""

    def parts(self, shards: dict[int, Tensor]) -> list[Tensor]:
        """What this rank has of each piece."""
        return [self.owners.part(piece, shards[piece.row]) for piece in self.pieces]


def rounds(batch: Batch, sharding: Sharding) -> list[Round]:
    """Divide a batch into rounds, in the same way on all ranks that share the work."""
    cuts, teams = cuts_in(batch.optimizer, batch.groups), dict[Owners, dict[int, Cut]]()
    for_uncut = sharding.owners(batch.weights[0], is_stack=False)
    for row, weight in enumerate(batch.weights):
        cut = cuts[id(weight)]
        owners = sharding.owners(weight, is_stack=True) if cut.is_stack else for_uncut
        teams.setdefault(owners, {})[row] = cut
    return [each for owners, own in teams.items() for each in _deal_out(batch, owners, own)]


def _deal_out(batch: Batch, owners: Owners, cuts: dict[int, Cut]) -> Iterator[Round]:
    """Give each piece to the rank with the least work so far, starting with the most costly.

    That order also brings matrices of one shape together.
    """

    def work(piece: Piece) -> tuple[int, int]:
        count, *sides = cuts[piece.row].matrices_shape(list(map(len, piece.box)), batch.group)
        short, long = sorted(sides)
        return count * short * short * (2 * long + short), count * short * long

    weights = []
    for row, cut in cuts.items():
        shape = tuple(batch.weights[row].shape)
        pieces = [Piece(row, shape, box) for box in cut.boxes(shape, owners.domain(shape))]
        weights.append(sorted(((work(p), p) for p in pieces), key=lambda each: -each[0][0]))
    loads = [(0, rank) for rank in range(owners.count)]
    current, held = Round(owners), [0] * owners.count
    for costed in sorted(weights, key=lambda costed: costed[0][0], reverse=True):
        dealt = []
        for (products, size), piece in costed:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + products, rank))
            dealt.append((piece, rank, size))
        if any(held[rank] and held[rank] + size > ROUND for _, rank, size in dealt):
            yield current
            current, held = Round(owners), [0] * owners.count
        for piece, rank, size in dealt:
            held[rank] += size
            current.cuts[piece.row] = cuts[piece.row]
            current.pieces.append(piece)
            current.ranks.append(rank)
    yield current
