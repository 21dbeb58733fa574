"""Which examples a step sees: a function of the seed and the number of examples seen so far."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.data.images import naming_all_unreadable
from hydra_optim.training.randomness import keeping_random_state, mix, seed_all, seed_host
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.settings import Settings
from hydra_optim.training.tasks.task import Batch, BatchMaker, Stacked, Task

Stream = Generator[Batch, None, None]


def training_batches(task: Task, settings: Settings, ranks: Ranks, seen: int) -> Stream:
    """This rank's share of each batch. Epochs run into each other, so every batch is full."""
    size = settings.trainer.batch_size
    share = slice(size // ranks.count * ranks.rank, size // ranks.count * (ranks.rank + 1))
    order = shuffled(len(task.train_set), settings.seed, start=seen)
    requests = (
        (position + share.start, list(itertools.islice(order, size))[share])
        for position in itertools.count(seen, size)
    )
    augmented = settings.augment.changes_images or settings.augment.mixes
    batches = (_Augmented if augmented else _Batches)(
        task.make_train_batch, task.train_set, settings.seed
    )
    return _load(task, batches, requests, settings, ranks.device)


def validation_batches(task: Task, settings: Settings, device: torch.device) -> Stream:
    size, count = settings.trainer.batch_size, len(task.val_set)
    requests = ((i, list(range(i, min(i + size, count)))) for i in range(0, count, size))
    return _load(
        task, _Batches(task.make_batch, task.val_set, settings.seed), requests, settings, device
    )


def shuffled(length: int, seed: int, start: int) -> Iterator[int]:
    """The indices of one epoch after another, from the `start`th on."""
    first_epoch, offset = divmod(start, length)
    for epoch in itertools.count(first_epoch):
        generator = torch.Generator().manual_seed(mix(seed, epoch))
        yield from torch.randperm(length, generator=generator)[offset:].tolist()
        offset = 0


class _Batches(Dataset[Stacked | ConfigError]):
    def __init__(self, make_batch: BatchMaker, examples: Any, seed: int) -> None:
        self.make_batch, self.examples, self.seed = make_batch, examples, seed

    def __getitem__(self, request: tuple[int, list[int]]) -> Stacked | ConfigError:
        try:
            return self._make(*request)
        except ConfigError as error:
            return error  # raised in a worker, it would come back with a traceback for a message

    def _make(self, position: int, indices: list[int]) -> Stacked:
        if get_worker_info() is not None:
            # A worker's generators are in no checkpoint, so a dataset's own draws start from here.
            seed_all(mix(self.seed, position))
        return self.make_batch([self.examples[index] for index in indices])


class _Augmented(_Batches):
    """An example's draws follow from its place in the run, whichever worker or rank makes it."""

    def _make(self, position: int, indices: list[int]) -> Stacked:
        with keeping_random_state(torch.device("cpu")):
            items = []
            for place, index in enumerate(indices, start=position):
                seed_host(mix(self.seed, place))
                items.append(self.examples[index])
            return self.make_batch(items)


def _load(
    task: Task,
    batches: _Batches,
    requests: Iterable[tuple[int, list[int]]],
    settings: Settings,
    device: torch.device,
) -> Stream:
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        num_workers=settings.trainer.workers,
        worker_init_fn=_leave_process_group,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or each new loader would draw from the model's generator
    )
    for stacked in loader:
        if isinstance(stacked, ConfigError):
            with naming_all_unreadable(task.splits.train, task.splits.val):
                raise stacked
        batch = task.finish(stacked)
        yield {key: value.to(device, non_blocking=True) for key, value in batch.items()}


def _leave_process_group(worker: int) -> None:
    """Ctrl-C goes to the whole group, and the run needs its workers until it has saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
