"""Muon (Jordan et al. 2024), with the options and the state of timm's and torch's classes.

    M ← β M + (1 - β) G
    O ← NewtonSchulz(M), or with Nesterov NewtonSchulz(β M + (1 - β) G)
    W ← (1 - lr decay) W - lr scale O

The first and the last line work element by element, so each rank does them on its own shard. Only
the second needs whole matrices, which one rank each gets. `matrices.py` deals them out.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels, private_api
from hydra_optim.kernels import Extras
from hydra_optim.kernels.rounding import widened
from hydra_optim.optimizers.attachment import attached_to
from hydra_optim.optimizers.groups import USE_MUON, Entry, Group
from hydra_optim.optimizers.update import matrices
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.optimizers.update.matrices import Round
from hydra_optim.optimizers.update.writer import ByRow, Writer
from hydra_optim.planning.muon import FALLBACK, shape_factor
from hydra_optim.planning.traits import traits_of

OPTIONS = (
    *("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps", "adjust_lr_fn"),
    # The rest are timm's alone. Its older versions have `adamw_lr`.
    *("safety_factor", "scale_eps", "conv_mode", "normalize_spatial", "algo", "betas"),
    *("fallback_lr_scale", "adamw_lr", FALLBACK, USE_MUON),
)
UNSUPPORTED = ("capturable", "verbose", "differentiable")
MOMENTUM, AVERAGE, SQUARE = MOMENTS = "momentum_buffer", "exp_avg", "exp_avg_sq"
PRECISION = torch.bfloat16
"""The dtype of the Newton-Schulz iteration, whatever the weights' is."""

_PRESETS = "timm.optim.muon:_COEFFICIENTS"
_HOST = torch.device("cpu")
Coefficients = list[tuple[float, float, float]]


def step(batch: Batch, extras: Extras) -> None:
    """Step one batch. From `extras` it uses only the rounding and the masters."""
    group, writer = batch.group, Writer(batch, extras)
    if batch.falls_back:
        _note_choice(batch)
        _own_adamw(batch, extras, writer)
        return
    facts = attached_to(batch.optimizer).facts
    assert facts is not None
    coefficients = _coefficients(batch.optimizer, group)
    rounds = matrices.rounds(batch, facts.sharding)
    _note_choice(batch)
    steps = batch.scalars("step", _HOST).add_(1) if group.get("algo") == "adamuon" else None
    for each in rounds:
        _step_round(batch, each, writer, coefficients, steps)


def _step_round(
    batch: Batch, this: Round, writer: Writer, coefficients: Coefficients, steps: Tensor | None
) -> None:
    group, beta = batch.group, float(batch.group["momentum"])
    grads = {row: batch.grads[row] for row in this.cuts}
    updates = {}
    for row, moment in writer.lerp_(MOMENTUM, grads, 1 - beta).items():
        ahead = grads[row].to(moment.dtype).lerp(moment, beta) if group["nesterov"] else moment
        updates[row] = ahead.to(PRECISION, copy=True, memory_format=torch.contiguous_format)

    with this.owners.whole(this.pieces, this.parts(updates), this.ranks) as mine:
        stacks = [this.cuts[this.pieces[at].row].matrices(mine[at], group) for at in mine]
        _orthogonalise_(stacks, group, coefficients)

    if steps is not None:
        updates = _adamuon(this, updates, group, writer, steps)
    writer.descend_(updates, _scales(batch, this, updates))


def newton_schulz(x: Tensor, coefficients: Coefficients) -> Tensor:
    """Takes the singular values of a stack of wide matrices from (0, 1] to about 1.

    It may overwrite `x`. The buffers are used again, since a CPU pays for each fresh page.
    """
    if x.is_cpu and not cpu_multiplies_bf16():
        x = x.float()
    gram = x.new_empty((*x.shape[:2], x.shape[1]))
    polynomial, spare = torch.empty_like(gram), torch.empty_like(x)
    for a, b, c in coefficients:
        _round_(torch.bmm(x, x.mT, out=gram))  # A = X Xᵀ
        _round_(torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial))  # B = b A + c A²
        _round_(torch.baddbmm(x, polynomial, x, beta=a, out=spare))  # X = a X + B X
        x, spare = spare, x
    return x


