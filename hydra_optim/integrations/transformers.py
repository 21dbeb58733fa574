"""The adapter for the Hugging Face Trainer."""

import contextlib
import copy
import dataclasses
import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import has_length

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.integrations.run import (
    Run,
    freeze,
    hand_clipping_to_deepspeed,
    load_training_weights,
    takes_over_clipping,
)

__all__ = ["OptimMixin", "Trainer"]

TRAINING_WEIGHTS = "training_weights.pt"

# The arguments that the config replaces, and the key that does.
_REPLACED = {
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "optim": "optimizer",
    "lr_scheduler_type": "schedule",
    "warmup_steps": "schedule.warmup",
}


class OptimMixin(transformers.Trainer):
    """Makes any subclass of `transformers.Trainer` train as a config says. Name it first.

    Args:
        optim_cfg: The config, as for `build_optimizer`. The other arguments are the trainer's.
        log_updates: Whether logged steps are measured by a `Monitor`.

    Raises:
        ConfigError: For a mistake in the config, or a second optimizer or scheduler: in
            `optimizers`, `optimizer_cls_and_kwargs` or the DeepSpeed config.

    >>> class Seq2SeqTrainer(OptimMixin, transformers.Seq2SeqTrainer):
    ...     pass
    """

    model: nn.Module
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, optim_cfg: object, log_updates: bool = True, **kwargs: Any
    ) -> None:
        self.optim_cfg, self._log_updates = optim_cfg, log_updates
        self._optim_run: Run | None = None
        self._steps_per_epoch: int | None = None
        self._optim_logs: dict[str, float] = {}
        super().__init__(*args, **kwargs)
        self._refuse_other_optimizers()
        self._warn_of_replaced_arguments()
        self._clip_once()
        freeze(self.model, optim_cfg)  # FSDP1 wraps before the optimizer is made

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is None:
            model, cfg = self.model if model is None else model, self.optim_cfg
            if self.is_deepspeed_enabled:
                cfg = hand_clipping_to_deepspeed(cfg, self._deepspeed_config)
            self._optim_run = Run(model, model, cfg, self.is_world_process_zero())
            self.optimizer = self._optim_run.optimizer
        return self.optimizer

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader, *rest)
        self._steps_per_epoch = values[1] if has_length(dataloader) else None
        return values

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if (run := self._optim_run) is None:
            raise ConfigError(
                f"{type(self).__name__} made an optimizer of its own, so optim_cfg is not used. "
                "Remove its create_optimizer, or name OptimMixin first among its bases."
            )
        if self.lr_scheduler is None:
            self.lr_scheduler = run.schedule(num_training_steps, self._steps_per_epoch)
            self._created_lr_scheduler = True
            self._check_plateau(run.scheduler.metric_modes)
        self._check_private_api(run)
        run.begin(self.optimizer)
        return self.lr_scheduler

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        if self._optim_run:
            self._optim_run.end()
        return output

    def _prepare_inputs(self, inputs: Any) -> Any:
        """This comes between `model.train()` and the forward pass, whatever computes the loss."""
        if self._optim_run and self.model.training:
            self._optim_run.norms.hold(self._optim_run.optimizer)
            if self._log_updates and self._next_step_is_logged():
                self._optim_run.measure_next()
        return super()._prepare_inputs(inputs)

    def _next_step_is_logged(self) -> bool:
        step, strategy = self.state.global_step + 1, self.args.logging_strategy
        every = self.state.logging_steps if strategy == "steps" else self._steps_per_epoch
        if step == 1 and self.args.logging_first_step:
            return True
        return strategy != "no" and step % (every or math.inf) == 0

    def _get_learning_rate(self) -> float:
        if self._optim_run:  # the Trainer asks before it steps the scheduler
            self._optim_logs = self._optim_run.lrs()
        return super()._get_learning_rate()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs and self._optim_run:
            logs.update(self._optim_logs | self._optim_run.take_measurements())
        super().log(logs, *args, **kwargs)

    def _weights(self, evaluating: bool) -> AbstractContextManager[None]:
        run = self._optim_run
        return run.weights(evaluating) if run else contextlib.nullcontext()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights(evaluating=True):
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Given the optimizer, this would switch a schedule-free one a second time.
        optimizer, self.optimizer = self.optimizer, None
        try:
            with self._weights(evaluating=True):
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.optimizer = optimizer

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        if self._optim_run and self._optim_run.scheduler.needs_metric and not skip_scheduler:
            if self._monitor not in metrics:
                fix = f"the plateau schedule needs {self._monitor}. There are: {some(metrics, 8)}."
                raise mistake("metric_for_best_model", self.args.metric_for_best_model, fix)
            self._optim_run.scheduler.step(metrics[self._monitor])
        return metrics

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._weights(evaluating=True):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        run = self._optim_run
        with self._weights(evaluating=False):
            super()._save_optimizer_and_scheduler(output_dir)
            if run and run.has_eval_weights and not self._engine_saves_weights:
                saved = run.training_weights(every_rank=self.args.save_on_each_node)
                if self.args.should_save:
                    torch.save(saved, Path(output_dir, TRAINING_WEIGHTS))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if (path := Path(resume_from_checkpoint, TRAINING_WEIGHTS)).exists():
            load_training_weights(self.model, torch.load(path, "cpu", weights_only=True))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """With several ranks the Trainer reads the state onto the GPU, where a load copies it."""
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
        super()._load_best_model()
        if run and run.has_eval_weights and self.is_fsdp_enabled:  # DeepSpeed does this itself
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)

    @property
    def _engine_saves_weights(self) -> bool:
        """FSDP and DeepSpeed save the training weights again, and load those."""
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled)

    @property
    def _monitor(self) -> str:
        return "eval_" + (self.args.metric_for_best_model or "loss").removeprefix("eval_")

    @property
    def _deepspeed_config(self) -> dict[str, Any]:
        plugin = self.accelerator.state.deepspeed_plugin if self.is_deepspeed_enabled else None
        return plugin.hf_ds_config.config if plugin else {}

    def _refuse_other_optimizers(self) -> None:
        others = {
            "optimizers=": self.optimizer or self.lr_scheduler,
            "optimizer_cls_and_kwargs=": self.optimizer_cls_and_kwargs,
            "the DeepSpeed config's optimizer": self._deepspeed_config.get("optimizer"),
            "the DeepSpeed config's scheduler": self._deepspeed_config.get("scheduler"),
        }
        if given := [name for name, value in others.items() if value]:
            raise ConfigError(f"optim_cfg takes the place of {some(given)}. Remove that.")

    def _warn_of_replaced_arguments(self) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(self.args)}
        for name, key in _REPLACED.items():
            if (value := getattr(self.args, name)) != defaults[name]:
                value = getattr(value, "value", value)
                warn(f"{name}={value} in the training arguments is not used. Set {key} instead.")

    def _clip_once(self) -> None:
        limit = self.args.max_grad_norm
        asked = None if limit == type(self.args).max_grad_norm else limit
        if takes_over_clipping(self.optim_cfg, "max_grad_norm", asked):
            self.args = copy.copy(self.args)  # the user's may serve another trainer
            self.args.max_grad_norm = 0.0

    def _check_private_api(self, run: Run) -> None:
        private_api.check("trainer_steps")
        private_api.check("trainer_restart")
        if self.args.world_size > 1:
            private_api.check("trainer_resume")
        if run.scheduler.needs_metric:
            private_api.check("trainer_plateau")
        if run.has_eval_weights:
            private_api.check("trainer_checkpoints")
            if self.is_fsdp_enabled and self.args.load_best_model_at_end:
                private_api.check("trainer_fsdp_best")

    def _check_plateau(self, modes: set[str]) -> None:
        if modes and self.args.eval_strategy == "no":
            warn(
                "schedule.kind=plateau follows evaluations, and there are none. Set eval_strategy."
            )
        better = "max" if self.args.greater_is_better else "min"
        if wrong := modes - {better}:
            warn(
                f"schedule.mode={wrong.pop()}, but the Trainer takes {self._monitor} to be best at "
                f"its {better}. Set schedule.mode, metric_for_best_model or greater_is_better."
            )


class Trainer(OptimMixin):
    """`transformers.Trainer` with one more argument, `optim_cfg`. See `OptimMixin`.

    >>> import hydra_optim, tempfile
    >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True)
    >>> trainer = Trainer(nn.Linear(2, 2), args, optim_cfg=hydra_optim.compose("schedule=cosine"))
    """
