"""The manual's table of trainers and strategies. One launch of torchrun runs every cell."""

import pytest
import torch

from tests.integrations import strategies, toy
from tests.integrations.strategies import (
    BF16_CELLS,
    CELLS,
    OTHER_BF16_CELLS,
    RECIPES,
    ZERO,
    name_of,
)
from tests.integrations.toy import assert_close, by_hand, loss_of
from tests.optimizers.muon_cases import iterating_in_fp32
from tests.training.helpers import torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    root = tmp_path_factory.mktemp("strategies")
    torchrun(2, "-m", strategies.__name__, str(root), timeout=1200)
    first, second = (torch.load(root / f"rank{rank}.pt") for rank in (0, 1))

    def agreed(name, refused=False):
        """What both ranks found, which must be the same to the bit."""
        for own in (first[name], second[name]):
            assert str(own).startswith("refused") if refused else not isinstance(own, str), own
        if not refused:
            torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
        return first[name]

    return agreed


@pytest.mark.parametrize("cell", CELLS, ids=name_of)
def test_a_cell_equals_one_process_and_resumes_or_is_refused(result, cell):
    _, strategy, recipe = cell
    if recipe == "muon" and strategy in ("fsdp1", *ZERO):
        message = result(name_of(cell), refused=True)
        assert "Muon cannot work on sharded tensors" in message
        assert "flat pieces. Use FSDP2 or DDP" in message
        return
    (weights, score), resumed = result(name_of(cell))
    expected = by_hand(RECIPES[recipe])
    assert_close(weights, expected.weights)
    assert score == pytest.approx(loss_of(expected.evaluated), rel=1e-5)
    assert_close(resumed[0], weights, tolerance=0)
    assert resumed[1] == score


@pytest.mark.parametrize("trainer", ["lightning", "hugging_face"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "fsdp1", *ZERO])
def test_the_adapters_log_the_whole_models_update_ratio(result, trainer, strategy):
    [expected] = [0] if strategy in ZERO else toy.head_update_ratios(RECIPES["all"], [toy.STEPS])
    assert result("ratios")[f"{trainer}-{strategy}-all"] == pytest.approx(expected, rel=1e-2)


def test_lightnings_fsdp2_resumes_without_the_adapter(result):
    for weights, _ in result("lightning-by-hand"):
        assert_close(weights, by_hand(RECIPES["all"]).weights)


@pytest.mark.parametrize("strategy", ZERO)
def test_deepspeed_initialize_refuses_our_clipping(result, strategy):
    assert f'set "gradient_clipping": {toy.CLIP}' in result(f"clip-{strategy}", refused=True)


@pytest.mark.parametrize("cell", BF16_CELLS, ids=name_of)
def test_bf16_is_to_the_bit_the_same_on_both_ranks_in_one_process_and_resumed(result, cell):
    expected = toy.in_bf16(toy.half_cfg(cell[2]), ranks=2)
    nearest = toy.in_bf16(toy.half_cfg("nearest"), ranks=2)
    assert not torch.equal(expected.weights["hidden.weight"], nearest.weights["hidden.weight"])
    (weights, score), resumed = result(name_of(cell))
    assert_close(weights, expected.weights, tolerance=0)
    assert score == pytest.approx(loss_of(expected.evaluated), rel=0.01)  # a loss in bf16
    assert_close(resumed[0], weights, tolerance=0)
    assert resumed[1] == score


@pytest.mark.parametrize("cell", OTHER_BF16_CELLS, ids=name_of)
def test_bf16_in_flat_pieces_is_near_one_process_and_resumes(result, cell):
    """DeepSpeed keeps master weights of its own."""
    (weights, score), resumed = result(name_of(cell))
    assert_close(weights, toy.in_bf16(toy.half_cfg("master"), ranks=2).weights, tolerance=0.01)
    assert_close(resumed[0], weights, tolerance=0)
    assert resumed[1] == score


def test_stochastic_rounding_on_fsdp1_resumes_and_refuses_the_average(result):
    (weights, _), (resumed, _) = result("bf16-fsdp1")
    # FSDP1 does not say where a piece begins, so its random bits are not one process's.
    assert_close(weights, toy.in_bf16(RECIPES["sgd"].cfg(), ranks=2).weights, tolerance=0.02)
    assert_close(resumed, weights, tolerance=0)
    assert "Set weight_rounding=master" in result("bf16-fsdp1-average", refused=True)


@pytest.mark.parametrize("count", [3, 4], ids=["gathered", "each-rank-its-own"])
@iterating_in_fp32()
def test_muon_takes_each_sharded_expert_alone(result, count):
    torch.testing.assert_close(result(f"experts-{count}"), toy.experts_by_hand(count))


@pytest.mark.parametrize("strategy", ["fsdp2", "zero2"])
def test_the_best_model_scores_as_it_did(result, strategy):
    highest = max(loss_of(by_hand(RECIPES["all"], steps).evaluated) for steps in (2, 4, 6, 8))
    assert result(f"best-{strategy}") == pytest.approx(highest, rel=1e-5)


def test_ranks_that_log_different_metrics_keep_one_lr(result):
    assert result("plateau") == pytest.approx(toy.LR / 8)


def test_what_is_sharded_after_the_build_is_right_or_refused(result):
    for weights, _ in result("late-fsdp1-clip"):
        assert_close(weights, by_hand(toy.Recipe(clip=True)).weights)
    assert "build the optimizer on the wrapped" in result("late-fsdp1-average", refused=True)
    assert "AdamP cannot work on sharded" in result("late-fsdp2-adamp", refused=True)


def test_a_weight_outside_the_hugging_face_model_trains_as_in_one_process(result):
    model, scale = toy.Net(), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD(weights := [*model.parameters(), scale], toy.LR)
    for batch in map(toy.batch_of, range(toy.STEPS)):
        optimizer.zero_grad()
        model(scale * batch["x"], batch["labels"])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(weights, toy.CLIP)
        optimizer.step()
    assert_close(result("outside"), model.state_dict() | {"scale": scale.detach()})
