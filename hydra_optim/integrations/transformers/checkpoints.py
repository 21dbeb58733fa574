"""Which weights the Trainer evaluates, saves and loads."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hydra_optim.integrations.run import Run
from hydra_optim.integrations.transformers.arguments import temporarily_set
from hydra_optim.integrations.transformers.outside import OutsideParameters
from hydra_optim.integrations.weights import (
    load_training_weights,
    training_weights,
    weights_on_host,
)

TRAINING_WEIGHTS = "training_weights.pt"
OUTSIDE_WEIGHTS = "outside_weights.pt"


class Checkpoints(transformers.Trainer):
    """The part of `OptimMixin` that evaluates and saves the evaluation weights."""

    model: nn.Module
    optimizer: Any
    lr_scheduler: Any
    _optim_run: Run | None = None
    _outside: OutsideParameters
    _loads_best = False

    def _weights(self, evaluating: bool) -> AbstractContextManager[None]:
        run = self._optim_run
        return run.weights(evaluating) if run else contextlib.nullcontext()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights(evaluating=True):
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Given the optimizer, this would switch a schedule-free one a second time.
        with temporarily_set(self, optimizer=None), self._weights(evaluating=True):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._weights(evaluating=True):
            super().save_model(*args, **kwargs)

    def _tell_of_save(self, tell_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What a callback adds to a checkpoint must be of the same weights."""
        if (run := self._optim_run) is None:
            return tell_callbacks(*args, **kwargs)
        with run.weights(evaluating=True), run.before_state_is_read(lambda: run.switch(False)):
            return tell_callbacks(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        run = self._optim_run
        with self._weights(evaluating=False):
            super()._save_optimizer_and_scheduler(output_dir)
            if run and run.has_eval_weights and not self._engine_saves_weights:
                saved = training_weights(run.root, every_rank=self.args.save_on_each_node)
                if self.args.should_save:
                    torch.save(saved, Path(output_dir, TRAINING_WEIGHTS))
            if self._outside:
                self._save_outside(Path(output_dir, OUTSIDE_WEIGHTS))

    def _save_outside(self, path: Path) -> None:
        saved = {"training": weights_on_host(self._outside.module.state_dict())}
        if self._optim_run and self._optim_run.has_eval_weights:
            with self._weights(evaluating=True):
                saved["evaluation"] = weights_on_host(self._outside.module.state_dict())
        if self.args.should_save:
            torch.save(saved, path)

    def _load_outside(self, checkpoint: str | None, kind: str) -> None:
        if checkpoint and self._outside and (path := Path(checkpoint, OUTSIDE_WEIGHTS)).exists():
            saved = torch.load(path, "cpu", weights_only=True)
            self._outside.module.load_state_dict(saved.get(kind, saved["training"]))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        path = Path(resume_from_checkpoint, TRAINING_WEIGHTS)
        if path.exists() and not self._loads_best:  # some subclasses load the best model by this
            load_training_weights(self.model, torch.load(path, "cpu", weights_only=True))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """With several ranks the Trainer reads the state onto the GPU, where a load copies it."""
        self._load_outside(checkpoint, "training")
        usual: Any = super()._load_optimizer_and_scheduler
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if (
            checkpoint is None
            or self.args.world_size == 1
            or self.args.device.type == "xla"
            or self._engine_saves_weights
            or usual.__func__ is not transformers.Trainer._load_optimizer_and_scheduler
            or not all(file.is_file() for file in files)
        ):
            usual(checkpoint)
            return
        # Mapped, so that the ranks of a node share one copy in the host's memory.
        self.optimizer.load_state_dict(torch.load(files[0], "cpu", weights_only=True, mmap=True))
        self.lr_scheduler.load_state_dict(torch.load(files[1], "cpu", weights_only=True))

    def _load_best_model(self) -> None:
        if (run := self._optim_run) and not self._engine_saves_weights:
            run.end()  # so that it sees the load: these are evaluation weights already
        with temporarily_set(self, _loads_best=True):
            super()._load_best_model()
        self._load_outside(self.state.best_model_checkpoint, "evaluation")
        if run and run.has_eval_weights and self.is_fsdp_enabled:  # DeepSpeed does this itself
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)

    @property
    def _engine_saves_weights(self) -> bool:
        """FSDP and DeepSpeed save the training weights again, and load those."""
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled)
