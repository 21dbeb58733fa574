"""The trainer's own keys. conf/config.yaml gives their defaults and says what each means."""

from dataclasses import dataclass, field, fields
from typing import Literal

from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.errors import suggest
from hydra_optim.config.overrides import LOST_HEADER
from hydra_optim.config.parsing import mistake, parse, plain
from hydra_optim.config.schema import OptimConfig

ACTIONS = ("resume", "dry_run", "explain")  # these say what to do with a run, not how it trains
_POSITIVE = {"min": 1}


@dataclass(frozen=True)
class TrainerSettings:
    max_steps: int = field(metadata=_POSITIVE)
    batch_size: int = field(metadata=_POSITIVE)
    accumulate: int = field(metadata=_POSITIVE)
    precision: Literal["fp32", "bf16", "fp16"]
    device: str
    compile: bool
    find_unused_parameters: bool
    workers: int = field(metadata={"min": 0})
    tensorboard: bool
    strategy: Literal["ddp", "fsdp"] = "ddp"
    log_every: int | None = field(default=None, metadata=_POSITIVE)
    eval_every: int | None = field(default=None, metadata=_POSITIVE)
    checkpoint_every: int | None = field(default=None, metadata=_POSITIVE)


@dataclass(frozen=True)
class Settings:
    trainer: TrainerSettings
    seed: int = field(metadata={"min": 0, "max": 2**32 - 1})
    resume: str | None = None
    dry_run: bool = False
    explain: str | None = None


def read_settings(cfg: DictConfig) -> Settings:
    """Check the trainer's keys, and that no top-level key would be silently ignored."""
    own = [key.name for key in fields(Settings)]
    known = [*own, *(key.name for key in fields(OptimConfig)), "model", "data"]
    values = plain(cfg, "")
    written = OmegaConf.to_yaml(cfg)
    for key, value in values.items():
        is_variable = f"${{{key}}}" in written or f"${{{key}." in written
        if key not in known and not is_variable:
            raise mistake(key, value, f"unknown key. {_suggest_key(key, values, known)}")
    return parse(Settings, {key: values.get(key) for key in own}, "")


def _suggest_key(key: str, config: dict[str, object], known: list[str]) -> str:
    """The fix for a top-level key: most often its section was left out, as in `lr=0.1`."""
    if key == "recipe":
        return LOST_HEADER
    for name, section in config.items():
        if name != key and isinstance(section, dict) and key in section:
            return f"Did you mean '{name}.{key}'?"
    return suggest(key, known)
