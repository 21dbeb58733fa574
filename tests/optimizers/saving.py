"""Every shape of optimizer, and every way of saving one. Under torchrun, all pairs on FSDP2."""

import copy
import datetime
import functools
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hydra_optim
from tests.helpers import Net, composed, distributed_round_trip, through_a_file, train

STEPS = 8
LOOKAHEAD, CLIPPED = ("lookahead.k=3",), ("grad_clip.norm=0.5",)
AVERAGE = ("weight_average.decay=0.8",)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FROZEN = ("+group.late={select:{name:stem},freeze_until:5}",)
SEVERAL = (
    "+group.second.select.name=hidden",
    "+group.second.optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9,dampening:0.5}",
)
SHAPES = {
    "plain": (),
    "lookahead": LOOKAHEAD,
    "first_sync": (*LOOKAHEAD, "lookahead.slow_init=first_sync"),
    "stateless_lookahead": (*LOOKAHEAD, "optimizer=momentum", "optimizer.momentum=0"),
    "clipped": CLIPPED,
    "several": SEVERAL,
    "frozen": FROZEN,
    "counts_in_groups": ("optimizer=lamb", *FROZEN),
    "scalar_state": ("optimizer=fusednovograd", "optimizer.backend=native"),
    "average": (*AVERAGE, "weight_average.warmup=true"),
    "all": LOOKAHEAD + CLIPPED + SEVERAL + FROZEN + AVERAGE,
    "bf16": (),
    "bf16_sgd": ("optimizer=sgd",),
    "fp16_all": LOOKAHEAD + CLIPPED + SEVERAL + FROZEN + AVERAGE,
    "bf16_masters": ("weight_rounding=master", *LOOKAHEAD, *CLIPPED, *SEVERAL, *FROZEN, *AVERAGE),
}


class Awkward(Net):
    """With a layer that never has a gradient and, unless it is to be sharded, a scalar."""

    def __init__(self, seed, scalar):
        super().__init__(seed)
        self.unused = nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.ones(() if scalar else (1,)))

    def forward(self, images):
        return self.scale * super().forward(images)


class Run:
    def __init__(self, shape, seed, mesh=None):
        cfg = composed(*SHAPES[shape], "schedule=cosine", "schedule.warmup=2")
        self.model = Awkward(seed, scalar=mesh is None).to(DTYPES.get(shape[:4], torch.float32))
        if mesh is not None:
            fully_shard(self.model, mesh=mesh)
        self.optimizer = hydra_optim.build_optimizer(self.model, cfg)
        self.scheduler = hydra_optim.build_scheduler(self.optimizer, cfg, STEPS)
        self.pair = self.model, self.optimizer

    def train_to(self, end):
        train(*self.pair, range(self.scheduler.last_epoch, end), self.scheduler)
        return self

    def weights(self):
        """Those that train, and those that are evaluated."""
        found = self._whole("")
        with hydra_optim.eval_weights(self.optimizer):
            return found | self._whole("evaluated ")

    def _whole(self, prefix):
        found = self.model.state_dict().items()
        return {prefix + name: getattr(w, "full_tensor", w.clone)().clone() for name, w in found}


def torchs_own(folder, source, destination):
    for theirs, ours in zip(source, destination, strict=True):
        ours.load_state_dict(through_a_file(theirs.state_dict()))


def flattened(folder, source, destination):
    distributed_round_trip(folder, source, destination, flatten_optimizer_state_dict=True)


def full(folder, source, destination, **extra):
    options = StateDictOptions(full_state_dict=True, **extra)
    weights, state = copy.deepcopy(get_state_dict(*source, options=options))
    set_model_state_dict(destination[0], weights, options=options)
    set_optimizer_state_dict(*destination, state, options=options)


def broadcast(folder, source, destination):
    full(folder, source, destination, cpu_offload=True, broadcast_from_rank0=True)


WAYS = {
    "torch": torchs_own,
    "sharded": distributed_round_trip,
    "flattened": flattened,
    "full": full,
    "broadcast": broadcast,
}


@functools.cache
def _unbroken(shape, mesh):
    weights = Run(shape, 0, mesh).train_to(STEPS).weights()
    assert not torch.equal(weights["stem.weight"], Run(shape, 0, mesh).weights()["stem.weight"])
    return weights


def check_resume(shape, way, stop, folder, mesh=None, destination_steps=0):
    """Both the run that was saved and the one that was loaded end as an unbroken run does."""
    unbroken = _unbroken(shape, mesh)
    source = Run(shape, 0, mesh).train_to(stop)
    destination = Run(shape, 1, mesh).train_to(destination_steps)
    WAYS[way](folder, source.pair, destination.pair)
    destination.scheduler.load_state_dict(source.scheduler.state_dict())
    for run in (source, destination):
        found = run.train_to(STEPS).weights()
        label = f"{shape}, {way}, stopped at {stop}"
        torch.testing.assert_close(found, unbroken, rtol=0, atol=0, msg=label)


if __name__ == "__main__":
    warnings.simplefilter("error", hydra_optim.OptimWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    mesh = init_device_mesh("cpu", (2,))
    for shape in sys.argv[2:]:
        for way in WAYS:
            for stop in (0, 4):
                check_resume(shape, way, stop, f"{sys.argv[1]}/{shape}-{way}-{stop}", mesh)
                print("resumed", flush=True)
    dist.destroy_process_group()
