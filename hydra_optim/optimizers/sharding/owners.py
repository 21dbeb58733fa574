"""Brings each piece of a sharded tensor whole to one rank, its owner, and the result back.

That takes one all-to-all each way for each axis of the mesh, however many pieces there are.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels.tensors import from_every_rank

Box = tuple[range, ...]
"""A block of a tensor, by its indices on each axis."""


class Piece(NamedTuple):
    row: int
    """The position of the piece's tensor in its list."""
    shape: tuple[int, ...]
    """The shape of that whole tensor."""
    box: Box


class MeshAxis(NamedTuple):
    group: Any
    size: int
    place: int
    """This rank's position on the axis."""
    dim: int | None
    """The tensor's axis that it shards. None if its ranks are replicas."""

    def share(self, indices: range, place: int) -> range:
        """The indices of one rank. As with `torch.chunk`, the last ranks may have few or none."""
        length = -(-len(indices) // self.size)
        return indices[place * length : (place + 1) * length]


@dataclass(frozen=True)
class Owners:
    """The ranks that divide the work on tensors of one sharding. By default, this one alone."""

    axes: tuple[MeshAxis, ...] = ()
    """The mesh axes whose ranks share the work, in the order in which they cut the tensor."""
    apart: tuple[MeshAxis, ...] = ()
    """The mesh axes that give whole experts to each rank, and so need no communication."""
    device_type: str | None = None

    @classmethod
    def of(cls, dtensor: Any, is_stack: bool) -> "Owners":
        axes = _mesh_axes(dtensor.device_mesh, dtensor.placements)
        apart = tuple(axis for axis in axes if is_stack and axis.dim == 0)
        if len(dtensor) % math.prod(axis.size for axis in apart):
            apart = ()
        shared = tuple(axis for axis in axes if axis not in apart)
        return cls(shared, apart, dtensor.device_mesh.device_type)

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def domain(self, shape: Sequence[int]) -> Box:
        """The block of such a tensor that these ranks have between them."""
        return _held(shape, self.apart)

    def part(self, piece: Piece, shard: Tensor) -> Tensor:
        """A view of what this rank's shard has of a piece, which may be nothing."""
        held = _held(piece.shape, self.apart + self.axes)
        if tuple(map(len, held)) == shard.shape:
            return shard[tuple(map(_overlap, piece.box, held))]
        raise _unknown_sharding(f"a shard {list(shard.shape)} of a tensor {list(piece.shape)}")

    def norms(self, parts: list[Tensor]) -> Tensor:
        """The norms of the whole pieces, from this rank's parts of them."""
        norms = torch.stack([torch.linalg.vector_norm(part) for part in parts])
        for axis in self.axes:
            if axis.dim is not None:
                norms = torch.linalg.vector_norm(from_every_rank(norms, axis.group), dim=0)
        return norms

    @contextlib.contextmanager
    def whole(
        self, pieces: list[Piece], parts: list[Tensor], owners: list[int]
    ) -> Iterator[dict[int, Tensor]]:
        """This rank's pieces, by position. What it writes there reaches every rank's `parts`."""
        held, ways_back, stride = dict(enumerate(parts)), [], self.count
        for level, axis in reversed(list(enumerate(self.axes))):
            stride //= axis.size
            by_owner: list[list[int]] = [[] for _ in range(axis.size)]
            for index in held:
                by_owner[owners[index] // stride % axis.size].append(index)
            outgoing = [[held[index] for index in indices] for indices in by_owner]
            held = {index: held[index] for index in by_owner[axis.place]}
            slots: list[list[Tensor]] = [[] for _ in range(axis.size)]
            for index, part in held.items():
                held[index], shares = self._room_for(pieces[index], part, level)
                for slot, share in zip(slots, shares, strict=True):
                    slot.append(share)
            if axis.dim is not None:
                self._all_to_all(outgoing, slots, axis)
            ways_back.append((slots, outgoing, axis))
        yield held
        for way in reversed(ways_back):
            self._all_to_all(*way)

    def _room_for(self, piece: Piece, part: Tensor, level: int) -> tuple[Tensor, Sequence[Tensor]]:
        """A tensor for what the ranks of one axis have of a piece, and each rank's share of it."""
        axis = self.axes[level]
        if (dim := axis.dim) is None:
            return part, [part] * axis.size
        indices = _held(piece.shape, self.apart + self.axes[:level])[dim]
        overlaps = (_overlap(piece.box[dim], axis.share(indices, p)) for p in range(axis.size))
        sizes = [overlap.stop - overlap.start for overlap in overlaps]
        shape = (*part.shape[:dim], sum(sizes), *part.shape[dim + 1 :])
        joined = part.new_empty(shape, device=self.device_type)
        return joined, joined.split(sizes, dim)

    def _all_to_all(
        self, sources: list[list[Tensor]], targets: list[list[Tensor]], axis: MeshAxis
    ) -> None:
        """Exchange tensors, given as one list for each rank.

        Under CPU offload they are on the host.
        """
        counts = [[sum(map(Tensor.numel, own)) for own in side] for side in (sources, targets)]
        given, wanted = (list(itertools.chain(*side)) for side in (sources, targets))
        if not given + wanted:  # then no rank of this group has any
            return
        like = (given + wanted)[0]
        sent, received = (like.new_empty(sum(c), device=self.device_type) for c in counts)
        for room, tensor in _laid_into(sent, given):
            room.copy_(tensor)
        dist.all_to_all_single(received, sent, counts[1], counts[0], group=axis.group)
        for room, tensor in _laid_into(received, wanted):
            tensor.copy_(room)


def _laid_into(flat: Tensor, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    rooms = flat.split(list(map(Tensor.numel, tensors))) if tensors else ()
    return ((room.view(each.shape), each) for room, each in zip(rooms, tensors, strict=True))


def _held(shape: Sequence[int], axes: Sequence[MeshAxis]) -> Box:
    box = list(map(range, shape))
    for axis in axes:
        if axis.dim is not None:
            box[axis.dim] = axis.share(box[axis.dim], axis.place)
    return tuple(box)


def _overlap(wanted: range, held: range) -> slice:
    """Where `wanted` meets `held`, as a slice that counts from the start of `held`."""
    start, stop = (min(max(end - held.start, 0), len(held)) for end in (wanted.start, wanted.stop))
    return slice(start, stop)


def _mesh_axes(mesh: Any, placements: Sequence[Any]) -> list[MeshAxis]:
    """Shards in the order in which they were cut, then replicas."""
    dims = [getattr(placement, "dim", None) for placement in placements]
    first: list[MeshAxis] = []
    last: list[MeshAxis] = []
    for index, (placement, dim) in enumerate(zip(placements, dims, strict=True)):
        # FSDP2 cuts what tensor parallelism has cut before it, and notes into how many.
        earlier_cuts = getattr(placement, "split_factor", 1)
        later = math.prod(mesh.size(i) for i in range(index + 1, len(dims)) if dims[i] == dim)
        if placement.is_partial() or earlier_cuts not in (1, later):
            raise _unknown_sharding(str(tuple(placements)))
        if mesh.size(index) > 1:
            axis = MeshAxis(
                mesh.get_group(index), mesh.size(index), mesh.get_local_rank(index), dim
            )
            (first if earlier_cuts == 1 else last).append(axis)
    return sorted(first + last[::-1], key=lambda axis: axis.dim is None)


def _unknown_sharding(what: str) -> ConfigError:
    return ConfigError(
        f"optimizer: Muon cannot put a matrix together from {what}. Shard it with fully_shard or "
        "parallelize_module, or leave it to AdamW."
    )
