"""A model with its optimizer and scheduler: one step, one evaluation, and the state of it all."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers.frozen_norms import FrozenNorms
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.traits import traits_of
from hydra_optim.training import sharding
from hydra_optim.training.diagnostics import StepProbe
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.settings import TrainerSettings
from hydra_optim.training.tasks.task import Batch, Task

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    def __init__(
        self, task: Task, cfg: DictConfig, settings: TrainerSettings, ranks: Ranks
    ) -> None:
        self.task, self.settings, self.ranks = task, settings, ranks
        self.model = task.model
        self.sharded = ranks.distributed and settings.strategy == "fsdp"

        self.plan = hydra_optim.resolve(self.model, cfg)
        if self.sharded:
            sharding.shard(self.model, ranks)  # first: an optimizer must hold the shards
        else:
            self.model.to(ranks.device)
        self.optimizer = hydra_optim.build_optimizer(self.model, cfg)
        self.scheduler = hydra_optim.build_scheduler(self.optimizer, cfg, settings.max_steps)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=settings.precision == "fp16")

        inner = innermost(self.optimizer)
        self._second_order = any(getattr(leaf, "is_second_order", False) for leaf in inner)
        self._needs_closure = any(traits_of(leaf).needs_closure for leaf in inner)
        self._schedule_free: list[Any] = [leaf for leaf in inner if hasattr(leaf, "eval")]
        self._refuse_what_cannot_work()

        self._parallel = self.model
        if ranks.distributed and not self.sharded:  # last: DDP must see what the rules froze
            self._parallel = DistributedDataParallel(
                self.model, find_unused_parameters=settings.find_unused_parameters
            )
        self._forward = self._parallel
        if settings.compile:
            self._forward = cast(nn.Module, torch.compile(self._parallel))
        self._frozen_groups: list[str] | None = None

    def step(self, batches: list[Batch], measure: bool) -> tuple[float, dict[str, float]]:
        """The loss over all ranks and, if asked, diagnostics. A non-finite loss changes nothing."""
        self._enter_training_mode()
        loss = self._backward(batches)
        if not math.isfinite(loss):
            return loss, {}
        probe = None
        if measure:
            probe = StepProbe(self.optimizer, self.scaler.get_scale(), self.norm)
        if self._needs_closure:
            self.optimizer.step(lambda: self._backward(batches))
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.scheduler.step()
        self.model.zero_grad()
        return loss, probe.read() if probe else {}

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        self.model.eval()
        self._frozen_groups = None
        with self._evaluation_weights(), torch.no_grad(), self._autocast():
            scores = self.task.evaluate(self.model, batches)
        return self.ranks.first(lambda: scores)  # each rank has its own batch statistics

    def feed_plateau(self, scores: dict[str, float]) -> None:
        if self.scheduler.needs_metric:
            rising = self.scheduler.metric_modes == {"max"}
            self.scheduler.step(scores["val_accuracy" if rising else "val_loss"])

    @torch.no_grad()
    def norm(self, tensors: Iterable[torch.Tensor]) -> float:
        """The 2-norm of weights or gradients taken together, with the other ranks' shards."""
        squares = torch.zeros((), device=self.ranks.device)
        for tensor in tensors:
            part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            values = part.coalesce().values() if part.is_sparse else part
            if values.is_floating_point():
                wide = torch.promote_types(values.dtype, torch.float32)
                squares += torch.linalg.vector_norm(values, dtype=wide).square()
        return float((self.ranks.sum(squares) if self.sharded else squares).sqrt())

    def evaluated_weights(self) -> dict[str, Any]:
        """The weights that the scores are of: under Lookahead, the slow ones."""
        with self._evaluation_weights():
            return {
                name: value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
                for name, value in self._weights().items()
            }

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._weights(),
            "optimizer": (
                sharding.gather_optimizer(self.optimizer, self.ranks)
                if self.sharded
                else self.optimizer.state_dict()
            ),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _refuse_another_model(self.model.state_dict(), state["model"])
        if self.sharded:
            sharding.scatter_model(self.model, state["model"])
            sharding.scatter_optimizer(self.optimizer, state["optimizer"])
        else:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _weights(self) -> dict[str, Any]:
        return sharding.gather_model(self.model) if self.sharded else self.model.state_dict()

    def _backward(self, batches: list[Batch]) -> float:
        self.model.zero_grad()
        total = torch.zeros((), device=self.ranks.device)
        for batch in batches:
            with ExitStack() as stack:
                if isinstance(self._parallel, DistributedDataParallel) and batch is not batches[-1]:
                    stack.enter_context(self._parallel.no_sync())
                if self._second_order:  # the fused attention kernels have no second derivative
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                    stack.enter_context(warnings.catch_warnings())
                    # It warns of a reference cycle, which zero_grad breaks after each step.
                    warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph")
                with self._autocast():
                    loss = self.task.loss(self._forward, batch) / len(batches)
                self.scaler.scale(loss).backward(create_graph=self._second_order)
            total += loss.detach()
        return float(self.ranks.sum(total)) / self.ranks.count

    def _autocast(self) -> AbstractContextManager[object]:
        dtype = _DTYPES[self.settings.precision]
        return torch.autocast(self.ranks.device.type, dtype, enabled=dtype is not None)

    def _enter_training_mode(self) -> None:
        """Train, except that a norm layer whose parameters are frozen keeps its statistics too."""
        names = [group["name"] for group in self.optimizer.param_groups if group.get("frozen")]
        if names == self._frozen_groups:
            return
        self._frozen_groups = names
        for optimizer in self._schedule_free:
            optimizer.train()
        self.model.train()
        FrozenNorms(self.model).hold(self.optimizer)

    @contextmanager
    def _evaluation_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._schedule_free:
                optimizer.eval()
                stack.callback(optimizer.train)
            if hasattr(self.optimizer, "slow_weights"):
                stack.enter_context(self.optimizer.slow_weights())
            yield

    def _refuse_what_cannot_work(self) -> None:
        name = " and ".join(type(leaf).__name__ for leaf in innermost(self.optimizer))
        if self.settings.precision == "fp16" and (self._second_order or self._needs_closure):
            raise mistake("trainer.precision", "fp16", f"{name} cannot scale its loss. Use bf16.")
        if self._second_order and (self.settings.compile or self.ranks.distributed):
            raise ConfigError(
                f"optimizer: {name} needs second derivatives, which torch.compile, DDP and FSDP2 "
                "do not give. Run it in one process, with trainer.compile=false."
            )


def _refuse_another_model(own: dict[str, Any], saved: dict[str, Any]) -> None:
    def shape(weights: dict[str, Any], name: str) -> object:
        return tuple(getattr(weights[name], "shape", ())) if name in weights else "absent"

    different = [
        f"{name} is {shape(saved, name)} there and {shape(own, name)} here"
        for name in own | saved
        if shape(saved, name) != shape(own, name)
    ]
    if different:
        raise ConfigError(
            f"resume: the checkpoint is of another model: {some(different, 2)}. "
            "Resume with the run's own model and data, or start a new run."
        )
