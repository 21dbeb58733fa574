"""The models that the trainer can build."""

from omegaconf import DictConfig

from hydra_optim.training.kind_or_target import UserTarget, read_node
from hydra_optim.training.models.blueprint import Blueprint, CustomModel
from hydra_optim.training.models.image import Timm
from hydra_optim.training.models.towers import PretrainedTowers, SmallTowers

KINDS: dict[str, type[Blueprint]] = {
    "two_tower": SmallTowers,
    "pretrained_towers": PretrainedTowers,
    "timm": Timm,
}


def read_blueprint(cfg: DictConfig) -> Blueprint:
    """Validate `cfg.model`. Nothing is built yet."""
    return read_node(cfg, "model", KINDS, lambda node: CustomModel(UserTarget(node, "model")))
