"""Explains the values of one setting as a base and a few rules that stack on it."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hydra_optim.config.errors import ConfigError
from hydra_optim.planning.export.vocabulary import Bits, Phrase, Term, Vocabulary, bits, indices_of

Values = dict[float, Bits]
"""Which parameters have each value."""

_RULE_COST = 1.5  # in the units of a phrase's cost
_MOST_FACTORS, _MOST_DECAYS, _MOST_SCOPES = 8, 3, 24


class Claim(NamedTuple):
    """A rule that has no selector yet. On the `free` parameters, it would make no difference."""

    effect: dict[str, Any]
    wanted: Bits
    free: Bits


class Decay(NamedTuple):
    scope: Phrase
    rate: float
    factors: dict[int, float]
    """Each parameter's factor, by its index."""


def rounded(value: float, digits: int = 12) -> float:
    """The value without the rounding noise that multiplying leaves."""
    return float(f"{value:.{digits}g}")


def collected(pairs: Iterable[tuple[float, Bits]]) -> Values:
    values: Values = defaultdict(int)
    for value, members in pairs:
        if members:
            values[rounded(value)] |= members
    return dict(values)


def factorise(
    vocabulary: Vocabulary, key: str, values: Values, free: Bits, default: float | None
) -> tuple[float, list[Claim]]:
    """The base and the claims that give these positive values, and are the least to read.

    A rule for each value always works. Factors that stack, such as 0.1 for a backbone and 2 for
    biases, are taken out first, for as long as each leaves the values more alike.
    """
    stacked: list[Claim] = []
    answers = []
    for _ in range(_MOST_FACTORS):
        stated = [rounded(default)] if default and rounded(default) in values else []
        for base in dict.fromkeys([*stated, *_commonest(values)]):
            rest = (Claim(_effect(key, v, base), values[v], free) for v in values if v != base)
            claims = joined([*stacked, *rest])
            if stacked and sum(key in claim.effect for claim in claims) > 1:
                continue  # factors that leave odd values behind are a coincidence
            cost = sum(_RULE_COST + vocabulary.describe(c.wanted, c.free).cost for c in claims)
            cost += 0.5 * len(stacked) + (0 if base in stated else 1 if _is_round(base) else 4)
            answers.append((cost, base, claims))
        if len(values) < 3 or not (found := _best_factor(vocabulary, values)):
            break
        factor, members, values = found
        stacked.append(Claim({f"{key}_mult": factor}, members, free))
    _, base, claims = min(answers, key=lambda answer: answer[0])
    return base, claims


def joined(claims: Iterable[Claim]) -> list[Claim]:
    """Claims with one effect on different parameters become one."""
    result: list[Claim] = []
    for claim in claims:
        for index, other in enumerate(result):
            if other.effect == claim.effect and not other.wanted & claim.wanted:
                result[index] = other._replace(wanted=other.wanted | claim.wanted)
                break
        else:
            result.append(claim)
    return result


def _effect(key: str, value: float, base: float) -> dict[str, float]:
    factor = rounded(value / base)
    return {f"{key}_mult": factor} if _is_round(factor) else {key: value}


def _is_round(factor: float) -> bool:
    return rounded(factor, 3) == factor


def _best_factor(vocabulary: Vocabulary, values: Values) -> tuple[float, Bits, Values] | None:
    """The term and the factor that leave the least disorder, and the values that are left."""
    everything, best, least = sum(values.values()), None, _disorder(values) - 1e-9
    for term in vocabulary.terms:
        inside = {v: m & term.members for v, m in values.items() if m & term.members}
        outside = {v: m & ~term.members for v, m in values.items() if m & ~term.members}
        if sum(inside.values()).bit_count() < 2:
            continue
        ratios = (rounded(a / b) for a in _commonest(inside) for b in _commonest(outside))
        for factor in filter(_is_round, dict.fromkeys(ratios)):
            left = collected([*outside.items(), *((v / factor, m) for v, m in inside.items())])
            if (disorder := _disorder(left)) < least:
                best, least = (factor, term.members & everything, left), disorder - 1e-9
    return best


