"""Roles and depth on each structural kind, against hand counts and against a traced pass."""

import re
import warnings

import pytest
import torch
import torchvision
from torch import nn, zeros

from benchmarks.survey.flow import Judge, Specimen
from benchmarks.survey.trace import as_trace, record
from hydra_optim import ConfigError, OptimWarning, compose, resolve
from tests.helpers import ADAMW
from tests.selection import structures as s
from tests.selection.helpers import Parts, by_path, depths, selected, text_trunk, under

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

IMAGE, TOKENS = zeros(2, 3, 8, 8), zeros(2, 3, dtype=torch.long)
ENCODER = {"way_down.entry": 3, "way_down.stages.0": 2, "way_down.stages.1": 1}
SERIES = {"a": 6, "b": 6, "early.0": 5, "early.1": 4, "late.0": 3, "late.1": 2, "late.2": 1}
# The model, its inputs, its head, its input layers, and the depth of all that is not at 0.
KINDS = {
    "encoder and decoder": (s.Segmenter(), [IMAGE], ["out"], ["way_down.entry"], ENCODER),
    "many bands": (s.Segmenter(13), [zeros(2, 13, 8, 8)], ["out"], ["way_down.entry"], ENCODER),
    "flat U": (
        s.FlatU(),
        [IMAGE],
        ["out"],
        ["down.0.first"],
        {"down.0": 4, "down.1": 3, "middle": 3, "up.1": 2, "up.0": 1},
    ),
    "in series": (s.InSeries(), [zeros(2, 16), zeros(2, 6)], ["out"], ["a", "b.0"], SERIES),
    "side by side": (
        s.SideBySide(),
        [zeros(2, 4)],
        ["out"],
        ["a"],
        {"a": 6, "left.0": 5, "left.1": 4, "left.2": 3, "right.0": 4, "right.1": 3}
        | {"joint.0": 2, "joint.1": 1},
    ),
    "woven": (
        s.Woven(),
        [zeros(2, 4)],
        ["out"],
        ["a"],
        {"a": 3, "own.0": 2, "cross.0": 2, "own.1": 1, "cross.1": 1},
    ),
    "side output": (
        s.SideOutput(),
        [zeros(2, 4)],
        ["side", "fc"],
        ["a"],
        {"a": 4, "blocks.0": 3, "blocks.1": 2, "blocks.2": 1},
    ),
    "two stages of heads": (
        s.Detector(),
        [IMAGE],
        ["proposer", "box_head"],
        ["backbone.entry"],
        {"backbone.entry": 3, "backbone.stages.0": 2, "backbone.stages.1": 1},
    ),
    "two towers": (
        s.TwoTowers(),
        [IMAGE, TOKENS],
        ["visual.w", "text.w"],
        ["visual.entry", "text.entry"],
        {
            f"{tower}.{part}": depth
            for tower in ("visual", "text")
            for part, depth in {"entry": 3, "blocks.0": 2, "blocks.1": 1}.items()
        },
    ),
    "a head in name only": (
        s.Restorer(),
        [IMAGE],
        ["tail"],
        ["head"],
        {"head": 3, "body.0": 2, "body.1": 1},
    ),
    "a stage among layers": (
        s.stage_among_layers(),
        [zeros(2, 4)],
        ["5.1"],
        ["0"],
        {"0": 7, "1": 6, "2.mix": 6, "2.inner.0": 5, "2.inner.1": 4, "3": 3, "4": 2, "5.0": 1},
    ),
    "aliased": (s.Aliased(), [zeros(2, 4)], ["fc"], ["a"], {"a": 3, "blocks.0": 2, "blocks.1": 1}),
    "a trunk called classifier": (
        s.trunk_called_classifier(),
        [zeros(2, 4)],
        ["classifier.fc"],
        ["a"],
        {"a": 5} | {f"classifier.blocks.{i}": 4 - i for i in range(4)},
    ),
    "long stem": (
        s.LongStem(),
        [zeros(2, 8)],
        ["out"],
        ["plain.0"],
        {f"plain.{i}": 8 - i for i in range(6)} | {"blocks.0": 2, "blocks.1": 1},
    ),
}
each_kind = pytest.mark.parametrize(
    ("model", "inputs", "head", "first", "layers"), KINDS.values(), ids=KINDS
)


def nonzero(layers):
    return {name: depth for name, depth in layers.items() if depth}


