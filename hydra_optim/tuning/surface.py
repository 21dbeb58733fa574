"""A smooth estimate of the loss over the lrs, with its uncertainty and the runs' noise.

It is a Gaussian process (Rasmussen and Williams 2006, section 2.2). A few runs cannot settle how
smooth or how noisy the loss is, so it averages over many guesses, weighted by their evidence.
"""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_GUESSES, _KEPT_GUESSES = 256, 12
_HIGHEST = 2.0
_PRIOR_VARIANCE = 2  # of `_Guesses.kernel`: one for the level, and one for the shape


class Surface:
    """Works in *heights*: losses on a scale that keeps a terrible run from dwarfing the good ones.

    `points` has a row for each run, in decades. A loss that is not finite marks a run that
    diverged, which counts as a little worse than the worst.
    """

    def __init__(self, points: Floats, losses: Floats) -> None:
        scored = np.isfinite(losses)
        self._lowest = losses[scored].min()
        excess = losses[scored] - self._lowest
        self._unit = 2 * (np.median(excess) or excess.max() or 1.0)
        heights = np.empty(len(losses))
        heights[scored] = np.log1p(excess / self._unit).clip(max=_HIGHEST)
        heights[~scored] = max(heights[scored].max(), 0.5) + 0.2
        self._level = heights.mean()
        self._points, self._heights = points, heights - self._level

        guesses = _Guesses.draw(points.shape[1])
        evidence, scales = guesses.fit(points, self._heights)
        kept = np.argsort(-evidence)[:_KEPT_GUESSES]
        self._guesses = _Guesses(*(part[kept] for part in guesses))
        self._scales = scales[kept]
        self._shares = np.exp(evidence[kept] - evidence.max())
        self._shares /= self._shares.sum()

    @property
    def noise(self) -> float:
        """The standard deviation of one run's height."""
        return float(self._shares @ np.sqrt(self._scales * self._guesses.noise))

    def height(self, where: Floats) -> Floats:
        return cast(Floats, self._shares @ self._heights_by_guess(where))

    def uncertainty(self, where: Floats, planned: Floats | None = None) -> Floats:
        """The standard deviation of `height`, as it will be once the `planned` points have run."""
        known = self._points if planned is None else np.vstack([self._points, planned])
        cross = self._guesses.kernel(known, where)
        explained = (cross * np.linalg.solve(self._guesses.covariance(known), cross)).sum(1)
        within = self._scales[:, None] * (_PRIOR_VARIANCE - explained).clip(0)
        heights = self._heights_by_guess(where)
        between = (heights - self._shares @ heights) ** 2
        return cast(Floats, np.sqrt(self._shares @ (within + between)))

    def loss(self, heights: Floats) -> Floats:
        return cast(Floats, self._lowest + self._unit * np.expm1(heights))

    def _heights_by_guess(self, where: Floats) -> Floats:
        covariance = self._guesses.covariance(self._points)
        weights = np.linalg.solve(covariance, self._heights[None, :, None])
        cross = self._guesses.kernel(self._points, where)
        return cast(Floats, self._level + (weights * cross).sum(1))


class _Guesses(NamedTuple):
    """What the loss might be like. Each array has a row for each guess."""

    reach: Floats  # for each axis, the decades over which the loss bends
    weight: Floats  # for each axis, its share of the loss's variance
    joint: Floats  # the share that comes from the axes acting together, not each alone
    noise: Floats  # the noise's variance over the shape's

    @classmethod
    def draw(cls, axes: int) -> "_Guesses":
        random = np.random.default_rng(0)
        weight = random.lognormal(0, 1.5, (_GUESSES, axes))
        return cls(
            reach=2.2 * random.lognormal(0, 0.5, (_GUESSES, axes)),
            weight=weight / weight.sum(1, keepdims=True),
            joint=random.uniform(0.05, 0.8, _GUESSES),
            noise=10 ** random.uniform(-5, 1.4, _GUESSES),
        )

    def kernel(self, these: Floats, those: Floats) -> Floats:
        gaps = np.abs(these[:, None] - those) / self.reach[:, None, None]
        weight, joint = self.weight[:, None, None], self.joint[:, None, None]
        alone = (weight * _matern(gaps)).sum(-1)
        together = _matern(np.sqrt((weight * gaps**2).sum(-1) * these.shape[1]))
        return cast(Floats, 1 + (1 - joint) * alone + joint * together)

    def covariance(self, points: Floats) -> Floats:
        return self.kernel(points, points) + self.noise[:, None, None] * np.eye(len(points))

    def fit(self, points: Floats, heights: Floats) -> tuple[Floats, Floats]:
        """Each guess's log evidence, and the variance by which it scales its kernel."""
        covariance, count = self.covariance(points), len(points)
        squares = np.linalg.solve(covariance, heights[None, :, None])[..., 0] @ heights
        scales = (squares + 0.01) / count  # equal losses must not end all uncertainty
        return -0.5 * (count * np.log(scales) + np.linalg.slogdet(covariance)[1]), scales


def _matern(distance: Floats) -> Floats:
    """Matérn's kernel of order 5/2 (equation 4.17)."""
    scaled = 5**0.5 * distance
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)