def cpu_multiplies_bf16() -> bool:
    """Without AVX-512, torch's product of bf16 matrices is up to 60 times slower than fp32's."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _round_(product: Tensor) -> None:
    """Round an fp32 product as a bf16 product is rounded. Only the order of its sums differs."""
    if product.dtype != PRECISION:
        product.copy_(product.to(PRECISION))


def _orthogonalise_(stacks: list[Tensor], group: Group, coefficients: Coefficients) -> None:
    for eps, alike in _of_one_shape(stacks, group):
        results = newton_schulz(_normalised_(_joined(alike), eps, group), coefficients)
        for stack, result in zip(alike, results.split(list(map(len, alike))), strict=True):
            stack.copy_(result)
        del results, result  # before the next are made


def _joined(stacks: list[Tensor]) -> Tensor:
    """Join stacks of matrices. On a CPU, `torch.cat` takes twice as long for transposed ones."""
    counts = list(map(len, stacks))
    joined = stacks[0].new_empty((sum(counts), *stacks[0].shape[1:]))
    for room, stack in zip(joined.split(counts), stacks, strict=True):
        room.copy_(stack)
    return joined


def _normalised_(x: Tensor, eps: float, group: Group) -> Tensor:
    """Divide each matrix by its Frobenius norm, which bounds its singular values."""
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) * group.get("safety_factor", 1)
    return x.div_(norms.add_(eps) if group.get("scale_eps") else norms.clamp_(min=eps))


def _of_one_shape(stacks: list[Tensor], group: Group) -> Iterator[tuple[float, list[Tensor]]]:
    """Lists of equal shapes, with their eps. Tall matrices are transposed, for a smaller X Xᵀ."""
    shapes: dict[tuple[float, torch.Size], list[list[Tensor]]] = {}
    sizes: dict[tuple[float, torch.Size], int] = {}
    for stack in stacks:
        _, rows, columns = stack.shape
        eps = group["eps"] * ((columns / rows) ** 0.5 if group.get("scale_eps") else 1)
        wide = stack.mT if rows > columns else stack
        key = eps, wide.shape[1:]
        if key not in sizes or sizes[key] + wide.numel() > matrices.ROUND:
            shapes.setdefault(key, []).append([])
            sizes[key] = 0
        shapes[key][-1].append(wide)
        sizes[key] += wide.numel()
    return ((eps, alike) for (eps, _), lists in shapes.items() for alike in lists)


def _scales(batch: Batch, this: Round, updates: ByRow) -> dict[int, float]:
    """Each weight's lr scale. A slice that needs another scale is multiplied here by the ratio."""
    group, is_timms = batch.group, traits_of(batch.optimizer).has_own_adamw
    scales: dict[int, float] = {}
    for piece in this.pieces:
        count, *sides = this.cuts[piece.row].matrices_shape(list(map(len, piece.box)), group)
        scale = shape_factor(is_timms, group, *sides)
        scale *= count**0.5 if _has_unit_norm(group) else 1
        scale *= count**-0.5 if group.get("normalize_spatial") else 1
        if (ratio := scale / scales.setdefault(piece.row, scale)) != 1:
            updates[piece.row] = updates[piece.row].to(widened(batch.dtype))
            this.owners.part(piece, updates[piece.row]).mul_(ratio)
    return scales


def _adamuon(this: Round, updates: ByRow, group: Group, writer: Writer, steps: Tensor) -> ByRow:
    """Si et al. 2025, arXiv:2507.11005: Adam's second moment, of the orthogonalised update."""
    beta2, eps, dtype = float(group["betas"][1]), group["eps"], widened(writer.state_dtype)
    updates = {row: update.to(dtype) for row, update in updates.items()}
    squares = writer.lerp_(SQUARE, {row: u.square() for row, u in updates.items()}, 1 - beta2)
    for row, square in squares.items():
        bias = 1 if _has_unit_norm(group) else 1 - beta2 ** steps[row].double()
        updates[row].div_((square.to(dtype) / bias).sqrt_().add_(eps))
    if _has_unit_norm(group):
        parts = this.parts(updates)
        for part, norm in zip(parts, this.owners.norms(parts).add_(eps), strict=True):
            part.div_(norm)
    return updates


def _has_unit_norm(group: Group) -> bool:
    return (group.get("algo"), group["adjust_lr_fn"]) == ("adamuon", "match_rms_adamw")


