"""Short runs whose state and pickles `record.py` stores. A recorded run must never be edited."""

import json
import pickle
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp

import hydra_optim
from tests.released.models import Net, backward
from tests.released.runs import distributed_state

STEPS = 9
COSINE = ("schedule=cosine", "schedule.warmup=2")
AVERAGE = ("weight_average.decay=0.8",)
MASTERS = ("weight_rounding=master",)
LOOKAHEAD = ("lookahead.k=3",)
CLIPPED = ("grad_clip.norm=0.5",)
SEVERAL = (
    "+group.second.select.name=blocks.1",
    "+group.second.optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9}",
)
FROZEN = ("+group.late={select:{name:stem},freeze_until:6}",)
_MUON = ("group=[muon,layer_decay]",)
_ALL = LOOKAHEAD + CLIPPED + SEVERAL + FROZEN
_RESTARTS = (
    "schedule=constant",
    "+schedule._target_=torch.optim.lr_scheduler.CosineAnnealingWarmRestarts",
    "+schedule.T_0=6",
)
_PLATEAU = ("schedule=plateau", "schedule.patience=1", "schedule.gamma=0.5")
# At step 4 the lr has dropped once, and the next drop needs the count of bad metrics.
_METRICS = (1.0, 2.0, 2.0, 2.0, 2.0, 0.5, 2.0, 2.0, 2.0)
BF16, FP16 = torch.bfloat16, torch.float16


class Run(NamedTuple):
    overrides: tuple = ()
    dtype: torch.dtype = torch.float32
    stop: int = 4
    schedule: tuple = COSINE
    wrapped_by_hand: bool = False


STATES = {
    "average": Run(AVERAGE),
    "average_warmup": Run((*AVERAGE, "weight_average.warmup=true")),
    "masters": Run(MASTERS, BF16),
    "masters_all": Run(MASTERS + AVERAGE + _ALL, BF16),
    "masters_lion": Run((*MASTERS, "optimizer=lion"), BF16),
    "masters_rmsprop": Run((*MASTERS, "optimizer=rmsprop"), BF16),
    "stochastic": Run((), BF16),
    "stochastic_all": Run(AVERAGE + _ALL, BF16),
    "stochastic_sgd": Run(("optimizer=sgd",), BF16),
    "stochastic_lamb": Run(("optimizer=lamb",), BF16),
    "stochastic_fusedlamb": Run(("optimizer=fusedlamb",), BF16),
    "stochastic_fp16": Run((), FP16),
    "muon": Run(_MUON),
    "never_stepped": Run(stop=0),
    "masters_all_never_stepped": Run(MASTERS + AVERAGE + _ALL, BF16, stop=0),
    "stochastic_never_stepped": Run((), BF16, stop=0),
}

_PICKLES_1 = {
    "plain": Run(),
    "never_stepped": Run(stop=0),
    "bf16": Run((), BF16),
    "clipped": Run(CLIPPED),
    "lookahead": Run(LOOKAHEAD),
    "lookahead_by_hand": Run(wrapped_by_hand=True),
    "several": Run(SEVERAL),
    "muon": Run(_MUON),
    "frozen": Run(FROZEN),
    "all": Run(_ALL),
    "fusedlamb": Run(("optimizer=fusedlamb",)),
    "fusednovograd": Run(("optimizer=fusednovograd",)),
    "target_schedule": Run(schedule=_RESTARTS),
    "plateau": Run(schedule=_PLATEAU),
}
PICKLES = {
    "1": _PICKLES_1,
    "1.1": {
        **_PICKLES_1,
        "bf16_adam": Run(("optimizer=adam",), BF16),
        "bf16_sgd": Run(("optimizer=sgd",), BF16),
        "bf16_lamb": Run(("optimizer=lamb",), BF16),
        "bf16_nvnovograd": Run(("optimizer=nvnovograd",), BF16),
        "bf16_fusedlamb": Run(("optimizer=fusedlamb",), BF16),
        "average": Run(AVERAGE),
        "masters": Run(MASTERS, BF16),
        "masters_all": Run(MASTERS + AVERAGE + _ALL, BF16),
    },
}


def start(run, seed):
    torch.manual_seed(seed)
    return build(run, Net().to(run.dtype))


def build(run, model):
    cfg = hydra_optim.compose(*run.overrides, *run.schedule, "optimizer.lr=0.02")
    optimizer = hydra_optim.build_optimizer(model, cfg)
    if run.wrapped_by_hand:
        optimizer = hydra_optim.Lookahead(optimizer, k=3)
    return model, optimizer, hydra_optim.build_scheduler(optimizer, cfg, STEPS)


