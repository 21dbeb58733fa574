"""How a searched value moves and is written, as far as its key and the config's value tell."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hydra_optim.config.parsing import mistake, number
from hydra_optim.tuning.addresses import Address, dotted

Value = float | str
"""As a config has it: `0.001`, `500` or `"5%"`. Its *amount* is the number without the unit."""

Kind = Literal["plain", "layer_decay", "near_one", "whole", "share", "percent", "epochs"]

_TYPICAL_DEPTH = 6  # a layer decay's axis follows the lr of a layer this far below the head
_LIMITS: dict[Kind, tuple[float, float]] = {
    "layer_decay": (0, 1),
    "near_one": (0, 1 - 1e-6),  # fp32 can hardly tell more from 1
    "whole": (1, math.inf),
    "share": (0, 0.99),  # as a duration, 1 would be one step
    "percent": (0, 100),
}
_WITH_UNIT = re.compile(r"(.*[\d.])\s*(%|epochs?|ep)\s*", re.IGNORECASE)

# Each is matched against the end of a dotted key.
_DURATION = (
    r"warmup|cooldown|extend|timescale|every|steps|freeze_until|freeze_from|milestones\.\d+"
    r"|points\.\d+\.0"
)
_CURVES_VALUE = r"(\.points\.\d+\.1)?"
_KEEPS_THE_PAST = (
    rf"(betas\.\d+|beta_?\d|momentum|ema|(ema|average)[._](decay|beta|rate)){_CURVES_VALUE}"
)
_SHRINKS = r"lr_decay|(decay|discount)_(rate|factor)"
_SHARE = (
    r"dropout|drop(_path)?(_rate)?|smoothing|prob|share|fraction|dampening|warmup_ratio|pct_start"
    r"|lookahead\.alpha|schedule\.gamma"
)
_NEVER_WHOLE = (
    r"lrs?(\.\d+)?|learning_rate|(lr|decay)_mult|(start|end)_ratio|weight|weight_decay|wd|eps|norm"
    r"|clip|clip\.value|clip_val|temperature|power|sigma|std|coef|points\.\d+\.1"
)
_FACTOR = r"lr_\w+|rate|mult|multiplier|ratio|factor|scale"


@dataclass(frozen=True)
class Scale:
    kind: Kind = "plain"
    is_guess: bool = False
    """Only the look of the value speaks for it, so bounds or earlier runs may overrule it."""

    @classmethod
    def of(cls, address: Address, value: Any) -> "Scale":
        key = dotted(address)

        def is_named(pattern: str) -> bool:
            return bool(re.search(rf"(^|[._])({pattern})$", key, re.IGNORECASE))

        amount, unit = split(value, key)
        if unit:
            return cls("percent" if unit == "%" else "epochs")
        if address[-1] == "layer_decay":
            return cls("layer_decay")
        if is_named(_DURATION) and (amount < 1 or amount.is_integer()):
            return cls("share" if amount < 1 else "whole")
        if is_named(_KEEPS_THE_PAST):
            if 0.5 <= amount < 1 or re.search(r"optimizer|option|betas|weight_average", key):
                return cls("near_one")
            if amount < 1:  # such as a norm layer's momentum, which is the share of the new
                return cls("share", is_guess=True)
        if 0.9 <= amount < 1 and (
            is_named(f"{_SHRINKS}|{_SHARE}") or not is_named(f"{_NEVER_WHOLE}|{_FACTOR}")
        ):
            return cls("near_one", is_guess=True)
        if is_named(_SHARE) and amount <= 1:
            return cls("share", is_guess=True)
        if is_named(_NEVER_WHOLE) or (is_named(_FACTOR) and amount == 1):
            return cls()
        if isinstance(value, numbers.Integral):
            return cls("whole", is_guess=True)
        return cls()

    @property
    def limits(self) -> tuple[float, float]:
        return _LIMITS.get(self.kind, (0, math.inf))

    def decades(self, amount: float, start: float) -> float:
        """How far `amount` lies from `start`."""
        if self.kind == "near_one":
            amount, start = 1 - amount, 1 - start
        return self._stretch * math.log10(amount / start) if amount > 0 else -math.inf

    def amount(self, decades: float, start: float) -> float:
        if self.kind == "near_one":
            return 1 - (1 - start) * 10**decades
        return start * 10 ** (decades / self._stretch)

    def rounded(self, amount: float) -> float:
        """To two digits, as a person would write it."""
        if self.kind == "near_one":
            return round(1 - float(f"{1 - amount:.2g}"), 12)
        if self.kind == "whole" and amount < 100:
            return round(amount)
        return float(f"{amount:.2g}")

    def written(self, amount: float) -> Value:
        if self.kind in ("percent", "epochs"):
            digits = np.format_float_positional(amount, trim="-")
            epochs = " epoch" if amount == 1 else " epochs"
            return digits + ("%" if self.kind == "percent" else epochs)
        return int(amount) if self.kind == "whole" else float(amount)

    def has(self, value: Value) -> bool:
        """Whether it is a value of this kind."""
        amount = amount_of(value)
        if self.kind == "near_one":
            return 0 <= amount < 1
        if self.kind == "whole":
            return amount > 0 and amount.is_integer()
        return amount > 0 and (self.kind != "share" or amount <= 1)

    def read_bound(self, value: Any, key: str) -> float:
        amount, unit = split(value, key)
        if amount in (0, math.inf):
            return amount
        if self.kind == "share" and unit == "%":
            return amount / 100
        if self.kind == "percent" and not unit and amount < 1:
            return round(amount * 100, 12)
        fits = unit == {"percent": "%", "epochs": "epochs"}.get(self.kind, "")
        fits &= self.kind != "whole" or amount.is_integer()
        fits &= self.kind not in ("share", "near_one") or amount <= 1
        if not fits:
            example = self.written(5 if self.kind in ("whole", "percent", "epochs") else 0.5)
            raise mistake(key, value, f"write it as the config writes this key, like {example!r}.")
        return amount

    @property
    def _stretch(self) -> int:
        return _TYPICAL_DEPTH if self.kind == "layer_decay" else 1


def split(value: Any, key: str) -> tuple[float, str]:
    """The amount, and the unit: `%`, `epochs` or none."""
    if isinstance(value, str) and (found := _WITH_UNIT.fullmatch(value)):
        return number(found[1], key), "%" if found[2] == "%" else "epochs"
    return number(value, key, {"infinite": True}), ""


def amount_of(value: Value) -> float:
    return split(value, "")[0] if isinstance(value, str) else float(value)


def shown(value: Value) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)
