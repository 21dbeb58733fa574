"""The `optimizer` and `group` that give each parameter the settings that it has now."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from torch.optim import Optimizer

from hydra_optim.config.schema import CURVE_KEYS, TIMED_KEYS
from hydra_optim.planning.diff.settings import Settings
from hydra_optim.planning.export.factoring import Claim, as_values, factorise, find_decays, joined
from hydra_optim.planning.export.nodes import as_data, optimizer_node
from hydra_optim.planning.export.vocabulary import Bits, Phrase, Vocabulary, bits
from hydra_optim.planning.muon import FALLBACK, is_stack, why_timm_falls_back
from hydra_optim.planning.rules import MAIN
from hydra_optim.planning.traits import traits_of
from hydra_optim.selection.examples import Recording
from hydra_optim.selection.model.inventory import Inventory

_RATES = ("lr", "weight_decay")
_RULE_KEYS = (*TIMED_KEYS, *CURVE_KEYS, "split")


@dataclass
class Part:
    optimizer: Optimizer
    members: dict[int, Settings]
    """Each parameter's settings, by its index."""
    base: Settings = field(default_factory=dict)
    """The settings that its `optimizer` node is to have."""
    clips: dict[int, dict[str, Settings]] = field(default_factory=dict)
    """The clipping of each parameter's rules, in an optimizer of ours."""

    def positive(self, key: str) -> dict[int, float]:
        return {i: float(settings[key]) for i, settings in self.members.items() if settings[key]}


def write_config(
    inventory: Inventory, parts: list[Part], recording: Recording | None
) -> dict[str, Any]:
    vocabulary = Vocabulary(inventory, recording)
    untrained = vocabulary.all.members & ~bits(i for part in parts for i in part.members)
    decays = find_decays(vocabulary, [part.positive("lr") for part in parts])
    factors = {index: factor for decay in decays for index, factor in decay.factors.items()}
    claims = [
        *_rate_claims(vocabulary, parts, "weight_decay", {}),
        *_rate_claims(vocabulary, parts, "lr", factors),
        *joined(claim for part in parts for claim in _option_claims(part, untrained)),
    ]
    # A plan has its optimizers in the order of their rules, and loops tell them by position.
    main, *others = parts
    claims[:0] = [
        Claim(
            {"optimizer": optimizer_node(part.optimizer, part.base)}, bits(part.members), untrained
        )
        for part in others
    ]
    for part in others:
        if kept := _falling_back(inventory, part):
            claims.append(Claim({"options": {FALLBACK: False}}, kept, untrained))
    if untrained:
        claims.insert(0, Claim({"freeze": True}, untrained, 0))

    found = [(vocabulary.describe(claim.wanted, claim.free), claim.effect) for claim in claims]
    found += [(decay.scope, {"layer_decay": decay.rate}) for decay in decays]
    rules: dict[str, Any] = {}
    for phrase, effect in [*_sharing_selectors(found), *_clipping(vocabulary, parts, untrained)]:
        rule = {"select": vocabulary.as_config(phrase.select)}
        rule |= {"exclude": vocabulary.as_config(phrase.exclude)} if phrase.exclude else {}
        rules[_unused(_label(phrase, effect), {MAIN, *rules})] = rule | effect
    return {"optimizer": optimizer_node(main.optimizer, main.base), "group": rules}


def _clipping(
    vocabulary: Vocabulary, parts: list[Part], free: Bits
) -> Iterator[tuple[Phrase, dict[str, Any]]]:
    """Each rule clips its parameters together, so the rules stay apart, and in their order."""
    clips = {index: own for part in parts for index, own in part.clips.items()}
    order: TopologicalSorter[str] = TopologicalSorter()
    for own in clips.values():
        for position, rule in enumerate(own):
            order.add(rule, *list(own)[:position])
    for rule in order.static_order():
        members = [index for index, own in clips.items() if rule in own]
        yield vocabulary.describe(bits(members), free), {"grad_clip": clips[members[0]][rule]}


