"""Short runs whose stored state every release must go on from.

With a release first on the path, `python tests/released/runs.py tests/released/format_N.zip`
records them. This file uses only public names, and a recorded run must never be edited.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import hydra_optim

STEPS = 9
_LOOKAHEAD = ("lookahead.k=3",)
_CLIPPED = ("grad_clip.norm=0.5",)
_SEVERAL = (
    "+group.second.select.name=hidden",
    "+group.second.optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9}",
)
_FROZEN = ("+group.late={select:{name:stem},freeze_until:6}",)


class Run(NamedTuple):
    overrides: tuple = ()
    stop: int = 4
    dtype: torch.dtype = torch.float32


RUNS = {
    "plain": Run(),
    "lookahead": Run(_LOOKAHEAD),
    "clipped": Run(_CLIPPED),
    "several": Run(_SEVERAL),
    "frozen": Run(_FROZEN),
    "never_stepped": Run(stop=0),
    "all": Run(_LOOKAHEAD + _CLIPPED + _SEVERAL + _FROZEN),
    "all_never_stepped": Run(_LOOKAHEAD + _CLIPPED + _SEVERAL + _FROZEN, stop=0),
    "first_sync": Run((*_LOOKAHEAD, "lookahead.slow_init=first_sync"), stop=2),
    "lamb": Run(("optimizer=lamb", *_FROZEN)),
    "fusedlamb": Run(("optimizer=fusedlamb",)),
    "fusednovograd": Run(("optimizer=fusednovograd",)),
    "bf16": Run(dtype=torch.bfloat16),
    "bf16_lookahead": Run(_LOOKAHEAD + _CLIPPED, dtype=torch.bfloat16),
    "bf16_fusedlamb": Run(("optimizer=fusedlamb",), dtype=torch.bfloat16),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 5)
        self.hidden = nn.Linear(5, 5)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.scale * self.head(self.hidden(self.stem(inputs).tanh()).tanh())


def start(run, seed, *overrides):
    torch.manual_seed(seed)
    model = Model().to(run.dtype)
    common = ("optimizer.lr=0.02", "schedule=cosine", "schedule.warmup=2")
    cfg = hydra_optim.compose(*run.overrides, *common, *overrides)
    optimizer = hydra_optim.build_optimizer(model, cfg)
    return model, optimizer, hydra_optim.build_scheduler(optimizer, cfg, STEPS)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        inputs = (torch.arange(24.0).view(6, 4) * (step + 1)).sin().to(model.scale)
        nn.functional.cross_entropy(model(inputs).float(), torch.arange(6) % 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def distributed_state(model, optimizer, **options):
    pair = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), pair, strict=True))


def _record(name, run):
    Path(name).mkdir()
    model, optimizer, scheduler = start(run, seed=0)
    train(model, optimizer, scheduler, range(run.stop))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({key: part.state_dict() for key, part in parts.items()}, f"{name}/torch.pt")
    torch.save(distributed_state(model, optimizer, full_state_dict=True), f"{name}/full.pt")
    for form, flat in (("sharded", False), ("flattened", True)):
        state = distributed_state(model, optimizer, flatten_optimizer_state_dict=flat)
        dcp.save(state, checkpoint_id=f"{name}/{form}")
    train(model, optimizer, scheduler, range(run.stop, STEPS))
    torch.save(model.state_dict(), f"{name}/end.pt")


def _targets():
    presets = (Path(hydra_optim.__file__).parent / "conf").resolve().rglob("*.yaml")
    lines = (line for path in presets for line in path.read_text("utf-8").splitlines())
    values = (line.partition("_target_: ")[2].split() for line in lines if "#" not in line[:1])
    return sorted({value[0].rstrip(",}") for value in values if value and "." in value[0]})


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.chdir(folder):  # a distributed checkpoint stores the path that it is given
            for name, run in RUNS.items():
                _record(name, run)
            Path("targets.json").write_text(json.dumps(_targets()), encoding="utf-8")
        shutil.make_archive(str(archive.with_suffix("")), "zip", folder)
