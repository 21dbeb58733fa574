"""A run's best evaluation so far, and how long ago it last gained."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Best:
    step: int
    scores: dict[str, float]
    weights: dict[str, Any]  # empty on ranks that hold only shards


@dataclass
class Standing:
    accuracy: float = -1.0
    """The highest so far."""
    stale: int = 0
    """Evaluations since then."""
    best: Best | None = None

    def count(self, scores: dict[str, float]) -> None:
        self.stale = 0 if scores["val_accuracy"] > self.accuracy else self.stale + 1
        self.accuracy = max(self.accuracy, scores["val_accuracy"])

    def offer(
        self, step: int, scores: dict[str, float], weights: Callable[[], dict[str, Any]]
    ) -> None:
        """As in a sweep's ranking, the lower loss breaks a tie."""
        if self.best is None or _merit(scores) > _merit(self.best.scores):
            self.best = Best(step, scores, weights())

    def state_dict(self) -> dict[str, Any]:
        best = vars(self.best) if self.best else None
        return {"top_accuracy": self.accuracy, "stale": self.stale, "best": best}

    def load_state_dict(self, state: dict[str, Any], with_best: bool) -> None:
        if "stale" in state:
            self.accuracy, self.stale = state["top_accuracy"], state["stale"]
            self.best = Best(**state["best"]) if state["best"] and with_best else None


def _merit(scores: dict[str, float]) -> tuple[float, float]:
    return scores["val_accuracy"], -scores["val_loss"]
