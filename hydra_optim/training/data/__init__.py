"""Where examples come from: each kind of source has a file."""

from omegaconf import DictConfig

from hydra_optim.training.data.captions import Captions
from hydra_optim.training.data.custom import CustomData
from hydra_optim.training.data.digits import Digits
from hydra_optim.training.data.folder import ImageFolder
from hydra_optim.training.data.source import DataSource
from hydra_optim.training.data.torchvision_sets import Torchvision
from hydra_optim.training.kind_or_target import read_node

KINDS: dict[str, type[DataSource]] = {
    "digits": Digits,
    "torchvision": Torchvision,
    "image_folder": ImageFolder,
    "captions": Captions,
}


def read_source(cfg: DictConfig) -> DataSource:
    """Validate `cfg.data`. Nothing is loaded yet."""
    return read_node(cfg, "data", KINDS, CustomData.from_node)
