"""What the trainer asks of a model's config, and the user's own model by `_target_`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import nn

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.kind_or_target import UserTarget
from hydra_optim.training.models.preprocessing import TINY, Preprocessing


@dataclass(frozen=True)
class Needs:
    """What the data and the run ask of the model."""

    num_classes: int | None
    image_size: int | None
    tiny_images: bool
    load_weights: bool


class Blueprint(ABC):
    @abstractmethod
    def build(self, needs: Needs) -> tuple[nn.Module, Preprocessing]: ...

    def timm_args(self) -> dict[str, Any] | None:
        """If the whole model comes from `timm.create_model`, what it is given beside the name."""
        return None


@dataclass
class CustomModel(Blueprint):
    target: UserTarget

    def timm_args(self) -> dict[str, Any] | None:
        node = self.target.node
        if node["_target_"] not in ("timm.create_model", "timm.models.create_model"):
            return None
        return {key: node[key] for key in node if key != "model_name" and key[0] != "_"}

    def build(self, needs: Needs) -> tuple[nn.Module, Preprocessing]:
        target = self.target
        if not needs.load_weights and target.node.get("pretrained") is True:
            target = UserTarget(target.node | {"pretrained": False}, target.key)
        model = target.call(num_classes=needs.num_classes)
        if not isinstance(model, nn.Module):
            raise ConfigError(f"{target} gave a {type(model).__name__}. Return a torch.nn.Module.")
        described = (part for part in model.modules() if hasattr(part, "pretrained_cfg"))
        if (image_model := next(described, None)) is not None:
            return model, Preprocessing.of(image_model, needs.image_size)
        size = needs.image_size or (TINY if needs.tiny_images else 224)
        return model, Preprocessing(input_size=(3, size, size), crop_pct=1.0)
