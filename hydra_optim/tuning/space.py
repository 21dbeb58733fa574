"""What a search moves: an axis for each key, and a point's place on each in decades."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from hydra_optim.config.errors import ConfigError, nearest, warn
from hydra_optim.config.parsing import mistake, number
from hydra_optim.tuning.addresses import (
    Address,
    changed,
    dotted,
    is_declared_float,
    leaves,
    override,
    read,
)
from hydra_optim.tuning.axis import Axis
from hydra_optim.tuning.bounds import with_bounds
from hydra_optim.tuning.scales import Scale, Value, amount_of, split
from hydra_optim.tuning.surface import Floats

Values = dict[str, Value]

_RULE_KEYS = (("lr",), ("lr_mult",), ("layer_decay",), ("optimizer", "lr"))


class Space:
    def __init__(self, axes: list[Axis]) -> None:
        self.axes = axes
        self.start = {axis.key: axis.scale.written(axis.start) for axis in axes}

    @classmethod
    def of(cls, cfg: Any, keys: Iterable[str] | None = None, bounds: Any = None) -> "Space":
        written = dict(leaves(cfg, in_tuples=True))
        addresses = _default(cfg, written) if keys is None else _named(written, keys)
        return cls(with_bounds([_axis(cfg, each, addresses) for each in addresses], bounds))

    def after(self, scored: list[Values]) -> "Space":
        """Drops each guessed scale that cannot hold these values from an earlier release."""
        return Space(
            [
                replace(axis, scale=Scale())
                if axis.scale.is_guess and not all(axis.scale.has(v[axis.key]) for v in scored)
                else axis
                for axis in self.axes
            ]
        )

    def has(self, values: Values) -> bool:
        """Whether they have a point. An earlier release may have tried a beta of 3."""
        return all(axis.scale.has(values[axis.key]) for axis in self.axes)

    def allows(self, values: Values) -> bool:
        return self.has(values) and all(axis.allows(values[axis.key]) for axis in self.axes)

    def point(self, values: Values) -> Floats:
        return np.array([a.scale.decades(a.own(values), a.own(self.start)) for a in self.axes])

    @property
    def widths(self) -> Floats:
        return np.array([high - low for low, high in (axis.reach for axis in self.axes)])

    def clip(self, points: Floats) -> Floats:
        """The nearest points within the limits. Those of a multiplier move with its base."""
        lows, highs = np.array([axis.reach for axis in self.axes]).T
        clipped = points.clip(lows, highs)
        for index, axis in enumerate(self.axes):
            if axis.base and (axis.low or axis.high):
                base = clipped[..., list(self.start).index(axis.base)]
                clipped[..., index] = points[..., index].clip(
                    base + lows[index], base + highs[index]
                )
        return clipped

    def values(self, point: Floats) -> Values:
        """Rounded, and within the limits."""
        values: Values = {}
        decades = self.clip(point).tolist()
        for axis, x in sorted(zip(self.axes, decades, strict=True), key=lambda p: bool(p[0].base)):
            exact = axis.scale.amount(x, axis.own(self.start))
            exact /= amount_of(values[axis.base]) if axis.base else 1
            low, high = axis.limits
            # Rounding would move these off the very numbers that the user wrote.
            given = (each for each in (axis.start, low, high) if math.isclose(exact, each))
            amount = next(given, axis.scale.rounded(exact))
            values[axis.key] = axis.scale.written(min(max(amount, low), high))
        return {key: values[key] for key in self.start}

    def applied(self, cfg: Any, values: Values) -> Any:
        return changed(cfg, self._by_address(values))

    def overrides(self, values: Values) -> list[str]:
        return [override(*pair) for pair in self._by_address(values).items()]

    def _by_address(self, values: Values) -> dict[Address, Value]:
        """Written anew, since an earlier release stored 320 steps as 320.0."""
        return {a.address: a.scale.written(amount_of(values[a.key])) for a in self.axes}


def _default(cfg: Any, written: dict[Address, Any]) -> list[Address]:
    """Each `optimizer.lr`, however deep the app keeps it, and what the rules beside it set."""
    sections = {each[:depth] for each in written for depth in range(len(each))}
    optim_sections = {
        section
        for section in sections
        if section[-2:-1] != ("group",)  # a rule's own optimizer
        and (
            (*section, "optimizer") in sections
            or ((*section, "optimizer") in written and (*section, "group") in sections)
        )
    }
    mains = [(*section, "optimizer", "lr") for section in sorted(optim_sections, key=dotted)]
    in_rules = [
        each
        for each, value in written.items()
        for section in optim_sections
        if each[: len(section) + 1] == (*section, "group")
        and each[len(section) + 2 :] in _RULE_KEYS
        and value is not None
    ]
    found, left_out = [], []
    for each in [*mains, *in_rules]:
        value = read(cfg, each) if each in written else None
        if value is None or number(value, dotted(each)) == 0:
            left_out.append(f"{dotted(each)} is {'unset' if value is None else 0}")
        else:
            found.append(each)
    if not found:
        raise ConfigError(
            f"There is no lr to search: {', '.join(left_out) or 'the config has no optimizer.lr'}. "
            "Set one above 0, or name your own in `keys` (hydra.sweeper.keys=[lr,head_lr])."
        )
    if left_out:
        warn(
            f"{', '.join(left_out)}, so the search leaves that alone. To search it, set it above 0."
        )
    return [each for each in found if not _follows(cfg, each, written, found)]


def _follows(cfg: Any, key: Address, written: dict[Address, Any], others: list[Address]) -> bool:
    """Whether `key` is an interpolation of another, a tie that the search must not cut."""
    return "${" in str(written[key]) and any(
        read(changed(cfg, {other: 2 * _axis(cfg, other, []).start}), key) != read(cfg, key)
        for other in others
        if other != key
    )


def _named(written: dict[Address, Any], keys: Iterable[str]) -> list[Address]:
    known = {dotted(address): address for address in written}
    names = [keys] if isinstance(keys, str) else list(dict.fromkeys(map(str, keys)))
    if not names:
        raise mistake("keys", names, "name at least one, or leave it unset for every lr.")
    for name in names:
        if name not in known:
            near = ", ".join(nearest(name, known))
            raise mistake("keys", name, f"the config has no such number. Similar keys are {near}.")
    return [known[name] for name in names]


def _axis(cfg: Any, address: Address, searched: list[Address]) -> Axis:
    key, value = dotted(address), read(cfg, address)
    if value is not None:
        start = number(split(value, key)[0], key)
        scale = Scale.of(address, start if is_declared_float(cfg, address) else value)
        if scale.has(start):
            return Axis(address, start, _base(address, searched), scale)
        if scale.kind == "near_one":
            fix = "the search multiplies its distance from 1, so it must start from 0 to below 1."
            raise mistake(key, value, fix)
    raise mistake(key, value, "the search multiplies this value, so it must start above 0.")


def _base(address: Address, searched: list[Address]) -> str | None:
    if address[-1] != "lr_mult" or address[-3:-2] != ("group",):
        return None
    own, main = ((*section, "optimizer", "lr") for section in (address[:-1], address[:-3]))
    return next((dotted(each) for each in (own, main) if each in searched), None)
