"""A plan as a table, for a terminal or a notebook."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len

from hydra_optim.config.errors import some
from hydra_optim.config.schedule_validation import named
from hydra_optim.config.schema import Curve, GradClip, OptimConfig
from hydra_optim.planning.groups import GroupPlan, ParameterPlan
from hydra_optim.planning.rules import Outcome
from hydra_optim.planning.shortening import labelled_list, shared_prefix, shortened
from hydra_optim.planning.targets import Target
from hydra_optim.selection.examples import Recording
from hydra_optim.selection.model.outline import outline_of_depths, outline_of_role

WIDTH = 100
"""The width of the table if there is no terminal to ask."""

_NUMERIC = ("tensors", "params", "lr", "decay")
_EXAMPLE = "for example"
_NARROWEST_EXAMPLE = 30
_MOST_PATHS_IN_HTML = 12


@dataclass
class Findings:
    """What each role took, and each layer decay's depths, by position in `names`."""

    names: list[str]
    roles: dict[str, set[int]] = field(default_factory=dict)
    depths: dict[str, dict[int, int]] = field(default_factory=dict)
    recording: Recording | None = None

    def notes(self) -> list[tuple[str, list[str]]]:
        notes = [
            (f"{role}:", outline_of_role(self.names, slots) or ["nothing"])
            for role, slots in self.roles.items()
        ]
        for rule, depths in self.depths.items():
            rows = outline_of_depths(self.names, depths)
            notes.append((f"{rule}, by layers above:", []))
            width = max(map(len, rows))
            notes += [(f"  {depth:>{width}}:", paths) for depth, paths in rows.items()]
        return notes


@dataclass
class Table:
    title: str
    rows: list[dict[str, str]]
    examples: list[list[str]]
    """The first and last name in each row."""
    notes: list[tuple[str, list[str]]]

    def _columns(self) -> list[str]:
        return [column for column in self.rows[0] if any(row[column] for row in self.rows)]

    def as_text(self, width: int) -> str:
        """The table as text. To fit `width` it shortens names, and then drops the rules' column."""
        rows = [{column: column for column in self._columns()}]
        rows += [{column: printable(row[column]) for column in rows[0]} for row in self.rows]
        widths = {column: max(cell_len(row[column]) for row in rows) for column in rows[0]}
        longest = max(cell_len(printable(names[0])) for names in self.examples)
        if width - sum(widths.values()) - 2 * len(widths) < min(longest, _NARROWEST_EXAMPLE):
            del widths["rules"]
        room = width - sum(widths.values()) - 2 * len(widths)
        prefix = printable(shared_prefix([name for names in self.examples for name in names]))
        lines = [printable(self.title)]
        for row, names in zip(rows, [[_EXAMPLE], *self.examples], strict=True):
            cells = [_padded(row[column], size, column) for column, size in widths.items()]
            example = printable(", ".join(names))
            if cell_len(example) > room:
                example = shortened(printable(names[0]), room, prefix)
            lines.append("  ".join([*cells, example if room >= len(_EXAMPLE) else ""]).rstrip())
        for label, paths in self.notes:
            lines += labelled_list(printable(label), list(map(printable, paths)), width)
        return "\n".join(lines)

    def as_html(self) -> str:
        def cell(tag: str, column: str, text: str) -> str:
            side = "right" if column in _NUMERIC else "left"
            return f'<{tag} style="text-align: {side}">{_literal_html(text)}</{tag}>'

        columns = [*self._columns(), _EXAMPLE]
        rows = [[cell("th", column, column) for column in columns]]
        for row, names in zip(self.rows, self.examples, strict=True):
            texts = row | {_EXAMPLE: ", ".join(names)}
            rows.append([cell("td", column, texts[column]) for column in columns])
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
        notes = "".join(
            f'<tr><td colspan="{len(columns)}" style="text-align: left; white-space: pre-wrap">'
            f"{_literal_html(f'{label} {some(paths, _MOST_PATHS_IN_HTML)}')}</td></tr>"
            for label, paths in self.notes
        )
        footer = f"<tfoot>{notes}</tfoot>" if notes else ""
        return f"<table><caption>{_literal_html(self.title)}</caption>{body}{footer}</table>"


def _padded(text: str, width: int, column: str) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if column in _NUMERIC else text + padding


