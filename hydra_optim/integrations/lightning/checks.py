"""Notices where Lightning, a callback or the module would undo what the config says."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.integrations.lightning.progress import callbacks_of
from hydra_optim.integrations.run import Run, config_of, holds
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.checks.parameters import STEPS_BETWEEN_LOOKS, fingerprint_of
from hydra_optim.optimizers.groups import parameters


def deepspeed_config(trainer: Trainer) -> dict[str, Any] | None:
    is_used = isinstance(trainer.strategy, DeepSpeedStrategy)
    return (vars(trainer.strategy)["config"] or {}) if is_used else None


def check_deepspeed_config(config: dict[str, Any]) -> None:
    if "optimizer" in config:
        raise ConfigError(
            "use_optim takes the place of the DeepSpeed config's optimizer. Remove the key "
            "'optimizer' from the DeepSpeed config."
        )
    if "scheduler" in config:
        warn("The DeepSpeed config's scheduler is not used. Set schedule in use_optim's config.")


def as_the_trainer_holds(trainer: Trainer, run: Run) -> Any:
    stepped = next((each for each in trainer.optimizers if holds(each, run.optimizer)), None)
    if stepped is None:
        raise ConfigError(
            "The trainer does not have the optimizer that use_optim describes, so the config is "
            "not used. Return all that super().configure_optimizers() gives."
        )
    return stepped


class UntrainedWatch:
    """Finds the module's parameters that get gradients, are in no optimizer, and do not change.

    Being in no optimizer proves nothing: a teacher is not, and the module may update others itself.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, runs: Sequence[Run]) -> None:
        self._trainer, self._run, self._steps = trainer, runs[0], 0
        held = self._held().union(*(run.planned_ids for run in runs))
        named = module.named_parameters()
        self._outside = {name: p for name, p in named if p.requires_grad and id(p) not in held}
        self._suspects: dict[str, object] = {}

    def _held(self) -> set[int]:
        return {id(weight) for each in self._trainer.optimizers for weight in parameters(each)}

    def step_begins(self) -> None:
        for name, weight in self._outside.items():
            if weight.grad is not None and name not in self._suspects:
                self._suspects[name] = fingerprint_of(weight)
        self._steps += 1
        if self._steps == STEPS_BETWEEN_LOOKS:
            self.conclude()

    def conclude(self) -> None:
        if not self._outside:
            return
        held, outside, self._outside = self._held(), self._outside, {}
        untrained: dict[str, Tensor] = {
            name: outside[name]
            for name, then in self._suspects.items()
            if id(outside[name]) not in held and fingerprint_of(outside[name]) == then
        }
        self._run.warn_of_untrained(untrained)


def check_found_lr(
    finder: LearningRateFinder, trainer: Trainer, module: LightningModule, runs: Sequence[Run]
) -> None:
    """The finder writes its lr to an attribute, and to every group, whatever the rules say."""
    if finder.optimal_lr is None or (found := finder.optimal_lr.suggestion()) is None:
        return
    for run in runs:
        if all(group["lr"] == found for group in run.optimizer.param_groups):
            loop_of(run.optimizer).link.forget()
            run.scheduler.restore()
    holders = [vars(module), module.hparams]
    if data := vars(trainer).get("datamodule"):
        holders += [vars(data), data.hparams]
    names = [name for each in holders for name, lr in each.items() if _is_number(lr, found)]
    if names and not any(_is_number(run.configured_lr, found) for run in runs):
        warn(
            f"The lr finder has set {names[0]}={found:.3g}, which use_optim does not read. To "
            "train with it, set the config's optimizer.lr and call use_optim again, for "
            "example in on_fit_start. Otherwise give the finder update_attr=False."
        )


def _is_number(value: object, number: float) -> bool:
    return isinstance(value, float) and value == number


def warn_of_overruled_weights(trainer: Trainer, runs: Sequence[Run]) -> None:
    theirs = callbacks_of(trainer, StochasticWeightAveraging) + _moving_averages(trainer)
    if theirs and any(config_of(run.cfg).weight_average.decay is not None for run in runs):
        warn(
            f"{type(theirs[0]).__name__} puts its own average in the model, so the config's "
            "weight_average is not what training ends with. Remove one of them."
        )
    if _prunes_for_good(trainer) and any(run.has_eval_weights for run in runs):
        warn(
            "ModelPruning prunes only the training weights, so those are scored and saved, and "
            "not the average or Lookahead's slow weights. To score and save these, give it "
            "make_pruning_permanent=False. It then keeps its masks, which apply to any weights."
        )


def callback_sets_the_weights(trainer: Trainer, is_over: bool) -> bool:
    """Whether the model is now to be scored and saved with what a callback has made."""
    if _moving_averages(trainer) or _prunes_for_good(trainer):
        return True
    return any(
        trainer.current_epoch > each.swa_end or (is_over and trainer.max_epochs == -1)
        for each in callbacks_of(trainer, StochasticWeightAveraging)
    )


def _moving_averages(trainer: Trainer) -> list[Any]:
    kind = getattr(callbacks, "WeightAveraging", None)  # since Lightning 2.6
    return callbacks_of(trainer, kind) if kind else []


def _prunes_for_good(trainer: Trainer) -> bool:
    if pruners := callbacks_of(trainer, callbacks.ModelPruning):
        private_api.check("lightning_pruning")
    return any(getattr(each, "_make_pruning_permanent", True) for each in pruners)
