"""Someone's Hydra app, which never imports hydra_optim. It notes each run in the file `calls`."""

import math
import os
import signal
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

APP = {"lr": 1e-3, "head_lr": 1e-3, "calls": "???", "note": "", "optim": {}}
ConfigStore.instance().store("foreign_app", APP)


@hydra.main(config_name="foreign_app", version_base="1.3")
def main(cfg):
    if os.environ.get("KILL_JOB") == str(HydraConfig.get().job.get("num")):
        os.kill(os.getpid(), signal.SIGKILL)
    with Path(cfg.calls).open("a") as calls:
        print(cfg.lr, cfg.head_lr, cfg.note, cfg.optim, file=calls)
    if os.environ.get("FULL_DISK") == str(HydraConfig.get().job.get("num")):
        raise OSError("the disk is full")
    if cfg.lr > 0.1:
        raise FloatingPointError("the loss is NaN")
    return math.log10(cfg.lr / 0.03) ** 2 + math.log10(cfg.head_lr / 1e-4) ** 2


if __name__ == "__main__":
    main()
