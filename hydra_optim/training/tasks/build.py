"""From the config's `model` and `data` to a task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from hydra_optim.config.errors import ConfigError, first_line
from hydra_optim.training.console import show
from hydra_optim.training.data import read_source
from hydra_optim.training.data.images import ImageFiles, naming_all_unreadable
from hydra_optim.training.data.source import DataSource, Examples, Splits
from hydra_optim.training.models import read_blueprint
from hydra_optim.training.models.blueprint import CustomModel, Needs
from hydra_optim.training.models.preprocessing import Preprocessing
from hydra_optim.training.runs.inputs import Inputs
from hydra_optim.training.tasks.task import CaptionedClasses, Classification, Retrieval, Task

OUTLINE_CLASSES = 1000
"""The size of an outline's head, where only loading the data would tell."""


def build_task(cfg: DictConfig, earlier: Inputs | None = None, only_scores: bool = False) -> Task:
    """Load `cfg.data` and build `cfg.model` for it, from torch's current random state.

    `earlier` is what the weights that will be loaded were trained on.
    """
    source, earlier = read_source(cfg), earlier or Inputs()
    read_blueprint(cfg)  # a typo should not wait for the data
    if only_scores:
        is_new = str(source.place()) != earlier.place  # or part of it was trained on
        splits = _numbered_as(earlier.classes, source.load_whole() if is_new else source.load())
    else:
        splits = source.load()
    model, preprocessing = build_model(cfg, replace(earlier, classes=splits.classes))
    with naming_all_unreadable(splits.train, splits.val):
        task = _task_for(model, splits, preprocessing, source)
        _rehearse(task)
    return task


def build_model(
    cfg: DictConfig, inputs: Inputs, load_weights: bool = True
) -> tuple[nn.Module, Preprocessing]:
    """For these classes and, if it is given, this preprocessing, unless the config sets a size."""
    source, known = read_source(cfg), inputs.preprocessing
    size = source.image_size
    if size is None and known and known["input_size"][1] == known["input_size"][2]:
        size = known["input_size"][1]
    class_count = None if inputs.classes is None else len(inputs.classes)
    needs = Needs(class_count, size, source.has_tiny_images(), load_weights)
    model, preprocessing = read_blueprint(cfg).build(needs)
    if known and known["input_size"][0] == preprocessing.input_size[0]:
        preprocessing = Preprocessing(**known | {"input_size": preprocessing.input_size})
    return model, preprocessing


def outline(cfg: DictConfig, inputs: Inputs) -> tuple[nn.Module, Preprocessing]:
    """`build_model` on the meta device, if the model can be made there."""
    if inputs.classes is None:
        inputs = replace(inputs, classes=[""] * OUTLINE_CLASSES)
    try:
        with torch.device("meta"):
            return build_model(cfg, inputs, load_weights=False)
    except ConfigError:
        if not isinstance(read_blueprint(cfg), CustomModel):
            raise
    built = build_model(cfg, inputs, load_weights=False)
    show("The model cannot be built on the meta device, so it was built in memory.")
    return built


def outline_model(cfg: DictConfig, earlier: Inputs | None = None) -> nn.Module:
    """The model of `build_task`, with no data loaded."""
    count = read_source(cfg).class_count()
    return outline(cfg, replace(earlier or Inputs(), classes=[""] * count if count else None))[0]


def inputs_of(task: Task, cfg: DictConfig) -> Inputs:
    classes, place = task.splits.classes, read_source(cfg).place()
    return Inputs(
        None if classes is None else list(classes),
        len(task.train_set),
        len(task.val_set),
        task.make_batch.preprocessing.config if task.make_batch.preprocessing else None,
        str(place) if place else None,
    )


def _task_for(
    model: nn.Module, splits: Splits, preprocessing: Preprocessing, source: DataSource
) -> Task:
    if hasattr(model, "tokenize"):
        if splits.classes is None:
            return Retrieval(model, splits, preprocessing)
        return CaptionedClasses(model, splits, preprocessing, source.caption)
    if splits.classes is None:
        raise ConfigError(
            f"model: the data has captions, but {type(model).__name__} has no tokenize method. "
            "Use model=two_tower, or data with class indices."
        )
    return Classification(model, splits, preprocessing)


@dataclass
class _Renumbered:
    examples: Examples
    numbers: list[int]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.examples[index]
        return image, self.numbers[label]


def _numbered_as(classes: Sequence[str] | None, splits: Splits) -> Splits:
    """A test set may lack some of a model's classes, or have them in another order."""
    own = list(splits.classes or ())
    if not (classes and own) or own == classes or not set(own) <= set(classes):
        return splits
    numbers = [classes.index(name) for name in own]
    val: Examples = _Renumbered(splits.val, numbers)
    if isinstance(splits.val, ImageFiles):  # which keeps the files' names at hand
        val = ImageFiles([(path, numbers[int(label)]) for path, label in splits.val.rows])
    return Splits(ImageFiles([]), val, classes)


def _rehearse(task: Task) -> None:
    """Try one example, so that a misfit is explained now and lazy layers get their shapes."""
    examples = task.train_set if len(task.train_set) else task.val_set
    batch = task.collate([examples[0]] * 2)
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
