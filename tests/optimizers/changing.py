"""A run whose model changes between steps, beside the unfused class and hand-written stages."""

import collections
import copy
import pickle
import random

import timm.optim
import torch
from torch import nn
from torch.nn.utils import prune

import hydra_optim
from tests.helpers import model_of, through_a_file

SHAPES = {"conv.weight": [4, 3, 2, 2], "table.weight": [6, 5], "table.bias": [6], "gain": [7]}
CLASSES = {
    "adamw": (torch.optim.AdamW, {"lr": 0.2, "weight_decay": 0.1}),
    "amsgrad": (torch.optim.Adam, {"lr": 0.2, "weight_decay": 0.1, "amsgrad": True}),
    "sgd": (torch.optim.SGD, {"lr": 0.2, "momentum": 0.7, "weight_decay": 0.1}),
    "stateless": (torch.optim.SGD, {"lr": 0.2, "weight_decay": 0.1}),
    "lion": (timm.optim.Lion, {"lr": 0.2, "weight_decay": 0.1}),
    "muon": (timm.optim.Muon, {"lr": 0.2, "weight_decay": 0.1, "nesterov": True, "ns_steps": 2}),
    "radam": (torch.optim.RAdam, {"lr": 0.2, "weight_decay": 0.1}),
}
CLIP, K, ALPHA, DECAY = 5.0, 3, 0.4, 0.7
STAGES = {
    "clip": {"grad_clip": {"norm": CLIP}},
    "lookahead": {"lookahead": {"k": K, "alpha": ALPHA}},
    "average": {"weight_average": {"decay": DECAY}},
    "master": {"weight_rounding": "master"},
    "two parts": {},
}


class Unfused:
    """The class's plain loop on tensors of its own. They are never narrower than fp32."""

    def __init__(self, weights, cls, arguments, stages):
        self.weights = [nn.Parameter(weight.detach().clone()) for weight in weights]
        unfused = {} if cls is timm.optim.Muon else {"foreach": False}
        self.optimizer = cls(self.weights, **arguments, **unfused)
        self.stages, self.steps, self.slow, self.average = stages, 0, {}, {}

    def refuses(self):
        twin = copy.deepcopy(self.optimizer)
        for copied, weight in zip(twin.param_groups[0]["params"], self.weights, strict=True):
            copied.grad = copy.deepcopy(weight.grad)  # an older timm's Muon overwrites it
        try:
            twin.step()
        except RuntimeError:
            return True
        return False

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for copies in (self.slow, self.average):
            for weight in self.weights:
                copies[weight] = copies.get(weight, weight.clone()).to(weight.dtype)
        if "clip" in self.stages:
            nn.utils.clip_grad_norm_(self.weights, CLIP)
        self.optimizer.step()
        for weight in self.weights:
            if "lookahead" in self.stages and self.steps % K == 0:
                self.slow[weight] += ALPHA * (weight - self.slow[weight])
                weight.copy_(self.slow[weight])
            self.average[weight] += (1 - DECAY) * (weight - self.average[weight])

    def forget_copies(self, weight):
        self.slow.pop(weight, None)
        self.average.pop(weight, None)

    def mend(self):
        """What `replan` promises: resized state starts again, and other state is converted."""
        for weight, entry in list(self.optimizer.state.items()):
            for key in entry.keys() - {"step", "use_muon"}:
                entry[key] = entry[key].to(weight.dtype)
                if entry[key].shape != weight.shape:
                    self.optimizer.state.pop(weight, None)

    def evaluated(self, weight):
        wanted = [name for name in ("average", "lookahead") if name in self.stages]
        copies = {"average": self.average, "lookahead": self.slow}[wanted[0]] if wanted else {}
        return copies.get(weight, weight)


