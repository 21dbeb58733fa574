"""Models with roles that are easy to miss. Each is right, or is warned of until it is run."""

import re
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hydra_optim
from hydra_optim import OptimWarning, compose, resolve
from hydra_optim.selection.flow import expressions
from tests.selection import structures as s
from tests.selection.helpers import Parts, by_path, depths, match, mlp, selected, under

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

X, IMAGE, IDS = torch.ones(2, 4), torch.ones(2, 3, 8, 8), torch.ones(2, 3, dtype=torch.long)
TWO_HEADS = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 8)
        self.one, self.two = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.b(self.a(x))
        return self.one(x), self.two(x)
"""


def typed():
    exec(TWO_HEADS, namespace := {"__name__": "typed"})
    return namespace["Net"]()


class Optional(Parts):
    def __init__(self):
        super().__init__(a=mlp(4, 8, 8), side=nn.Linear(8, 3), head=nn.Linear(8, 2))

    def forward(self, x, with_side=False):
        x = self.a(x)
        return (self.head(x), self.side(x)) if with_side else self.head(x)


class Modes(Optional):
    def forward(self, x, mode="tensor"):
        x = self.a(x)
        return self.head(x) if mode == "tensor" else self.head(x).sum() + self.side(x).sum()


class Mapped(Parts):
    def __init__(self):
        super().__init__(a=mlp(4, 8, 8), ends=nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)]))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.a(x)
        return self.head(x), *map(lambda end: end(x), self.ends)  # noqa: C417


def agent(holder):
    return holder(actor=mlp(4, 8, 8, 2), critic=mlp(4, 8, 8, 1))


def both(model):
    return [part(X) for part in model.children()]


AGENT = (both, ["actor.4", "critic.4"], ["actor.2", "critic.2"])
# How to build it and to run it, its heads, its hidden layers, and the cause that is to be given.
OPEN = {
    "no forward": (lambda: agent(Parts), *AGENT, "the model has no forward"),
    "dict": (lambda: agent(lambda **parts: nn.ModuleDict(parts)), *AGENT, "has no forward"),
    "typed": (typed, lambda m: m(X), ["one", "two"], ["b"], "typed at a prompt"),
    "flag": (Optional, lambda m: m(X, True), ["side", "head"], ["a.2"], "default arguments"),
    "mode": (Modes, lambda m: m(X, "loss"), ["side", "head"], ["a.2"], "default arguments"),
    "map": (Mapped, lambda m: m(X), ["ends", "head"], ["a.2"], "ends has no forward"),
}
each_open_model = pytest.mark.parametrize(
    ("build", "run", "heads", "hidden", "cause"), OPEN.values(), ids=OPEN
)


def trained(plan):
    return {name for name in plan if not plan[name].frozen}


def the_warning(model, cfg):
    with warnings.catch_warnings(record=True, action="always") as caught:
        resolve(model, cfg)
    (warning,) = caught
    assert warning.category is OptimWarning
    return str(warning.message)


@each_open_model
def test_with_an_example_it_is_right_and_quiet(build, run, heads, hidden, cause):
    model = build()
    probe = resolve(model, compose("group=linear_probe"), example=lambda: run(model))
    assert trained(probe) == under(model, *heads)
    found = match(model, example=lambda: run(model), role="hidden_matrix")
    assert not found.warnings
    matrices = selected(model, example=lambda: run(model), role="hidden_matrix")
    assert matrices == {f"{path}.weight" for path in hidden}


@each_open_model
def test_without_one_there_is_one_warning_and_its_advice_settles_it(
    build, run, heads, hidden, cause
):
    model = build()
    resolve(model, compose())
    rules = ["group=head_highlr", "+group.more={select:{exclude:{role:hidden_matrix}},lr_mult:2}"]
    message = the_warning(model, compose(*rules))
    assert cause in message and "example=" in message
    advice = re.findall(r"'(\+\S+)'", message)
    plan = resolve(model, compose(*rules, *advice))
    assert all("head" in plan[name].rules for name in under(model, *heads))


def test_a_head_that_the_rules_froze_is_still_warned_of_but_one_that_came_frozen_is_not():
    model, cfg = Optional(), compose("group=linear_probe")
    with pytest.warns(OptimWarning, match="output layer .*in side"):
        hydra_optim.freeze(model, cfg)
    assert "layer in side" in the_warning(model, cfg)
    model = Optional()
    model.side.requires_grad_(False)
    resolve(model, cfg)


def test_a_doubt_about_a_head_outside_the_tower_is_none_about_the_tower():
    model = s.Hybrid()
    model.head, model.side = model.out, nn.Linear(8, 3)
    assert match(model, role="head").warnings and not match(model, role="vision").warnings
    model.backbone.side = nn.Linear(8, 3)
    assert match(model, role="vision").warnings


@pytest.mark.parametrize(
    "model",
    [
        Parts(body=nn.Linear(8, 8), head=nn.Linear(8, 2)),
        Parts(embed=nn.Embedding(9, 8), blocks=s.stack(2), out=nn.Linear(8, 9)),
        Parts(conv=nn.Conv2d(3, 8, 3), more=nn.Conv2d(8, 4, 3), out=nn.Linear(64, 2)),
        Parts(fc1=nn.Linear(4, 8), fc2=nn.Linear(8, 8), fc3=nn.Linear(8, 2)),
    ],
)
def test_layers_whose_widths_fit_in_one_line_leave_no_doubt_about_the_head(model):
    assert not match(model, role="head").warnings


def test_the_unused_classifier_of_a_backbone_leaves_no_doubt():
    model = s.Hybrid()
    model.backbone.fc = nn.Linear(8, 3)
    assert not match(model, role="hidden_matrix").warnings


def test_an_unused_layer_in_a_block_leaves_no_doubt():
    model = s.InSeries()
    model.late[0].unused = nn.Linear(5, 8)
    assert not match(model, role="hidden_matrix").warnings


def in_a_file(tmp_path):
    (path := tmp_path / "net.py").write_text(TWO_HEADS)
    return runpy.run_path(str(path))["Net"]()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("_MOST_EXPRESSIONS", 3, "too many steps"), ("blend", None, "TypeError: 'NoneType'")],
)
def test_a_reader_that_fails_gives_the_true_cause(name, value, cause, monkeypatch):
    monkeypatch.setattr(expressions, name, value)
    message = the_warning(Mapped(), compose("group=head_highlr"))
    assert cause in message and "prompt" not in message


@pytest.mark.parametrize("order", [1, -1])
def test_what_was_resolved_before_makes_no_difference(order, tmp_path):
    for model, is_read in [(in_a_file(tmp_path), True), (typed(), False)][::order]:
        assert (not match(model, role="head").warnings) == is_read


def test_a_class_that_gets_a_new_forward_is_read_anew(tmp_path):
    model = in_a_file(tmp_path)
    assert selected(model, role="head") == under(model, "one", "two")
    type(model).forward = lambda self, x: self.two(self.b(self.one(self.a(x))))
    assert selected(model, role="head") == under(model, "two")


class Captioner(Parts):
    def __init__(self):
        rnn, table = nn.LSTM(8, 8, batch_first=True), nn.Embedding(9, 8)
        super().__init__(cnn=s.Convs(3, 8), embed=table, lstm=rnn, linear=nn.Linear(8, 9))

    def forward(self, image=IMAGE, ids=IDS):
        features = self.cnn(image).mean((2, 3))[:, None]
        return self.linear(self.lstm(torch.cat([features, self.embed(ids)], 1))[0])


class Patches(Parts):
    def __init__(self):
        super().__init__(backbone=nn.Conv2d(3, 8, 4, 4), blocks=s.stack(2), out=nn.Linear(8, 2))

    def forward(self, image):
        return self.out(self.blocks(self.backbone(image).flatten(2).mT))


class Tied(Parts):
    def __init__(self):
        super().__init__(table=nn.Embedding(9, 8), blocks=s.stack(2), fc=mlp(8, 16, 8))

    def forward(self, ids):
        return self.fc(self.blocks(self.table(ids))) @ self.table.weight.T


class TiedByFunction(Tied):
    def forward(self, ids):
        return F.linear(self.fc(self.blocks(self.table(ids))), self.table.weight)


class Headless(Tied):
    def forward(self, ids):
        x = self.blocks(self.table(ids))
        return x + self.fc(x)


class FinalLayer(Parts):
    def forward(self, x, condition):
        return self.linear(x * self.modulation(condition))


class Denoiser(Parts):
    def __init__(self):
        final = FinalLayer(linear=nn.Linear(8, 8), modulation=nn.Linear(8, 8))
        super().__init__(a=nn.Linear(4, 8), t=nn.Linear(4, 8), blocks=s.stack(2), final_layer=final)

    def forward(self, x, time):
        return self.final_layer(self.blocks(self.a(x)), self.t(time))


class Memory(Parts):
    def __init__(self):
        super().__init__(
            a=nn.Linear(4, 8),
            router=s.Through(gate=nn.Linear(8, 8)),
            k=nn.Linear(8, 8),
            keys=nn.Parameter(torch.ones(4, 8)),
            out=nn.Linear(6, 2),
        )

    def forward(self, x):
        x = self.a(x)
        return self.out(self.router(x) @ torch.cat([self.k(x), self.keys]).T)


hidden_fc = s.Through(a=nn.Linear(4, 8), fc=mlp(8, 16, 8), head=nn.Linear(8, 2))
RIGHT = {
    "captioner": (Captioner(), [IMAGE, IDS], {"vision": ["cnn"], "text": ["embed", "lstm"]}),
    "patches": (Patches(), [IMAGE], {"vision": ["backbone", "blocks"]}),
    "tied": (Tied(), [IDS], {"head": ["table"], "text": ["table", "blocks", "fc"]}),
    "tied by function": (TiedByFunction(), [IDS], {"head": ["table"]}),
    "residual fc": (Headless(), [IDS], {"head": []}),
    "hidden fc": (hidden_fc, [X], {"head": ["head"]}),
    "denoiser": (Denoiser(), [X, X], {"head": ["final_layer.linear"]}),
    "memory": (Memory(), [X], {"hidden_matrix": ["k.weight"]}),
}


@pytest.mark.parametrize("is_run", [False, True])
@pytest.mark.parametrize(("model", "inputs", "roles"), RIGHT.values(), ids=RIGHT)
def test_right_and_quiet_either_way(model, inputs, roles, is_run):
    example = (lambda: model(*inputs)) if is_run else None
    for role, paths in roles.items():
        assert selected(model, example=example, role=role) == under(model, *paths)
        assert not match(model, example=example, role=role).warnings


class MaybeEmbedded(Tied):
    def forward(self, x):
        if not x.is_floating_point():
            x = self.table(x)
        return self.fc(self.blocks(x)) @ self.table.weight.T


@pytest.mark.parametrize("cls", [Tied, MaybeEmbedded])
def test_a_table_that_is_the_head_too_is_at_the_bottom(cls):
    assert depths(cls())["table.weight"] == 3


class Conditioned(Parts):
    def __init__(self):
        super().__init__(cnn=s.Convs(3, 8), embed=nn.Embedding(9, 8), out=nn.Linear(8, 2))

    def forward(self, image, ids):
        return self.out(self.cnn(image).mean((2, 3)) + self.embed(ids).view(2, -1, 8).mean(1))


def test_a_table_in_the_vision_tower_is_warned_of_and_a_run_tells_text_from_labels():
    model = Conditioned()
    message = the_warning(model, compose("group=vision_lowlr"))
    assert "holds embed" in message and "example=" in message
    resolve(model, compose("group=vision_lowlr", *re.findall(r"'(\+\S+)'", message)))
    for ids, paths in ((IDS, ["cnn"]), (IDS[:, 0], ["cnn", "embed"])):
        found = selected(model, example=lambda ids=ids: model(IMAGE, ids), role="vision")
        assert found == under(model, *paths)


class NamedEarlier(Parts):
    def __init__(self):
        super().__init__(a=nn.Linear(4, 8), blocks=s.stack(2), out=nn.Linear(8, 2))

    def forward(self, x):
        x = self.a(x)
        if x.ndim == 5:
            x = self.blocks[0](x) + self.blocks[1](x)
        return self.out(self.blocks[1](self.blocks[0](x)))


@pytest.mark.parametrize("is_run", [False, True])
def test_blocks_in_series_that_an_earlier_branch_runs_side_by_side(is_run):
    model = NamedEarlier()
    found = depths(model, (lambda: model(X)) if is_run else None)
    assert found == by_path(model, {"a": 3, "blocks.0": 2, "blocks.1": 1, "out": 0})


class Fields(Parts):
    """Each step updates a second state, and nothing reads that of the last step."""

    def __init__(self):
        updates = nn.ModuleList(s.Through(to_state=nn.Linear(8, 5)) for _ in range(2))
        reads = nn.ModuleList(nn.Linear(5, 8) for _ in range(2))
        super().__init__(a=nn.Linear(4, 8), updates=updates, reads=reads, out=nn.Linear(8, 2))

    def forward(self, x, state):
        x = self.a(x)
        for read, update in zip(self.reads, self.updates, strict=True):
            x = x + read(state)
            state = update(x)
        return self.out(x)


def test_a_layer_whose_twin_before_it_is_hidden_leaves_no_doubt():
    model = Fields()
    assert selected(model, role="head") == under(model, "out")
    assert not match(model, role="head").warnings


def test_twins_in_an_order_that_was_only_guessed_stay_in_doubt():
    model = Mapped()
    model.ends = nn.ModuleList(s.Through(to_output=nn.Linear(8, 2)) for _ in range(2))
    assert "ends.0.to_output, ends.1.to_output" in match(model, role="head").warnings[0]


class ExitInStack(Parts):
    def __init__(self):
        layers = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)])
        super().__init__(layers=layers, head=nn.Linear(8, 2))

    def forward(self, x, with_side=False):
        x = self.layers[1](self.layers[0](x))
        return self.layers[2](x) if with_side else self.head(x)


def test_layer_decay_warns_of_a_layer_that_may_be_a_head_and_the_advice_lifts_it():
    model = ExitInStack()
    message = the_warning(model, compose("group=layer_decay"))
    assert "output layer" in message and "layers.2" in message
    plan = resolve(model, compose("group=layer_decay", *re.findall(r"'(\+\S+)'", message)))
    assert plan["layers.2.weight"].lr == plan["head.weight"].lr > plan["layers.1.weight"].lr


class Series(nn.Sequential):
    """A library's own container, whose class says nothing about what it holds."""


