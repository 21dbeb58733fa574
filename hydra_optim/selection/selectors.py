"""Selectors: from a description of parameters to the parameters."""

import pkgutil
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress, count

from hydra_optim.config.errors import ConfigError, some, suggest
from hydra_optim.config.schema import BareIndex, Selector, block_slice
from hydra_optim.selection import regex_search, suggestions
from hydra_optim.selection.depth.assumptions import order_warning
from hydra_optim.selection.depth.blocks import Stack, StackFinder
from hydra_optim.selection.depth.chains import stated_order
from hydra_optim.selection.depth.layers_above import Depths, by_parameter
from hydra_optim.selection.depth.timm_count import timm_depths
from hydra_optim.selection.examples import Recording
from hydra_optim.selection.model import model_hooks
from hydra_optim.selection.model.inventory import Inventory, slots_of
from hydra_optim.selection.model.patterns import glob_test
from hydra_optim.selection.roles.builtin import BUILT_IN, BuiltInRoles, how_to_define
from hydra_optim.selection.roles.structure import Structure
from hydra_optim.selection.roles.towers import Towers

MAX_ROLE_CHAIN = 12  # with the deepest nesting in each, still within Python's recursion limit

# The keys that hold a list of alternatives. Each has a method `_by_<key>`.
_LIST_KEYS = (
    "name",
    "contains",
    "regex",
    "module",
    "role",
    "blocks",
    "from_model",
    "keywords_from_model",
)
_MAY_BE_ABSENT = ("from_model", "keywords_from_model")
_NUMBER_RANGE = re.compile(r"\[[^\]]*(\d\d[-,:]|[-,:] ?\d\d)[^\]]*\]")


@dataclass(frozen=True)
class Match:
    indices: frozenset[int]
    """Positions in `Inventory.parameters`."""
    dead: list[str]
    """Alternatives in a list that match nothing."""
    partial_ties: dict[int, list[str]]
    """For a tied tensor that was reached by only some of its names, the other names."""
    warnings: list[str]
    """What had to be assumed, each with the config that would settle it."""


@dataclass(frozen=True)
class Layers:
    above: dict[int, int]
    """The layers above each parameter, by its position in `Inventory.parameters`."""
    by_slot: dict[int, int]
    warning: str | None