class ChangingRun:
    def __init__(self, name, stages, seed):
        self.pick = random.Random(f"{name} {stages} {seed}")
        self.generator = torch.Generator().manual_seed(seed)
        self.name, self.stages, self.history = name, stages, []
        self.cls, self.arguments = CLASSES[name][0], dict(CLASSES[name][1])
        self.model = model_of(SHAPES)
        self.weights = [self.model.get_parameter(name) for name in SHAPES]
        for weight in self.weights:
            weight.data = self.noise(weight.shape)
        self.optimizer = hydra_optim.build_optimizer(self.model, self.cfg)
        self.unfused = Unfused(self.weights, self.cls, self.arguments, stages)
        self.is_rounded = self.is_copy = self.is_renamed = False
        self.gaps, self.toggled = [], []

    @property
    def cfg(self):
        node = {"_target_": self.cls, **self.arguments}
        cfg = {"optimizer": node}
        for stage in self.stages:
            cfg |= STAGES[stage]
        if "two parts" in self.stages:
            cfg["group"] = {"second": {"select": {"name": "table"}, "optimizer": node}}
        return cfg

    def noise(self, shape):
        """Exact in bf16, so that both runs get the same numbers."""
        return torch.randn(shape, generator=self.generator).bfloat16().float()

    def one_pair(self, ndim=1):
        pairs = zip(self.weights, self.unfused.weights, strict=True)
        return self.pick.choice([pair for pair in pairs if pair[0].ndim >= ndim])

    def step(self):
        for weight, twin in zip(self.weights, self.unfused.weights, strict=True):
            grad = self.noise(weight.shape) if self.pick.random() < 0.9 else None
            weight.grad = twin.grad = None
            if grad is not None:
                laid_out = relaid(grad) if self.pick.random() < 0.3 else grad
                weight.grad, twin.grad = laid_out.to(weight.dtype), grad.to(twin.dtype, copy=True)
        for weight in self.toggled:
            weight.requires_grad_(weight.grad is None)
        self._step_or_replan()
        self.unfused.step()
        self.check()
        self.model.requires_grad_().zero_grad()
        self.toggled = []

    def _step_or_replan(self):
        refused, before = self.unfused.refuses(), copy.deepcopy(self.weights)
        try:
            self.optimizer.step()
        except RuntimeError as error:
            # The twin of a bf16 weight is fp32, so it cannot show what a cast does to the class.
            assert refused or self.is_rounded, f"{self.history}: {error}"
            if self.name == "radam" and "shape" not in str(error):  # its own, in mid-step
                raise Refused from None
            assert "replan" in str(error), self.history
            torch.testing.assert_close(self.weights, before, rtol=0, atol=0)
            self.model.requires_grad_()
            self.replan()
            self.optimizer.step()
        else:
            # Once it has rounded, or under masters, the state's dtype follows the weight's.
            assert not refused or self.is_rounded, self.history
        if refused:
            self.unfused.mend()

    def check(self):
        with hydra_optim.eval_weights(self.optimizer):
            evaluated = copy.deepcopy(self.weights)
        for weight, shown, twin in zip(self.weights, evaluated, self.unfused.weights, strict=True):
            for found, expected in ((weight, twin), (shown, self.unfused.evaluated(twin))):
                errors = (found.double() - expected.double()).abs() / (1 + expected.abs())
                if self.is_rounded:  # a step moves an element by 0.2, and Lion may flip a sign
                    assert (errors > 0.03).float().mean() < 0.2, self.history
                else:
                    assert errors.max() < 1e-5, self.history
        assert all((gap == 7).all() for gap in self.gaps), self.history

    def change(self):
        name = self.pick.choice(CHANGES)
        self.history.append(name)
        getattr(self, name)()

    def resize(self):
        weight, twin = self.one_pair()
        seen = self.unfused.optimizer.state.get(twin, {}).values()
        sizes = {len(weight), *(len(value) for value in filter(has_axes, seen))}
        rows = self.pick.choice(sorted({2, 3, 8, 9, 11} - sizes))
        self._assign(weight, twin, self.noise((rows, *weight.shape[1:])))
        self.unfused.forget_copies(twin)

    def prune_rows(self):
        """With its moments, as structured pruning and Gaussian splatting do."""
        weight, twin = self.one_pair()
        if len(weight) < 3 or self._is_stale(twin):
            return
        for tensor, state in ((weight, self.optimizer.state), (twin, self.unfused.optimizer.state)):
            entry = state.get(tensor, {})
            for key in entry.keys() & {
                "exp_avg",
                "exp_avg_sq",
                "max_exp_avg_sq",
                "momentum_buffer",
            }:
                entry[key] = entry[key][1:].clone()
            tensor.data = tensor.data[1:].clone()
        self.unfused.forget_copies(twin)

    def mask(self):
        """torch's pruning keeps the tensor, and renames it."""
        if not self.is_renamed:
            prune.identity(self.model.conv, "weight")
            del self.model.conv.weight  # a product, which could not be copied
            self.is_renamed = True

    def cast(self):
        has_kernel = self.name != "radam" or "master" in self.stages
        dtype = self.pick.choice([torch.float32, torch.float64, *[torch.bfloat16] * 2 * has_kernel])
        pairs = list(zip(self.weights, self.unfused.weights, strict=True))
        for weight, twin in self.pick.choice([pairs, [self.one_pair()]]):
            weight.data = weight.data.to(dtype)
            twin.data = twin.data.to(torch.promote_types(dtype, torch.float32))
        self.is_rounded |= dtype == torch.bfloat16
        if self.pick.random() < 0.5:
            self.replan()

    def relay(self):
        weight, _ = self.one_pair(ndim=2)
        weight.data = relaid(weight.data)

    def leave_gaps(self):
        weight, _ = self.one_pair()
        wider = torch.stack([weight.data, torch.full_like(weight, 7)], dim=-1)
        weight.data = wider[..., 0]
        self.gaps.append(wider[..., 1])

    def relay_a_moment(self):
        weight, _ = self.one_pair(ndim=2)
        entry = self.optimizer.state.get(weight, {})
        for key in sorted(key for key in entry if has_axes(entry[key]))[: self.pick.randint(1, 4)]:
            entry[key] = relaid(entry[key])

    def swap_data(self):
        weight, twin = self.one_pair()
        self._assign(weight, twin, self.noise(weight.shape))

    def move_state(self):
        """As code that offloads an optimizer does."""
        state = self.optimizer.state
        for weight in list(state):
            state[weight] = state.pop(weight)
            for value in filter(torch.is_tensor, state[weight].values()):
                value.data = value.data.clone()
        if self.pick.random() < 0.5:
            self.optimizer.state = collections.defaultdict(dict)
            self.optimizer.state = state

    def toggle(self):
        """Between the backward pass and the step."""
        self.toggled = self.pick.sample(self.weights, 2)

    def reset_state(self):
        weight, twin = self.one_pair()
        if not self.optimizer.state.get(weight):
            return
        how = self.pick.choice(["pop", "empty", "clear", "all"])
        for tensor, state in ((weight, self.optimizer.state), (twin, self.unfused.optimizer.state)):
            if how == "pop":
                state.pop(tensor, None)
            elif how == "empty":
                state[tensor] = {}
            else:
                (state if how == "all" else state[tensor]).clear()
        for each in self.unfused.weights if how == "all" else [twin]:
            self.unfused.forget_copies(each)

    def copy(self):
        clone = self.pick.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
        self.model, self.weights, self.optimizer = clone((self.model, self.weights, self.optimizer))
        self.is_copy = True
        self.toggled = []

    def resume(self):
        # A copy of the optimizer does not know the model, and so not its new names.
        if (self.is_renamed and self.is_copy) or any(map(self._is_stale, self.unfused.weights)):
            self.replan()
        saved = through_a_file(self.optimizer.state_dict())
        self.optimizer = hydra_optim.build_optimizer(self.model, self.cfg)
        self.optimizer.load_state_dict(saved)
        self.unfused.mend()

    def new_lr(self):
        self.arguments["lr"] = self.pick.choice([0.15, 0.25])
        [group] = self.unfused.optimizer.param_groups
        for key in group.keys() & {"lr", "adamw_lr"}:  # an older timm's Muon has both
            group[key] = self.arguments["lr"]
        self.replan()

    def replan(self):
        hydra_optim.replan(self.optimizer, self.model, self.cfg)
        self.unfused.mend()

    def _assign(self, weight, twin, values):
        weight.data, twin.data = values.to(weight.dtype), values.to(twin.dtype, copy=True)

    def _is_stale(self, twin):
        entry = self.unfused.optimizer.state.get(twin, {})
        return any(has_axes(value) and value.shape != twin.shape for value in entry.values())


class Refused(Exception):
    """A class that we have no record of has refused for itself, as its unfused twin does."""


CHANGES = [
    *("resize", "prune_rows", "mask", "cast", "relay", "leave_gaps", "relay_a_moment"),
    *("swap_data", "move_state", "toggle", "reset_state", "copy", "resume", "new_lr"),
]


def has_axes(value):
    return torch.is_tensor(value) and value.ndim > 0


def relaid(tensor):
    """The same values, with the axes in memory in the opposite order to the usual one, or back."""
    axes = list(range(tensor.ndim))[::-1]
    return (
        tensor.permute(axes).contiguous().permute(axes)
        if tensor.is_contiguous()
        else (tensor.contiguous())
    )
