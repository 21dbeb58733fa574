"""Whatever an example does, the model and the random generators are afterwards as before."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from hydra_optim import ConfigError, compose, resolve
from tests.selection.helpers import Parts, selected

X = torch.arange(8.0).view(2, 4)
CFG = compose("group=head_highlr")


class Stateful(Parts):
    def __init__(self):
        super().__init__(
            table=nn.Embedding(3, 4, max_norm=0.1),
            first=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
            norm=nn.BatchNorm1d(4),
            drop=nn.Dropout(),
            out=nn.Linear(4, 2),
        )
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("ones", torch.ones(1).expand(4))
        self.calls, self.log, self.total = 0, [], torch.zeros(())
        self.generators = [torch.Generator(), random.Random(1), np.random.default_rng(1)]

    def forward(self, x):
        self.calls += 1
        self.log.append(self.generators[1].random() + self.generators[2].random())
        self.total += torch.rand((), generator=self.generators[0])
        self.mean = x.mean(0) + random.random() + np.random.rand()
        return self.out(self.drop(self.norm(self.first(x + self.table(torch.tensor(1)))))).sum()


def state_of(model):
    tensors = [*model.parameters(), *model.buffers(), model.total]
    return (
        [(id(t), t.dtype, t.requires_grad, t.tolist(), repr(t.grad)) for t in tensors],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        (model.calls, list(model.log), sorted(vars(model))),
        (model.generators[0].get_state().tolist(), model.generators[1].getstate()),
        model.generators[2].bit_generator.state,
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        np.random.get_state()[2],
    )


def take_a_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.zero_grad(set_to_none=False)
    model(X).backward()
    optimizer.step()


def write_to_weights(model):
    model.out.weight.data.mul_(2)
    model.out.bias.data = torch.ones(2)
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), 1)
        torch.add(X[0], 1, out=model.norm.bias)
        model.norm.weight[0] = 7


def set_gradients(model):
    model.out.bias.grad = torch.autograd.grad(model(X), model.out.bias)[0]


DEEDS = {
    "nothing more": lambda model: None,
    "backward": lambda model: model(X).backward(),
    "step": take_a_step,
    "write": write_to_weights,
    "gradients": set_gradients,
    "modes": lambda model: model.train().out.eval(),
    "freeze": lambda model: model.requires_grad_(False),
    "cast": lambda model: model.double(),
    "replace": lambda model: setattr(model, "out", nn.Linear(4, 2)),
    "seed": lambda model: torch.manual_seed(5),
}


@pytest.mark.parametrize("raises", [None, KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("deed", DEEDS.values(), ids=DEEDS)
def test_nothing_has_changed(deed, raises):
    model = Stateful()
    model(X).backward()
    model.table.reset_parameters()
    model.drop.eval()
    model.training = False
    before = state_of(model)

    def example():
        loss = model(X)
        deed(model)
        if raises:
            raise raises
        return loss

    expected = ConfigError if raises is KeyError else raises
    with pytest.raises(expected) if raises else contextlib.nullcontext():
        resolve(model, CFG, example=example)
    assert state_of(model) == before


def test_an_optimizer_that_the_example_steps_learns_nothing():
    model, teacher = nn.Linear(4, 2), nn.Linear(4, 2)
    optimizer = torch.optim.Adam([*model.parameters(), *teacher.parameters()])
    kept = copy.deepcopy(teacher)

    def example():
        (model(X) - teacher(X)).sum().backward()
        optimizer.step()
        teacher.weight.data.lerp_(model.weight, 0.5)

    resolve(model, compose(), example=example)
    assert not optimizer.state and teacher.weight.grad is None
    assert torch.equal(teacher.weight, kept.weight)


def test_a_graph_from_before_can_still_be_differentiated():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    loss = model(X).sum()
    resolve(model, CFG, example=lambda: model(X))
    loss.backward()
    assert model[2].bias.grad.tolist() == [2, 2]


def test_a_norm_that_is_held_still_can_take_a_batch_of_one():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    assert selected(model, example=lambda: model(X[:1]), role="head") == {"2.weight", "2.bias"}


def test_every_rank_records_the_same_random_branches():
    model, drawn = nn.Linear(4, 2), set()

    def example():
        drawn.add((random.random(), np.random.rand(), torch.rand(()).item()))
        return model(X)

    for _ in range(2):
        example()
        resolve(model, compose(), example=example)
    assert len(drawn) == 3
