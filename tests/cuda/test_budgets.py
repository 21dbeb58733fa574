"""What one step may cost on a GPU. Each budget is worked out from the algorithm, beside it.

Bytes are for each parameter. All is on the second GPU, so that nothing is right by default.
"""

import itertools
from typing import NamedTuple

import pytest
import torch

from tests.cuda.cases import PRECISIONS, SLACK, STAGES, two_steps
from tests.cuda.models import llama, placed, size, small

GROUPS = 2
"""With decay and without."""
NORM = 4
"""Operators for a norm of all gradients: join the vectors, each norm, stack, their norm."""
CLIP = NORM + 3 + 6 + 2 + 2
"""Then the divisor, the flag, the count of skips and its copy, and the flag to the update."""


class Budget(NamedTuple):
    operators: int
    moved: float
    state: float = 0
    temporaries: float = 0
    waits: int = 0

    def __add__(self, other):
        return Budget(*map(sum, zip(self, other, strict=True)))


def hold(gpus, model, optimizer, budget):
    first, second = two_steps(gpus, optimizer)
    assert {gpu for _, gpu in first.operators + second.operators} == {1}
    assert max(len(first.waits), len(second.waits)) <= budget.waits
    assert len(second.operators) <= budget.operators, second.names
    # Not less either: then some pass was left out, or the budget has become too loose.
    assert second.moved / size(model) == pytest.approx(budget.moved, abs=SLACK)
    assert first.kept / size(model) == pytest.approx(budget.state, abs=SLACK)
    assert (first.peak - first.kept) / size(model) <= budget.temporaries + SLACK
    assert second.peak / size(model) <= budget.temporaries + SLACK
    assert second.kept <= 64  # the last norm, and the count of skips


def on_triton(name, stage, has_masters):
    """A weight and its gradient have 2 bytes. A moment has 2, or beside a master 4."""
    moment, master = (4, 4) if has_masters else (2, 0)
    weight, grad = 2 + master, 2
    one_moment = grad + 2 * (weight + moment)
    # Its own norm; then the moments, which read the weights; then the weights, which read those.
    lamb = grad + (grad + weight + 4 * moment) + (2 * weight + 2 * moment)
    # The norm and the divisor; counts and table; three launches; the trust ratio.
    lamb = Budget(NORM + 2 + 2 + 3 + 7, lamb, 2 * moment)
    budget = {
        "adamw": Budget(3, one_moment + 2 * moment, 2 * moment),  # count, table, launch
        "sgd": Budget(2, one_moment, moment),
        "lion": Budget(2, one_moment, moment),
        "fusedlamb": lamb,
        # It counts its steps on the host, which must then know whether to skip.
        "lamb": lamb._replace(waits=2 * (stage == "clipped")),
        # The count; two tables; three launches; the running norms, and the factors from them.
        "fusednovograd": Budget(1 + 2 + 3 + 7 + 7, grad + one_moment, moment),
    }[name] + Budget(0, 0, master)
    slow = master or 2
    stages = {
        "plain": Budget(0, 0),
        "clipped": Budget(CLIP + 3 * (name == "fusednovograd"), grad),
        "lookahead": Budget(0, 2 * slow, slow),
        "average": Budget(0, 2 * 4, 4),
    }
    return budget + stages[stage]


@pytest.mark.parametrize(
    ("precision", "stage"),
    # fp16 goes the way of bf16, but for the dtypes of its state and of its norm.
    [*itertools.product(["bf16", "master"], STAGES), ("fp16", "clipped"), ("fp16", "lookahead")],
)
@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "lamb", "fusedlamb", "fusednovograd"])
def test_half_precision_takes_its_stages_in_the_same_pass(gpus, build, name, precision, stage):
    dtype, keys = PRECISIONS[precision]
    model = placed(small(), dtype, "cuda:1")
    optimizer = build(model, f"optimizer={name}", **keys, **STAGES[stage])
    hold(gpus, model, optimizer, on_triton(name, stage, precision == "master"))