@each_kind
def test_against_a_hand_count(model, inputs, head, first, layers):
    matrices = {name for name, tensor in model.named_parameters() if tensor.ndim > 1}
    assert selected(model, role="head") == under(model, *head)
    assert selected(model, role="hidden_matrix") == matrices - under(model, *head, *first)
    assert nonzero(depths(model)) == by_path(model, layers)


@each_kind
def test_against_a_traced_pass(model, inputs, head, first, layers):
    trace = as_trace(record(model, inputs))
    assert trace.first | trace.tables == under(model, *first) & trace.before.keys()
    assert trace.last and trace.last <= under(model, *head)
    judge = Judge(model, trace, Specimen(None, None, apart=("way_down", "backbone")))
    assert [fault for _, check in judge.checks() for fault in check()] == []


@pytest.mark.parametrize("channels", [3, 13])
def test_vision_is_the_encoder(channels):
    model = s.Segmenter(channels)
    assert selected(model, role="vision") == under(model, "way_down")


def test_an_encoder_and_a_decoder_with_its_own_input_each_count_alone():
    model = s.Translator()
    layers = {f"net.{part}.layers.{i}": 2 - i for part in ("encoder", "decoder") for i in (0, 1)}
    assert nonzero(depths(model)) == by_path(model, layers | {"source": 3, "target": 3})


def test_a_block_of_factored_convolutions_is_one_block():
    with torch.device("meta"):
        model = torchvision.models.video.r2plus1d_18()
    assert selected(model, blocks="2:4") == under(model, "layer2")
    assert max(depths(model).values()) == 9


def plan_of(model, *overrides, preset="layer_decay"):
    return resolve(model, compose(f"group={preset}", *overrides))


def planned_depths(plan):
    return nonzero({name: entry._outcome.hits[-1].layers_above for name, entry in plan.items()})