def _commonest(values: Values) -> list[float]:
    return sorted(values, key=lambda value: -values[value].bit_count())[:3]


def _disorder(values: Values) -> float:
    """The entropy of the values, apart from constants."""
    return -sum(n * math.log(n) for n in map(int.bit_count, values.values()))


def find_decays(vocabulary: Vocabulary, parts: list[dict[int, float]]) -> list[Decay]:
    """The `layer_decay` rules that explain most of these lrs: each optimizer's, by parameter."""

    def rules_needed(decays: tuple[Decay, ...]) -> float:
        factors = {index: factor for decay in decays for index, factor in decay.factors.items()}
        left = ({rounded(lr / factors.get(i, 1)) for i, lr in part.items()} for part in parts)
        return sum(map(len, left)) + sum(1 + decay.scope.cost / 100 for decay in decays)

    without = rules_needed(())
    if without <= len(parts) + 1:
        return []
    found = (_decay_in(vocabulary, scope, parts) for scope in _scopes(vocabulary))
    useful = [decay for decay in found if decay and rules_needed((decay,)) < without]
    choices = (
        choice
        for count in range(_MOST_DECAYS + 1)
        for choice in itertools.combinations(useful, count)
        if all(a.factors.keys().isdisjoint(b.factors) for a, b in itertools.combinations(choice, 2))
    )
    lrs = {index: lr for part in parts for index, lr in part.items()}
    return [_sparing(vocabulary, decay, lrs) for decay in min(choices, key=rules_needed)]


def _sparing(vocabulary: Vocabulary, decay: Decay, lrs: dict[int, float]) -> Decay:
    """Exclude what has the full lr, as a last norm may. No rule need then scale it back up."""
    decayed = {index: lrs[index] for index in lrs.keys() & decay.factors.keys()}
    full = _commonest(as_values({i: lr / decay.factors[i] for i, lr in decayed.items()}))[0]
    spared = {i for i, lr in decayed.items() if decay.factors[i] != 1 and rounded(lr) == full}
    kept = {index: factor for index, factor in decay.factors.items() if index not in spared}
    if not spared or _factors(_depths(vocabulary, bits(kept)), decay.rate) != kept:
        return decay
    exclude = vocabulary.cover(bits(spared), bits(kept))
    return Decay(Phrase(decay.scope.select, exclude), decay.rate, kept)


def _scopes(vocabulary: Vocabulary) -> Iterator[Phrase]:
    """The model, its towers and its largest modules."""

    def is_module(term: Term) -> bool:
        path = term.keys.get("name", "*")
        return term.keys.get("role") in ("vision", "text") or not path.startswith("*")

    modules = sorted(filter(is_module, vocabulary.terms), key=lambda t: -t.members.bit_count())
    yield from (Phrase((term,)) for term in (vocabulary.all, *modules[:_MOST_SCOPES]))


def _decay_in(vocabulary: Vocabulary, scope: Phrase, parts: list[dict[int, float]]) -> Decay | None:
    depths = _depths(vocabulary, scope.select[0].members)
    ratios: Counter[float] = Counter()
    for part in parts:
        levels: dict[int, set[float]] = defaultdict(set)
        for index in part.keys() & depths.keys():
            levels[depths[index]].add(part[index])
        for depth, lrs in levels.items():
            below = levels.get(depth + 1, ())
            ratios.update({rounded(low / lr) for lr in lrs for low in below} - {1})
    if not ratios:
        return None
    rate = max(ratios, key=lambda ratio: (ratios[ratio], -abs(math.log(ratio))))
    if ratios[rate] < 2:
        return None
    return Decay(scope, rate, _factors(depths, rate))


def _depths(vocabulary: Vocabulary, members: Bits) -> dict[int, int]:
    with contextlib.suppress(ConfigError):  # they have no layers
        return vocabulary.matcher.layers_above(indices_of(members), "").above
    return {}


def _factors(depths: dict[int, int], rate: float) -> dict[int, float]:
    return {index: rate**depth for index, depth in depths.items()}


def as_values(by_parameter: dict[int, float]) -> Values:
    return collected((value, bits([index])) for index, value in by_parameter.items())
