"""A run's classes and examples: saying what they are, and holding a resumed run to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.training.errors import MOST_NAMED

_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class Inputs:
    """What a run's model was given. None stands for what does not apply, or is not known."""

    classes: Sequence[str] | None = None
    train_examples: int | None = None
    val_examples: int | None = None
    preprocessing: dict[str, Any] | None = None  # under timm's names
    place: str | None = None  # the image folder or caption table


def describe_inputs(inputs: Inputs, only_scores: bool) -> str:
    text = f"{inputs.val_examples:,} to validate on"
    text = f"{inputs.train_examples:,} examples to train on, {text}"
    if only_scores:
        held = f" ({inputs.train_examples:,} others are for training)" * bool(inputs.train_examples)
        text = f"{inputs.val_examples:,} examples to score{held}"
    if inputs.preprocessing:
        text += ", at {} × {} pixels".format(*inputs.preprocessing["input_size"][1:])
    if inputs.classes is None:
        return f"{text}, with captions"
    return f"{text}\n{len(inputs.classes):,} classes: {some(inputs.classes, _CLASSES_SHOWN)}"


def class_changes(before: Inputs, now: Inputs) -> str:
    """Empty if the classes are the same, or one side has none."""
    if not (before.classes and now.classes) or list(before.classes) == list(now.classes):
        return ""
    old, new = set(before.classes), set(now.classes)
    changes = {"gone": sorted(old - new), "new": sorted(new - old)}
    named = [f"{kind}: {some(map(repr, n), MOST_NAMED)}" for kind, n in changes.items() if n]
    return "; ".join(named) or "they are in another order"


def refuse_other_classes(before: Inputs, now: Inputs) -> None:
    if changes := class_changes(before, now):
        raise ConfigError(
            f"resume: the data's classes are not the run's ({changes}). Restore the classes. Or, "
            "to start from the run's weights with a new head, give its folder to trainer.init."
        )
    if before.train_examples not in (None, now.train_examples):
        warn(
            f"resume: the run had {before.train_examples:,} examples to train on, and now has "
            f"{now.train_examples:,}. Their order and the length of an epoch change."
        )
