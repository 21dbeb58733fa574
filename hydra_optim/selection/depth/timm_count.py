"""The depths of a model that states them in a `group_matcher`, as most of timm's do."""

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.model.inventory import Inventory, Node
from hydra_optim.selection.model.model_hooks import nodes_with


def timm_depths(inventory: Inventory, key: str) -> dict[Node, dict[int, int]]:
    """For each outermost module with a `group_matcher`, the layers above each of its slots."""
    counted: dict[Node, dict[int, int]] = {}
    for node in nodes_with(inventory, "group_matcher"):
        if node.span and counted.keys().isdisjoint(node.upwards()):
            counted[node] = _ask_timm(inventory, node, key)
    return counted


def _ask_timm(inventory: Inventory, node: Node, key: str) -> dict[int, int]:
    private_api.check("timm_depths")
    from timm.models._manipulate import group_with_matcher

    first_names: dict[int, str] = {}  # timm sees a tied tensor once
    name_of = {
        slot: first_names.setdefault(
            inventory.slots[slot].parameter.index, inventory.names[slot][len(node.prefix) :]
        )
        for slot in node.span
    }
    try:
        matcher = getattr(node.module, "group_matcher")(coarse=False)  # noqa: B009
        named = ((name, None) for name in first_names.values())
        layer_of = group_with_matcher(named, matcher, reverse=True)
    except Exception as error:
        raise ConfigError(
            f"{key}: model.{node.prefix}group_matcher failed with {type(error).__name__}: "
            f"{error}. It must take coarse=False and give what timm's models give."
        ) from error
    top = max(layer_of.values())
    return {slot: top - layer_of[name] for slot, name in name_of.items()}
