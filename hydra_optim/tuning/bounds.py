"""Reads the user's `bounds` into the axes."""

import math
from dataclasses import replace
from typing import Any

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.parsing import mistake, plain
from hydra_optim.tuning.addresses import dotted_items
from hydra_optim.tuning.axis import Axis
from hydra_optim.tuning.scales import Scale, shown, split


def with_bounds(axes: list[Axis], bounds: Any) -> list[Axis]:
    given = {} if bounds is None else plain(bounds, "bounds")
    if not isinstance(given, dict):
        raise mistake(
            "bounds", given, "expected a pair for each key: {optimizer.lr: [1e-5, 0.01]}."
        )
    pairs = {key: pair for key, pair in dotted_items(given) if pair is not None}
    keys = [axis.key for axis in axes]
    for key, pair in pairs.items():
        if key not in keys:
            fix = f"the search does not move this key. {suggest(key, keys)} Or add it to `keys`."
            raise mistake(f"bounds.{key}", pair, fix)
    return [_bounded(axis, pairs[axis.key]) if axis.key in pairs else axis for axis in axes]


def _bounded(axis: Axis, pair: Any) -> Axis:
    key = f"bounds.{axis.key}"
    if not isinstance(pair, list) or len(pair) != 2:
        raise mistake(key, pair, "expected [lowest, highest]. Either may be null.")
    ends = [0 if pair[0] is None else pair[0], math.inf if pair[1] is None else pair[1]]
    if any(split(end, key)[0] < 0 for end in ends):
        raise mistake(key, pair, "the search tries no value below 0.")
    try:
        low, high = (axis.scale.read_bound(end, key) for end in ends)
    except ConfigError:
        if not axis.scale.is_guess:
            raise
        return _bounded(replace(axis, scale=Scale()), pair)
    if low >= high:
        raise mistake(key, pair, "the first bound must be below the second.")
    least, most = axis.scale.limits
    if high < least or low > most:
        fix = f"the search keeps this key between {shown(least)} and {shown(most)}."
        raise mistake(key, pair, fix)
    return replace(axis, low=low or None, high=None if high == math.inf else high)