class Matcher:
    """Answers questions about one model. What is costly is worked out on demand, once."""

    def __init__(
        self,
        inventory: Inventory,
        roles: Mapping[str, Selector],
        recording: Recording | None = None,
    ) -> None:
        self._inventory = inventory
        self._user_roles = roles
        self._structure = Structure(inventory, recording.graph_of(inventory) if recording else None)
        self._towers = Towers(self._structure)
        self._built_in = BuiltInRoles(
            self._structure, self._towers, self._by_role, self._add_warning, roles.keys()
        )
        self._role_slots: dict[str, set[int]] = {}
        self._dead_in_role: dict[str, list[str]] = {}
        self._open_roles: list[str] = []
        self._regex_slots: dict[str, set[int]] = {}
        self._warnings: list[str] = []  # of the question that is being answered
        self._warnings_in_role: dict[str, list[str]] = {}
        for role in roles:
            self._by_role(role, "roles")

    def match(self, selector: Selector, key: str) -> Match:
        dead: list[str] = []
        self._warnings = []
        slots = self._select(selector, key, dead)
        names = self._inventory.names
        partial_ties = {
            index: [names[slot] for slot in sorted(tie - slots)]
            for index, tie in self._inventory.ties.items()
            if not tie.isdisjoint(slots) and not tie <= slots
        }
        indices = self._inventory.indices(slots)
        return Match(indices, list(dict.fromkeys(dead)), partial_ties, self._warnings)

    def why_empty(self, selector: Selector) -> str:
        """Why the selector matches nothing, and what would."""
        for field, values in _lists(selector):
            if not any(self._by(field, value, field) for value in values):
                return (
                    self._hint(field, values[0]) if values else f"The list under {field} is empty."
                )
        if selector.any is not None and not any(self._select(s, "any", []) for s in selector.any):
            return (
                self.why_empty(selector.any[0]) if selector.any else "The list under any is empty."
            )
        if not self._by_ndim(selector):
            found = sorted({len(parameter.shape) for parameter in self._inventory.parameters})
            return f"The model's parameters have these numbers of dimensions: {found}."
        if selector.exclude is not None and self._included(selector, "select", []):
            return "Its exclude removes all that it matches."
        return "Each key matches something, but no parameter matches them all. For either, use any."

    def factors_from_model(
        self, attribute: str, key: str
    ) -> list[tuple[str, float, frozenset[int]]]:
        """The model's table for `lr_mult_from_model`: substring, factor and parameters."""
        return model_hooks.factors_of(self._inventory, attribute, key)

    def layers_above(
        self, indices: Collection[int], key: str, stacks: list[list[str]] | None = None
    ) -> Layers:
        """For the `layer_decay` of the rule at `key`: the layers above each of these parameters."""
        inventory, wanted = self._inventory, frozenset(indices)
        selected = inventory.where(lambda slot: slot.parameter.index in wanted)
        order = stated_order(inventory, stacks or [], f"{key}.stacks")
        counted = timm_depths(inventory, f"{key}.layer_decay")
        above, warning = counted.get(inventory.root), None
        if above is None or order:
            embeddings = self._by_role("embedding", key)
            head = self._by_role("head", key)
            depths = Depths(
                self._structure,
                self._towers,
                self._all_stacks,
                counted,
                order,
                selected,
                embeddings,
                head,
            )
            in_doubt = self._built_in.doubts.heads
            depths.lift_outputs(self._structure.flow.last_weights, self._built_in.heads.slots)
            depths.lift_outputs(in_doubt, head)
            above, warning = depths.above, order_warning(self._structure, depths, selected, key)
            if not (warning or order) and any(above.get(slot) for slot in in_doubt & selected):
                # A head would train at the full lr, so the doubt about it is one about depth.
                warning = next(iter(self._warnings_in_role["head"]), None)
        layers = by_parameter(self._structure, self._towers.all, above, indices, key)
        by_slot = {slot: layers[inventory.slots[slot].parameter.index] for slot in selected}
        return Layers(layers, by_slot, warning)

    def slots_of_role(self, role: str) -> set[int]:
        return self._by_role(role, "roles")

    @cached_property
    def _all_stacks(self) -> list[Stack]:
        # The built-in head, since a user's may itself be defined by blocks.
        return StackFinder(self._structure, self._towers.all, self._built_in.heads.slots).stacks()

    @property
    def _stacks(self) -> list[Stack]:
        return [stack for stack in self._all_stacks if not stack.is_one_of_many]

    def _select(self, selector: Selector, key: str, dead: list[str]) -> set[int]:
        slots = self._included(selector, key, dead)
        if selector.exclude is None:
            return slots
        excluded = self._select(selector.exclude, f"{key}.exclude", dead)
        return slots - self._inventory.with_ties(excluded)

    def _included(self, selector: Selector, key: str, dead: list[str]) -> set[int]:
        conditions = []
        self._warn_of_base_60(selector.blocks or [], f"{key}.blocks")
        for field, values in _lists(selector):
            found = [self._by(field, value, f"{key}.{field}") for value in values]
            conditions.append(set().union(*found))
            if len(values) > 1 and field not in _MAY_BE_ABSENT:
                dead += [
                    f"{field} {v!r}" for v, slots in zip(values, found, strict=True) if not slots
                ]
        for role in selector.role or ():
            dead += self._dead_in_role.get(role, [])
        if selector.any is not None:
            conditions.append(self._by_any(selector.any, f"{key}.any", dead))
        if selector.min_ndim is not None or selector.max_ndim is not None or not conditions:
            conditions.append(self._by_ndim(selector))
        return reduce(self._both, conditions)

    def _both(self, first: set[int], second: set[int]) -> set[int]:
        """The intersection, in which a tied tensor may meet each condition by another name."""
        both = first & second
        for tie in self._inventory.ties.values():
            if tie.isdisjoint(both) and not tie.isdisjoint(first) and not tie.isdisjoint(second):
                both |= (tie & first) | (tie & second)
        return both

    def _by(self, field: str, value: str, key: str) -> set[int]:
        find: Callable[[str, str], set[int]] = getattr(self, f"_by_{field}")
        return find(value, key)

    def _by_any(self, options: list[Selector], key: str, dead: list[str]) -> set[int]:
        slots: set[int] = set()
        for number, option in enumerate(options):
            dead_inside: list[str] = []
            found = self._select(option, f"{key}.{number}", dead_inside)
            slots |= found
            lists = dict(_lists(option))
            if found:
                dead += dead_inside
            elif len(options) > 1 and lists.keys().isdisjoint(_MAY_BE_ABSENT):
                shown = "; ".join(f"{f} {', '.join(map(repr, v))}" for f, v in lists.items())
                dead.append(f"any.{number} ({shown})" if shown else f"any.{number}")
        return slots

    def _by_ndim(self, selector: Selector) -> set[int]:
        least, most = selector.min_ndim or 0, selector.max_ndim
        return {
            position
            for position, slot in enumerate(self._inventory.slots)
            if least <= (ndim := len(slot.parameter.shape)) and (most is None or ndim <= most)
        }

    def _named(self, test: Callable[[str], object]) -> set[int]:
        return set(compress(count(), map(test, self._inventory.names)))

    def _by_name(self, pattern: str, key: str) -> set[int]:
        if brackets := _NUMBER_RANGE.search(pattern):
            raise ConfigError(
                f"{key}: in {pattern!r}, {brackets[0]} would match one character, not a range of "
                "numbers. Use blocks, which takes a Python slice such as '24:32'."
            )
        return self._named(glob_test([pattern]))

    def _by_contains(self, text: str, key: str) -> set[int]:
        return {slot for slot, name in enumerate(self._inventory.names) if text in name}

    def _by_regex(self, pattern: str, key: str) -> set[int]:
        if pattern not in self._regex_slots:
            self._regex_slots[pattern] = regex_search.matching(pattern, self._inventory.names, key)
        return self._regex_slots[pattern]

    def _by_module(self, name: str, key: str) -> set[int]:
        if "." in name:
            wanted = _import_class(name, key)
            classes = {cls for cls in self._inventory.classes if wanted in cls.__mro__}
        else:
            classes = {
                cls
                for cls in self._inventory.classes
                if any(b.__name__ == name for b in cls.__mro__)
            }
        return self._inventory.where(lambda slot: type(slot.owner.module) in classes)

    def _by_blocks(self, text: str, key: str) -> set[int]:
        if not (stacks := self._stacks):
            raise ConfigError(
                f"{key}: {text!r} needs a stack of blocks, and none was found in this model. "
                "Keep the blocks in an nn.ModuleList, or select them by name."
            )
        return slots_of(block for stack in stacks for block in stack.parts_of(block_slice(text)))

    def _add_warning(self, message: str) -> None:
        self._warnings.append(message)

    def _warn_of_base_60(self, entries: list[str], key: str) -> None:
        """Warn of an index that YAML may have made from an unquoted slice, as it reads 1:2 as 62.

        The last block, or one of a run of neighbours, is surely meant as a number.
        """
        for entry in entries:
            if not (isinstance(entry, BareIndex) and (written := entry.as_slice)):
                continue
            index, sizes = int(entry), [len(stack.blocks) for stack in self._stacks]
            if index >= max(sizes, default=0):
                raise ConfigError(
                    f"{key}={index}: the model has no such block. YAML reads {written} as this "
                    f"number; for the slice, quote it: '{written}'."
                )
            if index + 1 not in sizes and {str(index - 1), str(index + 1)}.isdisjoint(entries):
                self._add_warning(
                    f"{key}={index} is taken as block {index}, but YAML also reads {written} as "
                    f"this number. Quote what you mean: '{index}' or '{written}'."
                )

    def _by_from_model(self, attribute: str, key: str) -> set[int]:
        return model_hooks.listed_by(self._inventory, attribute, key)

    def _by_keywords_from_model(self, attribute: str, key: str) -> set[int]:
        return model_hooks.keywords_of(self._inventory, attribute, key)

    def _by_role(self, role: str, key: str) -> set[int]:
        if role not in self._role_slots:
            self._check_role(role, key)
            self._open_roles.append(role)
            outer, self._warnings = self._warnings, []
            try:
                if role in self._user_roles:
                    dead: list[str] = []
                    slots = self._select(self._user_roles[role], f"roles.{role}", dead)
                    self._dead_in_role[role] = list(dict.fromkeys(dead))
                else:
                    slots = getattr(self._built_in, role)(key)
            finally:
                self._open_roles.pop()
                self._warnings_in_role[role] = list(dict.fromkeys(self._warnings))
                self._warnings = outer
            self._role_slots[role] = slots
        self._warnings += self._warnings_in_role[role]
        return self._role_slots[role]

    def _check_role(self, role: str, key: str) -> None:
        if role not in self._user_roles and role not in BUILT_IN:
            known = {*BUILT_IN, *self._user_roles}
            raise ConfigError(
                f"{key}: there is no role {role!r}. {suggest(role, known)} "
                f"Or add it with +roles.{role}.name=PATTERN."
            )
        if role in self._open_roles:
            cycle = [*self._open_roles[self._open_roles.index(role) :], role]
            raise ConfigError(
                f"{key}: the role {role!r} refers to itself ({' -> '.join(cycle)}). "
                "Define it by name or module, or give the new role another name."
            )
        if len(self._open_roles) >= MAX_ROLE_CHAIN:
            raise ConfigError(
                f"{key}: more than {MAX_ROLE_CHAIN} roles are defined one by another. "
                f"Define {role!r} by name or module."
            )

    def _hint(self, field: str, value: str) -> str:
        if field == "role" and value in self._user_roles:
            return f"roles.{value} matches nothing. {self.why_empty(self._user_roles[value])}"
        if field == "role":
            tops = suggestions.nearest_names(self._inventory, "")
            cause = self._warnings_in_role.get(value, [])[:1] or [how_to_define(value)]
            return f"Nothing in this model was recognised as {value!r}. {cause[0]} {tops}"
        if field in ("name", "contains", "module") and len(parts := re.split("[,|]", value)) > 1:
            return f"For several patterns, write a list: [{', '.join(map(str.strip, parts))}]."
        if field == "module":
            return suggestions.nearest_classes(self._inventory, value)
        if field == "blocks":
            stacks = self._stacks
            sizes = (f"{s.holder.prefix[:-1] or 'the model'} has {len(s.blocks)}" for s in stacks)
            return f"Blocks count from 0, and {some(sizes)}."
        if field in _MAY_BE_ABSENT:
            if model_hooks.nodes_with(self._inventory, value):
                return f"The model's {value} gives nothing that matches a parameter."
            return f"No module has {value!r}. If it may be absent, set optional: true."
        hint = suggestions.nearest_names(self._inventory, value)
        if field == "name" and self._by_contains(value, field):
            return f"{hint} A name is matched from its start; for a substring, use contains."
        if field == "contains" and "*" in value:
            return f"{hint} contains takes plain text; for wildcards, use name."
        return hint


def _lists(selector: Selector) -> Iterator[tuple[str, list[str]]]:
    for field in _LIST_KEYS:
        if (values := getattr(selector, field)) is not None:
            yield field, values


def _import_class(path: str, key: str) -> type:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise ConfigError(
            f"{key}: cannot import {path!r} ({error}). Give a full path, such as "
            "torch.nn.LayerNorm, or a bare class name, such as LayerNorm."
        ) from error
    if not isinstance(found, type):
        raise ConfigError(f"{key}: {path!r} is not a class. Name one, such as torch.nn.LayerNorm.")
    return found
