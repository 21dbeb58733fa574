"""Finds a short selector for a set of parameters."""

import contextlib
import functools
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import parse
from hydra_optim.config.schema import Selector
from hydra_optim.selection.examples import Recording
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.roles.builtin import BUILT_IN
from hydra_optim.selection.selectors import Match, Matcher

Bits = int
"""A set of parameters: bit n stands for `Inventory.parameters[n]`."""

# What each key costs a reader. Those that carry over to another size of the model cost least.
_COSTS = {"role": 0.9, "name": 1.0, "max_ndim": 1.0, "contains": 1.1, "module": 1.2}
_OTHER_COST, _EXCLUDE_COST = 1.05, 0.3
_TERMS_TO_COMBINE, _TERMS_TO_CORRECT = 24, 4


class Term(NamedTuple):
    """A selector with neither `any` nor `exclude`."""

    keys: dict[str, Any]
    members: Bits
    cost: float


class Phrase(NamedTuple):
    """Any of `select`, and none of `exclude`."""

    select: tuple[Term, ...]
    exclude: tuple[Term, ...] = ()

    @property
    def cost(self) -> float:
        return sum(t.cost for t in self.select + self.exclude) + _EXCLUDE_COST * bool(self.exclude)


def bits(indices: Iterable[int]) -> Bits:
    return sum(1 << index for index in set(indices))


def indices_of(members: Bits) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{members:b}")) if bit == "1"]


