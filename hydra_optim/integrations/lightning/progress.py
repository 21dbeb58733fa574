"""Where a fit is, and how many batches and steps it has left."""

import math
from typing import Any, NamedTuple, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.utilities import CombinedLoader

from hydra_optim import private_api
from hydra_optim.integrations.run import batch_size_of

Kind = TypeVar("Kind")


class Position(NamedTuple):
    epoch: int
    batch: int
    """The index of the next batch in that epoch."""
    epochs_lost: int = 0
    """After some resumes, Lightning counts an empty epoch towards `max_epochs`."""

    def epochs_left(self, trainer: Trainer) -> range | None:
        """The epochs that are still to end, the present one included."""
        epochs = max_epochs(trainer)
        return None if epochs is None else range(self.epoch, epochs - self.epochs_lost)


def position_in_epoch(trainer: Trainer, batch: int) -> Position:
    return Position(trainer.current_epoch, batch, epochs_counted(trainer) - trainer.current_epoch)


def position_between_batches(trainer: Trainer) -> Position:
    """After a load, Lightning settles its own counters only as it goes on to the next batch."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    if epochs.started <= epochs.processed:
        return Position(epochs.processed, 0)
    if batches.is_last_batch:
        return Position(epochs.processed + 1, 0)
    return Position(epochs.processed, batches.current.processed)


def batches_done(trainer: Trainer) -> int:
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(batches.processed)


def epochs_counted(trainer: Trainer) -> int:
    """What Lightning holds against `max_epochs`."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return int(epochs.processed)


def batches_per_epoch(trainer: Trainer) -> int | None:
    return int(batches) if 0 < (batches := trainer.num_training_batches) < math.inf else None


def max_epochs(trainer: Trainer) -> int | None:
    epochs = trainer.max_epochs or 0
    for averaging in callbacks_of(trainer, StochasticWeightAveraging):
        # Once the fit has started, it may have added an epoch that takes no step.
        epochs = int(min(epochs, getattr(averaging, "swa_end", math.inf) + 1))
    return epochs if epochs > 0 else None


def steps_in(trainer: Trainer, epoch: int, batches: int) -> int:
    """The steps of automatic optimization in an epoch of so many batches."""
    whole = math.floor if trainer.strategy.handles_gradient_accumulation else math.ceil
    return whole(batches / accumulation(trainer, epoch))


def accumulation(trainer: Trainer, epoch: int) -> int:
    for varying in callbacks_of(trainer, GradientAccumulationScheduler):
        return varying.get_accumulate_grad_batches(epoch)
    return trainer.accumulate_grad_batches


def accumulation_changes(trainer: Trainer, position: Position) -> list[int]:
    """The later epochs of this fit at which a callback will change the accumulation."""
    schedulers, end = callbacks_of(trainer, GradientAccumulationScheduler), max_epochs(trainer)
    epochs = sorted(schedulers[0].scheduling) if schedulers else []
    return [epoch for epoch in epochs if position.epoch < epoch < (end or math.inf)]


def examples_per_step(trainer: Trainer) -> int | None:
    """Over all ranks. None unless there is one loader that tells, and one accumulation."""
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    size = batch_size_of(loaders[0]) if len(loaders) == 1 else None
    epochs = [0, *accumulation_changes(trainer, Position(0, 0))]
    if size is None or len({accumulation(trainer, epoch) for epoch in epochs}) > 1:
        return None
    # Ranks that split a model's tensors between them share a batch.
    ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    return size * accumulation(trainer, 0) * int(ranks)


def is_logged(trainer: Trainer) -> bool:
    """Whether Lightning will write what the present batch logs."""
    every = vars(trainer)["log_every_n_steps"]
    return bool(every) and (trainer.fit_loop.epoch_loop._batches_that_stepped + 1) % every == 0


def callbacks_of(trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)]


def set_up_loaders(trainer: Trainer) -> None:
    private_api.check("lightning_loaders", trainer.fit_loop)
    private_api.check("lightning_logging", trainer.fit_loop.epoch_loop)
    trainer.fit_loop.setup_data()


def resume_loaders(trainer: Trainer) -> None:
    """Lightning restores stateful loaders as it sets them up, and counting steps did that early."""
    loop: Any = trainer.fit_loop
    if loop._combined_loader_states_to_load:
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)
