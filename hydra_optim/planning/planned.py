"""What a parameter group carries from the plan: through any trainer's wrappers, and to disk."""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hydra_optim.config.schema import CURVE_KEYS, TIMED_KEYS, Duration, OptimConfig, stated

FORMAT = 1
KEY = "planned"

TEXT_KEYS = (*CURVE_KEYS, "grad_clips", "split")
"""These are stored as JSON text, and only if set. A distributed load fails on a missing key."""


@dataclass(frozen=True)
class Split:
    """A rule's `split`, with the axis that has the outputs of the parameters that it cuts."""

    parts: int | tuple[int, ...]
    axis: int = 0

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Split | None":
        if not (text := (group.get(KEY) or {}).get("split")):
            return None
        parts = (data := json.loads(text))["parts"]
        return cls(**data | {"parts": parts if isinstance(parts, int) else tuple(parts)})

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The size of each slice along `axis`. None if they do not fit a tensor of this shape."""
        outputs, parts = shape[self.axis], self.parts
        if isinstance(parts, int):
            return None if outputs % parts or not outputs else (outputs // parts,) * parts
        return parts if sum(parts) == outputs else None


@dataclass(frozen=True)
class Planned:
    """A group's settings as the config gave them, before any schedule touched them.

    They are all that a scheduler reads, and how a load tells a changed config from a scheduled
    value. In the group they are a plain dict, so that `weights_only=True` loads them.
    """

    optimizer: str = "default"
    lr: float | None = None
    weight_decay: float = 0.0
    lr_mult: float | None = 1.0
    """The product of the lr's multipliers; None if members reach one lr by different ones."""
    schedule: dict[str, Any] | None = None
    """The rule's own schedule, without its defaults."""
    freeze_until: Duration | None = None
    freeze_from: Duration | None = None
    format: float = FORMAT
    run: dict[str, str | None] = field(default_factory=dict)
    """The settings that hold for all groups, each as JSON text."""
    algorithm: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The optimizer's other settings for this group, such as `betas`."""
    weight_decay_schedule: str | None = None
    """The rule's own weight decay schedule."""
    option_schedules: str | None = None
    """The rules' curves, by option."""
    grad_clips: str | None = None
    """The `grad_clip` of each rule that has one, by the rule's name."""
    split: str | None = None
    """See `Split`."""

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Planned | None":
        """What the group carries. None for a group that was made by hand."""
        if not (data := group.get(KEY)):
            return None
        return cls(**{name: data[name] for name in _FIELDS if name in data})

    @property
    def timed(self) -> list[str]:
        """The keys of its rules that move the lr, such as `freeze_until`."""
        return [key for key in TIMED_KEYS if getattr(self, key) is not None]

    @property
    def names_a_given_function(self) -> bool:
        return "<group." in f"{self.schedule}{self.weight_decay_schedule}{self.option_schedules}"

    def as_entry(self, **changes: Any) -> dict[str, Any]:
        """The group's `planned` entry, as a dict for `group.update`."""
        data = vars(dataclasses.replace(self, **changes))
        return {KEY: copy.deepcopy({k: v for k, v in data.items() if v or k not in TEXT_KEYS})}


_FIELDS = [each.name for each in dataclasses.fields(Planned)]


def run_settings(config: OptimConfig) -> dict[str, str | None]:
    """The settings of the whole run. They are text, which a distributed checkpoint loads whole."""
    keys = ("schedule", "weight_decay_schedule", "lookahead", "grad_clip")
    settings = {key: stated(getattr(config, key)) for key in keys}
    if config.weight_average.decay is not None:  # a new key would stop older checkpoints loading
        settings["weight_average"] = stated(config.average_in_effect)
    if config.option_schedules:
        settings["option_schedules"] = stated(config.option_schedules)
    if settings["schedule"] == {"kind": "constant"}:
        settings["schedule"] = None
    return {
        key: json.dumps(value, default=lambda item: type(item).__name__) if value else None
        for key, value in settings.items()
    }


def is_number(value: object) -> bool:
    """Whether a group's value is one that a scheduler can move."""
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    return is_scalar or (isinstance(value, int | float) and not isinstance(value, bool))