def train(run, model, optimizer, scheduler, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if run.schedule == _PLATEAU:
            scheduler.step(_METRICS[step])


def weights_of(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def outcome(model, optimizer):
    """The training weights, the evaluation weights, and each parameter's tensors of state."""
    saved = optimizer.state_dict()
    state = {
        f"{name}/{key}": value.clone()
        for group in saved["param_groups"]
        for name, index in zip(group["param_names"], group["params"], strict=True)
        for key, value in saved["state"].get(index, {}).items()
        if isinstance(value, torch.Tensor) and name != "unused"
    }
    found = {"weights": weights_of(model), "state": state}
    if hasattr(hydra_optim, "eval_weights"):  # the first release lacks it
        with hydra_optim.eval_weights(optimizer):
            found["evaluation"] = weights_of(model)
    return found


def dataclass_config():
    """It has every class of the config that both releases have."""
    from hydra_optim import GradClip, LookaheadConfig, Rule, Schedule, Selector, Stage

    stages = [Stage(4, Schedule("constant", warmup=2)), Stage(5, Schedule("linear"))]
    blocks = Selector(name=["blocks"], exclude=Selector(name=["*.experts"]))
    return hydra_optim.OptimConfig(
        optimizer={"_target_": "torch.optim.AdamW", "lr": 0.02},
        group={
            "slow": Rule(select=Selector(role=["mixers"]), lr_mult=0.5, freeze_until=2),
            "depth": Rule(select=Selector(name=["*"]), layer_decay=0.8),
        },
        roles={"mixers": blocks},
        lookahead=LookaheadConfig(k=3),
        grad_clip=GradClip(norm=0.5),
        schedule=Schedule("stages", stages=stages),
    )


def record_states():
    for name, run in STATES.items():
        Path(name).mkdir()
        model, optimizer, scheduler = start(run, seed=0)
        train(run, model, optimizer, scheduler, range(run.stop))
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        torch.save({key: part.state_dict() for key, part in parts.items()}, f"{name}/torch.pt")
        torch.save(distributed_state(model, optimizer, full_state_dict=True), f"{name}/full.pt")
        for form, flat in (("sharded", False), ("flattened", True)):
            state = distributed_state(model, optimizer, flatten_optimizer_state_dict=flat)
            dcp.save(state, checkpoint_id=f"{name}/{form}")
        _record_end(name, run)


def _record_end(name, run):
    """Of a run that nothing has saved or loaded."""
    model, optimizer, scheduler = start(run, seed=0)
    train(run, model, optimizer, scheduler, range(STEPS))
    torch.save(outcome(model, optimizer), f"{name}/end.pt")


def record_pickles(version):
    for name, run in PICKLES[version].items():
        Path(name).mkdir()
        objects = start(run, seed=0)
        train(run, *objects, range(run.stop))
        Path(name, "objects.pkl").write_bytes(pickle.dumps(objects))
        torch.save(objects, f"{name}/objects.pt")  # unlike pickle, it keeps views of one storage
        _record_end(name, run)

    plan = hydra_optim.resolve(Net(), dataclass_config())
    Path("plan.pkl").write_bytes(pickle.dumps(plan))
    Path("plan.json").write_text(json.dumps(plan.to_dict()), encoding="utf-8")
    Path("config.pkl").write_bytes(pickle.dumps(dataclass_config()))
    if version != "1":
        _record_monitor()
    names = {name for path in Path().rglob("*.pkl") for name in _globals_in(path)}
    Path("globals.json").write_text(json.dumps(sorted(names), indent=1), encoding="utf-8")


def _record_monitor():
    run = PICKLES["1.1"]["plain"]
    model, optimizer, scheduler = start(run, seed=0)
    monitor = hydra_optim.Monitor(model, optimizer, every=2)
    train(run, model, optimizer, scheduler, range(run.stop))
    Path("monitor.pkl").write_bytes(pickle.dumps((model, optimizer, scheduler, monitor)))
    measured = {"step": monitor.step, "grad_norm": monitor.grad_norm, "metrics": monitor.metrics}
    Path("monitor.json").write_text(json.dumps(measured), encoding="utf-8")


def _globals_in(path):
    """Each of ours, as `module:name`."""
    names = []

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "hydra_optim":
                names.append(f"{module}:{name}")
            return super().find_class(module, name)

    with path.open("rb") as file:
        Noting(file).load()
    return names
