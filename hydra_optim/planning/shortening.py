"""Shortens dotted names to fit a terminal's width."""

from collections.abc import Sequence
from itertools import takewhile

from rich.cells import cell_len

from hydra_optim.config.errors import some

_MOST_LINES_IN_A_LIST = 3


def shared_prefix(names: Sequence[str]) -> str:
    """The segments that all start with, such as peft's `base_model.model.`."""
    columns = zip(*(name.partition(" ")[0].split(".")[:-1] for name in names), strict=False)
    return "".join(f"{same[0]}." for same in takewhile(lambda c: len(set(c)) == 1, columns))


def shortened(name: str, width: int, prefix: str = "") -> str:
    """Shorten a name: first drop `prefix`, then endings such as `.weight`, then the middle."""
    if cell_len(name) <= width:
        return name
    parts = name.removeprefix(prefix).removesuffix(".weight").removesuffix(".default").split(".")
    start = "…" if prefix else ""
    choices = [
        start + ".".join(parts),
        *(f"{start}{parts[0]}…{'.'.join(parts[cut:])}" for cut in range(2, len(parts))),
        *("…" + ".".join(parts[cut:]) for cut in range(1, len(parts))),
        *("…" + parts[-1][cut:] for cut in range(1, len(parts[-1]))),
    ]
    return next((choice for choice in choices if cell_len(choice) <= width), "…")


def labelled_list(label: str, names: list[str], width: int) -> list[str]:
    """Lines with all the names, if a few lines hold them. Else one line, and how many are left."""
    lines, indent = [label], " " * cell_len(label)
    for name in [*(f"{name}," for name in names[:-1]), *names[-1:]]:
        if cell_len(f"{lines[-1]} {name}") > width:
            lines.append(indent)
        lines[-1] += f" {name}"
    if not names or (len(lines) <= _MOST_LINES_IN_A_LIST and max(map(cell_len, lines)) <= width):
        return lines
    room, prefix = width - len(indent) - 1, shared_prefix(names)
    if prefix.count(".") > 1:
        names = ["…" + name.removeprefix(prefix) for name in names]
    for count in range(min(len(names), room), 0, -1):
        if cell_len(text := some(names, count)) <= room:
            return [f"{label} {text}"]
    more = some(["", *names[1:]], 1)
    return [f"{label} {shortened(names[0], room - len(more))}{more}"]
