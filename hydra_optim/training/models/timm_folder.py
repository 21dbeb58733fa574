"""The folder that `timm.create_model("local-dir:...", pretrained=True)` loads."""

import shutil
from pathlib import Path
from typing import Any

from timm.models import save_for_hf
from torch import Tensor

from hydra_optim.training.errors import RunError
from hydra_optim.training.runs.inputs import Inputs

# Of the published weights, and untrue of ours.
_STALE = ("test_input_size", "test_crop_pct", "label_names", "label_descriptions", "label_offset")
_NOT_ARCHITECTURE = ("pretrained", "checkpoint_path", "cache_dir", "num_classes")


def save_timm_folder(
    path: Path, outline: Any, args: dict[str, Any], weights: dict[str, Tensor], inputs: Inputs
) -> None:
    """`outline` is a bare copy of the model, which is used up: the trained one may be sharded."""
    outline.load_state_dict({name: w.contiguous() for name, w in weights.items()}, assign=True)
    described = {key: value for key, value in outline.pretrained_cfg.items() if key not in _STALE}
    described |= {**(inputs.preprocessing or {}), "custom_load": False}
    outline.pretrained_cfg = described | {"num_classes": outline.num_classes}
    args = {key: value for key, value in args.items() if not key.startswith(_NOT_ARCHITECTURE)}

    partial = path.with_name(f".{path.name}.partial")
    try:
        labels = {"label_names": inputs.classes}
        save_for_hf(outline, str(partial), labels, args, safe_serialization=True)
        shutil.rmtree(path, ignore_errors=True)
        partial.rename(path)
    except Exception as error:  # safetensors has a class of its own for a full disk
        raise RunError(f"Could not write {path}: {error}. Resume the run to try again.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
