"""A plan as a table, for a terminal or a notebook."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from hydra_optim.config.schema import Duration, OptimConfig
from hydra_optim.planning.groups import GroupPlan, ParameterPlan
from hydra_optim.planning.rules import Outcome
from hydra_optim.planning.targets import Target

_NUMERIC = ("tensors", "params", "lr", "decay")


@dataclass
class Table:
    title: str
    rows: list[dict[str, str]]

    def _columns(self) -> list[str]:
        return [column for column in self.rows[0] if any(row[column] for row in self.rows)]

    def as_text(self) -> str:
        columns = self._columns()
        rows = [{column: column for column in columns}, *self.rows]
        cells = [[printable(row[column]) for column in columns] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        lines = [printable(self.title)]
        for row in cells:
            padded = []
            for column, text, width in zip(columns, row, widths, strict=True):
                padding = " " * (width - cell_len(text))
                padded.append(padding + text if column in _NUMERIC else text + padding)
            lines.append("  ".join(padded).rstrip())
        return "\n".join(lines)

    def as_html(self) -> str:
        def cell(tag: str, column: str, text: str) -> str:
            side = "right" if column in _NUMERIC else "left"
            return f'<{tag} style="text-align: {side}">{_literal_html(text)}</{tag}>'

        columns = self._columns()
        rows = [[cell("th", column, column) for column in columns]]
        rows += [[cell("td", column, row[column]) for column in columns] for row in self.rows]
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
        return f"<table><caption>{_literal_html(self.title)}</caption>{body}</table>"


def table(
    parameters: Mapping[str, ParameterPlan],
    groups: Sequence[GroupPlan],
    targets: Mapping[str, Target],
    config: OptimConfig,
) -> Table:
    def size(names: Sequence[str]) -> int:
        return sum(math.prod(parameters[name].shape) for name in names)

    def row(
        label: str, names: list[str], rules: list[str], group: GroupPlan | None
    ) -> dict[str, str]:
        return {
            "group": label,
            "optimizer": targets[group.optimizer].name if group and len(targets) > 1 else "",
            "tensors": str(len(names)),
            "params": f"{size(names):,}",
            "lr": brief(group.lr) if group else "-",
            "decay": brief(group.weight_decay) if group else "-",
            "also": ", ".join(extras(group)) if group else "",
            "rules": ", ".join(rules) or "-",
            "for example": ", ".join(dict.fromkeys((names[0], names[-1]))),
        }

    rows = [row(group.name, group.param_names, group.rules, group) for group in groups]
    frozen = [name for name, parameter in parameters.items() if parameter.frozen]
    if frozen:
        freezers = (parameters[name]._outcome.winners.get("freeze") for name in frozen)
        rows.append(row("(frozen)", frozen, [r for r in dict.fromkeys(freezers) if r], None))
    parts = [" + ".join(target.name for target in targets.values())]
    if config.lookahead.k is not None:
        parts.append(f"Lookahead k={config.lookahead.k}")
    clip = config.grad_clip
    parts += [f"clip {k}={v:g}" for k, v in (("norm", clip.norm), ("value", clip.value)) if v]
    total = size(list(parameters))
    return Table(
        f"{', '.join(parts)}: trains {total - size(frozen):,} of {total:,} parameters", rows
    )


def extras(settings: GroupPlan | Outcome, winners: Mapping[str, str] | None = None) -> list[str]:
    found = {f"options.{name}": f"{name}={value}" for name, value in settings.options.items()}
    if settings.schedule is not None:
        found["schedule"] = f"{settings.schedule.kind} schedule"
    if settings.freeze_until is not None:
        found["freeze_until"] = f"frozen until {_moment(settings.freeze_until)}"
    if settings.freeze_from is not None:
        found["freeze_from"] = f"frozen from {_moment(settings.freeze_from)}"
    return [f"{text} (group.{winners[key]})" if winners else text for key, text in found.items()]


def _moment(duration: Duration) -> str:
    if isinstance(duration, float):
        return f"{duration * 100:g}%"
    return f"step {duration}" if isinstance(duration, int) else duration


def brief(value: float | None) -> str:
    return "auto" if value is None else f"{value:.4g}"


def printable(text: str) -> str:
    """Control characters would be obeyed by a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _literal_html(text: str) -> str:
    # Notebooks typeset $...$ as maths, but not inside <code>.
    return f"<code>{html.escape(text)}</code>"
