"""Keys that an earlier release lacks. A config that has them at their defaults has not changed."""

from collections.abc import Mapping
from typing import Any

# By the key's last segment, since a schedule's keys also stand in rules and in stages.
_DEFAULTS: dict[str, Any] = {
    "warmup_ramp": "t/w",
    "decay_from_start": False,
    "every": 1,
    "cooldown_shape": "linear",
    "count_from": 0,
    "own_clock": False,
    "points": None,
    "between": "linear",
    "function": None,
    "skip_above_sigma": None,
    "max_skips": None,
    "buffers": True,
    "independent_decay": False,
    "option_schedules": {},
    "weight_decay_schedule": None,
    "grad_clip": None,
    "grad_clips": None,
    "split": None,
    "fan_in_axis": None,
    **dict.fromkeys(("base_model", "base_batch_size", "batch_size")),
}


def is_newer_default(key: str, value: object) -> bool:
    name = key.rpartition(".")[2]
    return name in _DEFAULTS and any(repr(value) == repr(v) for v in (None, _DEFAULTS[name]))


def without_newer_defaults(data: Any) -> Any:
    """Plain data, as an earlier release would have written it if no newer key is in use."""
    if isinstance(data, list):
        return list(map(without_newer_defaults, data))
    if not isinstance(data, Mapping):
        return data
    kept = (key for key, value in data.items() if not is_newer_default(str(key), value))
    return {key: without_newer_defaults(data[key]) for key in kept}