def table(
    parameters: Mapping[str, ParameterPlan],
    groups: Sequence[GroupPlan],
    targets: Mapping[str, Target],
    config: OptimConfig,
    findings: Findings,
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
        }

    rows = [row(group.name, group.param_names, group.rules, group) for group in groups]
    frozen = [name for name, parameter in parameters.items() if parameter.frozen]
    if frozen:
        freezers = (parameters[name]._outcome.winners.get("freeze") for name in frozen)
        rows.append(row("(frozen)", frozen, [r for r in dict.fromkeys(freezers) if r], None))
    parts = [" + ".join(target.name for target in targets.values())]
    if config.lookahead.k is not None:
        parts.append(f"Lookahead k={config.lookahead.k}")
    parts += _clipping(config.grad_clip)
    if sigma := config.grad_clip.skip_above_sigma:
        parts.append(f"skip above {sigma:g} sigma")
    parts += [f"{name.strip('_')} {_outline(c)}" for name, c in config.option_schedules.items()]
    if (decay := config.average_in_effect.decay) is not None:
        shown = f" {_outline(decay)}" if isinstance(decay, Curve) else f"={decay:g}"
        every = config.weight_average.every
        parts.append(f"average decay{shown}" + (f" every {every} steps" if every > 1 else ""))
    if config.lr_transfer.base_model is not None:  # also ×1, which shows a base of the wrong width
        ratios = (parameter._outcome.fan_in_ratio for parameter in parameters.values())
        parts.append(f"width ×{max(ratios, key=lambda ratio: max(ratio, 1 / ratio)):.3g}")
    if (ratio := config.lr_transfer.batch_ratio) != 1:
        parts.append(f"batch ×{ratio:g}")
    if config.weight_rounding != "auto":
        parts.append(f"{config.weight_rounding} rounding")
    total = size(list(parameters))
    members = filter(None, [*(group.param_names for group in groups), frozen])
    return Table(
        f"{', '.join(parts)}: trains {total - size(frozen):,} of {total:,} parameters",
        rows,
        [list(dict.fromkeys((names[0], names[-1]))) for names in members],
        findings.notes() + _not_on_muon(parameters),
    )


def _not_on_muon(parameters: Mapping[str, ParameterPlan]) -> list[tuple[str, list[str]]]:
    names = list(parameters)
    slots: dict[str, set[int]] = {}
    for slot, parameter in enumerate(parameters.values()):
        if why := parameter._outcome.not_on_muon:
            slots.setdefault(why, set()).add(slot)
    return [
        note
        for why, found in slots.items()
        for note in ((f"{len(found)} {why}:", []), (" ", outline_of_role(names, found)))
    ]


def extras(settings: GroupPlan | Outcome, winners: Mapping[str, str] | None = None) -> list[str]:
    found = {f"options.{name}": f"{name}={value}" for name, value in settings.options.items()}
    if settings.schedule is not None:
        found["schedule"] = f"{settings.schedule.kind} schedule"
    if settings.freeze_until is not None:
        found["freeze_until"] = f"frozen until {named(settings.freeze_until)}"
    if settings.freeze_from is not None:
        found["freeze_from"] = f"frozen from {named(settings.freeze_from)}"
    if settings.weight_decay_schedule is not None:
        found["weight_decay_schedule"] = f"{settings.weight_decay_schedule.kind} decay schedule"
    for name, curve in (settings.option_schedules or {}).items():
        found[f"option_schedules.{name}"] = f"{name} {_outline(curve)}"
    if split := settings.split:
        parts = split.parts if isinstance(split.parts, int) else list(split.parts)
        found["split"] = f"split {parts} on axis {split.axis}"
    texts = [(text, winners[key] if winners else None) for key, text in found.items()]
    for rule, clip in (settings.grad_clips or {}).items():
        texts += [(text, None if winners is None else rule) for text in _clipping(clip)]
    return [f"{text} (group.{rule})" if rule else text for text, rule in texts]


def _clipping(clip: GradClip) -> list[str]:
    return [f"clip {k}={v:g}" for k, v in (("norm", clip.norm), ("value", clip.value)) if v]


def _outline(curve: Curve) -> str:
    if curve.points is None:
        return f"by {curve.function}" if isinstance(curve.function, str) else "by a function"
    values = [f"{value:g}" for _, value in curve.points]
    return " to ".join(values if len(values) <= 3 else [values[0], "…", values[-1]])


def brief(value: float | None) -> str:
    return "auto" if value is None else f"{value:.4g}"


def printable(text: str) -> str:
    """The text with its control characters escaped, since a terminal would obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _literal_html(text: str) -> str:
    # Notebooks typeset $...$ as maths, but not inside <code>.
    return f"<code>{html.escape(text)}</code>"
