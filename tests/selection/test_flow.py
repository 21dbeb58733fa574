"""The ways in which people write a `forward`, each checked against a traced pass."""

import functools
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from benchmarks.survey.trace import as_trace, record
from hydra_optim.selection import examples
from hydra_optim.selection.flow import expressions
from hydra_optim.selection.flow.graph import slots_in
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.roles.structure import Structure
from tests.selection.helpers import Parts
from tests.selection.structures import Through

FORWARDS = []


def linear():
    return nn.Linear(2, 2, bias=False)


class Base(Parts):
    def __init__(self):
        lists = nn.ModuleList(linear() for _ in range(3))
        table = nn.ModuleDict({"u": linear(), "v": linear()})
        super().__init__(b=linear(), a=linear(), c1=linear(), c0=linear(), lists=lists, table=table)
        self.flag, self.absent, self.order, self.log = False, None, ["b", "a"], []

    def forward(self, x):
        return self.a(x)

    @property
    def last(self):
        return self.lists[-1]

    def pair(self, x):
        return self.a(x), self.b(x)


def case(forward):
    FORWARDS.append(forward)
    return forward


@case
def nested_calls(self, x):
    return self.b(self.last(self.a(x)))


@case
def settings_decide(self, x, extra=False):
    if self.flag or extra or self.absent is not None or not hasattr(self, "a"):
        x = self.b(x)
    return self.a(x) if self.training else self.c0(x)


@case
def names_are_computed(self, x):
    for name in [*self.order, *(f"c{i}" for i in range(2))]:
        x = getattr(self, name)(x)
    return x


@case
def tuples_stay_apart(self, x):
    one, other = self.pair(x)
    return self.c0(one), self.c1(other)


@case
def lists_stay_apart(self, x):
    xs = [layer(x) for layer in self.lists]
    xs[0] = self.a(xs[0])
    xs += [self.b(xs.pop())]
    return xs


@case
def a_generator_sees_what_it_has_added(self, x):
    ys = list(x.chunk(1))
    ys.extend(layer(ys[-1]) for layer in self.lists)
    return self.a(torch.cat(ys))


@case
def dicts_stay_apart(self, x):
    found = OrderedDict()
    for name, layer in self.table.items():
        found[name] = layer(x)
    return {"out": self.a(found["v"]), **found}


@case
def loops_are_left(self, x):
    for number, layer in enumerate(self.lists[::-1], start=1):
        if number == 1:
            continue
        x = layer(x)
        if number >= 2:
            break
    return self.a(x)


@case
def a_while_loop(self, x):
    number = 0
    while number < len(self.lists):
        x = self.lists[number](x)
        number += 1
    return x


@case
def a_loop_over_the_input(self, x):
    return [self.lists[number](row) for number, row in enumerate(x)]


@case
def functions_are_passed(self, x):
    def both(y):
        return self.b(self.a(y))

    x = checkpoint(both, x, use_reentrant=False)
    return functools.partial(lambda layer, y: layer(y), self.c0)(x)


@case
def only_the_form_is_used(self, x):
    y = self.a(x)
    return y, self.b(x.reshape(y.shape).to(y) + torch.zeros_like(y) + y.size(0))


@case
def written_in_place(self, x):
    out = x.clone()
    out[:] = self.a(x)
    out.add_(self.b(x))
    return self.c0(out)


@case
def weights_are_used_directly(self, x):
    return F.linear(x @ self.b.weight.T, self.a.weight)


@case
def weights_are_merged_before_use(self, x):
    return self.c0(F.linear(x, self.a.weight @ self.b.weight))


@case
def kept_on_the_module(self, x):
    self.log.append(self.a(x))
    self.kept = self.b(self.log[-1])
    return self.c0(self.kept)


@case
def blocks_are_entered(self, x):
    with torch.autocast("cpu", enabled=False):
        x = self.a(x)
    try:
        x = self.b(x)
    except KeyError:
        x = self.c1(x)
    else:
        x = self.c0(x)
    finally:
        x = self.last(x)
    return x


@case
def a_match_is_entered(self, x):
    match x.ndim:
        case 2:
            x = self.a(x)
    return self.b(x)


@case
def other_ways_to_assign(self, x):
    y: torch.Tensor = self.a(x)
    return self.c0(z := self.b(y)), self.c1(z)


@case
def a_generator_function(self, x):
    def outputs():
        yield self.a(x)
        yield self.b(x)

    return self.c0(torch.cat(list(outputs())))


