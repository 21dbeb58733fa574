"""Which lrs to try next, and which to believe in the end. Both follow from the trials alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, takewhile
from typing import NamedTuple

import numpy as np

from hydra_optim.tuning.space import Space, Values
from hydra_optim.tuning.surface import Floats, Surface
from hydra_optim.tuning.trial import Trial

# Distances are in decades.
_FIRST_STEP = 0.5
_STRIDE = 0.9
_CANDIDATES = 400
_EXPLORATION = (2.0, 0.5)  # the weight of uncertainty, at the first run and at the last
_RETREATS = (1, 2, 3, 5, 8)
_RETREATS_FROM_ERRORS = (1, 2)  # an error that survives these is not about the lrs
_ENOUGH_TO_SEE_NOISE = 6  # runs
_CONTROLS = (0.1, 0.2, 0.3)  # below a run that worked
_KNOWN_ERRORS_IN_A_ROW = 3
_ABSURDLY_WORSE = 1e9  # times the best score


class Verdict(NamedTuple):
    best: Trial
    """The config's own run, unless another is clearly better."""
    noise: float | None
    """The standard deviation of one run's score near the best, if there are runs enough to tell."""


@dataclass
class Search:
    space: Space
    mode: str
    trials: dict[int, Trial] = field(default_factory=dict)

    @property
    def sign(self) -> int:
        """A score times this is a loss."""
        return 1 if self.mode == "min" else -1

    @property
    def ended(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.status != "waiting"]

    @property
    def waiting(self) -> list[Trial]:
        """Not those that newer bounds rule out. They stay in `trials`, as their folders exist."""
        trials = self.trials.values()
        return [t for t in trials if t.status == "waiting" and self.space.allows(t.values)]

    @property
    def placed(self) -> list[Trial]:
        """The ended runs whose values have a point in the space."""
        return [trial for trial in self.ended if self.space.has(trial.values)]

    @property
    def scored(self) -> list[Trial]:
        return [trial for trial in self.placed if trial.score is not None]

    @property
    def eligible(self) -> list[Trial]:
        """Runs outside newer bounds still shape the surface, but cannot be the answer."""
        return [trial for trial in self.scored if self.space.allows(trial.values)]

    @property
    def unexplained(self) -> list[Trial]:
        """The last runs, as far as they all raised errors that may have any cause."""
        return list(takewhile(lambda trial: trial.is_unexplained, reversed(self.placed)))[::-1]

    @property
    def fails_whatever_the_values(self) -> bool:
        """Whether the unexplained errors have reached values as safe as some that worked."""
        if not (failed := self.unexplained[1:]) or not self.scored:
            return False
        below = self.points(self.scored)[:, None] - self.points(failed)
        safe = (below >= -1e-9) & (below <= 1e-9 - (max(_CONTROLS) + 0.05) * self._down)
        return bool(safe.all(-1).any())

    @property
    def _down(self) -> Floats:
        """Away from divergence. Only for lrs and their like do we know where that is."""
        return np.array([-1.0 if a.scale.kind == "plain" else 0.0 for a in self.space.axes])

    def add(self, trial: Trial) -> None:
        """A score that dwarfs the best is a divergence that stayed finite."""
        self.trials[trial.number] = trial
        scored = [each for each in self.trials.values() if each.score is not None]
        lowest = min(map(self.loss, scored), default=0)
        for each in scored:
            if self.loss(each) > _ABSURDLY_WORSE * max(1, abs(lowest)):
                self.trials[each.number] = Trial(each.number, each.values, "diverged")

    def points(self, trials: list[Trial]) -> Floats:
        return np.array([self.space.point(trial.values) for trial in trials])

    def loss(self, trial: Trial) -> float:
        return np.inf if trial.score is None else self.sign * trial.score

    def surface(self, trials: list[Trial]) -> Surface:
        return Surface(self.points(trials), np.array([self.loss(trial) for trial in trials]))

    def propose(self, count: int, budget: int) -> list[Trial]:
        """Add up to `count` trials that can run side by side: none, if there is no use in more."""
        surface = self.surface(self.placed) if self.scored else None
        added: list[Trial] = []
        for _ in range(count):
            if values := self._next(surface, budget):
                added.append(trial := Trial(max(self.trials, default=-1) + 1, values))
                self.trials[trial.number] = trial
        return added

    def verdict(self) -> Verdict:
        """Runs are judged by the surface, so a lucky one needs its neighbours to agree."""
        trials = self.scored  # a cliff where runs diverge would pass for noise
        if len(trials) < _ENOUGH_TO_SEE_NOISE:
            return Verdict(min(self.eligible, key=self.loss), None)
        surface = self.surface(trials)
        trials = self.eligible
        heights = surface.height(self.points(trials))
        lowest = heights.min()
        noise = float(np.ptp(surface.loss(np.array([lowest, lowest + surface.noise]))))
        if trials[0].values == self.space.start and heights[0] - lowest <= surface.noise:
            return Verdict(trials[0], noise)
        level = compress(trials, heights <= lowest + surface.noise / 2)
        return Verdict(min(level, key=self.loss), noise)

    def _next(self, surface: Surface | None, budget: int) -> Values | None:
        if not (self.ended or self.waiting):
            return self._untried([self.space.point(self.space.start)])
        if surface is None:
            return self._untried(self._retreats() if self.ended else self._first_steps())
        return (
            self._untried(self._first_steps())
            or self._control()
            or self._untried(self._promising(surface, len(self.trials) / budget))
        )

    def _untried(self, points: Iterable[Floats]) -> Values | None:
        """The values of the first point that is new."""
        tried = [trial.values for trial in self.trials.values()]
        return next((each for each in map(self.space.values, points) if each not in tried), None)

    def _control(self) -> Values | None:
        """After an unexplained error, a run that must work unless the program is broken."""
        failed = self.unexplained
        if not failed or self.waiting or not self.eligible:
            return None
        survived = {_kind_of_error(trial) for trial in self.placed[: -len(failed)]}
        if len(failed) < _KNOWN_ERRORS_IN_A_ROW and survived.issuperset(
            map(_kind_of_error, failed)
        ):
            return None
        best = min(self.eligible, key=self.loss).values
        return self._untried(self.space.point(best) + x * self._down for x in _CONTROLS) or best

    def _retreats(self) -> Iterator[Floats]:
        """Nothing has worked yet: all lrs go down together, further each time."""
        statuses = {trial.status for trial in self.ended}
        if "refused" in statuses:
            return
        start = self.space.clip(self.space.point(self.space.start))
        steps = _RETREATS if "diverged" in statuses else _RETREATS_FROM_ERRORS
        if self._down.any():
            yield from (start + decades * self._down for decades in steps)
        else:
            yield from (start + sign * decades for decades in steps[:-1] for sign in (-1, 1))

    def _first_steps(self) -> Iterator[Floats]:
        """After the first run that worked, a step along each axis shows the surface its slope."""
        first = self.scored[0] if self.scored else self.trials[0]
        best = min(self.scored, key=self.loss, default=first)
        for step in _FIRST_STEP * np.eye(len(self.space.axes))[max(self.trials) - first.number :]:
            yield self.space.point(best.values) + step
            yield self.space.point(best.values) - step

    def _promising(self, surface: Surface, progress: float) -> Iterator[Floats]:
        """Around the best so far, by the lower confidence bound (Srinivas et al. 2010)."""
        tried = self.points(self.placed)
        heights = surface.height(tried)
        here = self.space.clip(tried[heights.argmin()])
        # Strides grow outwards: from a best at the edge of what was tried, and on a plain.
        leaps = np.maximum(_STRIDE, np.abs(here - self.space.point(self.scored[0].values)))
        down = np.where(here <= tried.min(0), leaps, _STRIDE)
        up = np.where(here >= tried.max(0), leaps, _STRIDE)
        if np.ptp(heights) <= surface.noise:
            down = up = np.maximum(_STRIDE, 1.5 * np.abs(tried - here).max(0))
        down, up = np.minimum(down, self.space.widths), np.minimum(up, self.space.widths)
        random = np.random.default_rng(len(self.trials))
        moves = random.uniform(-1, 1, (_CANDIDATES, len(here)))
        moves *= random.uniform(0.1, 1.5, (_CANDIDATES, 1)).clip(max=1)
        candidates = self.space.clip(here + moves * np.where(moves < 0, down, up))
        waiting = self.waiting
        uncertainty = surface.uncertainty(candidates, self.points(waiting) if waiting else None)
        bound = surface.height(candidates) - np.interp(progress, (0, 1), _EXPLORATION) * uncertainty
        yield from candidates[bound.argsort()]


def _kind_of_error(trial: Trial) -> str:
    """Its text, without the numbers."""
    return re.sub(r"[\d.e+-]*\d", "", trial.error or "")
