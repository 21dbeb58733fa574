"""The trainer's own keys. conf/config.yaml gives their defaults and says what each means."""

from dataclasses import dataclass, field, fields
from typing import Literal

from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.advice import missing_section
from hydra_optim.config.errors import suggest
from hydra_optim.config.overrides import LOST_HEADER
from hydra_optim.config.parsing import mistake, parse, plain
from hydra_optim.config.schema import Duration, OptimConfig

ACTIONS = ("resume", "dry_run", "explain")  # these say what to do with a run, not how it trains
_POSITIVE = {"min": 1}
_SHARE = {"min": 0, "max": 1}


@dataclass(frozen=True)
class TrainerSettings:
    max_steps: int = field(metadata={"min": 0})
    batch_size: int = field(metadata=_POSITIVE)
    accumulate: int = field(metadata=_POSITIVE)
    precision: Literal["fp32", "bf16", "fp16"]
    device: str
    compile: bool
    find_unused_parameters: bool
    workers: int = field(metadata={"min": 0})
    tensorboard: bool
    strategy: Literal["ddp", "fsdp"] = "ddp"
    log_every: Duration | None = None
    eval_every: Duration | None = None
    checkpoint_every: Duration | None = None
    epochs: float | None = field(default=None, metadata={"above": 0})
    init: str | None = None
    select: Literal["last", "best"] = "last"
    patience: int | None = field(default=None, metadata=_POSITIVE)
    keep: Literal["all", "model", "scores"] = "all"

    def __post_init__(self) -> None:
        if self.only_scores and not self.init:
            fix = "must be at least 1, unless trainer.init gives a run to score."
            raise mistake("trainer.max_steps", 0, fix)
        for key in ("log_every", "eval_every", "checkpoint_every"):
            if getattr(self, key) == 0:
                raise mistake(
                    f"trainer.{key}", 0, "must be at least 1. To turn it off, write null."
                )

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def only_scores(self) -> bool:
        return self.max_steps == 0


@dataclass(frozen=True)
class AugmentSettings:
    crop_scale: float = field(default=1.0, metadata={"above": 0, "max": 1})
    hflip: float = field(default=0.0, metadata=_SHARE)
    color_jitter: float = field(default=0.0, metadata=_SHARE)
    auto_augment: str | None = None
    mixup: float = field(default=0.0, metadata={"min": 0})
    cutmix: float = field(default=0.0, metadata={"min": 0})
    label_smoothing: float = field(default=0.0, metadata={"min": 0, "below": 1})

    @property
    def changes_images(self) -> bool:
        return bool(self.crop_scale < 1 or self.hflip or self.color_jitter or self.auto_augment)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


@dataclass(frozen=True)
class Settings:
    trainer: TrainerSettings
    seed: int = field(metadata={"min": 0, "max": 2**32 - 1})
    augment: AugmentSettings = AugmentSettings()
    resume: str | None = None
    dry_run: bool = False
    explain: str | None = None


def read_settings(cfg: DictConfig) -> Settings:
    values = plain(cfg, "")
    return parse(Settings, {key.name: values.get(key.name) for key in fields(Settings)}, "")


def refuse_unread_keys(cfg: DictConfig) -> None:
    """A key is also read if an interpolation names it. A recorded config no longer shows that."""
    known = [*(key.name for key in (*fields(Settings), *fields(OptimConfig))), "model", "data"]
    values = plain(cfg, "")
    written = OmegaConf.to_yaml(cfg)
    for key, value in values.items():
        is_variable = f"${{{key}}}" in written or f"${{{key}." in written
        if key not in known and not is_variable:
            raise mistake(key, value, f"unknown key. {_suggest_key(key, values, known)}")


def _suggest_key(key: str, config: dict[str, object], known: list[str]) -> str:
    """The fix for a top-level key: most often its section was left out, as in `lr=0.1`."""
    if key == "experiment" and not isinstance(config[key], dict):
        return (
            "No experiment/ or conf/experiment/ is here. Give the folder that holds your "
            "experiment/ as --config-dir."
        )
    if key in ("recipe", "experiment"):
        return LOST_HEADER
    return missing_section(key, config) or suggest(key, known)