def _own_adamw(batch: Batch, extras: Extras, writer: Writer) -> None:
    """What timm's class does with a tensor that it does not orthogonalise."""
    group, (beta1, beta2) = batch.group, map(float, batch.group["betas"])
    lr = batch.each("adamw_lr") if "adamw_lr" in group else batch.each("lr")
    lr = lr * group.get("fallback_lr_scale", 1)
    steps = batch.scalars("step", _HOST).add_(1)
    if not group["nesterov"] and (extras.rounding or extras.masters):
        columns = batch.params, batch.grads, writer.moments(AVERAGE), writer.moments(SQUARE)
        numbers: Any = {"lr": lr, "betas": (beta1, beta2), "eps": group["eps"], "decoupled": True}
        kernels.adam_(*columns, steps, **numbers, weight_decay=writer.decays, extras=extras)
        return
    writer.lrs, dtype = lr, widened(batch.dtype)
    for row, count in enumerate(steps.double()):
        grad = batch.grads[row].to(dtype)
        average = writer.lerp_(AVERAGE, {row: grad}, 1 - beta1)[row].to(dtype)
        ahead = average.lerp(grad, 1 - beta1) if group["nesterov"] else average
        square = writer.lerp_(SQUARE, {row: grad.square()}, 1 - beta2)[row].to(dtype)
        size = (square / (1 - beta2**count)).sqrt_().add_(group["eps"])
        writer.descend_({row: (ahead / size).div_(1 - beta1**count)}, {row: 1.0})


def _note_choice(batch: Batch) -> None:
    for entry in batch.entries if traits_of(batch.optimizer).has_own_adamw else ():
        if entry.get(USE_MUON) is False and not batch.falls_back:  # it is now split
            for key in entry.keys() & {"step", AVERAGE, SQUARE}:
                del entry[key]
        entry[USE_MUON] = not batch.falls_back


def blank_entries(optimizer: Optimizer, dtypes: dict[Tensor, torch.dtype]) -> dict[Tensor, Entry]:
    """The state that a first step would make for these weights, in these dtypes, but all 0."""
    cuts, entries = matrices.cuts_in(optimizer, optimizer.param_groups), {}
    for group in optimizer.param_groups:
        for weight in filter(dtypes.__contains__, group["params"]):
            is_adams = matrices.falls_back(optimizer, group, weight, cuts[id(weight)], {})
            keys = [AVERAGE if is_adams else MOMENTUM]
            entry: Entry = {USE_MUON: not is_adams} if traits_of(optimizer).has_own_adamw else {}
            if is_adams or group.get("algo") == "adamuon":
                entry["step"] = torch.zeros((), device=_HOST)
                keys.append(SQUARE)
            entries[weight] = entry | {
                k: torch.zeros_like(weight, dtype=dtypes[weight]) for k in keys
            }
    return entries


def _coefficients(optimizer: Optimizer, group: Group) -> Coefficients:
    """One triple for each iteration. A short list goes on with its last."""
    triples = [group["ns_coefficients"]]
    if traits_of(optimizer).has_own_adamw:
        from timm.optim.muon import resolve_ns_coefficients

        triples = resolve_ns_coefficients(triples[0], private_api.optional(_PRESETS))
    return [triples[min(index, len(triples) - 1)] for index in range(group["ns_steps"])]


@functools.cache
def _is_our_adamuon() -> bool:
    """Whether timm's AdaMuon scales as ours does. Version 1.0.26 differs for convolutions."""
    from timm.optim.muon import get_adamuon_lr_scale

    return bool(get_adamuon_lr_scale(torch.Size([4, 1, 1]))[0] == 0.2 * 4**0.5)


def unknown_option(optimizer: Optimizer) -> str | None:
    """An option, or a value of one, that only a later version of the class has."""
    is_timms = traits_of(optimizer).has_own_adamw
    if unknown := optimizer.defaults.keys() - {"lr", "weight_decay", *OPTIONS, *UNSUPPORTED}:
        return min(unknown)
    if is_timms and not private_api.check("muon_coefficients"):
        return "ns_coefficients"
    for group in optimizer.param_groups:
        for key, known in (("algo", ("muon", "adamuon")), ("conv_mode", ("flatten", "batched"))):
            if group.get(key, known[0]) not in known:
                return key
        if group.get("algo") == "adamuon" and not _is_our_adamuon():
            return "algo"
        try:
            shape_factor(is_timms, group, 1, 1)
        except KeyError:
            return "adjust_lr_fn"
    return None
