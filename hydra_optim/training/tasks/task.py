"""A task joins a model to its data: it makes batches, and gives the loss and the metrics."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data.mixup import Mixup
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import Dataset

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.data.images import ImageArrays, as_rgb
from hydra_optim.training.data.source import Examples, Splits
from hydra_optim.training.models.preprocessing import Preprocessing
from hydra_optim.training.settings import AugmentSettings
from hydra_optim.training.tasks.retrieval import contrastive_loss, score_retrieval

Batch = dict[str, Tensor]
Item = tuple[Tensor, Any] | tuple[Tensor, Any, Image.Image]
"""An input, its target and, if the input is augmented, the image that it was made from."""
Stacked = dict[str, Any]
"""A batch whose texts are not yet tokens."""
Describe = Callable[[Sequence[Any], Sequence[Any]], Stacked]
"""From a batch's images and targets, all of it but the images."""

CACHE_BYTES = 200_000_000
"""A dataset that is in memory anyway is resized only once, if the result is no larger than this."""


@dataclass
class Resized(Dataset[Item]):
    """Images become bytes at the model's size. Tensors stay as their dataset made them."""

    examples: Examples
    preprocessing: Preprocessing
    augmenting: Callable[[Image.Image], Tensor] | None = None

    def __post_init__(self) -> None:
        size = len(self) * math.prod(self.preprocessing.input_size)
        self._caches = isinstance(self.examples, ImageArrays) and size <= CACHE_BYTES
        self._cache: dict[int, Item] = {}

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Item:
        if index in self._cache:
            return self._cache[index]
        image, target = self.examples[index]
        if self.augmenting:
            return self.preprocessing.resize(as_rgb(image), self.augmenting), target, image
        if not isinstance(image, Tensor):
            image = self.preprocessing.resize(as_rgb(image))
        if self._caches:
            self._cache[index] = image, target
        return image, target


@dataclass
class BatchMaker:
    """What a data worker does to make a batch. Workers get a copy of it, so it has no model."""

    describe: Describe
    preprocessing: Preprocessing | None
    mixup: Mixup | None = None

    def __call__(self, items: Sequence[Item]) -> Stacked:
        inputs, targets, *originals = zip(*items, strict=True)
        images = torch.stack(inputs)
        if self.preprocessing:
            images = self.preprocessing.normalize(images)
        batch = {"images": images, **self.describe(originals[0] if originals else inputs, targets)}
        if self.mixup:
            even = torch.arange(len(items) + len(items) % 2) % len(items)  # as timm demands
            mixed = self.mixup(images[even], batch["labels"][even])
            batch["images"], batch["labels"] = (each[: len(items)] for each in mixed)
        return batch


class Task(ABC):
    """`model` arguments may be a DDP, FSDP or compiled wrapper, so they are only ever called."""

    def __init__(
        self, model: nn.Module, splits: Splits, preprocessing: Preprocessing, describe: Describe
    ) -> None:
        self.model, self.splits = model, splits
        self.train_set = Resized(splits.train, preprocessing)
        self.val_set = Resized(splits.val, preprocessing)
        ready_made = isinstance((splits.train if len(splits.train) else splits.val)[0][0], Tensor)
        self.make_batch = self.make_train_batch = BatchMaker(
            describe, None if ready_made else preprocessing
        )

    def augment(self, settings: AugmentSettings) -> None:
        """From now on, for training batches alone."""
        if self.make_batch.preprocessing is None and (settings.changes_images or settings.cutmix):
            raise ConfigError(
                "augment: the data gives tensors, and timm's transforms take images. "
                "Return PIL images from the dataset, or use augment=none."
            )
        if settings.changes_images:
            self.train_set.augmenting = self.train_set.preprocessing.augmenting(settings)

    def collate(self, items: Sequence[Item]) -> Batch:
        return self.finish(self.make_batch(items))

    def finish(self, stacked: Stacked) -> Batch:
        """The part of making a batch that needs the model, and so is not left to the workers."""
        return stacked

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...

    @abstractmethod
    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]: ...


