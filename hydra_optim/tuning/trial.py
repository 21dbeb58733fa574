"""One run of a search, and how an objective's answer becomes its outcome."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.tuning.failures import as_text, is_outage, tells_of_divergence, tells_of_outage
from hydra_optim.tuning.leftovers import Leftovers, drop_frames

_ABSURD = 1e30  # such as the largest float, which programs return in the place of infinity


@dataclass(frozen=True)
class Trial:
    """One call of the objective: the values that it was given, and how it ended."""

    number: int
    values: dict[str, Any]
    """By key, as in `{"optimizer.lr": 0.001, "schedule.warmup": "5%"}`."""
    status: Literal["waiting", "finished", "diverged", "failed", "refused"] = "waiting"
    """`diverged` if its score was not finite or absurdly bad, `refused` if it raised a ConfigError,
    and `failed` if it raised another error."""
    score: float | None = None
    """None unless it finished."""
    error: str | None = None
    """The text of what it raised. If the machine was to blame, the trial is still `waiting`."""

    @property
    def is_unexplained(self) -> bool:
        """It raised, and the error does not tell whether its values are to blame."""
        return self.error is not None and not tells_of_divergence(self.error)

    def again(self) -> "Trial":
        return Trial(self.number, self.values)

    def reconsidered(self) -> "Trial":
        """A stored trial as it would be judged now."""
        if self.error and tells_of_outage(self.error):
            return self.again()
        return self if self.score is None else self._with_score(self.score)

    def attempt(self, objective: Callable[[], Any]) -> tuple["Trial", Exception | None]:
        """This trial with its outcome, and what the objective raised. Its model is freed."""
        callers_error, leftovers = sys.exception(), Leftovers()
        trial, error = self._outcome(objective)
        if error is not None:
            drop_frames(error, spare=callers_error)
        leftovers.collect()
        return trial, error

    def _outcome(self, objective: Callable[[], Any]) -> tuple["Trial", Exception | None]:
        try:
            score = _as_score(objective())
        except Exception as error:
            if is_outage(error):
                return replace(self, status="waiting", error=as_text(error)), error
            if isinstance(error, ConfigError):
                return replace(self, status="refused", error=str(error)), error
            return replace(self, status="failed", error=as_text(error)), error
        return self._with_score(score), None

    def _with_score(self, score: float) -> "Trial":
        if abs(score) < _ABSURD:
            return Trial(self.number, self.values, "finished", score)
        return Trial(self.number, self.values, "diverged")


def _as_score(returned: Any) -> float:
    try:
        return float(returned)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for several elements
        fix = "a search needs each run to return one number, such as its validation loss."
        raise mistake("score", returned, fix) from None
