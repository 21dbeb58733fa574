"""The mixin's hooks. In a callback, they are out of the way of the module's own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.integrations.lightning import checks, progress
from hydra_optim.integrations.lightning.clocks import ManualClock
from hydra_optim.integrations.lightning.progress import Position
from hydra_optim.integrations.lightning.requests import (
    Request,
    in_force,
    names_of,
    warn_of_unused,
    with_request,
)
from hydra_optim.integrations.lightning.trainee import Trainee
from hydra_optim.integrations.run import (
    Run,
    freeze,
    keeps_copies,
)
from hydra_optim.integrations.weights import (
    load_training_weights,
    state_on_host,
    training_weights,
    weights_on_host,
)
from hydra_optim.selection.model.wrappers import note_fsdp1

_SAVED_WITHOUT_ADAPTER = {"fed_at": None, "without_adapter": True}


class OptimCallback(Callback):
    """One for each module. Checkpoints keep its state under this class's name."""

    _last: Request

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self.trainees: list[Trainee] = []
        self._earlier: list[Trainee] = []
        self._evaluating = self._engine_saves_weights = self._is_fitting = False
        self._has_begun = self._is_first_batch = self._is_epochs_first_batch = False
        self._loaded: dict[str, Any] = {}
        self._untrained: checks.UntrainedWatch | None = None
        self._finders: dict[LearningRateFinder, object] = {}
        """Each lr finder that has been on a trainer, and its last result that we have seen."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the module is not in training."""
        return {"_requests": self._requests, "_last": self._last}

    def __setstate__(self, state: dict[str, Any]) -> None:
        OptimCallback.__init__(self)
        if "cfg" in state:  # an earlier release kept only the last call
            last = Request(state["cfg"], state["model"], state["monitor"], state["log_updates"])
            state = {"_requests": [last], "_last": last}
        vars(self).update(state)

    @property
    def _runs(self) -> list[Run]:
        return [trainee.run for trainee in self.trainees]

    # Before training

    def add(self, request: Request, module: LightningModule) -> None:
        self._requests, self._last = with_request(self._requests, request, module), request

    def join(self, trainer: Trainer, module: LightningModule) -> None:
        """After a call of `use_optim` in a fit, whose callbacks may be set up already."""
        if self not in (callbacks := vars(trainer)["callbacks"]) and not self._is_fitting:
            callbacks.insert(0, self)
            self.setup(trainer, module, "fit")
        elif not self.trainees:
            self._freeze(trainer, module)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._earlier, self.trainees = self.trainees or self._earlier, []
        self._loaded, self._is_fitting = {}, True
        for finder in progress.callbacks_of(trainer, LearningRateFinder):
            self._finders[finder] = None
        if engine := checks.deepspeed_config(trainer):
            checks.check_deepspeed_config(engine)
        self._freeze(trainer, pl_module)

    def _freeze(self, trainer: Trainer, module: LightningModule) -> None:
        if isinstance(trainer.strategy, DDPStrategy | FSDPStrategy):  # they wrap, then we build
            for request in in_force(self._requests, self._last, module):
                freeze(request.model_in(module), request.cfg, request.example)

    def build(self, trainer: Trainer, module: LightningModule) -> list[Run]:
        root: nn.Module = module
        if isinstance(trainer.strategy, FSDPStrategy) and trainer.model is not None:
            note_fsdp1(root := trainer.model)
        self._engine_saves_weights = checks.deepspeed_config(trainer) is not None
        warn_of_unused(self._requests, self._last, module)
        self._requests = in_force(self._requests, self._last, module)
        prints = trainer.is_global_zero and not self.trainees
        # A trainer that is used again goes on counting, and so do the schedules.
        earlier = (self.trainees or self._earlier) if progress.batches_done(trainer) else []
        clocks = {i: each.clock for i, each in enumerate(earlier) if each.clock.trainer is trainer}
        for run in self._runs:
            run.norms.release()
        progress.set_up_loaders(trainer)
        named = zip(self._requests, names_of(self._requests, module), strict=True)
        self.trainees = [Trainee(trainer, root, request, name, prints) for request, name in named]
        self._earlier, self._has_begun = [], False
        for index, trainee in enumerate(self.trainees):
            trainee.clock.build_scheduler(clocks.get(index))
            getattr(trainee.run.optimizer, "train", lambda: None)()  # a tuner steps it at once
        return self._runs

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.trainees:
            raise ConfigError(
                f"{type(pl_module).__name__}.configure_optimizers hides that of OptimMixin, so the "
                "config is not used. Remove it, or return super().configure_optimizers()."
            )
        progress.resume_loaders(trainer)
        checks.warn_of_overruled_weights(trainer, self._runs)
        self._has_begun = False
        self._bring_up_to_date(trainer, pl_module, progress.position_between_batches(trainer))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_epochs_first_batch = True
        self._bring_up_to_date(trainer, pl_module, progress.position_in_epoch(trainer, 0))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._is_first_batch or self._is_epochs_first_batch or self._is_out_of_date(pl_module):
            self._bring_up_to_date(
                trainer, pl_module, progress.position_in_epoch(trainer, batch_idx)
            )
            self._check_found_lrs(trainer, pl_module)
            for trainee in self.trainees:
                trainee.follow_added_groups()
            self._is_first_batch = self._is_epochs_first_batch = False
        for trainee in self.trainees:
            trainee.batch_begins(pl_module)

    def _is_out_of_date(self, module: LightningModule) -> bool:
        """Whether optimizers were built, a tuner has loaded, or `use_optim` was called again."""
        return not (self._has_begun and self._last.was_built) or bool(self._loaded)

    def _bring_up_to_date(
        self, trainer: Trainer, module: LightningModule, position: Position
    ) -> None:
        if self._loaded:
            self._take_up_checkpoint(trainer)
        self._follow_requests(module)
        if not self._has_begun:
            for trainee in self.trainees:
                trainee.run.begin(checks.as_the_trainer_holds(trainer, trainee.run))
                trainee.clock.catch_up()
            self._untrained = checks.UntrainedWatch(trainer, module, self._runs)
            self._has_begun = self._is_first_batch = True
        for trainee in self.trainees:
            trainee.follow_batch_size()
            trainee.clock.lay_out(position, anew=self._is_first_batch)
        self._yield_to_callbacks(trainer, is_over=False)

    def _follow_requests(self, module: LightningModule) -> None:
        if self._last.was_built:
            return
        self._requests = in_force(self._requests, self._last, module)
        if len(self._requests) != len(self.trainees):
            raise ConfigError(
                "use_optim was called for a new model after the optimizers were built. Call it "
                "before, in __init__, setup or configure_model."
            )
        for trainee, request in zip(self.trainees, self._requests, strict=True):
            if request is not trainee.request:
                trainee.replan(request)
        self._is_first_batch = True

    def _check_found_lrs(self, trainer: Trainer, module: LightningModule) -> None:
        for finder, seen in self._finders.items():
            # In older Lightning, a finder that has not yet run lacks this attribute.
            if getattr(finder, "optimal_lr", None) is not seen:
                self._finders[finder] = finder.optimal_lr
                checks.check_found_lr(finder, trainer, module, self._runs)

    def _yield_to_callbacks(self, trainer: Trainer, is_over: bool) -> None:
        if checks.callback_sets_the_weights(trainer, is_over):
            for run in self._runs:
                run.give_up_eval_weights()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        for trainee in self.trainees:
            trainee.clock.step_begins(optimizer)
        if self._untrained:
            self._untrained.step_begins()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        for trainee in self.trainees:
            trainee.batch_ends(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._untrained:
            self._untrained.conclude()
        for trainee in self.trainees:
            trainee.epoch_ends()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._yield_to_callbacks(trainer, is_over=True)
        for trainee in self.trainees:
            trainee.run.end()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded, self._is_fitting = {}, False

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._is_fitting = False
        self._leave()
        for run in self._runs:
            run.break_off()

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for trainee in self.trainees:
            trainee.validation_begins()
        self._enter(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            for trainee in self.trainees:
                trainee.validation_ends()

    def _enter(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._evaluating = True
        if checks.deepspeed_config(trainer) is not None and trainer.state.fn != "fit":
            self.trainees = []  # a new engine has the weights
            if keeps_copies(self._last.cfg):
                warn(
                    "Under DeepSpeed, only validation during fit uses the average or Lookahead's "
                    "slow weights. This evaluation uses the training weights."
                )
        self._switch(evaluating=True)

    def _leave(self, *_: Any, **__: Any) -> None:
        self._evaluating = False
        self._switch(evaluating=False)

    on_test_start = on_predict_start = _enter
    on_test_end = on_predict_end = _leave

    def _switch(self, evaluating: bool) -> None:
        """Models may share layers, so all are asked first, and they leave in reverse order."""
        if evaluating:
            for run in self._averaged():
                run.put_eval_weights_in_place()
        else:
            for run in reversed(self._runs):
                run.switch(evaluating=False)

    def _averaged(self) -> list[Run]:
        return [run for run in self._runs if run.has_eval_weights]

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Lightning asks for this just before the optimizers', which need the training weights."""
        first, *others = [trainee.fed_at for trainee in self.trainees] or [None]
        state: dict[str, Any] = {"fed_at": first}
        if self.trainees and len(self.trainees[0].clock.trainer.optimizers) > 1:
            state["others_fed_at"] = others
        self._switch(evaluating=False)  # until `finishing`
        if (averaged := self._averaged()) and not self._engine_saves_weights:
            with contextlib.ExitStack() as stack:
                for run in averaged:
                    stack.enter_context(run.unfrozen())
                state["training_weights"] = training_weights(averaged[0].root)
        return state

    @contextlib.contextmanager
    def finishing(self, trainer: Trainer, checkpoint: dict[str, Any]) -> Iterator[None]:
        """Around the module's own hook, so that what it saves is what was scored."""
        if not self._averaged():
            yield
            return
        if self._evaluating and "optimizer_states" in checkpoint:
            # They share memory with what is about to be swapped.
            checkpoint["optimizer_states"] = state_on_host(checkpoint["optimizer_states"])
        with contextlib.ExitStack() as stack:
            stack.callback(self._switch, self._evaluating)
            if self._engine_saves_weights:
                self._switch(self._evaluating)
                yield
                return
            self._switch(evaluating=True)
            checkpoint["state_dict"].update(
                weights_on_host(trainer.strategy.lightning_module_state_dict())
            )
            for run in self._runs:
                stack.enter_context(run.before_state_is_read(lambda: self._switch(False)))
            entries, weights = set(checkpoint), list(checkpoint["state_dict"].values())
            yield
            # What the hook took from the model is about to be swapped too.
            for key in checkpoint.keys() - entries:
                checkpoint[key] = state_on_host(checkpoint[key])
            saved, ours = checkpoint.get("state_dict") or {}, set(map(id, weights))
            added = {key: each for key, each in saved.items() if id(each) not in ours}
            saved.update(weights_on_host(added))

    def on_load_checkpoint(self, *_: Any, **__: Any) -> None:
        # Until `load_state_dict`, which follows if the checkpoint has a state of ours.
        self._loaded = dict(_SAVED_WITHOUT_ADAPTER)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = dict(state_dict)

    def _take_up_checkpoint(self, trainer: Trainer) -> None:
        loaded, self._loaded, self._has_begun = self._loaded, {}, False
        if saved := loaded.get("training_weights"):
            load_training_weights(self._runs[0].root, saved)
        fed_at = [loaded["fed_at"], *loaded.get("others_fed_at", ())]
        for trainee, step in zip(self.trainees, fed_at, strict=False):
            trainee.fed_at = step
        # Without that key, an earlier release wrote it, whose schedule counted all optimizers.
        counted_all = len(trainer.optimizers) > 1 and "others_fed_at" not in loaded
        for trainee in self.trainees:
            if isinstance(trainee.clock, ManualClock) and loaded == _SAVED_WITHOUT_ADAPTER:
                trainee.clock.take_over_steps()
            elif isinstance(trainee.clock, ManualClock) and counted_all:
                trainee.clock.keep_own_share()