@pytest.mark.parametrize("is_run", [False, True])
def test_two_containers_of_one_class_are_no_blocks(is_run):
    convs = Series(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 6), nn.Flatten())
    model = s.Through(cnn=convs, dnn=Series(nn.Linear(4, 8), nn.Linear(8, 9)))
    example = (lambda: model(IMAGE)) if is_run else None
    assert selected(model, example=example, role="head") == under(model, "dnn.1")


class Columns(Parts):
    """Each layer has a piece in each list. Those of `filters` read only the input."""

    def __init__(self):
        super().__init__(a=nn.Linear(4, 8))
        for name, takes in (("filters", 4), ("mixes", 8), ("gates", 8)):
            setattr(self, name, nn.ModuleList(nn.Linear(takes, 8) for _ in range(3)))
        self.ends = nn.ModuleList([s.Through(up=nn.Linear(8, 8), out=nn.Linear(8, 2))])

    def forward(self, given):
        x = self.a(given)
        for scale, mix, gate in zip(self.filters, self.mixes, self.gates, strict=True):
            x = gate(mix(x * scale(given)))
        return self.ends[0](x)


@pytest.mark.parametrize("is_run", [False, True])
def test_short_lists_that_take_turns_are_counted_layer_by_layer(is_run):
    model = Columns()
    found = depths(model, (lambda: model(X)) if is_run else None)
    order = [f"{name}.{number}" for number in range(3) for name in ("mixes", "gates")]
    assert [found[f"{path}.weight"] for path in order] == [7, 6, 5, 4, 3, 2]
    assert [found[f"filters.{number}.weight"] for number in range(3)] == [8, 6, 4]


def test_two_small_blocks_after_the_stack_each_have_a_depth():
    def pair():
        return s.Through(wide=nn.Linear(8, 8), narrow=nn.Linear(8, 8))

    ups, out = nn.Sequential(pair(), pair()), nn.Linear(8, 2)
    model = s.Through(a=nn.Linear(4, 8), blocks=s.stack(2), mid=pair(), ups=ups, out=out)
    layers = {"a": 6, "blocks.0": 5, "blocks.1": 4, "mid": 3, "ups.0": 2, "ups.1": 1, "out": 0}
    assert depths(model) == by_path(model, layers)
