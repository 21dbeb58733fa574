"""Models whose `forward` is no plain method in a file: the plan is right, or warns."""

import functools
import linecache
import runpy
import types
import warnings

import pytest
import torch
from torch import nn

from hydra_optim import OptimWarning, compose, resolve
from hydra_optim.selection.flow import expressions
from tests.selection.helpers import Parts, selected, under

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.a(self.c(self.b(x)))
"""


def from_file(tmp_path):
    (path := tmp_path / "net.py").write_text(SOURCE)
    return runpy.run_path(str(path))["Net"]()


def typed(filename="<stdin>", text=SOURCE):
    namespace = {"__name__": "typed"}
    exec(compile(text, filename, "exec"), namespace)
    return namespace["Net"]()


def on_muon(model, *overrides):
    plan = resolve(model, compose("group=muon", *overrides))
    return [name for name, entry in plan.items() if entry.optimizer == "muon"]


def assert_is_read(model):
    assert selected(model, role="input_layer") == under(model, "b")
    assert on_muon(model) == ["c.weight"]


def test_a_notebook_cell_is_read(monkeypatch):
    name, text = "<ipython-input-1-0>", SOURCE  # IPython keeps its cells in this way
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    assert_is_read(typed(name))


def compile_forward(model):
    model.forward = torch.compile(model.forward)
    return model


def hook_forward(model):
    """As accelerate does."""
    hooked = functools.partial(lambda module, x: module.old_forward(x), model)
    model.old_forward, model.forward = model.forward, functools.wraps(model.forward)(hooked)
    return model


def autocast_forward(model):
    model.forward = types.MethodType(torch.autocast("cpu")(type(model).forward), model)
    return model


@pytest.mark.parametrize(
    "change", [compile_forward, hook_forward, autocast_forward, torch.fx.symbolic_trace]
)
def test_a_wrapped_or_traced_forward_is_read(change, tmp_path):
    assert_is_read(change(from_file(tmp_path)))


def test_a_compiled_model_is_read(tmp_path):
    assert on_muon(torch.compile(from_file(tmp_path))) == ["c.weight"]


def test_a_forward_on_the_instance_replaces_that_of_the_class(tmp_path):
    model = from_file(tmp_path)
    model.forward = lambda x: model.c(model.b(model.a(x)))
    assert selected(model, role="input_layer") == under(model, "a")
    assert on_muon(model) == ["b.weight"]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class WithLambdas(Parts):
    def __init__(self):
        super().__init__(a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8))
        self.first, self.last = Lambda(lambda x: self.b(x)), lambda x: self.a(x)
        self.flat = Lambda(lambda x: x.flatten(1))

    def forward(self, x):
        assert self.a.in_features == 8, f"{self.a} is not as wide as {self.b}"
        return self.last(self.c(self.first(self.flat(x))))


def test_lambdas_are_read():
    assert_is_read(WithLambdas())


def edited(text):
    def build(tmp_path, monkeypatch):
        model = from_file(tmp_path)
        (tmp_path / "net.py").write_text(text)
        return model

    return build


def too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(expressions, "_MOST_EXPRESSIONS", 3)
    return from_file(tmp_path)


UNREADABLE = {
    "typed at a prompt": lambda *_: typed(),
    "file reordered": edited(SOURCE.replace("c(self.b(", "b(self.c(")),
    "file emptied": edited(""),
    "file broken": edited(SOURCE.replace("(x)))", "(x")),
    "too long to follow": too_long,
}


@pytest.mark.parametrize("build", UNREADABLE.values(), ids=UNREADABLE)
def test_unreadable_code_is_warned_of_and_the_advice_settles_it(build, tmp_path, monkeypatch):
    model = build(tmp_path, monkeypatch)
    with pytest.warns(OptimWarning, match="forward cannot be read") as caught:
        assert on_muon(model) == ["c.weight"]
    assert ["+roles.input_layer.name=[b" in str(warning.message) for warning in caught] == [True]
    assert on_muon(model, "+roles.input_layer.name=[b]", "+roles.head.name=[a]") == ["c.weight"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_a_scripted_model_is_warned_of():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model.add_module("head", nn.Linear(8, 2))
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        model = torch.jit.script(model)
    with pytest.warns(OptimWarning, match=r"input_layer.name=\[0\]"):
        assert on_muon(model) == ["2.weight"]
    assert on_muon(model, "+roles.input_layer.name=[0]") == ["2.weight"]


def test_unreadable_code_gives_no_warning_where_the_first_layer_plainly_reads_pixels():
    model = typed()
    model.b = nn.Conv2d(3, 8, 3)
    assert on_muon(model, "+roles.head.name=[a]") == ["c.weight"]