FP32_STAGES = {
    "plain": Budget(0, 0),
    "lookahead": Budget(2, 12 + 8, 4),  # a lerp and a copy
    "average": Budget(1, 12, 4),
}
FP32 = {
    # Each is plain, and what clipping adds. Given a divisor, torch's kernels write the gradients.
    "adamw": (Budget(1 + GROUPS, 4 + 8 + 16, 8), Budget(CLIP, 4 + 4)),
    "sgd": (Budget(GROUPS, 4 + 8 + 8, 4), Budget(CLIP, 4 + 4)),
    # Its own norm, the decay into the scratch, Adam with a divisor, two norms, and the update.
    "fusedlamb": (
        Budget(NORM + 2 + 2 * GROUPS + 1 + 4 + 6 + 1, 4 + 8 + 32 + 8 + 12, 8, temporaries=4),
        Budget(CLIP + 2 * GROUPS, 4),
    ),
    # The norms, the moment, the decay and the update; 23 operators work on a number for each row.
    # Only torch's SGD can skip the moment's lerp, and it also writes the weights and gradients.
    "fusednovograd": (
        Budget(GROUPS * (4 + 23), 4 + 12 + 8 + 12, 4),
        Budget(CLIP + GROUPS * 8, 4 + 12),
    ),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", FP32)
def test_fp32_on_torchs_kernels(gpus, build, name, stage):
    model, (plain, clipping) = placed(small(), torch.float32, "cuda:1"), FP32[name]
    optimizer = build(model, f"optimizer={name}", **STAGES[stage])
    hold(gpus, model, optimizer, plain + FP32_STAGES.get(stage, clipping))


BARE = {}
"""The result of `by_hand`, which is the same for every stage."""


def by_hand(gpus, build, preset, dtype):
    """What the classes themselves cost, which is their authors' affair."""
    model = placed(small(), dtype, "cuda:1")
    built = build(model, preset, weight_rounding="nearest")
    parts = getattr(built, "optimizers", {"": built}).values()
    bare = [type(part)([dict(group) for group in part.param_groups]) for part in parts]
    steps = [two_steps(gpus, optimizer) for optimizer in bare]
    return Budget(
        sum(len(second.operators) for _, second in steps),
        sum(second.moved for _, second in steps) / size(model),
        sum(first.kept for first, _ in steps) / size(model),
        max(second.peak for _, second in steps) / size(model),
    )


def around_a_class(precision, stage):
    # The host reads the norm and the divisor, and then the gradients are scaled in their own pass.
    clipped = NORM + 3 + 1 + 2
    if precision == "fp32":
        return FP32_STAGES.get(stage, Budget(clipped, 4 + 8, waits=2))
    if precision == "master":
        # For each tensor: round the master, compare, choose, widen the gradient, store the weight.
        stand_ins = Budget(4 * 5, 6 + 5 + 11 + 6 + 6, 4, temporaries=4)
        stages = {
            "plain": Budget(0, 0),
            "clipped": Budget(clipped, 2 + 8, waits=2),
            "lookahead": Budget(2 + 4, 12 + 8 + 6, 4),  # a lerp, a copy, and each weight again
            "average": Budget(2, 12, 4),
        }
        return stand_ins + stages[stage]
    return {
        "plain": Budget(0, 0),
        "clipped": Budget(clipped + 4 * (precision == "fp16"), 2 + 4, waits=2),
        "lookahead": Budget(2, 6 + 4, 2),
        "average": Budget(2, 2 + 8, 4),
    }[stage]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("preset", "precision"),
    [
        ("optimizer=lion", "fp32"),
        ("optimizer=lamb", "fp32"),
        *(("optimizer=rmsprop", precision) for precision in PRECISIONS),
    ],
)
def test_a_class_costs_what_it_does_by_hand_and_the_stage(gpus, build, preset, precision, stage):
    dtype, keys = PRECISIONS[precision]
    if (seen := (preset, torch.float32 if keys else dtype)) not in BARE:
        BARE[seen] = by_hand(gpus, build, *seen)
    model = placed(small(), dtype, "cuda:1")
    optimizer = build(model, preset, **{"weight_rounding": "nearest"} | keys, **STAGES[stage])
    budget = BARE[seen] + around_a_class(precision, stage)
    hold(gpus, model, optimizer, budget)