class Classification(Task):
    """The model gives a logit for each class."""

    def __init__(self, model: nn.Module, splits: Splits, preprocessing: Preprocessing) -> None:
        self._class_count = len(splits.classes or ())
        describe = functools.partial(_describe_labelled, self._class_count)
        super().__init__(model, splits, preprocessing, describe)
        self._smoothing = 0.0
        self.predictions: list[tuple[int, int, float]] = []
        """Of the last evaluation: each label, the likeliest class, and its probability."""

    def augment(self, settings: AugmentSettings) -> None:
        super().augment(settings)
        self._smoothing = settings.label_smoothing
        if settings.mixes:
            mixup = Mixup(
                settings.mixup, settings.cutmix, label_smoothing=0, num_classes=self._class_count
            )
            self.make_train_batch = replace(self.make_batch, mixup=mixup)

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        output = model(images)
        logits = getattr(output, "logits", output)  # as Hugging Face's classifiers give them
        if (
            not isinstance(logits, Tensor)
            or logits.ndim != 2
            or logits.shape[1] < self._class_count
        ):
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ConfigError(
                f"model: its output is {found}, but the data needs logits of shape "
                f"({len(images)}, {self._class_count}). Give it one output for each class."
            )
        return logits

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, labels = self._logits(model, batch["images"]).float(), batch["labels"]
        if labels.ndim == 2:  # mixed, and the model may have outputs to spare
            labels = pad(labels, (0, logits.shape[1] - self._class_count))
        return cross_entropy(logits, labels, label_smoothing=self._smoothing)

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        losses, hits, self.predictions = [], [], []
        for batch in batches:
            logits = self._logits(model, batch["images"]).float()
            losses.append(cross_entropy(logits, batch["labels"], reduction="none"))
            hits.append(logits.argmax(1) == batch["labels"])
            columns = batch["labels"], logits.argmax(1), logits.softmax(1).amax(1)
            self.predictions += zip(*(column.tolist() for column in columns), strict=True)
        return {
            "val_loss": torch.cat(losses).cpu().double().mean().item(),
            "val_accuracy": torch.cat(hits).cpu().double().mean().item(),
        }


class CaptionedClasses(Classification):
    """A two-tower model compares each image with the caption of every class."""

    def __init__(
        self,
        model: Any,
        splits: Splits,
        preprocessing: Preprocessing,
        caption: Callable[[str], str],
    ) -> None:
        super().__init__(model, splits, preprocessing)
        captions = [caption(name) for name in splits.classes or ()]
        self._tokens: Batch = dict(model.tokenize(captions))
        seen: dict[str, int] = {}
        for index, text in enumerate(captions):
            row = repr([tokens[index].tolist() for tokens in self._tokens.values()])
            if (twin := seen.setdefault(row, index)) != index:
                raise ConfigError(
                    f"data: the model reads the captions {captions[twin]!r} and {text!r} as the "
                    "same. Rename a class, shorten data.prompt or raise model.text.max_length."
                )

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        self._tokens = {name: tokens.to(images.device) for name, tokens in self._tokens.items()}
        image_vectors, text_vectors = model(images, **self._tokens)
        logits: Tensor = image_vectors @ text_vectors.T
        return logits


class Retrieval(Task):
    """A two-tower model matches each image with its own caption, among the others'."""

    IDS = ("image_ids", "text_ids")

    def __init__(self, model: nn.Module, splits: Splits, preprocessing: Preprocessing) -> None:
        super().__init__(model, splits, preprocessing, _describe_captioned)

    def finish(self, stacked: Stacked) -> Batch:
        model: Any = self.model
        tokens = model.tokenize(stacked.pop("texts"))
        return {**stacked, **tokens}

    def _embed(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """Image vectors, text vectors, image ids and text ids."""
        tokens = {name: batch[name] for name in batch if name not in ("images", *self.IDS)}
        return [*model(batch["images"], **tokens), *(batch[name] for name in self.IDS)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return contrastive_loss(*self._embed(model, batch))

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        columns = zip(*(self._embed(model, batch) for batch in batches), strict=True)
        images, texts, image_ids, text_ids = (torch.cat(column).cpu() for column in columns)
        with torch.autocast("cpu", enabled=False):
            return score_retrieval(images.float(), texts.float(), image_ids, text_ids)


def _describe_labelled(class_count: int, images: Sequence[Any], targets: Sequence[Any]) -> Stacked:
    labels = [int(target) for target in targets]
    for label in labels:
        if not 0 <= label < class_count:
            raise ConfigError(
                f"data: an example has the label {label}. Number the {class_count} classes from 0."
            )
    return {"labels": torch.tensor(labels)}


def _describe_captioned(images: Sequence[Any], targets: Sequence[Any]) -> Stacked:
    return {
        "image_ids": _identify(np.asarray(image).tobytes() for image in images),
        "text_ids": _identify(text.encode() for text in targets),
        "texts": list(targets),
    }


def _identify(contents: Iterable[bytes]) -> Tensor:
    """A number that is equal for equal contents, in any batch and any process."""
    return torch.tensor([int.from_bytes(hashlib.sha256(part).digest()[:7]) for part in contents])