class Vocabulary:
    """All simple selectors (terms) that match some of one model's parameters."""

    def __init__(self, inventory: Inventory, recording: Recording | None) -> None:
        self._inventory, self.matcher = inventory, Matcher(inventory, {}, recording)
        self._blocks = list(self._each_block())
        self.all = Term({}, (1 << len(inventory.parameters)) - 1, 0.5)
        found = sorted([self.all, *self._paths(), *self._kinds()], key=lambda term: term.cost)
        self.terms = list({term.members: term for term in reversed(found)}.values())[::-1]
        """The cheapest term for each set, cheapest first."""
        self.describe = functools.cache(self._describe)

    def _describe(self, wanted: Bits, free: Bits) -> Phrase:
        """A phrase for all of `wanted`, which beyond that matches only some of `free`."""
        barred = self.all.members & ~(wanted | free)
        phrases = [Phrase(self.cover(wanted, barred))]
        if len(phrases[0].select) > 1 or len(phrases[0].select[0].keys) > 1:
            broad = (term for term in self.terms if term.members & barred and term.members & wanted)
            close = heapq.nsmallest(
                _TERMS_TO_CORRECT,
                broad,
                key=lambda term: ((term.members ^ wanted) & (wanted | barred)).bit_count(),
            )
            for term in (*close, self.all):
                rest = self.cover(wanted & ~term.members, barred)
                phrases.append(Phrase((term, *rest), self.cover(term.members & barred, wanted)))
        return min(phrases, key=lambda phrase: phrase.cost)

    def as_config(self, terms: tuple[Term, ...]) -> Any:
        """The selector for any of `terms`. It has every name of a tied tensor, or we would warn."""
        keys = [term.keys for term in terms]
        missed = self._match(_any_of(keys)).partial_ties.values()
        return _any_of([*keys, *({"name": _literal(n)} for n in itertools.chain(*missed))])

    def cover(self, wanted: Bits, barred: Bits) -> tuple[Term, ...]:
        """Choose terms greedily to cover `wanted`.

        That ends, since each parameter's name is a term.
        """
        chosen: list[Term] = []
        useful = [
            term for term in (*self.terms, *self._runs(wanted, barred)) if term.members & wanted
        ]
        broad = [term for term in useful if term.members & barred]
        exact = [term for term in useful if not term.members & barred]
        exact += _narrowed(broad, wanted, barred)
        left = wanted
        while left:
            exact = [term for term in exact if term.members & left]
            chosen.append(max(exact, key=lambda t: (t.members & left).bit_count() / t.cost))
            left &= ~chosen[-1].members
        for term in list(chosen):  # an early choice may be covered by the later ones
            others = [other for other in chosen if other is not term]
            if not wanted & ~functools.reduce(int.__or__, (t.members for t in others), 0):
                chosen = others
        return tuple(chosen)

    def _runs(self, wanted: Bits, barred: Bits) -> Iterator[Term]:
        """Neighbouring blocks, whole or in part. Their slices are too many to keep as terms."""
        for avoided in (0, barred):
            start = 0
            fitting = [bool(block & wanted) and not block & avoided for block in self._blocks]
            for fits, run in itertools.groupby(fitting):
                stop = start + len(list(run))
                if fits:
                    members = functools.reduce(int.__or__, self._blocks[start:stop])
                    yield Term({"blocks": f"{start}:{stop}"}, members, _OTHER_COST + 0.05)
                start = stop

    def _each_block(self) -> Iterator[Bits]:
        terms = (self._term({"blocks": f"{n}:{n + 1}"}) for n in itertools.count())
        for term in terms:
            if term is None:
                return
            yield term.members

    def _paths(self) -> Iterator[Term]:
        """Each module and each parameter by its name. Too many to match one by one."""
        members: dict[str, Bits] = defaultdict(int)
        for slot in self._inventory.slots:
            for path in itertools.accumulate(slot.name.split("."), "{}.{}".format):
                members[path] |= 1 << slot.parameter.index
        for path, found in members.items():
            cost = _COSTS["name"] + 0.04 * path.count(".") + 0.3 * bool(re.search(r"\.\d", path))
            yield Term({"name": _literal(path)}, found, cost)

    def _kinds(self) -> Iterator[Term]:
        for keys in self._kind_selectors():
            if term := self._term(keys):
                yield term
        for pattern in (":{}", "-{}:"):
            last = None
            for count in itertools.count(1):
                term = self._term({"blocks": pattern.format(count)})
                if term is None or term.members == last:
                    break
                last = term.members
                yield term

    def _kind_selectors(self) -> Iterator[dict[str, Any]]:
        yield from ({"role": role} for role in BUILT_IN)
        for ndim in sorted({len(parameter.shape) for parameter in self._inventory.parameters}):
            yield from ({"max_ndim": ndim}, {"min_ndim": ndim})
            yield {"min_ndim": ndim, "max_ndim": ndim}
        yield {"from_model": "no_weight_decay"}
        yield {"keywords_from_model": "no_weight_decay_keywords"}
        classes = {type(slot.owner.module).__name__ for slot in self._inventory.slots}
        yield from ({"module": name} for name in sorted(classes - {"Module", "Collection"}))

        endings, words = set(), set()
        for name in {re.sub(r"\.\d+(?=\.)", ".0", name) for name in self._inventory.names}:
            segments = name.split(".")
            runs = (segments[i : i + n] for i in range(1, len(segments)) for n in (1, 2))
            endings |= {".".join(run) for run in runs if not any(map(str.isdigit, run))}
            words |= {*re.findall(r"\w+", name), *re.findall(r"[^\W_]+", name)}
        words |= {word.rstrip("0123456789") for word in words}
        yield from ({"name": f"*.{_literal(ending)}"} for ending in sorted(endings))
        yield from ({"contains": w} for w in sorted(words) if len(w) > 1 and not w.isdigit())

    def _term(self, keys: dict[str, Any]) -> Term | None:
        with contextlib.suppress(ConfigError):  # not every model has towers, or blocks
            match = self._match(keys)
            if match.indices and not match.warnings:
                [(key, value), *others] = keys.items()
                cost = _COSTS.get(key, _OTHER_COST) + 0.1 * len(others)
                return Term(keys, bits(match.indices), cost + 0.04 * str(value).count("."))
        return None

    def _match(self, selector: Any) -> Match:
        return self.matcher.match(parse(Selector, selector, "export"), "export")


def _narrowed(broad: list[Term], wanted: Bits, barred: Bits) -> Iterator[Term]:
    """Pairs of terms that each match too much, but together do not."""
    widest = heapq.nlargest(_TERMS_TO_COMBINE, broad, lambda t: (t.members & wanted).bit_count())
    for first, second in itertools.product(widest, broad):
        both = first.members & second.members
        if both & wanted and not both & barred and first.keys.keys().isdisjoint(second.keys):
            yield Term(first.keys | second.keys, both, first.cost + second.cost - 0.1)


def _any_of(terms: list[dict[str, Any]]) -> Any:
    """Terms of one key share a list."""
    if {} in terms:
        return "all"
    lists: dict[str, list[str]] = defaultdict(list)
    options = []
    for term in terms:
        [(key, value), *others] = term.items()
        if others or not isinstance(value, str):
            options.append(term)
        else:
            lists[key].append(value)
    options += [{key: values if values[1:] else values[0]} for key, values in lists.items()]
    return {"any": options} if options[1:] else options[0]


def _literal(name: str) -> str:
    """A glob for just this name, in which OmegaConf finds no interpolation either."""
    return re.sub(r"[*?[$]", r"[\g<0>]", name)
