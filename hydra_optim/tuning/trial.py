"""One run of a search, and how an objective's answer becomes its outcome."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from hydra_optim.config.errors import ConfigError, first_line
from hydra_optim.config.parsing import mistake
from hydra_optim.tuning.leftovers import collected_afterwards, drop_frames


@dataclass(frozen=True)
class Trial:
    number: int
    values: dict[str, float]
    """By key, as in `{"optimizer.lr": 0.001}`."""
    status: Literal["waiting", "finished", "diverged", "failed", "refused"] = "waiting"
    """`diverged`: it returned NaN or inf. `failed`: it raised. `refused`: with a ConfigError."""
    score: float | None = None
    """None unless it finished."""
    error: str | None = None

    def attempt(self, objective: Callable[[], Any]) -> tuple["Trial", Exception | None]:
        """This trial with its outcome, and what the objective raised. Its model is freed."""
        callers_error = sys.exception()
        with collected_afterwards():
            trial, error = self._outcome(objective)
            if error is not None:
                drop_frames(error, spare=callers_error)
        return trial, error

    def _outcome(self, objective: Callable[[], Any]) -> tuple["Trial", Exception | None]:
        try:
            score = _as_score(objective())
        except ConfigError as error:
            return replace(self, status="refused", error=str(error)), error
        except Exception as error:
            text = f"{type(error).__name__}: {first_line(error)}"
            return replace(self, status="failed", error=text), error
        if not math.isfinite(score):
            return replace(self, status="diverged"), None
        return replace(self, status="finished", score=score), None


def _as_score(returned: Any) -> float:
    try:
        return float(returned)
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for several elements
        fix = "a search needs each run to return one number, such as its validation loss."
        raise mistake("score", returned, fix) from None
