"""Trains the tiny model from a project's config, in a loop such as that project has."""

import itertools
from collections import defaultdict
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from hydra_optim import build_optimizer, build_scheduler
from tests.projects.tiny import loss_of

CONFIGS = Path(__file__).parent / "configs"


def config_of(project, overrides):
    cfg = OmegaConf.load(CONFIGS / f"{project}.yaml")
    if "defaults" in cfg:
        with initialize_config_dir(str(CONFIGS), version_base=None):
            cfg = compose(project)
    for key, value in overrides.items():
        OmegaConf.update(cfg, key, value)
    return cfg


class Replay:
    """`run` is one of a project's recorded runs. `values` gets each parameter's, step by step."""

    def __init__(self, project, run, model):
        self.cfg, self.run, self.model = config_of(project, run["overrides"]), run, model
        self.values = defaultdict(lambda: defaultdict(list))
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._batches = itertools.count()

    def train(self):
        """Returns the optimizer that may hold an average."""
        if "at" in self.run:
            return self._visit_steps()
        if "rollout" in self.run:
            return self._train_on_rollouts()
        if "extra_step_every" in self.run:
            return self._train_in_turns()
        optimizer, scheduler = self._build(self.model, self.cfg)
        for _ in range(self.run["steps"]):
            self._step(optimizer)
            scheduler.step()
        return optimizer

    def _visit_steps(self):
        optimizer, scheduler = self._build(self.model, self.cfg)
        for step in self.run["at"]:
            scheduler.load_state_dict({"last_epoch": step})
            self._note(optimizer)
        return optimizer

    def _train_on_rollouts(self):
        optimizer, scheduler = self._build(self.model, self.cfg)
        while scheduler.last_epoch < self.run["steps"]:
            for _ in range(self.run["rollout"]):
                scheduler.step()
            for _ in range(self.run["updates"]):
                self._step(optimizer)
        return optimizer

    def _train_in_turns(self):
        modules = {"generator": self.model.backbone, "discriminator": self.model.head}
        built = {name: self._build(module, self.cfg[name]) for name, module in modules.items()}
        self.model.requires_grad_(False)
        for batch, name in itertools.product(range(self.run["steps"]), modules):
            optimizer, scheduler = built[name]
            for _ in range(1 if batch % self.run["extra_step_every"][name] else 2):
                modules[name].requires_grad_(True)
                self._step(optimizer)
                scheduler.step()
                modules[name].requires_grad_(False)
        return built["generator"][0]

    def _build(self, module, cfg):
        optimizer = build_optimizer(module, cfg)
        total = None if "extra_step_every" in self.run else self.run["steps"]
        return optimizer, build_scheduler(optimizer, cfg, total, self.run.get("steps_per_epoch"))

    def _step(self, optimizer):
        self._note(optimizer)
        optimizer.zero_grad()
        loss_of(self.model, next(self._batches), self.run["loss_scale"]).backward()
        optimizer.step()

    def _note(self, optimizer):
        for group in optimizer.param_groups:
            momentum = group["momentum"] if "momentum" in group else group["betas"][0]
            now = {"lr": group["lr"], "weight_decay": group["weight_decay"], "momentum": momentum}
            for parameter, key in itertools.product(group["params"], now):
                self.values[self._names[parameter]][key].append(now[key])
