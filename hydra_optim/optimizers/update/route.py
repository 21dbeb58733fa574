"""The one route of every update: batches of like tensors ─► algorithm × back end."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import by_kind
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.attachment import Attachment, attachment_of
from hydra_optim.optimizers.checks import graphs
from hydra_optim.optimizers.groups import (
    Closure,
    Group,
    evaluate,
    followed_by,
    gradients,
    parameters,
    random_bits_for,
)
from hydra_optim.optimizers.stages.master_weights import MastersInPlace, masters_for
from hydra_optim.optimizers.step_inputs import DueCopies, StepInputs
from hydra_optim.optimizers.update import chained, class_step, matrices, muon_by_class
from hydra_optim.optimizers.update.algorithms import Algorithm, algorithm_of
from hydra_optim.optimizers.update.backends import Backend, choose_backends
from hydra_optim.optimizers.update.batches import Batch, gather
from hydra_optim.optimizers.update.rounding import rounding_under, state_dtype
from hydra_optim.planning.traits import traits_of

OwnStep = Callable[[Closure | None], Any]
"""Calls the class's `step` with this closure, and whatever else the user passed."""
FitMoments = Callable[[Batch, str, torch.dtype], object]


@dataclasses.dataclass
class Update:
    """One step of one optimizer. It has no attachment if a `fused_*` factory was called by hand."""

    optimizer: Optimizer
    inputs: StepInputs
    own_step: OwnStep = evaluate
    """Our own classes have no step, and so only evaluate the closure."""

    def __post_init__(self) -> None:
        self.attachment: Attachment | None = attachment_of(self.optimizer)
        self.facts = self.attachment.facts if self.attachment else None
        self.algorithm = algorithm_of(self.optimizer)
        self.rounding = "nearest"
        if self.attachment and self.facts and self.facts.half_dtypes:
            self.rounding = rounding_under(self.attachment.rounding, self.algorithm)

    def run(self, closure: Closure | None) -> Any:
        if self.algorithm is None:
            return self._run_unknown_class(closure)
        loss = evaluate(closure)
        with torch.no_grad(), self._masters_in_place():
            self._run_batches(self.algorithm)
        return loss

    def _masters_in_place(self) -> contextlib.AbstractContextManager[MastersInPlace | None]:
        """Put the masters in place of the weights, unless C or Triton can take both in one pass."""
        if self.rounding != "master":
            return contextlib.nullcontext()
        devices = {kind[0].device for kind in by_kind(parameters(self.optimizer))}
        has_passes = self.algorithm and self.algorithm.passes
        if has_passes and "reference" not in map(kernels.backend_on, devices):
            return contextlib.nullcontext()
        return MastersInPlace(self.optimizer)

    def _run_unknown_class(self, closure: Closure | None) -> Any:
        """Run the class's step. It gets the closure, which it may need to call several times."""
        with contextlib.ExitStack() as stack:
            masters = stack.enter_context(self._masters_in_place())

            def prepare() -> None:
                batches = gather(self.optimizer) if class_step.needs_checks(self.optimizer) else []
                for batch in batches:
                    batch.may_cast = traits_of(self.optimizer).fused_flag == "sgd"
                unfused = [g for batch in batches for g in class_step.fit_to_class(batch, None)]
                stack.enter_context(self._around_class(batches, unfused))

            if closure is not None:
                closure = masters.around(closure) if masters else closure
                return self.own_step(followed_by(closure, prepare))
            with torch.no_grad():
                prepare()
            return self._step_class()

    @torch.no_grad()
    def check(self) -> None:
        """Raise now whatever the step would refuse."""
        if self.algorithm and self.rounding != "master":  # which converts any state
            # A moment that was made here would hide from the step that it is the first.
            self._choose_and_check(self.algorithm, Batch.fit_moments)

    def _choose_and_check(
        self, algorithm: Algorithm, fit: FitMoments
    ) -> tuple[list[tuple[Batch, Backend]], list[Group]]:
        """Each batch with its back end, and the groups that must go unfused. No weight moves."""
        batches = gather(self.optimizer, algorithm.options)
        if algorithm.by_matrix:
            batches = matrices.sort_out(batches, by_class=algorithm.passes is None)
        backends = choose_backends(batches, algorithm, self.rounding, self.inputs.has_work)
        if set(backends) - {Backend.CLASS} and graphs.is_capturing():
            raise graphs.refusal("its present lr, random bits and addresses")
        chosen, unfused = list(zip(batches, backends, strict=True)), []
        for batch, backend in chosen:
            batch.may_cast = not algorithm.refuses_cast or self._has_rounded()
            if backend is Backend.CLASS:
                unfused += class_step.fit_to_class(batch, algorithm)
            elif backend is not Backend.MATRICES:
                self._fit_to_kernels(batch, algorithm, fit)
        return chosen, unfused

    def _run_batches(self, algorithm: Algorithm) -> None:
        chosen, unfused = self._choose_and_check(algorithm, Batch.moments)
        batches = [batch for batch, _ in chosen]
        for_class = [batch for batch, backend in chosen if backend is Backend.CLASS]
        if len(for_class) == len(batches):  # also with no gradients: a class may count such steps
            if not algorithm.is_ours:
                with self._around_class(for_class, unfused):
                    self._step_class()
            return
        if algorithm.counts_on_host and self._is_skipped():
            return
        if algorithm.over_all_batches:
            self.inputs = algorithm.over_all_batches(self.optimizer, batches, self.inputs)
        for batch, backend in chosen:
            if backend is not Backend.CLASS:
                self._step_batch(batch, algorithm, backend)
        if for_class:
            left = {id(weight) for batch in for_class for weight in batch.weights}
            groups = self.optimizer.param_groups
            shown = [(g, {"params": [w for w in g["params"] if id(w) in left]}) for g in groups]
            with class_step.changed(shown), self._around_class(for_class, unfused):
                self._step_class()

    def _has_rounded(self) -> bool:
        """Whether we have chosen the state's dtype, and so may cast the state with the weight."""
        return self.rounding == "master" or bool(self.attachment and self.attachment.rounding_step)

    def _fit_to_kernels(self, batch: Batch, algorithm: Algorithm, fit: FitMoments) -> None:
        if not algorithm.takes_sparse:
            batch.refuse_sparse_grads()
        if not batch.has_usual_grads:
            batch.check_grad_shapes()
        dtype = state_dtype(batch.dtype, self.rounding)
        for key in algorithm.moment_keys(batch.group):
            if algorithm.by_matrix:
                batch.fit_moments(key, dtype)
            else:  # however it rounds, a square must not underflow
                fit(batch, key, kernels.moment_dtype(dtype) if key == "exp_avg_sq" else dtype)

    def _step_batch(self, batch: Batch, algorithm: Algorithm, backend: Backend) -> None:
        if backend is Backend.MATRICES:
            assert self.facts is not None
            if self._scale_now(batch.given_grads):
                muon_by_class.step(batch, self.facts.sharding)
        elif backend is Backend.MUON:
            assert algorithm.passes is not None
            if self._scale_now(batch.grads):
                algorithm.passes(batch, self._precision(batch))
        elif backend is Backend.TORCH:
            assert algorithm.on_torch is not None
            if not algorithm.is_ours or chained.can_skip(self.optimizer):
                divisor, skip = self.inputs.grad_scale, self.inputs.found_inf
                algorithm.on_torch(batch, batch.on_device(divisor), batch.on_device(skip))
            elif self._scale_now(batch.grads):
                algorithm.on_torch(batch, None, None)
        else:
            assert algorithm.passes is not None
            algorithm.passes(batch, self._extras(batch))
        if backend is Backend.TORCH or batch.params is not batch.weights:
            # torch's fused kernels do not tell autograd, and ours tell only a DTensor's part.
            torch.autograd.graph.increment_version(batch.weights)

    def _extras(self, batch: Batch) -> kernels.Extras:
        """What our kernels do in the same pass as the update."""
        inputs, ids = self.inputs, list(map(id, batch.weights))
        slow: list[Tensor] = []
        averages: list[Tensor] = []
        if inputs.shared.isdisjoint(ids):
            slow = _take(inputs.slow, ids, batch)
            # The average comes after the sync, so it can be taken here only if that is.
            if inputs.slow.copies.keys().isdisjoint(ids):
                averages = _take(inputs.averages, ids, batch)
        return dataclasses.replace(
            self._precision(batch),
            divisor=inputs.grad_scale,
            skip=inputs.found_inf,
            slow=slow,
            alpha=inputs.slow.share,
            averages=averages,
            average_weight=inputs.averages.share,
        )

    def _precision(self, batch: Batch) -> kernels.Extras:
        """The masters or the random bits that let small updates reach half-precision weights."""
        rounding, masters = None, []
        if batch.dtype in HALF and self.rounding == "master":
            masters = masters_for(batch.weights, batch.entries)
            masters = masters if batch.params is batch.weights else list(map(local, masters))
        elif batch.dtype in HALF and self.rounding == "stochastic":
            assert self.attachment is not None
            step = self.attachment.rounding_step + 1
            rounding = random_bits_for(batch.weights, batch.groups, step)
        return kernels.Extras(rounding=rounding, masters=masters)

    def _around_class(
        self, batches: list[Batch], unfused: list[Group]
    ) -> contextlib.AbstractContextManager[None]:
        flags = self.facts.class_flags if self.facts else {}
        return class_step.around_class(self.optimizer, batches, unfused, flags)

    def _step_class(self) -> Any:
        scale = self.inputs.grad_scale
        if scale is not None and class_step.can_hand_over(self.optimizer, scale):
            with class_step.scale_handed_over(self.optimizer, self.inputs):
                return self.own_step(None)
        return self.own_step(None) if scale is None or self._scale_now(None) else None

    def _scale_now(self, grads: list[Tensor] | None) -> bool:
        """Scale the gradients, for a back end that cannot. Returns False if the step is skipped."""
        if self._is_skipped():
            return False
        if (scale := self.inputs.grad_scale) is not None:
            foreach.scale_(grads or gradients(self.optimizer), scale.reciprocal())
        return True

    def _is_skipped(self) -> bool:
        return self.inputs.found_inf is not None and bool(self.inputs.found_inf)


def _take(due: DueCopies, ids: list[int], batch: Batch) -> list[Tensor]:
    if not (due and all(map(due.copies.__contains__, ids))):
        return []
    copies = list(map(due.copies.pop, ids))
    return copies if batch.params is batch.weights else list(map(local, copies))
