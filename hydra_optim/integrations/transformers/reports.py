"""Says what ran where the Trainer would quote its arguments: to trackers, and in the model card."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from torch.optim import Optimizer

from hydra_optim.config.schema import OptimConfig, stated
from hydra_optim.integrations.transformers.arguments import (
    in_config,
    main_target,
    name_of,
    temporarily_set,
    with_curves_marked,
)
from hydra_optim.optimizers.attachment import Attachment, built_parts
from hydra_optim.optimizers.groups import Group
from hydra_optim.planning.planned import Planned

_CARD_LIST = re.compile(r"(hyperparameters were used during training:\n)((?:.+\n)+)")
_CARD_ITEM = re.compile(r"^- (learning_rate|optimizer|lr_scheduler_\w+): .*\n(?:(?!- ).+\n)*", re.M)


@dataclasses.dataclass
class Report:
    config: OptimConfig
    other_scheduler: str | None = None
    _attachments: list[Attachment] | None = None  # `replan` replaces them

    def __post_init__(self) -> None:
        self._lr = in_config(self.config)["learning_rate"]

    def begin(self, optimizer: Optimizer) -> None:
        self._attachments = self._attachments or list(built_parts(optimizer).values())

    def learning_rate(self, groups: Sequence[Group]) -> float | None:
        """The lr of the first group that no rule sets apart, or else of the nearest to that."""

        def distance(group: Group) -> tuple[bool, ...]:
            planned = Planned.of(group) or Planned(optimizer="")
            is_other = planned.optimizer != Planned.optimizer
            return planned.lr != self._lr, is_other, planned.lr_mult != 1, bool(planned.timed)

        lr = min(groups, key=distance)["lr"]
        return None if lr is None else float(lr)

    @contextlib.contextmanager
    def in_place_of(self, args: Any, unused: Collection[str], clips: bool) -> Iterator[None]:
        """For the start of training, when trackers and sentence-transformers read `to_dict()`."""
        facts = dict.fromkeys(unused) | self._facts() | {"optim_args": _text(self._sections())}
        if clips:
            clip = self.config.grad_clip
            facts["max_grad_norm"] = clip.norm if clip.limits else None
        facts = {name: value for name, value in facts.items() if hasattr(args, name)}
        numbers = {name: value for name, value in facts.items() if isinstance(value, int | float)}
        with temporarily_set(args, **numbers, to_dict=functools.partial(_as_dict, args, facts)):
            yield

    def correct_card(self, path: Path, optimizer: Optimizer | None) -> None:
        """Only the Trainer's own card has this list."""
        card = path.read_text(encoding="utf-8") if path.is_file() else ""
        if found := _CARD_LIST.search(card):
            items = self._card_items()
            if optimizer and self._is_replanned(optimizer):
                items["note"] = "the values above held at the start, and were changed in mid-run"
            ours = "".join(f"- {name}: {value}\n" for name, value in items.items())
            listed = found[1] + ours + _CARD_ITEM.sub("", found[2])
            path.write_text(card[: found.start()] + listed + card[found.end() :], encoding="utf-8")

    def _is_replanned(self, optimizer: Optimizer) -> bool:
        pairs = zip(self._attachments or (), built_parts(optimizer).values(), strict=False)
        return any(then is not now for then, now in pairs)

    def _facts(self) -> dict[str, Any]:
        facts = in_config(self.config) | {"warmup_ratio": None}
        if self.other_scheduler:
            facts |= {"lr_scheduler_type": self.other_scheduler, "warmup_steps": None}
        return facts

    def _sections(self) -> dict[str, Any]:
        sections = {key: value for key, value in _plain(self.config).items() if value}
        return sections | {"optimizer": with_curves_marked(self.config, sections["optimizer"])}

    def _card_items(self) -> dict[str, Any]:
        facts, sections = self._facts(), self._sections()
        options = {
            k: v for k, v in sections.pop("optimizer").items() if k not in ("_target_", "lr")
        }
        optimizer = main_target(self.config).name + (f" with {_text(options)}" if options else "")
        rules = {f"group.{name}": rule for name, rule in sections.pop("group", {}).items()}
        return {
            "learning_rate": facts["learning_rate"],
            "optimizer": optimizer,
            "lr_scheduler_type": facts["lr_scheduler_type"],
            **{key: _text(value) for key, value in (sections | rules).items()},
        }


def _as_dict(args: Any, facts: Mapping[str, Any]) -> dict[str, Any]:
    given = type(args).to_dict(args) | facts
    return {k: v for k, v in given.items() if v is not None or k not in facts}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(stated(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or type(value) in (bool, int, float):
        return value
    return name_of(value) if callable(value) else str(value)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()
