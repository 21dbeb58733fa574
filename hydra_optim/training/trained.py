"""A run's result, or a weights file, as a model to use or to start from."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from PIL import Image
from timm.data.config import resolve_data_config
from torch import Tensor, nn

import hydra_optim
from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.training.own_files import importable, search_folders
from hydra_optim.training.runs.checkpoints import latest_checkpoint
from hydra_optim.training.runs.folder import RunFolder
from hydra_optim.training.runs.inputs import Inputs
from hydra_optim.training.runs.results import read_result
from hydra_optim.training.tasks.build import build_model, outline
from hydra_optim.training.weights_file import find_weights, read_file

_TIMM_WEIGHTS = "model.safetensors"


class Loaded(NamedTuple):
    model: nn.Module
    transform: Callable[[Image.Image], Tensor] | None
    classes: Sequence[str] | None


def load_model(folder: str | os.PathLike[str]) -> Loaded:
    """Load the model that a run of train.py has trained, on the CPU and in eval mode.

    This calls the `model._target_` in the run's run.yaml, so load only runs that you trust.

    Args:
        folder: The run's folder.

    Returns:
        A named tuple of `model`, `transform` and `classes`. `transform` turns a PIL image into the
        model's input, and is None if the data gave tensors. `classes` has the names of the
        classes, and is None if the data had captions.

    Raises:
        ConfigError: The folder holds no run, or no intact weights that fit its model.

    Example:
        >>> model, transform, classes = load_model("runs/pets")  # doctest: +SKIP
    """
    record = RunFolder.named(os.fspath(folder)).recorded()
    with importable(search_folders(record.options)):
        trained = Trained.read(os.fspath(folder), "folder")
        if record.inputs is None and "vision" not in record.config["model"]:
            raise ConfigError(
                f"{folder} has no record of its classes. Run train.py on its data, with "
                "trainer.init set to this folder and trainer.max_steps=0. Then load the folder of "
                "that new run."
            )
        model, transform = build_model(OmegaConf.create(record.config), trained.inputs)
    weights = find_weights(trained.content, model.state_dict(), trained.origin).tensors
    fix = "Its code has changed since the run. Go back to the code that it was trained with."
    refuse_misfit(model.state_dict(), weights, trained.origin, fix)
    model.load_state_dict(weights)
    inputs = trained.inputs
    return Loaded(model.eval(), transform if inputs.preprocessing else None, inputs.classes)


@dataclass
class Trained:
    origin: str
    """The key and value that named it, for messages."""
    file: Path
    content: Any
    inputs: Inputs

    @classmethod
    def read(cls, text: str, key: str = "trainer.init") -> "Trained":
        origin, file, run = f"{key}={text!r}", RunFolder.named(text).path, RunFolder.holding(text)
        if run and run.path == file:
            file = _result_of(run, origin)
        elif (file / _TIMM_WEIGHTS).is_file():
            file /= _TIMM_WEIGHTS
        if not file.is_file():
            raise ConfigError(
                f"{origin}: {file} is neither a run's folder nor a weights file. "
                "Give the folder that a run printed; in a sweep, that of one job."
            )
        content = read_file(file, origin, ours=bool(run))
        if run and file.parent.name == "checkpoints" and "model" in content:
            content = (content.get("best") or {}).get("weights") or content["model"]
        return cls(origin, file, content, earlier_inputs(text))

    def load_into(
        self, model: nn.Module, classes: Sequence[str] | None, cfg: DictConfig
    ) -> tuple[str, str]:
        """Everything must fit but a classifier's head.

        Returns where the weights were, and the names of a head that was left as new.
        """
        own, known = model.state_dict(), self.inputs.classes
        place, saved = find_weights(self.content, own, self.origin)
        head: list[str] = []
        relabelled = bool(known and classes and list(known) != list(classes))
        if not hasattr(model, "tokenize") and (relabelled or _misfits(own, saved)):
            head = [name for name in _head(model, cfg) if name in saved]
            if not (relabelled or any(own[n].shape != saved[n].shape for n in head)):
                head = []
        weights = saved | {name: own[name] for name in head}
        refuse_misfit(own, weights, self.origin, "Choose the model that it was saved from.")
        model.load_state_dict(weights)
        return f"{self.file}, under {place}" if place else str(self.file), some(head, 4)


def earlier_inputs(text: str) -> Inputs:
    """What is known of the classes and preprocessing that go with the weights at `text`."""
    if run := RunFolder.holding(text):
        record = run.recorded()
        return record.inputs or _inputs_from_config(OmegaConf.create(record.config))
    path = RunFolder.named(text).path
    try:
        described = json.loads(
            (path.parent if path.is_file() else path).joinpath("config.json").read_bytes()
        )
        preprocessing = resolve_data_config(pretrained_cfg=described["pretrained_cfg"])
    except (OSError, ValueError, KeyError, TypeError):  # not a folder of timm's
        return Inputs()
    names = described.get("label_names")
    return Inputs(names if isinstance(names, list) else None, preprocessing=preprocessing)


def refuse_misfit(own: dict[str, Any], saved: dict[str, Any], origin: str, fix: str) -> None:
    if different := _misfits(own, saved):
        raise ConfigError(f"{origin} is for another model: {some(different, 2)}. {fix}")


def _misfits(own: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    def shape(weights: dict[str, Any], name: str) -> object:
        return tuple(getattr(weights[name], "shape", ())) if name in weights else "absent"

    return [
        f"{name} is {shape(saved, name)} there and {shape(own, name)} here"
        for name in own | saved
        if shape(saved, name) != shape(own, name)
    ]


def _head(model: nn.Module, cfg: DictConfig) -> list[str]:
    """The parameters of the role `head` that have a row for each output."""
    rule = {"head": {"select": {"role": "head"}, "lr_mult": 2}}
    asked = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 1}, "roles": cfg.get("roles")}
    plan = hydra_optim.resolve(model, asked | {"group": rule})
    rows = {n: p.shape[:1] for n, p in model.named_parameters() if "head" in plan[n].rules}
    return [name for name in rows if rows[name] == list(rows.values())[-1]]


def _inputs_from_config(cfg: DictConfig) -> Inputs:
    """For a run that did not record them."""
    files = cfg.data.get("path") or cfg.data.get("root")
    folder = RunFolder.named(files).path if files else None
    return Inputs(preprocessing=outline(cfg, Inputs())[1].config, place=str(folder))


def _result_of(run: RunFolder, origin: str) -> Path:
    if (read_result(run.path) or {}).get("status") == "finished":
        for file in (run.weights, run.model / _TIMM_WEIGHTS):
            if file.is_file():
                return file
    if checkpoint := latest_checkpoint(run.checkpoints):
        warn(f"{origin} has no finished result. Taking the weights of {checkpoint.name}.")
        return checkpoint
    raise ConfigError(
        f"{origin} has no weights: it saved no checkpoint, or had trainer.keep=scores."
    )