def warned_plan(model, preset="layer_decay"):
    """The plan, and the overrides that its one warning offers."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = plan_of(model, preset=preset)
    (warning,) = caught
    assert warning.category is OptimWarning
    return plan, re.findall(r"'(\+\S+)'", str(warning.message))


def test_a_u_with_no_encoder_module_is_warned_of_and_the_advice_settles_it():
    model = s.FlatU()
    plan, (advice,) = warned_plan(model, "freeze_vision")
    assert {name for name in plan if plan[name].frozen} == under(model, "down", "middle")
    assert plan_of(model, advice, preset="freeze_vision") == plan


def test_stacks_with_no_forward_are_warned_of_and_the_advice_settles_it():
    model = Parts(embed=nn.Embedding(9, 8), one=s.stack(2), two=s.stack(1), head=nn.Linear(8, 2))
    plan, (in_series, side_by_side) = warned_plan(model)
    assert planned_depths(plan) == by_path(model, {"embed": 3, "one.0": 2, "one.1": 1, "two": 1})
    assert plan_of(model, side_by_side) == plan
    chain = {"embed": 4, "one.0": 3, "one.1": 2, "two": 1}
    assert planned_depths(plan_of(model, in_series)) == by_path(model, chain)


def test_a_forward_with_no_source_is_warned_of():
    namespace = {"Parts": Parts}
    exec("class Typed(Parts):\n def forward(self, x): return self.one(self.two(x))", namespace)
    model = namespace["Typed"](one=s.stack(2), two=s.stack(1))
    plan, (in_series, _) = warned_plan(model)
    assert planned_depths(plan) == by_path(model, {"two": 3, "one.0": 2, "one.1": 1})
    assert plan_of(model, in_series) == plan


def test_blocks_after_a_tower_are_warned_of_and_the_advice_settles_it():
    model = s.Hybrid()
    plan, (as_one_chain, as_it_is) = warned_plan(model)
    tower = {"backbone.entry": 3, "backbone.stages.0": 2, "backbone.stages.1": 1}
    assert planned_depths(plan) == by_path(model, tower)
    assert plan_of(model, as_it_is) == plan
    chain = {path: depth + 2 for path, depth in tower.items()} | {"blocks.0": 2, "blocks.1": 1}
    assert planned_depths(plan_of(model, as_one_chain)) == by_path(model, chain)


def test_whole_models_side_by_side_give_no_warning():
    model = Parts(student=text_trunk(), teacher=text_trunk(1))
    layers = {"student.table": 3, "student.blocks.0": 2, "student.blocks.1": 1}
    layers |= {"teacher.table": 2, "teacher.blocks": 1}
    assert planned_depths(plan_of(model)) == by_path(model, layers)


def test_a_codebook_is_no_head():
    model = s.Quantizer()
    assert selected(model, role="head") == under(model, "out")


def test_plain_layers_before_a_longer_stack_are_its_stem():
    model = s.LongStem(blocks=7)
    layers = {"plain": 8} | {f"blocks.{i}": 7 - i for i in range(7)}
    assert nonzero(depths(model)) == by_path(model, layers)


def test_copies_of_a_model_each_have_a_head():
    model = Parts(student=s.InSeries(), teacher=s.InSeries())
    assert selected(model, role="head") == under(model, "student.out", "teacher.out")


def test_the_advice_for_a_mapping_names_its_models():
    model = {"generator": s.InSeries(), "critic": s.LongStem()}
    plan, (_, side_by_side) = warned_plan(model)
    assert side_by_side.endswith("stacks=[[generator,critic]]")
    assert plan_of(model, side_by_side) == plan


def test_a_rule_for_the_decoder_alone_counts_the_decoder():
    rule = {"select": {"name": "way_up"}, "layer_decay": 0.5}
    plan = resolve(s.Segmenter(), {"optimizer": ADAMW | {"lr": 1}, "group": {"r": rule}})
    assert [plan[f"way_up.{i}.first.weight"].lr for i in (0, 1)] == [0.25, 0.5]


@pytest.mark.parametrize(
    ("model", "stacks", "layers"),
    [
        (
            s.InSeries(),
            "[[early,late]]",
            {"a": 4, "b": 4, "early.0": 2, "early.1": 1, "late.0": 3, "late.1": 2, "late.2": 1},
        ),
        (
            s.Segmenter(),
            "[way_down,way_up]",
            {path: depth + 2 for path, depth in ENCODER.items()} | {"way_up.0": 2, "way_up.1": 1},
        ),
        (Parts(a=nn.Linear(2, 2), b=nn.Linear(2, 2), c=nn.Linear(2, 2)), "[b,a]", {"b": 2, "a": 1}),
    ],
    ids=["against the flow", "through a decoder", "plain layers"],
)
def test_a_stated_order_holds(model, stacks, layers):
    plan = plan_of(model, f"+group.layer_decay.stacks={stacks}")
    assert planned_depths(plan) == by_path(model, layers)


def test_a_stated_order_lifts_the_count_of_a_group_matcher():
    tower = Parts(a=nn.Linear(2, 2), b=nn.Linear(2, 2), c=nn.Linear(2, 2))
    tower.group_matcher = lambda coarse: {"stem": "^a", "blocks": "^b"}
    model = Parts(tower=tower, more=s.stack(2))
    layers = {"tower.a": 4, "tower.b": 3, "tower.c": 2, "more.0": 2, "more.1": 1}
    plan = plan_of(model, "+group.layer_decay.stacks=[tower,more]")
    assert planned_depths(plan) == by_path(model, layers)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+group.layer_decay.stacks=[erly,late]", r"stacks: 'erly' is no module.*nearest: early"),
        ("+group.layer_decay.stacks=[late,late.0]", "'late' and 'late.0' overlap"),
        ("+group.layer_decay.stacks=[]", "is empty"),
        ("+group.no_decay.stacks=[late]", "no effect without group.no_decay.layer_decay"),
    ],
)
def test_a_bad_order_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        plan_of(s.InSeries(), override)


def test_blocks_have_depth_even_in_a_list_called_stem():
    def block():
        return nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(3)))

    model = nn.Sequential()
    model.add_module("stem", nn.Sequential(block(), block()))
    model.add_module("blocks", nn.Sequential(*(s.Convs(8, 8) for _ in range(3))))
    model.add_module("fc", nn.Conv2d(8, 2, 1))
    found = depths(model)
    assert [found[f"stem.{number}.0.weight"] for number in (0, 1)] == [5, 4]


def test_a_hidden_layer_called_fc_is_no_head():
    model = nn.Sequential()
    for name, layer in {
        "conv": s.Convs(3, 8),
        "fc": nn.Linear(8, 6),
        "out": nn.Linear(6, 2),
    }.items():
        model.add_module(name, layer)
    assert set(selected(model, role="head")) == {"out.weight", "out.bias"}
