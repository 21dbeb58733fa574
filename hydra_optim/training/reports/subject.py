"""What a figure is of: the model, the data and the size of the validation set."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.training.errors import RunError
from hydra_optim.training.runs.folder import RunFolder


class Subject(NamedTuple):
    """A run's folder may lack any of these, and its figures then do without."""

    model: str = ""
    data: str = ""
    val_examples: int | None = None

    @classmethod
    def of(cls, config: dict[str, Any], val_examples: int | None = None) -> "Subject":
        return cls(_model(config.get("model") or {}), _name(config.get("data") or {}), val_examples)

    @classmethod
    def of_run(cls, folder: Path, val_examples: int | None) -> "Subject":
        try:
            return cls.of(RunFolder(folder).recorded().config, val_examples)
        except (ConfigError, RunError):
            return cls(val_examples=val_examples)


def title(subjects: Iterable[Subject], *more: str) -> str:
    """A line that names what these runs trained, and then the lines in `more`."""
    models, data, sizes = (
        dict.fromkeys(filter(None, each)) for each in zip(*subjects, strict=True)
    )
    trained = " on ".join(some(names, 2) for names in (models, data) if names)
    counts = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)})) if sizes else ""
    first = ", ".join(filter(None, [trained, counts and f"{counts} validation examples"]))
    return "\n".join(filter(None, [first, *more]))


def _model(node: dict[str, Any]) -> str:
    if isinstance(node.get("vision"), dict):
        text = (node.get("text") or {}).get("name") or "a small text tower"
        return f"{_model(node['vision'])} with {text}"
    return "pretrained " * bool(node.get("pretrained")) + _name(node)


def _name(node: dict[str, Any]) -> str:
    place = Path(str(node.get("path") or node.get("root") or "")).name
    return str(node.get("name") or place or node.get("_target_") or node.get("kind") or "")