@case
def classes_decide(self, x):
    for layer in reversed([self.a, self.table, self.b]):
        x = layer(x) if isinstance(layer, nn.Linear) else layer["u"](x)
    return x


@case
def the_input_chooses_from_a_dict(self, x):
    return self.a(sum(self.table["uv"[int(number)]](x) for number in x[:2, 0].cumsum(0) - 1))


class Derived(Base):
    @torch.no_grad()
    def forward(self, *args, **kwargs):
        return self.b(super().forward(*args, **kwargs))


def read(model, example=None):
    inventory = Inventory(model)
    recording = examples.record(model, example)
    flow = Structure(inventory, recording and recording.graph).flow
    names = inventory.names
    before = {names[s]: {names[b] for b in slots_in(d.layers)} for s, d in flow.before.items()}
    return before, {names[slot] for slot in flow.last_weights}


@pytest.mark.parametrize(
    "cls",
    [Derived, *(type(f.__name__, (Base,), {"forward": f}) for f in FORWARDS)],
    ids=lambda cls: cls.__name__,
)
def test_the_flow_that_is_read_is_the_flow_that_runs(cls):
    model = cls()
    settings = repr(vars(model))
    found = read(model)
    assert repr(vars(model)) == settings
    trace = as_trace(record(model, [torch.ones(3, 2)]))
    assert found == (trace.before, trace.last)


def differentiated(model, x):
    """The weights that feed each weight, and those that feed none, from autograd's graph."""
    names = {weight: name for name, weight in model.named_parameters()}
    before = {}

    def walk(step):
        """The weights that this value has passed, those that it is, and whether it has met `x`."""
        if (leaf := getattr(step, "variable", None)) is not None:
            return set(), {names[leaf]} if leaf in names else set(), leaf is x
        found = [walk(earlier) for earlier, _ in step.next_functions if earlier]
        passed, own = (set().union(*(each[part] for each in found)) for part in (0, 1))
        if not any(each[2] for each in found):
            return passed, own, False
        before.update(dict.fromkeys(own, passed))
        return passed | own, set(), True

    with torch.enable_grad():
        reached = walk(sum(leaf.sum() for leaf in tree_leaves(model(x))).grad_fn)[0]
    return before, reached.difference(*before.values())


@pytest.mark.parametrize("forward", FORWARDS, ids=lambda forward: forward.__name__)
def test_both_recorders_agree_with_autograd(forward):
    model, x = type("Model", (Base,), {"forward": forward})(), torch.ones(3, 2, requires_grad=True)
    before, last = differentiated(model, x)
    trace = as_trace(record(model, [x]))
    for found in (read(model, lambda: model(x)), (trace.before, trace.last)):
        assert ({name: found[0][name] for name in before}, found[1]) == (before, last)


def test_both_sides_of_an_open_branch_count_and_none_of_the_model_runs():
    class Branching(Base):
        @property
        def last(self):
            calls.append("property")
            return self.c0

        def forward(self, x):
            calls.append("forward")
            if x.sum() > 0:
                x = self.a(x)
            elif x.isnan().any():
                raise ValueError(self.c1(x))
            else:
                x = self.b(x)
            return self.last(x)

    calls = []
    before, last = read(Branching())
    assert (before["c0.weight"], last, calls) == ({"a.weight", "b.weight"}, {"c0.weight"}, [])


def test_a_detached_weight_is_last_only_by_a_path_of_its_own():
    class Detaching(Base):
        def forward(self, x):
            y = self.a(x)
            return y, self.b(y.detach()), self.c0(x).detach()

    model = Detaching()
    for example in (None, lambda: model(torch.ones(3, 2))):
        assert read(model, example)[1] == {"a.weight", "b.weight"}


def test_the_members_of_a_long_list_may_run_side_by_side():
    class Experts(Parts):
        def forward(self, x):
            return [expert(x) for expert in self.experts]

    model = Experts(experts=nn.ModuleList(Through(a=linear(), b=linear()) for _ in range(8)))
    assert read(model)[0]["experts.4.b.weight"] == {"experts.4.a.weight"}


def test_a_training_step_is_read_where_there_is_one():
    class Trained(Base):
        def training_step(self, batch, index):
            return self.b(self(batch["x"])).mean()

    assert read(Trained()) == ({"a.weight": set(), "b.weight": {"a.weight"}}, {"b.weight"})


def test_code_too_long_to_follow_makes_no_head(monkeypatch):
    monkeypatch.setattr(expressions, "_MOST_EXPRESSIONS", 3)
    assert read(Derived())[1] == set()
