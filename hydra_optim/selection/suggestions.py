"""What to tell someone whose pattern matched nothing."""

import difflib
import re

from hydra_optim.config.errors import some
from hydra_optim.selection.model.inventory import Inventory

_MOST_CANDIDATES = 2000  # difflib takes about a tenth of a second for these


def nearest_names(inventory: Inventory, pattern: str) -> str:
    """The real names most like the pattern, and the pattern mended if one word was mistyped."""
    names = inventory.names
    if not names:
        return "The model has no parameters."
    segments = dict.fromkeys(segment for name in names for segment in name.split("."))
    vocabulary = [segment for segment in segments if not segment.isdigit()][:_MOST_CANDIDATES]

    def mend(word: re.Match[str]) -> str:
        if any(word[0] in segment for segment in vocabulary):
            return word[0]
        return next(iter(difflib.get_close_matches(word[0], vocabulary, n=1)), word[0])

    mended = re.sub(r"(?<![\\\w])[^\W\d]\w+", mend, pattern)
    pieces = re.findall(r"\w+", mended)
    scores = {name: sum(len(piece) for piece in pieces if piece in name) for name in names}
    best = max(scores.values())
    if not best:
        tops = dict.fromkeys(name.partition(".")[0] for name in names)
        return f"The model's names start with: {some(tops, 8)}."
    nearest = [name for name, score in scores.items() if score == best][:3]
    guess = f"Did you mean {mended!r}? " if mended != pattern else ""
    return f"{guess}The nearest names are {some(nearest)}."


def nearest_classes(inventory: Inventory, name: str) -> str:
    owning = dict.fromkeys(type(slot.owner.module).__name__ for slot in inventory.slots)
    wanted = name.rpartition(".")[2]
    for node in inventory.nodes:
        if node.children and type(node.module).__name__ == wanted:
            return (
                f"{wanted} owns no parameters itself; its submodules do. "
                f"Select it by its path, such as name: {node.prefix[:-1] or '*'!r}."
            )
    near = difflib.get_close_matches(wanted, owning, n=3)
    return f"Classes that own parameters here: {some(near or owning, 8)}."
