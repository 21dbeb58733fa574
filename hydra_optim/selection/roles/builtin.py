"""The built-in roles."""

from collections.abc import Callable, Collection
from functools import cached_property

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.selection.model.inventory import slots_of
from hydra_optim.selection.model.model_hooks import is_marked_no_decay, keywords_of, listed_by
from hydra_optim.selection.model.outline import paths_of
from hydra_optim.selection.roles.doubts import EXAMPLE, Doubts
from hydra_optim.selection.roles.heads import Heads
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import Modality, Structure
from hydra_optim.selection.roles.towers import Towers

BUILT_IN = (
    "adapter",
    "bias",
    "embedding",
    "head",
    "hidden_matrix",
    "input_layer",
    "no_decay",
    "norm",
    "text",
    "vision",
)


def how_to_define(role: str) -> str:
    return f"Define it with +roles.{role}.name=PATTERN, or `roles: {{{role}: {{name: PATTERN}}}}`."


class BuiltInRoles:
    """A method for each role, giving its slots; `key` says who asks, for messages.

    One role reads another through `role`, so that a user's definition holds there too.
    """

    def __init__(
        self,
        structure: Structure,
        towers: Towers,
        role: Callable[[str, str], set[int]],
        add_warning: Callable[[str], None],
        defined: Collection[str],
    ) -> None:
        self._inventory = structure.inventory
        self._structure = structure
        self._towers = towers
        self._role = role
        self._add_warning = add_warning
        self._defined = defined
        self.heads = Heads(structure, towers)
        self.doubts = Doubts(structure, self.heads)

    def bias(self, key: str) -> set[int]:
        slots = self._inventory.slots
        of_norms = {
            s for s in self._structure.slots(Kind.NORM) if slots[s].attribute in ("bias", "beta")
        }
        return self._structure.slots(Kind.BIAS) | of_norms

    def norm(self, key: str) -> set[int]:
        return self._structure.slots(Kind.NORM)

    def embedding(self, key: str) -> set[int]:
        return self._structure.slots(Kind.LOOKUP, Kind.POSITION, Kind.POSITION_BIAS)

    def adapter(self, key: str) -> set[int]:
        return self._structure.adapters

    def head(self, key: str) -> set[int]:
        if self.doubts.heads:
            self._warn_of_doubts()
        return self.heads.slots

    def no_decay(self, key: str) -> set[int]:
        inventory = self._inventory
        return inventory.with_ties(
            inventory.where(lambda slot: len(slot.parameter.shape) < 2)
            | inventory.where(lambda slot: is_marked_no_decay(slot.parameter.tensor))
            | self._role("bias", key)
            | self._role("norm", key)
            | self._structure.slots(Kind.GAIN, Kind.POSITION, Kind.POSITION_BIAS)
            | listed_by(inventory, "no_weight_decay", key)
            | keywords_of(inventory, "no_weight_decay_keywords", key)
        )

    def input_layer(self, key: str) -> set[int]:
        if self.doubts.input_layers:
            self._warn_of_doubts()
        return self._input_layer

    @cached_property
    def _input_layer(self) -> set[int]:
        structure = self._structure
        pixels = structure.slots(Kind.PIXEL_INPUT) - structure.late_patch_layers()
        weights = pixels | structure.input_layers
        owners = {self._inventory.slots[slot].owner for slot in weights}
        return weights | structure.slots(Kind.BIAS).intersection(s for o in owners for s in o.own)

    def _warn_of_doubts(self) -> None:
        """Warn in the same words for every rule, so that a plan has this warning only once."""
        found = {}
        if "head" not in self._defined and self.doubts.heads:
            found["head"] = self.heads.slots
        if "input_layer" not in self._defined and self.doubts.input_layers:
            found["input_layer"] = self._input_layer
        self._add_warning(self.doubts.warning(found))

    def hidden_matrix(self, key: str) -> set[int]:
        roles = ("embedding", "input_layer", "head", "norm", "bias")
        others = set().union(*(self._role(role, key) for role in roles))
        others |= self._structure.flow.only_joined
        with_ties = self._inventory.with_ties
        return with_ties(self._structure.slots(Kind.MATRIX, Kind.PIXEL_INPUT)) - with_ties(others)

    def vision(self, key: str) -> set[int]:
        tower = self._tower(Modality.VISION, key)
        if not tower & (decoder := self._towers.loose_decoder()):
            if tables := self._towers.tables_in(tower):
                names = self._inventory.names
                self._add_warning(
                    f"role vision: the tower holds {some(paths_of(names, tables))}, which reads "
                    f"another kind of input. Pass {EXAMPLE} to record a run, or keep what belongs "
                    f"to the tower in '+roles.vision.name=[{','.join(paths_of(names, tower))}]'."
                )
            return tower
        encoder = tower - decoder
        paths = paths_of(self._inventory.names, encoder)
        self._add_warning(
            "role vision: this model has a decoder, but no one module is its encoder. All before "
            f"the first upsampling is taken as the vision tower: {some(paths)}. To settle it, "
            f"list the modules: '+roles.vision.name=[{','.join(paths)}]'."
        )
        return encoder

    def text(self, key: str) -> set[int]:
        return self._tower(Modality.TEXT, key)

    def _tower(self, kind: Modality, key: str) -> set[int]:
        slots = self._towers.slots(kind)
        if slots is None:
            raise ConfigError(
                f"{key}: this model takes {kind.value} input, but no module of it is clearly the "
                f"{kind.value} tower. {how_to_define(kind.value)}"
            )
        # What is tied to the tower, a head included, cannot help but follow it. Only a name in
        # another tower stays out, so that a rule is warned of moving both.
        elsewhere = slots_of(self._towers.all) - slots
        # A head that may have been missed matters only inside the tower.
        needs_role = "head" in self._defined or not slots.isdisjoint(self.doubts.heads)
        head = self._role("head", key) if needs_role else self.heads.slots
        if not head.isdisjoint(self._structure.slots(Kind.LOOKUP)):
            head = head - self._structure.flow.tied_heads
        return self._inventory.with_ties(slots - head) - elsewhere
