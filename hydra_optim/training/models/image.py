"""timm's image models, as classifiers and as vision towers."""

from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from torch import nn

from hydra_optim.config.errors import ConfigError, first_line, suggest
from hydra_optim.training.models.blueprint import Blueprint, Needs
from hydra_optim.training.models.preprocessing import TINY, Preprocessing


@dataclass
class Timm(Blueprint):
    name: str
    """Any name that `timm.create_model` takes."""
    pretrained: bool = False
    """Whether to load the published weights, and use the size and crop that go with them."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further arguments for `timm.create_model`, such as `drop_path_rate`."""

    def build(self, needs: Needs) -> tuple[nn.Module, Preprocessing]:
        if needs.num_classes is None:
            raise ConfigError(
                f"model.name={self.name!r} is a classifier, but the data has captions, not "
                "classes. Use model=two_tower or model=pretrained_towers."
            )
        return self.create(needs, needs.num_classes, "model")

    def timm_args(self) -> dict[str, Any]:
        return self.args

    def create(self, needs: Needs, num_classes: int, key: str) -> tuple[nn.Module, Preprocessing]:
        """With no classes, the model gives its pooled features."""
        for name, source in (("num_classes", "the data"), ("img_size", "data.image_size")):
            if name in self.args:
                raise ConfigError(f"{key}.args.{name}: remove it. It is set by {source}.")
        with torch.device("meta"):
            outline = self._create(key)
        size = needs.image_size
        if size is None and needs.tiny_images and not self.pretrained:
            size = TINY if self._runs_at(TINY, outline, key) else None
        model = self._create(
            key,
            pretrained=self.pretrained and needs.load_weights,
            num_classes=num_classes,
            **_size_args(outline, size),
        )
        settings: dict[str, Any] = {} if self.pretrained else {"crop_pct": 1.0}
        if self.args.get("in_chans") == 1:
            settings |= {"in_chans": 1, "mean": [0.5], "std": [0.5]}
        return model, Preprocessing.of(model, size, **settings)

    def _runs_at(self, size: int, outline: nn.Module, key: str) -> bool:
        """Some designs, such as Inception, shrink a small image to nothing."""
        try:
            with torch.device("meta"), torch.no_grad():
                model = self._create(key, **_size_args(outline, size)).eval()
                model(torch.empty(2, self.args.get("in_chans", 3), size, size))
        except (RuntimeError, AssertionError, ValueError, ArithmeticError):
            return False
        return True

    def _create(self, key: str, **args: Any) -> nn.Module:
        name = self.name.removeprefix("timm/")
        if ":" not in name and not timm.is_model(name):
            near = suggest(name, timm.list_models())
            hint = near if len(near) < 200 else "timm.list_models() gives the names."
            raise ConfigError(f"{key}.name={self.name!r} is not a timm model. {hint}")
        try:
            model: nn.Module = timm.create_model(name, **self.args, **args)
        except Exception as error:  # timm and the hub's client raise many kinds
            given = ", ".join(f"{arg}={value!r}" for arg, value in (self.args | args).items())
            raise ConfigError(
                f"{key}.name={self.name!r}: timm could not create it"
                f"{given and ' with ' + given}: {first_line(error)}."
            ) from error
        return model


def _size_args(outline: Any, size: int | None) -> dict[str, int]:
    """Only models with position embeddings or windows need, and take, the size."""
    return {"img_size": size} if size and outline.pretrained_cfg.get("fixed_input_size") else {}
