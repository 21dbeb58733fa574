"""result.json: how a run ended."""

import json
import math
from pathlib import Path
from typing import Any, Literal

from hydra_optim.config.errors import ConfigError
from hydra_optim.tuning.files import replacing

FORMAT = 1

Status = Literal["finished", "diverged", "interrupted", "failed"]


def write_result(folder: Path, status: Status, steps: int, **fields: Any) -> None:
    """Write result.json. A metric that is absent or not finite is null, as JSON has no NaN."""
    result: dict[str, Any] = {"format": FORMAT, "status": status, "steps": steps}
    for key, value in {"val_loss": None, "val_accuracy": None, **fields}.items():
        result[key] = None if isinstance(value, float) and not math.isfinite(value) else value
    text = json.dumps(result, indent=2, ensure_ascii=False)
    with replacing(folder / "result.json") as file:
        file.write(f"{text}\n".encode())


def read_result(folder: Path) -> dict[str, Any] | None:
    """The run's result, or None if it has left no readable one."""
    path = folder / "result.json"
    try:
        result = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(result, dict) or result.get("format") != FORMAT:
        raise ConfigError(
            f"{path} is not a result of format {FORMAT}. "
            "Upgrade hydra_optim if a newer version wrote it, or use another folder."
        )
    return result
