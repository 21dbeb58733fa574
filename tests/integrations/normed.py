"""The toy with BatchNorm, and its training by hand. Under torchrun, each engine on two ranks.

Both ranks get the whole batch, so that their statistics are those of one process.
"""

import contextlib
import copy
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hydra_optim
from hydra_optim.kernels.tensors import local
from tests.integrations import strategies, toy

LR, RULES_NORM, NORM = 0.05, 0.4, 0.5
AVERAGED = ("optimizer=momentum", f"optimizer.lr={LR}", "optimizer.weight_decay=0")
AVERAGED += ("schedule=constant", f"weight_average.decay={toy.AVERAGE}", "weight_average.every=2")
RULE = f"+group.own={{select:{{name:[hidden,head]}},grad_clip:{{norm:{RULES_NORM}}}}}"
CLIPPED = (*AVERAGED, RULE, f"grad_clip.norm={NORM}", "grad_clip.skip_above_sigma=6")


class Net(toy.Net):
    def __init__(self):
        super().__init__()
        self.fixed = nn.BatchNorm1d(7)


def by_hand(clips=False, steps=toy.STEPS):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9)
    average = AveragedModel(model, None, None, get_ema_multi_avg_fn(toy.AVERAGE), use_buffers=True)
    for step in range(steps):
        optimizer.zero_grad()
        model(**toy.batch_of(step))["loss"].backward()
        if clips:
            own = [*model.hidden.parameters(), *model.head.parameters()]
            nn.utils.clip_grad_norm_(own, RULES_NORM)
            nn.utils.clip_grad_norm_(model.parameters(), NORM)
        if step == 0:
            average.update_parameters(model)
        optimizer.step()
        if step % 2:
            average.update_parameters(model)
    counter = {"fixed.num_batches_tracked": torch.tensor(steps)}
    return toy.Trained(model.state_dict(), average.module.state_dict() | counter, [])


@torch.no_grad()
def loss_of(weights):
    model = Net().eval()
    model.load_state_dict(weights)
    return model(**torch.utils.data.default_collate(toy.examples()))["loss"].item()


def _score(model, optimizer, score=strategies.score):
    model.eval()
    try:
        return score(model, optimizer)
    finally:
        model.train()


def _check_run(trainer, strategy, folder, clips):
    cfg, expected = toy.compose(*(CLIPPED if clips else AVERAGED)), by_hand(clips)
    first, second = strategies.twice(lambda *rest: trainer(strategy, cfg, *rest), folder)
    toy.assert_close(first[0], expected.weights)
    assert first[1] == pytest.approx(loss_of(expected.evaluated), rel=1e-5)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def _check_all_skip(strategy):
    """Only the last rank sees the bad gradient."""
    model = strategies.WRAPPERS[strategy](Net())
    optimizer = hydra_optim.build_optimizer(model, toy.compose(*CLIPPED))
    with pytest.warns(hydra_optim.OptimWarning, match="skipped"):
        for bad in [None] * 64 + [math.nan, 1e6]:
            before = copy.deepcopy([local(weight.detach()) for weight in model.parameters()])
            model(**toy.batch_of(0))["loss"].backward()
            for weight in model.parameters() if bad and dist.get_rank() else ():
                if weight.grad is not None:
                    local(weight.grad).fill_(bad)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.skipped_steps == 2
    torch.testing.assert_close([local(weight.detach()) for weight in model.parameters()], before)


def _check_refusals():
    for override in (
        RULE,
        "grad_clip.norm=inf",
        "grad_clip.skip_above_sigma=6",
        "grad_clip.max_skips=3",
    ):
        key = "group.own.grad_clip.norm" if override == RULE else override.partition("=")[0]
        with pytest.raises(hydra_optim.ConfigError, match=f"Remove {key}, or use FSDP2 or DDP"):
            strategies.initialize("zero2", toy.compose(override))


def main(root):
    dist.init_process_group("gloo", timeout=strategies.TIMEOUT)
    warnings.simplefilter("error", hydra_optim.OptimWarning)
    swapped = {"Net": Net, "score": _score, "own_batch": toy.batch_of}
    with contextlib.ExitStack() as stack:
        for name, value in swapped.items():
            stack.enter_context(mock.patch.object(strategies, name, value))
        for strategy in ("ddp", "fsdp2", "fsdp1", "zero2", "zero3"):
            clips = strategy not in strategies.ZERO
            _check_run(strategies.own_loop, strategy, Path(root, strategy), clips)
        for strategy in ("fsdp2", "fsdp1"):
            _check_all_skip(strategy)
        _check_refusals()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
