"""A model with its optimizer and scheduler: one step, one evaluation, and the state of it all."""

import math
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.config.validation import with_batch_size
from hydra_optim.integrations.run import count_of_skips
from hydra_optim.integrations.weights import load_whole_weights
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.frozen_norms import FrozenNorms
from hydra_optim.optimizers.monitor import GroupsAndRules
from hydra_optim.optimizers.stages.norm_statistics import find_statistics
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.traits import traits_of
from hydra_optim.training import sharding
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.settings import TrainerSettings
from hydra_optim.training.tasks.task import Batch, Task
from hydra_optim.training.timetable import Timetable
from hydra_optim.training.trained import refuse_misfit

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    """Unlike an adapter's `Run`, it owns the loop, so no other trainer can undo the config."""

    def __init__(
        self, task: Task, cfg: DictConfig, settings: TrainerSettings, ranks: Ranks
    ) -> None:
        self.task, self.settings, self.ranks = task, settings, ranks
        self.model = task.model
        self.timetable = Timetable(settings, len(task.train_set))
        if settings.only_scores:  # no rule or schedule has to suit a run that takes no step
            cfg = hydra_optim.compose("group=none")
        cfg = with_batch_size(cfg, lambda: settings.examples_per_step)
        self.sharded = ranks.distributed and settings.strategy == "fsdp"

        self.plan = hydra_optim.resolve(self.model, cfg)
        if self.sharded:
            sharding.shard(self.model, ranks)  # first: an optimizer must hold the shards
        else:
            self.model.to(ranks.device)
        self.optimizer = hydra_optim.build_optimizer(self.model, cfg)
        self.scheduler = hydra_optim.build_scheduler(
            self.optimizer, cfg, self.timetable.steps or None, float(self.timetable.epoch) or None
        )
        self._monitor = GroupsAndRules(self.model, self.optimizer, every=None)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=settings.precision == "fp16")

        inner = innermost(self.optimizer)
        self._second_order = any(getattr(leaf, "is_second_order", False) for leaf in inner)
        self._needs_closure = any(traits_of(leaf).needs_closure for leaf in inner)
        self._schedule_free: list[Any] = [leaf for leaf in inner if hasattr(leaf, "eval")]
        self._refuse_what_cannot_work()

        self._parallel = self.model
        if ranks.distributed and not self.sharded:  # last: DDP must see what the rules froze
            self._parallel = DistributedDataParallel(
                self.model,
                process_group=ranks.group,
                find_unused_parameters=settings.find_unused_parameters,
            )
        self._forward = self._parallel
        if settings.compile:
            self._forward = cast(nn.Module, torch.compile(self._parallel))
        self._frozen_groups: list[str] | None = None

    def step(self, batches: list[Batch], measure: bool) -> tuple[float, dict[str, float]]:
        """The loss over all ranks and, if asked, diagnostics. A fatal loss changes nothing.

        Raises:
            FloatingPointError: After `grad_clip.max_skips` skipped steps in a row.
        """
        self._enter_training_mode()
        loss = self._backward(batches)
        if self.is_fatal(loss):
            return loss, {}
        if measure:
            self._monitor.measure_next()
        if self._needs_closure:
            self.optimizer.step(lambda: self._backward(batches))
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.scheduler.step()
        self.model.zero_grad()
        if not measure or self._monitor.grad_norm is None:  # the loss scaler can skip a step
            return loss, {}
        return loss, {"grad_norm": self._monitor.grad_norm, **self._monitor.metrics}

    def is_fatal(self, loss: float) -> bool:
        """Whether the run ends here. All ranks must ask."""
        if math.isfinite(loss):
            return False
        # The loss scaler would hide such steps from max_skips, and so skip for ever.
        if not self.plan._config.grad_clip.max_skips or self.scaler.is_enabled():
            return True
        are_finite = all(each.tensor.isfinite().all() for each in find_statistics(self.model))
        return not all(self.ranks.gather(are_finite))

    def skips(self) -> dict[str, float]:
        return count_of_skips(self.optimizer, self.plan._config)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        self.model.eval()
        self._frozen_groups = None
        with hydra_optim.eval_weights(self.optimizer), torch.no_grad(), self._autocast():
            scores = self.task.evaluate(self.model, batches)
        return self.ranks.first(lambda: scores)  # each rank has its own batch statistics

    def feed_plateau(self, scores: dict[str, float]) -> None:
        if self.scheduler.needs_metric:
            rising = self.scheduler.metric_modes == {"max"}
            self.scheduler.step(scores["val_accuracy" if rising else "val_loss"])

    def has_finite_weights(self) -> bool:
        """By their norms, so weights that are about to overflow fail too. All ranks must ask."""
        weights = (local(p.detach()) for p in self.model.parameters() if p.is_floating_point())
        return all(self.ranks.gather(all(each.float().norm().isfinite() for each in weights)))

    def evaluated_weights(self) -> dict[str, Any]:
        """The weights that the scores are of: an average, or Lookahead's slow ones, if any."""
        with hydra_optim.eval_weights(self.optimizer):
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
        fix = "Resume with the run's own model and data, or start a new run."
        refuse_misfit(self.model.state_dict(), state["model"], "resume: the checkpoint", fix)
        if self.sharded:
            load_whole_weights(self.model, state["model"], strict=True)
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

    def _refuse_what_cannot_work(self) -> None:
        name = " and ".join(type(leaf).__name__ for leaf in innermost(self.optimizer))
        if self.settings.precision == "fp16" and (self._second_order or self._needs_closure):
            fix = f"{name} cannot work with the loss scaling that fp16 needs. Use bf16."
            raise mistake("trainer.precision", "fp16", fix)
        if self._second_order and (self.settings.compile or self.ranks.distributed):
            raise ConfigError(
                f"optimizer: {name} needs second derivatives, which torch.compile, DDP and FSDP2 "
                "do not give. Run it in one process, with trainer.compile=false."
            )
