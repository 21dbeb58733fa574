"""A Hydra app with the trainer's sweep reports and no torch: its accuracy is `x + seed / 10`."""

from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

from hydra_optim.training.runs.results import write_result
from hydra_optim.training.sweep import summarised

ConfigStore.instance().store(
    "toy",
    {
        "defaults": ["hydra/sweeps", "_self_"],
        "x": 0.5,
        "seed": 0,
        "stop_at": None,
        "dry_run": False,
    },
)


@hydra.main(config_path="pkg://hydra_optim.conf", config_name="toy", version_base="1.3")
def job(cfg):
    if cfg.x < 0:
        raise ArithmeticError(f"{cfg.x} is negative")
    if cfg.x == cfg.stop_at:
        raise SystemExit(130)
    accuracy = cfg.x + cfg.seed / 10
    if not cfg.dry_run:
        folder = Path(HydraConfig.get().runtime.output_dir)
        write_result(folder, "finished", 1, val_accuracy=accuracy, val_loss=1 - accuracy)
    return accuracy


if __name__ == "__main__":
    with summarised():
        job()
