"""What a search moves: an axis for each key, along which that part's own lr changes in decades."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hydra_optim.config.errors import ConfigError, nearest, warn
from hydra_optim.config.parsing import mistake, number
from hydra_optim.tuning.addresses import Address, changed, dotted, leaves, override, read
from hydra_optim.tuning.surface import Floats

Values = dict[str, float]

_FURTHEST = 10  # decades from the config
_TYPICAL_DEPTH = 6  # a layer decay's axis follows the lr of a layer this far below the head
_RULE_KEYS = (("lr",), ("lr_mult",), ("layer_decay",), ("optimizer", "lr"))


@dataclass(frozen=True)
class Axis:
    address: Address
    start: float
    base: str | None = None
    """For an `lr_mult`: the key of the lr that it multiplies, if that is searched too."""

    @property
    def key(self) -> str:
        return dotted(self.address)

    @property
    def is_decay(self) -> bool:
        return bool(self.address[-1] == "layer_decay")

    @property
    def stretch(self) -> int:
        return _TYPICAL_DEPTH if self.is_decay else 1

    def own(self, values: Values) -> float:
        """The part's own lr, which stays put when only the base moves."""
        return values[self.key] * (values[self.base] if self.base else 1)


class Space:
    def __init__(self, axes: list[Axis]) -> None:
        self.axes = axes
        self.start = {axis.key: axis.start for axis in axes}

    @classmethod
    def of(cls, cfg: Any, keys: Iterable[str] | None = None) -> "Space":
        written = dict(leaves(cfg))
        addresses = _default(cfg, written) if keys is None else _named(written, keys)
        return cls([Axis(each, _start(cfg, each), _base(each, addresses)) for each in addresses])

    def point(self, values: Values) -> Floats:
        return np.array(
            [a.stretch * math.log10(a.own(values) / a.own(self.start)) for a in self.axes]
        )

    def clip(self, points: Floats) -> Floats:
        """A layer decay stops at 1, where all layers have one lr."""
        highest = [
            max(0, -axis.stretch * math.log10(axis.start)) if axis.is_decay else _FURTHEST
            for axis in self.axes
        ]
        return points.clip(-_FURTHEST, highest)

    def values(self, point: Floats) -> Values:
        """Rounded to two digits, as a person would write them."""
        values: Values = {}
        decades = self.clip(point).tolist()
        for axis, x in sorted(zip(self.axes, decades, strict=True), key=lambda p: bool(p[0].base)):
            exact = axis.own(self.start) * 10 ** (x / axis.stretch)
            exact /= values[axis.base] if axis.base else 1
            is_start = math.isclose(exact, axis.start)
            values[axis.key] = axis.start if is_start else float(f"{exact:.2g}")
        return {key: values[key] for key in self.start}

    def applied(self, cfg: Any, values: Values) -> Any:
        return changed(cfg, {axis.address: values[axis.key] for axis in self.axes})

    def overrides(self, values: Values) -> list[str]:
        return [override(axis.address, values[axis.key]) for axis in self.axes]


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
        read(changed(cfg, {other: 2 * _start(cfg, other)}), key) != read(cfg, key)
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
            raise mistake("keys", name, f"the config has no such number. The nearest: {near}.")
    return [known[name] for name in names]


def _start(cfg: Any, address: Address) -> float:
    value = read(cfg, address)
    if value is None or number(value, dotted(address)) <= 0:
        fix = "the search multiplies this value, so it must start above 0."
        raise mistake(dotted(address), value, fix)
    return float(value)


def _base(address: Address, searched: list[Address]) -> str | None:
    if address[-1] != "lr_mult" or address[-3:-2] != ("group",):
        return None
    own, main = ((*section, "optimizer", "lr") for section in (address[:-1], address[:-3]))
    return next((dotted(each) for each in (own, main) if each in searched), None)
