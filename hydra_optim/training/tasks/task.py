"""A task joins a model to its data: it makes batches, and gives the loss and the metrics."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

from hydra_optim.config.errors import ConfigError, first_line
from hydra_optim.training.data import read_source
from hydra_optim.training.data.images import ImageArrays, as_rgb
from hydra_optim.training.data.source import Examples, Source, Splits
from hydra_optim.training.models import read_blueprint
from hydra_optim.training.models.blueprint import Needs
from hydra_optim.training.models.preprocessing import Preprocessing
from hydra_optim.training.tasks.retrieval import contrastive_loss, score_retrieval

Batch = dict[str, Tensor]
Item = tuple[Tensor, Any]
Stacked = dict[str, Any]
"""A batch whose texts are not yet tokens."""
Describe = Callable[[Sequence[Tensor], Sequence[Any]], Stacked]
"""From a batch's images and targets, all of it but the images."""

CACHE_BYTES = 200_000_000
"""A dataset that is in memory anyway is resized only once, if the result is no larger than this."""
OUTLINE_CLASSES = 1000
"""The size of an outline's head, where only loading the data would tell."""


@dataclass
class Resized(Dataset[Item]):
    """Images become bytes at the model's size. Tensors stay as their dataset made them."""

    examples: Examples
    preprocessing: Preprocessing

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
        if not isinstance(image, Tensor):
            image = self.preprocessing.resize(as_rgb(image))
        if self._caches:
            self._cache[index] = image, target
        return image, target


@dataclass
class Stack:
    """What a data worker does to make a batch. Workers get a copy of it, so it has no model."""

    describe: Describe
    preprocessing: Preprocessing | None

    def __call__(self, items: Sequence[Item]) -> Stacked:
        inputs, targets = zip(*items, strict=True)
        images = torch.stack(inputs)
        if self.preprocessing:
            images = self.preprocessing.normalize(images)
        return {"images": images, **self.describe(inputs, targets)}


class Task(ABC):
    """`model` arguments may be a DDP, FSDP or compiled wrapper, so they are only ever called."""

    def __init__(
        self, model: nn.Module, splits: Splits, preprocessing: Preprocessing, describe: Describe
    ) -> None:
        self.model = model
        self.train_set = Resized(splits.train, preprocessing)
        self.val_set = Resized(splits.val, preprocessing)
        ready_made = isinstance(splits.train[0][0], Tensor)
        self.stack = Stack(describe, None if ready_made else preprocessing)

    def collate(self, items: Sequence[Item]) -> Batch:
        return self.finish(self.stack(items))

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
                f"({len(images)}, {self._class_count}). Give it one output a class."
            )
        return logits

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(self._logits(model, batch["images"]).float(), batch["labels"])

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        losses, hits = [], []
        for batch in batches:
            logits = self._logits(model, batch["images"]).float()
            losses.append(cross_entropy(logits, batch["labels"], reduction="none"))
            hits.append(logits.argmax(1) == batch["labels"])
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


def _describe_labelled(
    class_count: int, images: Sequence[Tensor], targets: Sequence[Any]
) -> Stacked:
    labels = [int(target) for target in targets]
    for label in labels:
        if not 0 <= label < class_count:
            raise ConfigError(
                f"data: an example has the label {label}. Number the {class_count} classes from 0."
            )
    return {"labels": torch.tensor(labels)}


def _describe_captioned(images: Sequence[Tensor], targets: Sequence[Any]) -> Stacked:
    return {
        "image_ids": _identify(image.numpy().tobytes() for image in images),
        "text_ids": _identify(text.encode() for text in targets),
        "texts": list(targets),
    }


def _identify(contents: Iterable[bytes]) -> Tensor:
    """A number that is equal for equal contents, in any batch and any process."""
    return torch.tensor([int.from_bytes(hashlib.sha256(part).digest()[:7]) for part in contents])


def build_task(cfg: DictConfig) -> Task:
    """Load `cfg.data` and build `cfg.model` for it, from torch's current random state."""
    source, blueprint = read_source(cfg), read_blueprint(cfg)
    splits = source.load()
    class_count = None if splits.classes is None else len(splits.classes)
    model, preprocessing = blueprint.build(_needs(source, class_count, load_weights=True))
    task: Task
    if hasattr(model, "tokenize"):
        if class_count is None:
            task = Retrieval(model, splits, preprocessing)
        else:
            task = CaptionedClasses(model, splits, preprocessing, source.caption)
    elif class_count is None:
        raise ConfigError(
            f"model: the data has captions, but {type(model).__name__} has no tokenize method. "
            "Use model=two_tower, or data with class indices."
        )
    else:
        task = Classification(model, splits, preprocessing)
    _rehearse(task)
    return task


def outline_model(cfg: DictConfig) -> nn.Module:
    """The model of `build_task` on the meta device. No data and no weights are loaded."""
    source, blueprint = read_source(cfg), read_blueprint(cfg)
    needs = _needs(source, source.class_count() or OUTLINE_CLASSES, load_weights=False)
    with torch.device("meta"):
        return blueprint.build(needs)[0]


def _needs(source: Source, class_count: int | None, load_weights: bool) -> Needs:
    return Needs(class_count, source.image_size, source.has_tiny_images(), load_weights)


def _rehearse(task: Task) -> None:
    """Try one example, so that a misfit is explained now and lazy layers get their shapes."""
    batch = task.collate([task.train_set[0]] * 2)
    modes = {module: module.training for module in task.model.modules()}
    try:
        with torch.no_grad():
            task.loss(task.model.eval(), batch)
    except ConfigError:
        raise
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ConfigError(
            f"model: it fails on inputs of shape {tuple(batch['images'].shape)}: "
            f"{first_line(error)}. Check data.image_size and the model's arguments."
        ) from error
    for module, training in modes.items():
        module.training = training
