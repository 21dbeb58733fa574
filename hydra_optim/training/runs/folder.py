"""A run's folder, and whose it is."""

import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.utils import to_absolute_path

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.newer_keys import is_newer_default
from hydra_optim.training.errors import RunError, describe
from hydra_optim.training.runs.inputs import Inputs
from hydra_optim.training.runs.results import read_result, write_result
from hydra_optim.training.settings import ACTIONS
from hydra_optim.tuning.addresses import dotted_items
from hydra_optim.tuning.files import locked, replacing

FORMAT = 1

# These say where and how a run is carried out, so a run that differs in them is the same run.
_INCIDENTAL = set(ACTIONS) | {
    f"trainer.{key}"
    for key in (
        "device",
        "strategy",
        "find_unused_parameters",
        "workers",
        "checkpoint_every",
        "tensorboard",
        "keep",
    )
}
# A run of the first release lacks these keys. `config/newer_keys.py` has those that came later.
_OLDER_RUNS_VALUES = {
    "weight_average.warmup": False,
    "weight_rounding": "auto",
    "trainer.select": "last",
}


@dataclass(frozen=True)
class RunRecord:
    """What run.yaml holds."""

    overrides: list[str]
    config: dict[str, Any]
    origin: str | None = None  # the folder that it was resumed from, if not its own
    options: list[str] = field(default_factory=list)  # Hydra's, which say where the presets are
    inputs: Inputs | None = None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def named(cls, text: str) -> "RunFolder":
        """The folder that a user means by `text`, even if Hydra has changed directory since."""
        return cls(Path(to_absolute_path(str(Path(text).expanduser()))).resolve())

    @classmethod
    def holding(cls, text: str) -> "RunFolder | None":
        """The run that `text` names, or whose weights, model or checkpoint it names."""
        path = cls.named(text).path
        for folder in (path, *path.parents[:2]):
            inside = path.relative_to(folder).parts[:1]
            is_ours = inside in ((), ("weights.pt",), ("model",), ("checkpoints",))
            if is_ours and (folder / "run.yaml").is_file():
                return cls(folder)
        return None

    @property
    def weights(self) -> Path:
        return self.path / "weights.pt"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def holds_run(self) -> bool:
        """A job that failed before its first checkpoint has left nothing worth keeping."""
        if any(self.checkpoints.glob("*")):
            return True
        result = read_result(self.path)
        if result is not None:
            return bool(result["status"] != "failed")
        return (self.path / "run.yaml").exists() or (self.path / "metrics.csv").exists()

    def recorded(self) -> RunRecord:
        path = self.path / "run.yaml"
        try:
            stored = yaml.safe_load(path.read_bytes())
            if stored["format"] == FORMAT:
                return RunRecord(
                    list(stored["overrides"]),
                    dict(stored["config"]),
                    stored["origin"],
                    list(stored.get("options", ())),
                    Inputs(**stored["inputs"]) if "inputs" in stored else None,
                )
        except (FileNotFoundError, NotADirectoryError):
            fix = "Give the folder that a run printed, or start a new run in an empty folder."
            if (self.path / "multirun.yaml").exists():
                fix = "To go on with this sweep, repeat its command with this as hydra.sweep.dir."
            raise ConfigError(f"{self.path} has no run.yaml, so it is not a run. {fix}") from None
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            raise RunError(f"{path} is damaged. Restore it, or use another folder.") from None
        raise RunError(f"{path} has format {stored['format']}. Upgrade hydra_optim to read it.")

    def changes(self, config: dict[str, Any]) -> list[str]:
        """How `config` differs from the one that the run here was given."""
        recorded = self.recorded().config
        old, new = _flatten(recorded), _flatten(config)
        changed = [
            f"{key}: {old.get(key)!r} -> {new.get(key)!r}"
            for key in old | new
            if key not in _INCIDENTAL and old.get(key) != new.get(key)
        ]
        old_rules, new_rules = (list(each.get("group") or ()) for each in (recorded, config))
        if not changed and old_rules != new_rules:
            return [f"the order of rules: {old_rules} -> {new_rules}"]
        return changed

    def refuse_another_run(self, record: RunRecord) -> None:
        if not self.holds_run():
            return
        changes = self.changes(record.config)
        if (origin := self.recorded().origin) != record.origin:
            changes.append(f"resume: {origin} -> {record.origin}")
        if changes:
            raise ConfigError(
                f"{self.path} holds a run with another config ({some(changes)}). Use another "
                "folder or, to continue that run with these changes, give it to resume=."
            )

    def stamp(self) -> list[object]:
        """Differs once any process has begun, saved or ended a run here."""
        stamp: list[object] = [{path.name for path in self.checkpoints.glob("step-*")}]
        for name in ("run.yaml", "result.json"):
            with suppress(FileNotFoundError):
                status = (self.path / name).stat()
                stamp.append((name, status.st_ino, status.st_mtime_ns))
        return stamp

    @contextmanager
    def claim(self, record: RunRecord, source: "RunFolder", stamp: list[object]) -> Iterator[None]:
        """Make this the folder of a run in progress, which carries on from the one in `source`.

        `stamp` is from before the folder was judged fit for this run.
        """
        busy = f"Another process is training in {self.path}. Wait for it, or use another folder."
        with locked(self.path / ".lock", if_taken=RunError(busy)):
            if self.stamp() != stamp:
                raise RunError(
                    f"Another process has trained in {self.path} since this one started. "
                    "Give each run a folder of its own."
                )
            (self.path / "result.json").unlink(missing_ok=True)
            with replacing(self.path / "run.yaml") as file:
                stored = {"format": FORMAT, **asdict(record)}
                yaml.safe_dump(stored, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
            if source != self and (source.path / "metrics.csv").exists():
                shutil.copy(source.path / "metrics.csv", self.path)
            yield

    def has_recorded(self, error: Exception) -> bool:
        return (read_result(self.path) or {}).get("error") == describe(error)

    def record_failure(self, error: Exception, step: int) -> None:
        self.log_failure(error)
        with suppress(OSError):
            write_result(self.path, "failed", step, error=describe(error))

    def log_failure(self, error: Exception) -> None:
        with suppress(OSError):  # on a full disk, the first error is the one to report
            self.log("".join(traceback.format_exception(error)))

    def log(self, text: str) -> None:
        with (self.path / "train.log").open("a", encoding="utf-8") as file:
            print(text, file=file)


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in dotted_items(config) if not is_newer_default(key, value)}
    return _OLDER_RUNS_VALUES | values
