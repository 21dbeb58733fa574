"""One key of a search."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra_optim.tuning.addresses import Address, dotted
from hydra_optim.tuning.scales import Scale, Value, amount_of

_FURTHEST = 10  # decades from the config, where no bound says otherwise


@dataclass(frozen=True)
class Axis:
    address: Address
    start: float
    base: str | None = None
    """For an `lr_mult`: the key of the lr that it multiplies, if that is searched too."""
    scale: Scale = field(default_factory=Scale)
    low: float | None = None
    high: float | None = None
    """The user's bounds. They hold for the key's value: a multiplier, not the lr that it gives."""

    @property
    def key(self) -> str:
        return dotted(self.address)

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest amount to try."""
        least, most = self.scale.limits
        low = min(least, self.start) if self.low is None else max(least, self.low)
        high = max(most, self.start) if self.high is None else min(max(most, self.start), self.high)
        return low, high

    @property
    def reach(self) -> tuple[float, float]:
        """The limits in decades from the start."""
        low, high = sorted(self.scale.decades(end, self.start) for end in self.limits)
        nearest = min(max(0.0, low), high)
        return max(low, nearest - _FURTHEST), min(high, nearest + _FURTHEST)

    def allows(self, value: Value) -> bool:
        amount = amount_of(value)
        return (self.low or 0) <= amount and (self.high is None or amount <= self.high)

    def own(self, values: Mapping[str, Value]) -> float:
        """The part's own lr, which stays put when only the base moves. Otherwise the amount."""
        return amount_of(values[self.key]) * (amount_of(values[self.base]) if self.base else 1)

    def stored(self) -> dict[str, Any]:
        newer = {"low": self.low, "high": self.high}
        fields = {"address": list(self.address), "start": self.start, "base": self.base}
        if self.scale.kind not in ("plain", "layer_decay"):
            fields["scale"] = self.scale.kind
        return fields | {name: value for name, value in newer.items() if value is not None}

    @classmethod
    def restored(cls, fields: Mapping[str, Any]) -> "Axis":
        address = tuple(fields["address"])
        kind = fields.get("scale", "layer_decay" if address[-1] == "layer_decay" else "plain")
        bounds = fields.get("low"), fields.get("high")
        return cls(address, fields["start"], fields["base"], Scale(kind), *bounds)
