"""Which lrs to try next, and which to believe in the end. Both follow from the trials alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from hydra_optim.tuning.space import Space
from hydra_optim.tuning.surface import Floats, Surface
from hydra_optim.tuning.trial import Trial

# Distances are in decades.
_FIRST_STEP = 0.5
_STRIDE = 0.9
_CANDIDATES = 400
_DARING = (2.0, 0.5)  # how much uncertainty counts as promise, at the first run and at the last
_RETREATS = (1, 2, 3, 5, 8)
_RETREATS_FROM_ERRORS = (1, 2)  # an error that survives these is not about the lrs
_ENOUGH_TO_SEE_NOISE = 6  # runs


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
    def scored(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.score is not None]

    def points(self, trials: list[Trial]) -> Floats:
        return np.array([self.space.point(trial.values) for trial in trials])

    def loss(self, trial: Trial) -> float:
        return np.inf if trial.score is None else self.sign * trial.score

    def surface(self, trials: list[Trial]) -> Surface:
        return Surface(self.points(trials), np.array([self.loss(trial) for trial in trials]))

    def propose(self, count: int, budget: int) -> list[Trial]:
        """Add up to `count` trials that can run side by side: none, if there is no use in more."""
        surface = self.surface(self.ended) if self.scored else None
        added: list[Trial] = []
        for _ in range(count):
            tried = [trial.values for trial in self.trials.values()]
            options = map(self.space.values, self._options(surface, budget))
            if values := next((each for each in options if each not in tried), None):
                added.append(trial := Trial(max(self.trials, default=-1) + 1, values))
                self.trials[trial.number] = trial
        return added

    def verdict(self) -> Verdict:
        """Runs are judged by the surface, so a lucky one needs its neighbours to agree."""
        trials = self.scored  # a cliff where runs diverge would pass for noise
        if len(trials) < _ENOUGH_TO_SEE_NOISE:
            return Verdict(min(trials, key=self.loss), None)
        surface = self.surface(trials)
        heights = surface.height(self.points(trials))
        lowest = heights.min()
        noise = float(np.ptp(surface.loss(np.array([lowest, lowest + surface.noise]))))
        if trials[0].values == self.space.start and heights[0] - lowest <= surface.noise:
            return Verdict(trials[0], noise)
        level = compress(trials, heights <= lowest + surface.noise / 2)
        return Verdict(min(level, key=self.loss), noise)

    def _options(self, surface: Surface | None, budget: int) -> Iterator[Floats]:
        """Points in order of preference."""
        if not self.trials:
            yield self.space.point(self.space.start)
        elif surface is None:
            yield from self._retreats() if self.ended else self._first_steps()
        else:
            yield from self._first_steps()
            yield from self._promising(surface, len(self.trials) / budget)

    def _retreats(self) -> Iterator[Floats]:
        """Nothing has worked yet: all lrs go down together, further each time."""
        statuses = {trial.status for trial in self.ended}
        if "refused" not in statuses:
            down = np.array([0.0 if axis.is_decay else -1.0 for axis in self.space.axes])
            steps = _RETREATS if "diverged" in statuses else _RETREATS_FROM_ERRORS
            yield from (decades * down for decades in steps)

    def _first_steps(self) -> Iterator[Floats]:
        """After the first run that worked, a step along each axis shows the surface its slope."""
        first = self.scored[0] if self.scored else self.trials[0]
        best = min(self.scored, key=self.loss, default=first)
        for step in _FIRST_STEP * np.eye(len(self.space.axes))[max(self.trials) - first.number :]:
            yield self.space.point(best.values) + step
            yield self.space.point(best.values) - step

    def _promising(self, surface: Surface, progress: float) -> Iterator[Floats]:
        """Around the best so far, by the lower confidence bound (Srinivas et al. 2010)."""
        tried = self.points(self.ended)
        heights = surface.height(tried)
        here = tried[heights.argmin()]
        # Strides grow outwards: from a best at the edge of what was tried, and on a plain.
        leaps = np.maximum(_STRIDE, np.abs(here - self.space.point(self.scored[0].values)))
        down = np.where(here <= tried.min(0), leaps, _STRIDE)
        up = np.where(here >= tried.max(0), leaps, _STRIDE)
        if np.ptp(heights) <= surface.noise:
            down = up = np.maximum(_STRIDE, 1.5 * np.abs(tried - here).max(0))
        random = np.random.default_rng(len(self.trials))
        moves = random.uniform(-1, 1, (_CANDIDATES, len(here)))
        moves *= random.uniform(0.1, 1.5, (_CANDIDATES, 1)).clip(max=1)
        candidates = self.space.clip(here + moves * np.where(moves < 0, down, up))
        waiting = [trial for trial in self.trials.values() if trial.status == "waiting"]
        uncertainty = surface.uncertainty(candidates, self.points(waiting) if waiting else None)
        bound = surface.height(candidates) - np.interp(progress, (0, 1), _DARING) * uncertainty
        yield from candidates[bound.argsort()]