MATRICES = 3
# All in bf16: each into a stack, the norms, their safety factor and floor, divide, five times
# three products that read two or three matrices and write one, and each result back.
ITERATION = Budget(4 + 15 + 2 * MATRICES, 4 + 2 + 4 + 5 * (6 + 8 + 8) + 4, temporaries=5 * 2)
MUON = {
    # For each matrix: the momentum, its copy in bf16, the decay and the update.
    "fp32": Budget(4 * MATRICES, 12 + 6 + 8 + 10, 4),
    # A table and a launch for the momentum, the copies, and a table and a launch for the weights.
    "bf16": Budget(2 + MATRICES + 2, 6 + 4 + 6, 2),
    # As fp32, and: widen the gradient; round the master, compare, choose; store the weight.
    "master": Budget(9 * MATRICES, 12 + 6 + 8 + 10 + 6 + (6 + 5 + 11) + 6, 8),
}


@pytest.mark.parametrize(
    ("precision", "stage"),
    [*(("fp32", stage) for stage in STAGES), ("bf16", "plain"), ("master", "plain")],
)
def test_muon_takes_matrices_of_one_shape_together(gpus, build, precision, stage):
    dtype, keys = PRECISIONS[precision]
    layers = (torch.nn.Linear(1024, 1024, False, "meta") for _ in range(MATRICES))
    model = placed(torch.nn.Sequential(*layers), dtype, "cuda:1")
    node = {"_target_": "timm.optim.Muon", "weight_decay": 0.1}
    optimizer = build(model, "group=none", optimizer=node, **keys, **STAGES[stage])
    hold(gpus, model, optimizer, ITERATION + MUON[precision] + around_a_class("fp32", stage))


@pytest.mark.parametrize(
    ("width", "hidden", "layers", "products"), [(768, 2048, 12, 1260 // 10), (4096, 11008, 2, 210)]
)
def test_muons_scratch_is_that_of_one_round(gpus, build, width, hidden, layers, products):
    """timm takes 15 products for each of a layer's 7 matrices."""
    model = placed(llama(width, hidden, layers, words=8), torch.bfloat16)
    _, second = two_steps(gpus, build(model, "group=muon"))
    assert sum("bmm" in name for name in second.names) <= products
    assert second.peak <= ITERATION.temporaries * max(1 << 24, width * hidden) + (1 << 20)


@pytest.mark.parametrize("rounding", ["auto", "master"])
def test_beside_muon_in_bf16_adamw_is_one_launch(gpus, build, rounding):
    model = placed(small(), torch.bfloat16, "cuda:1")
    first, second = two_steps(gpus, build(model, "group=muon", weight_rounding=rounding))
    assert [name for name in second.names if "adam" in name] == ["triton adam"]
    assert "baddbmm" in second.names
    assert {gpu for _, gpu in second.operators} == {1}
    assert not first.waits + second.waits


@pytest.mark.parametrize("stage", ["plain", "clipped"])
def test_one_bf16_tensor_leaves_fp32_on_torchs_kernel(gpus, build, stage):
    model = placed(small(8192), torch.float32, norm={"dtype": torch.bfloat16})
    first, second = two_steps(gpus, build(model, "optimizer=adamw", **STAGES[stage]))
    assert "_fused_adamw_" in second.names
    assert second.moved / size(model) == pytest.approx(36 if stage == "clipped" else 28, abs=SLACK)
    assert not first.waits + second.waits


def test_default_adamw_on_a_7b_llama_in_bf16(gpus, build):
    model = placed(llama(), torch.bfloat16)
    assert size(model) == 6_738_415_616
    first, second = two_steps(gpus, build(model, "optimizer=adamw"))
    assert len(second.operators) <= 20, second.names
    assert 14 <= second.moved / size(model) <= 16
    assert first.peak / size(model) <= 4 + SLACK
    assert second.peak <= 1 << 20
    assert not first.waits + second.waits


def test_groups_with_lrs_of_their_own_share_a_launch(gpus, build):
    model = placed(small(), torch.bfloat16)
    rules = {name: {"select": {"name": f"{name}.*"}, "lr_mult": 1 / len(name)} for name in model}
    optimizer = build(model, "optimizer=adamw", group=rules)
    assert len(optimizer.param_groups) > GROUPS
    assert two_steps(gpus, optimizer)[1].names.count("triton adam") == 1


def test_lambs_scratch_in_fp32_is_no_larger_than_a_7b_llamas_embedding(gpus, build):
    model = placed(llama(layers=1), torch.float32)
    _, second = two_steps(gpus, build(model, "optimizer=fusedlamb"))
    assert second.peak <= model.embed_tokens.weight.nbytes + (1 << 20)
