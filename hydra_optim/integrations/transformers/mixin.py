"""Makes a Trainer build, check and step what the config describes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn
from transformers.trainer_utils import has_length

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import CURVE_KEYS, TIMED_KEYS, Curve, OptimConfig
from hydra_optim.config.validation import with_batch_size
from hydra_optim.integrations import clipping
from hydra_optim.integrations.run import Run, config_of, freeze, holds, plan_of
from hydra_optim.integrations.transformers import arguments
from hydra_optim.integrations.transformers.batches import LoaderBatch, batch_of, examples_per_step
from hydra_optim.integrations.transformers.checkpoints import Checkpoints
from hydra_optim.integrations.transformers.outside import OutsideParameters
from hydra_optim.integrations.transformers.own_optimizer import (
    OwnOptimizer,
    lost_scheduler,
    names_in,
    settings_read,
    with_names,
)
from hydra_optim.integrations.transformers.reports import Report
from hydra_optim.integrations.transformers.search import Search
from hydra_optim.optimizers.attachment import built_parts
from hydra_optim.optimizers.groups import parameters
from hydra_optim.schedules.lr_scheduler import Scheduler
from hydra_optim.selection.examples import Example, run_once


class OptimMixin(Checkpoints):
    """Makes a subclass of `transformers.Trainer` train with a config's optimizer and schedule.

    Name it first among the bases of your class. The config then takes the place of training
    arguments such as `learning_rate`, `weight_decay`, `optim` and `lr_scheduler_type`.

    Args:
        optim_cfg: The config, as for `build_optimizer`. The other arguments are the trainer's.
        log_updates: Whether to log each rule's gradient norm and update-to-weight ratio.
        example: A function that runs the model once, as for `resolve`. It is called when the
            trainer is made, so it must put its batch on the model's device.

    Raises:
        ConfigError: The config has a mistake, or another optimizer or scheduler is given too, in
            `optimizers`, `optimizer_cls_and_kwargs` or the DeepSpeed config. `train()` raises it
            if a method or callback has replaced the config's optimizer or scheduler.
            `hyperparameter_search` raises it for an argument that has no effect under the config.

    >>> import transformers
    >>> class Seq2SeqTrainer(OptimMixin, transformers.Seq2SeqTrainer):
    ...     pass
    """

    def __init__(
        self,
        *args: Any,
        optim_cfg: object,
        log_updates: bool = True,
        example: Example | None = None,
        **kwargs: Any,
    ) -> None:
        self.optim_cfg, self._log_updates = optim_cfg, log_updates
        self._optim_example = run_once(example)
        self._search, self._outside = Search(), OutsideParameters()
        self._optim_trial: Any = None
        self._optim_report: Report | None = None
        self._optim_scheduler: Scheduler | None = None
        self._steps_per_epoch: int | None = None
        self._optim_loader: LoaderBatch | None = None
        self._optim_logs: dict[str, float] = {}
        self._warned_of: set[str] = set()
        self._hidden: set[str] = set()  # the names in the methods that ours hide
        super().__init__(*args, **kwargs)
        self._refuse_other_optimizers(self.optimizer or self.lr_scheduler)
        self._check_arguments()
        self._ask_what_trains(self.model)
        # FSDP1 wraps before the build.
        freeze(self._outside.beside(self.model), optim_cfg, self._optim_example)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._optim_trial = args[1] if len(args) > 1 else kwargs.get("trial")
        handler = self.callback_handler
        with contextlib.ExitStack() as until_the_end:
            # Only here has every version wrapped and loaded everything, in each attempt and trial.
            begin = functools.partial(self._begin, handler.on_train_begin, until_the_end)
            save = functools.partial(self._tell_of_save, handler.on_save)
            until_the_end.enter_context(
                arguments.temporarily_set(handler, on_train_begin=begin, on_save=save)
            )
            try:
                output = super().train(*args, **kwargs)
            except BaseException:
                if self._optim_run:
                    self._optim_run.break_off()
                raise
        if self._optim_run:
            self._optim_run.end()
            self._check_length(self._optim_run)
        else:
            warn(
                f"optim_cfg was not used: the training loop of {type(self).__name__} never called "
                "create_optimizer. Give that loop the results of hydra_optim.build_optimizer and "
                "build_scheduler instead."
            )
        return output

    def _check_length(self, run: Run) -> None:
        done, planned = self.state.global_step, self.state.max_steps
        is_short = planned - done > max(1, 0.05 * planned) and not self.control.should_training_stop
        if (
            is_short
            and self._optim_scheduler
            and not run.schedule_fits(None, self._steps_per_epoch)
        ):
            warn(
                f"The schedule was laid out for {planned} steps, but the epochs ended after "
                f"{done}. Make the training data as long as an epoch really is, or use a schedule "
                "that needs no length, such as multistep with milestones in steps."
            )

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        model = self.model if model is None else model
        if (trial := self._optim_trial) is not None and self.hp_search_backend is not None:
            values = trial if isinstance(trial, dict) else self.hp_space(trial)
            unused, both = settings_read(self.args, self._hidden), self._outside.beside(model)
            self._search.begin_trial(
                values, self.args, self._sized_cfg, both, unused, self._optim_example
            )
        own = self._ask_what_trains(model)
        trained = self._outside.beside(model)
        if self.optimizer is None or self._is_outdated(trained):
            self._refuse_other_optimizers(None)
            cfg = self._cfg
            self._optim_report = Report(config_of(cfg))
            if self.is_deepspeed_enabled:
                cfg = clipping.hand_clipping_to_deepspeed(cfg, self._deepspeed_config)
                self._keep_ours_under_offload()
            self._optim_run = Run(
                model, trained, cfg, self.is_world_process_zero(), self._optim_example
            )
            self.optimizer, self._optim_scheduler = self._optim_run.optimizer, None
        if own.methods:
            self._warn_once(own.lost(self.args, plan_of(trained, self._cfg, self._optim_example)))
        return self.optimizer

    def _ask_what_trains(self, model: nn.Module) -> OwnOptimizer:
        own = OwnOptimizer.of(self, super().create_optimizer, config_of(self._cfg))
        self._hidden = names_in([*own.methods, super().create_scheduler])
        self._outside.find(self, model, own.groups, can_train=not self._engine_saves_weights)
        return own

    def _is_outdated(self, trained: nn.Module) -> bool:
        """The Trainer keeps its optimizer from one `train()` to the next, whatever has changed."""
        run, report = self._optim_run, self._optim_report
        if not (run and report and holds(self.optimizer, run.optimizer)):
            return False
        held = set(parameters(run.optimizer))
        has_more = any(p.requires_grad and p not in held for p in trained.parameters())
        is_stale = run.is_schedule_free and run.has_other_weights  # its state holds the old ones
        return has_more or is_stale or config_of(self._cfg) != report.config

    @property
    def _cfg(self) -> object:
        return self._search.config(self.args, self._sized_cfg)

    @property
    def _sized_cfg(self) -> object:
        return with_batch_size(self.optim_cfg, lambda: examples_per_step(self, self._optim_loader))

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader, *rest)
        self._steps_per_epoch = values[1] if has_length(dataloader) else None
        self._optim_loader = batch_of(dataloader)
        return values

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        run = self._our_run()
        if self.lr_scheduler is None:
            self._optim_scheduler = run.schedule(num_training_steps, self._steps_per_epoch)
            self.lr_scheduler, self._created_lr_scheduler = self._optim_scheduler, True
            self._check_plateau(self._optim_scheduler.metric_modes)
            if self._optim_scheduler.own_clock:
                fix = (
                    "the Trainer steps the scheduler after every step. Remove the key, and give "
                    "durations in steps or epochs. For one lr in each epoch, set schedule.every."
                )
                raise mistake("schedule.own_clock", True, fix)
        self._check_private_api(run)
        run.begin(self.optimizer)
        return self.lr_scheduler

    def _our_run(self) -> Run:
        if self._optim_run is None:
            raise ConfigError(
                f"{type(self).__name__} made an optimizer of its own, so optim_cfg is not used. "
                "Remove its create_optimizer, or name OptimMixin first among its bases."
            )
        return self._optim_run

    def _begin(
        self, tell_callbacks: Callable[..., Any], until_the_end: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Check that what will run is the plan, and let the callbacks report that."""
        run, report = self._our_run(), self._optim_report
        assert report is not None
        clips = self._check_arguments()
        self._warn_once(self._clipped_too_soon())
        other = self._other_scheduler(report.config)
        report.other_scheduler = other and type(other).__name__
        unused = settings_read(self.args, self._hidden)
        with report.in_place_of(self.args, unused, clips):
            control = tell_callbacks(*args, **kwargs)
        if clips:
            until_the_end.enter_context(arguments.temporarily_set(self.args, max_grad_norm=0.0))

        trainable = (*self.model.named_parameters(), *self._outside.module.named_parameters())
        run.refuse_another_optimizer(self.optimizer)
        run.warn_of_untrained(dict(trainable))
        self._other_scheduler(report.config)
        self._warn_once(lost_scheduler(self.args, super().create_scheduler, report.config))
        run.begin(self.optimizer)
        self._catch_up()
        self._outside.begin()
        report.begin(run.optimizer)
        return control

    def _check_arguments(self) -> bool:
        """Returns whether the config clips, and so the Trainer must not."""
        cfg, settled = self._cfg, self._search.settled(self.args, self.optim_cfg)
        self._warn_once(arguments.unused(self.args, config_of(cfg), settled))
        limit = self.args.max_grad_norm
        quiet = {f"max_grad_norm={limit}", "max_grad_norm"} & (self._warned_of | settled)
        asked = None if quiet or limit == type(self.args).max_grad_norm else limit
        if clips := clipping.takes_over_clipping(cfg, "max_grad_norm", asked):
            self._warned_of.add(f"max_grad_norm={limit}")
        return clips

    def _clipped_too_soon(self) -> Iterable[str]:
        if self.is_deepspeed_enabled:
            return clipping.clipped_too_soon_by_deepspeed(self._cfg, self._deepspeed_config)
        return clipping.clipped_too_soon(
            self._cfg, "max_grad_norm", self.args.max_grad_norm, "norm"
        )

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned_of:
                self._warned_of.add(message)
                warn(message)

    def _other_scheduler(self, config: OptimConfig) -> Any:
        """A scheduler that is not ours may run only if the config has no work for ours."""
        stepped, ours = self.lr_scheduler, self._optim_scheduler
        inside = [stepped, *getattr(stepped, "__dict__", {}).values()]
        inside += [each for value in inside if isinstance(value, list | tuple) for each in value]
        if ours is not None and any(each is ours for each in inside):
            return None
        if _needs_scheduler(config):
            raise ConfigError(
                f"The trainer would step {type(stepped).__name__} in place of the schedule that "
                "the config describes. Remove the method, callback or line that sets lr_scheduler."
            )
        self._optim_scheduler = None
        return stepped

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """So that a run of the plain Trainer goes on under any rules."""
        ours = self._optim_run.optimizer if self._optim_run else None
        with contextlib.ExitStack() as stack:
            # Another library's wrapper may have no hooks.
            if checkpoint and ours and built_parts(ours) and not self._engine_saves_weights:
                both, make = self._outside.beside(self.model), super().create_optimizer
                stack.enter_context(
                    ours.register_load_state_dict_pre_hook(
                        lambda _, saved: with_names(self, make, both, saved)
                    )
                )
            super()._load_optimizer_and_scheduler(checkpoint)

    def _catch_up(self) -> None:
        """From a checkpoint of the model alone, the Trainer goes on and its scheduler does not."""
        scheduler, step = self._optim_scheduler, self.state.global_step
        if scheduler and step and not scheduler.last_epoch:
            for _ in range(step):  # a load would be held against the new optimizer's step
                scheduler.step()
            warn(
                f"This checkpoint has no optimizer state. The schedule goes on from step {step}, "
                "but momentum and averages start again. To resume exactly, save with "
                "save_only_model=False."
            )

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._outside and self._optim_run:
            self._warn_once(self._outside.before(self.state.global_step, self._optim_run.optimizer))
        loss = super().training_step(*args, **kwargs)
        if self._outside and self.accelerator.sync_gradients:
            self._outside.average_gradients()
        return loss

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
        """The Trainer would give the first group's, which is often one that a rule has changed."""
        if not (self._optim_run and self._optim_report):
            return super()._get_learning_rate()
        self._optim_logs = self._optim_run.lrs()  # the Trainer asks before it steps the scheduler
        lr = self._optim_report.learning_rate(self._optim_run.optimizer.param_groups)
        return super()._get_learning_rate() if lr is None else lr

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs and self._optim_run:
            logs.update(self._optim_logs | self._optim_run.take_measurements())
        super().log(logs, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            report = self._optim_report or Report(config_of(self._cfg))
            optimizer = self._optim_run.optimizer if self._optim_run else None
            report.correct_card(Path(self.args.output_dir or "", "README.md"), optimizer)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        if (scheduler := self._optim_scheduler) and scheduler.needs_metric and not skip_scheduler:
            if self._monitor not in metrics:
                fix = (
                    f"the plateau schedule needs {self._monitor}, but the evaluation gives only "
                    f"{some(metrics, 8)}."
                )
                raise mistake("metric_for_best_model", self.args.metric_for_best_model, fix)
            scheduler.step(metrics[self._monitor])
        return metrics

    @property
    def _monitor(self) -> str:
        return "eval_" + (self.args.metric_for_best_model or "loss").removeprefix("eval_")

    @property
    def _deepspeed_config(self) -> dict[str, Any]:
        plugin = self.accelerator.state.deepspeed_plugin if self.is_deepspeed_enabled else None
        return plugin.hf_ds_config.config if plugin else {}

    def _refuse_other_optimizers(self, optimizers: object) -> None:
        others = {
            "optimizers=": optimizers,
            "optimizer_cls_and_kwargs=": self.optimizer_cls_and_kwargs,
            "the DeepSpeed config's optimizer": self._deepspeed_config.get("optimizer"),
            "the DeepSpeed config's scheduler": self._deepspeed_config.get("scheduler"),
        }
        if given := [name for name, value in others.items() if value]:
            raise ConfigError(f"optim_cfg takes the place of {some(given)}. Give only one of them.")

    def _keep_ours_under_offload(self) -> None:
        """With `offload_optimizer`, accelerate would put DeepSpeed's own Adam in its place."""
        key = "zero_force_ds_cpu_optimizer"
        if self._deepspeed_config.get(key):
            warn(f"{key} is not used, because optim_cfg chooses the optimizer. Remove it.")
        self._deepspeed_config[key] = False

    def _check_private_api(self, run: Run) -> None:
        private_api.check("trainer_steps")
        private_api.check("trainer_restart")
        if self.args.world_size > 1:
            private_api.check("trainer_resume")
        if self._optim_scheduler and self._optim_scheduler.needs_metric:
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


def _needs_scheduler(config: OptimConfig) -> bool:
    in_rules = (getattr(r, key) for r in config.group.values() for key in TIMED_KEYS + CURVE_KEYS)
    return (
        arguments.is_chosen("schedule", config)
        or any(getattr(config, key) for key in CURVE_KEYS)
        or any(value is not None for value in in_rules)
        or isinstance(config.weight_average.decay, Curve)
    )


class Trainer(OptimMixin):
    """`transformers.Trainer`, with the optimizer and the schedule that `optim_cfg` describes.

    The config takes the place of training arguments such as `learning_rate` and `optim`.
    `OptimMixin` explains the arguments, and does the same for other subclasses of the Trainer.

    >>> import hydra_optim, tempfile, transformers
    >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True)
    >>> trainer = Trainer(nn.Linear(2, 2), args, optim_cfg=hydra_optim.compose("schedule=cosine"))
    """
