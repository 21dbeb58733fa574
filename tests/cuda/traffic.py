"""How many bytes of device memory an operator or a Triton pass must read and write."""

import math

import torch
from torch import Tensor

from hydra_optim.kernels import Column
from hydra_optim.kernels.table import FORMATS

WIDTHS = {number: dtype.itemsize for dtype, number in FORMATS.items() if dtype}
OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_"}
"""These do not read their first argument. Nor do `new_*` and `*_like`."""


def bytes_per_element(kind, formats):
    """Read, and written, by this pass of `run_chunk`."""
    present = {column for column in Column if formats[column]}
    read, written = present, present - {Column.GRAD}
    if kind in ("norm", "max_norm"):
        written = set()
    elif kind == "lamb_moments":
        read, written = present - {Column.SLOW, Column.AVERAGE}, {Column.MOMENT, Column.SQUARE}
    elif kind == "lamb_weights":
        read, written = present - {Column.GRAD}, written - {Column.MOMENT, Column.SQUARE}
    elif kind == "finish" and Column.SLOW not in present:
        written = written - {Column.PARAM}
    return tuple(sum(WIDTHS[formats[column]] for column in each) for each in (read, written))


def bytes_of_operator(operator, args, kwargs, made):
    """Each input is read once, and each output written once. `made` are its new tensors."""
    name, parameters = operator.overloadpacket.__name__, operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    read = set(given) - {"out"}
    if name in OVERWRITE or name.startswith("new_") or name.endswith("_like"):
        read.remove("self")
    written = {each.name for each in parameters if each.alias_info and each.alias_info.is_write}
    if name.startswith("_fused_") and given.get("grad_scale") is None:
        written.remove("grads")
    moved = tensors_in([given.get(key) for key in (*read, *written)]) + made
    return sum(_distinct(tensor) * tensor.itemsize for tensor in moved if tensor.is_cuda)


def tensors_in(nest):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def _distinct(tensor):
    """An expanded tensor repeats its elements."""
    return math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
