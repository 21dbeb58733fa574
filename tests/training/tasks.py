"""Building tasks from the shipped presets, and small files for them to read."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from omegaconf import OmegaConf
from PIL import Image

from hydra_optim.training.data import read_source
from hydra_optim.training.tasks.build import build_task

CONF = Path(__file__).parents[2] / "conf"
COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}


def config(model="two_tower", data="digits", **overrides):
    """`model__name="x"` stands for the override `model.name=x`."""
    cfg = OmegaConf.create(
        {
            "model": OmegaConf.load(CONF / "model" / f"{model}.yaml"),
            "data": OmegaConf.load(CONF / "data" / f"{data}.yaml"),
        }
    )
    for key, value in overrides.items():
        key = key.replace("__target", "._target_").replace("__", ".")
        OmegaConf.update(cfg, key, str(value) if isinstance(value, Path) else value)
    return cfg


def load(data, **keys):
    overrides = {f"data__{key}": value for key, value in keys.items()}
    return read_source(config(data=data, **overrides)).load()


def task_of(*presets, **overrides):
    torch.manual_seed(0)
    return build_task(config(*presets, **overrides))


def batch_of(task, examples, count=None):
    return task.collate([examples[index] for index in range(count or len(examples))])


def evaluate(task, batch_size=1000):
    items = [task.val_set[index] for index in range(len(task.val_set))]
    batches = (task.collate(items[i : i + batch_size]) for i in range(0, len(items), batch_size))
    with torch.no_grad():
        return task.evaluate(task.model.eval(), batches)


def save_image(path, colour="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), colour).save(path)


def save_colour_classes(root, count=5):
    for name, colour in COLOURS.items():
        for index in range(count):
            save_image(root / name / f"{index}.png", tuple(part + index for part in colour))


def save_noisy_classes(root, count, seed=0):
    """Wider than high, and nowhere even, so that another crop or size gives other scores."""
    noise = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = noise.integers(0, 150, (30, 40, 3)) + np.array(colour) // 2
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")


def require_hub(*names):
    """Skip if a model is out of reach, except in CI, where that is a failure."""
    for name in names:
        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(f"the model hub does not give {name}: {type(error).__name__}")
