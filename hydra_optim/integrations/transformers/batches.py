"""How many examples make one of the Trainer's steps."""

from typing import Any, NamedTuple

from hydra_optim.integrations.run import batch_size_of


class LoaderBatch(NamedTuple):
    size: int | None
    is_split: bool = False
    """Whether the ranks divide a batch of that size between them."""


def batch_of(loader: object) -> LoaderBatch:
    holders = loader, getattr(loader, "batch_sampler", None)
    is_split = any(getattr(holder, "split_batches", False) for holder in holders)
    return LoaderBatch(batch_size_of(loader), is_split)


def examples_per_step(trainer: Any, batch: LoaderBatch | None) -> float | None:
    """Over all ranks. Until there is a loader, the arguments tell."""
    args = trainer.args
    size: float | None = batch.size if batch else args.train_batch_size
    if size is None:
        return None
    if batch:  # TRL's online trainers load the examples for several passes at once
        size /= getattr(args, "steps_per_generation", None) or 1
    if not (batch and batch.is_split):
        size *= args.world_size
        for sharing_a_batch in ("get_tp_size", "get_cp_size", "get_sp_size"):
            size /= getattr(trainer, sharing_a_batch, lambda: 1)()
    return float(size * args.gradient_accumulation_steps)
