"""Why a sweep's winner may not be the answer: it lies at the edge, or its lead is within noise."""

import math
import statistics

from hydra_optim.config.errors import some
from hydra_optim.training.reports.spreadsheet_csv import as_number
from hydra_optim.training.reports.summary import Setting, Summary, shorten

# Student's t at 95%, two-sided, for 1, 2, ... degrees of freedom.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)
_NORMAL = 1.96


def caveats(summary: Summary) -> list[str]:
    if summary.ranked[0].mean is None:
        return []
    return [*_edges(summary), *_noise(summary)]


def _edges(summary: Summary) -> list[str]:
    found = []
    for key, text in summary.ranked[0].values.items():
        levels = [n for each in summary.settings if (n := as_number(each.values[key])) is not None]
        best = as_number(text)
        is_limit = best == 0 or (best == 1 and key.endswith(".layer_decay"))
        if len(set(levels)) > 1 and best in (min(levels), max(levels)) and not is_limit:
            side = "lower" if best == min(levels) else "higher"
            found.append(f"{key}={shorten(text)} lies at the edge of its range: try {side} values.")
    return found


def _noise(summary: Summary) -> list[str]:
    best, *others = (each for each in summary.ranked if each.mean is not None)
    rivals = [each for each in others if each.complete or not best.complete]
    if not rivals:
        return []
    if _margin(best, rivals[0]) is None:
        lead = _lead(best, rivals[0])
        return [f"With one seed, there is no telling whether a lead of {lead:.4f} is noise."]
    level = [each for each in rivals if _lead(best, each) <= (_margin(best, each) or 0)]
    if not level:
        return []
    rank, *more = (str(summary.ranked.index(each) + 1) for each in level)
    seeded = _have_seeds(best, level[0])
    cause = "the spread of the seeds" if seeded else "the validation set's size"
    return [
        f"The lead over rank {rank} is within noise: {_lead(best, level[0]):.4f}, where {cause} "
        f"explains up to {_margin(best, level[0]):.4f}."
        + f" So is that over rank {some(more, 6)}."
        * bool(more)
    ]


def _lead(best: Setting, rival: Setting) -> float:
    return statistics.fmean(best.scores()) - statistics.fmean(rival.scores())


def _have_seeds(*settings: Setting) -> bool:
    return all(each.spread is not None for each in settings)


def _margin(*pair: Setting) -> float | None:
    """The lead that two equally good settings exceed in one sweep of twenty."""
    if _have_seeds(*pair):
        counts = [len(each.scores()) for each in pair]
        freedom = sum(counts) - 2
        squares = sum((len(e.scores()) - 1) * statistics.variance(e.scores()) for e in pair)
        # Accuracy moves in whole examples, so a few seeds can agree by chance.
        step = 1 / (pair[0].val_examples or math.inf)
        spread = max(math.sqrt(squares / freedom), step)
        return _T[min(freedom, len(_T)) - 1] * spread * math.sqrt(sum(1 / n for n in counts))
    first, second = (each.sampling_error for each in pair)
    return None if first is None or second is None else _NORMAL * math.hypot(first, second)