def _falling_back(inventory: Inventory, part: Part) -> Bits:
    """The parameters whose shape timm's Muon judges, if it sends any of them to its own AdamW."""
    if not traits_of(part.optimizer).has_own_adamw:
        return 0
    chosen = [inventory.parameters[i] for i, each in part.members.items() if not each[FALLBACK]]
    shapes = (info.shape[1:] if is_stack(info) else info.shape for info in chosen)
    return bits(info.index for info in chosen) if any(map(why_timm_falls_back, shapes)) else 0


def _rate_claims(
    vocabulary: Vocabulary, parts: list[Part], key: str, factors: dict[int, float]
) -> list[Claim]:
    """The claims for the lr or the weight decay, divided by `factors`. Also sets each base."""
    free = vocabulary.all.members & ~bits(i for part in parts for i in part.positive(key))
    claims = []
    for part in parts:
        if not (positive := part.positive(key)):
            part.base[key] = next(iter(part.members.values()))[key]  # 0, or None
            continue
        values = as_values({i: value / factors.get(i, 1) for i, value in positive.items()})
        default = as_data(part.optimizer.defaults.get(key))
        part.base[key], found = factorise(vocabulary, key, values, free, default)
        zero = bits(part.members.keys() - positive.keys())
        claims += [Claim({f"{key}_mult": 0}, zero, free), *found] if zero else found
    return joined(claims)


def _option_claims(part: Part, free: Bits) -> Iterator[Claim]:
    """A claim for each value that is not the part's base, which this also sets."""
    unset = dict.fromkeys(_RULE_KEYS) | dict.fromkeys(
        traits_of(part.optimizer).group_options, False
    )
    for key in dict.fromkeys(key for settings in part.members.values() for key in settings):
        if key in (*_RATES, "optimizer"):
            continue
        values = {index: as_data(settings.get(key)) for index, settings in part.members.items()}
        by_text = {repr(value): value for value in values.values()}
        default = unset.get(key, as_data(part.optimizer.defaults.get(key)))
        if any(key not in settings for settings in part.members.values()):
            default = None  # a rule can add an option, and cannot take one away
        elif key not in unset and default not in by_text.values():
            default = by_text[Counter(map(repr, values.values())).most_common(1)[0][0]]
        part.base[key] = default
        for value in (value for value in by_text.values() if value != default):
            effect = {key: value} if key in _RULE_KEYS else {"options": {key: value}}
            yield Claim(effect, bits(i for i in values if values[i] == value), free)


def _sharing_selectors(
    found: list[tuple[Phrase, dict[str, Any]]],
) -> list[tuple[Phrase, dict[str, Any]]]:
    """One rule for the effects of one selector, unless they are on the same setting."""

    def settings(effect: dict[str, Any]) -> set[str]:
        return {key.removesuffix("_mult") for key in effect} - {"options"}

    rules: list[tuple[Phrase, dict[str, Any]]] = []
    for phrase, effect in found:
        for known, effects in rules:
            if known == phrase and settings(effects).isdisjoint(settings(effect)):
                options = effects.get("options", {}) | effect.get("options", {})
                effects.update(effect, **({"options": options} if options else {}))
                break
        else:
            rules.append((phrase, dict(effect)))
    return rules


def _label(phrase: Phrase, effect: dict[str, Any]) -> str:
    """A rule's name, after its effect if that says it all, and otherwise after its selector."""
    if effect == {"weight_decay_mult": 0}:
        return "no_decay"
    if "freeze" in effect:
        return "frozen"
    keys = phrase.select[0].keys
    texts = [value for key, value in keys.items() if isinstance(value, str) and key != "blocks"]
    if label := "_".join(re.findall(r"[A-Za-z0-9]+", " ".join(texts))[-3:]).lower():
        return label if label[0].isalpha() else f"layer_{label}"
    if "blocks" in keys:
        start, _, stop = keys["blocks"].partition(":")
        return f"blocks_{start or 0}_to_{int(stop) - 1}" if stop else "last_blocks"
    if keys:
        return "vectors" if "max_ndim" in keys else "matrices"
    return "layer_decay" if "layer_decay" in effect else "rest"


def _unused(label: str, taken: set[str]) -> str:
    names = (label, *(f"{label}_{number}" for number in range(2, len(taken) + 3)))
    return next(name for name in names if name not in taken)
