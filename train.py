"""Train with the presets in conf/. Try `python train.py --help`."""

from hydra_optim.training.app import main

if __name__ == "__main__":
    main()
