"""lr_transfer. Every factor here is worked out by hand from the shapes."""

import copy
import json

import pytest
import timm
import torch
import yaml
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, build_optimizer, build_scheduler, compose, resolve
from hydra_optim.training.app import main
from tests.helpers import ADAMW, SGD, Net, model_of, presets, through_a_file, unit_step

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
approx = pytest.approx

UNIT = ADAMW | {"lr": 1, "weight_decay": 0.1}
HERE = "tests.planning.test_transfer."


class Language(nn.Module):
    def __init__(self, width, depth=2, tied=False):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 50, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        torch.rand(1, device="cpu")

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(self.norm(hidden))


def planned(model, base, optimizer=UNIT, group=None, **transfer):
    cfg = {"optimizer": optimizer, "group": group, "lr_transfer": {"base_model": base, **transfer}}
    return resolve(model, cfg)


def scaled(plan):
    return {name: entry.lr for name, entry in plan.items() if entry.lr not in (1, None)}


def test_matrices_follow_their_fan_in_and_lr_times_decay_stays():
    rule = {"head": {"select": {"name": "head"}, "lr_mult": 3}}
    plan = planned(Language(32, depth=3), Language(8), group=rule)
    hidden = {f"blocks.{block}.{layer}.weight": 1 / 4 for block in range(3) for layer in (0, 2)}
    assert scaled(plan) == hidden | {"head.weight": 3 / 4}
    assert [plan[name].weight_decay for name in ("embed.weight", "head.weight")] == [0.1, 0.4]
    assert [group.name for group in plan.groups] == ["default", "fan_in_x4", "head+fan_in_x4"]
    assert "× 0.25       lr_transfer: fan-in 8 at the base, 32 here" in plan.explain("head")


def test_a_tied_table_keeps_its_lr_whether_or_not_the_base_is_tied():
    assert "embed.weight" not in scaled(planned(Language(32, tied=True), Language(8)))
    assert scaled(planned(Language(32), Language(8, tied=True)))["head.weight"] == 1 / 4


def test_every_form_of_base_gives_one_plan_and_draws_no_random_numbers(tmp_path):
    with torch.device("meta"):
        model = Language(32)
    (tmp_path / "plan.json").write_text(json.dumps(resolve(Language(8), compose()).to_dict()))
    expected, before = planned(model, Language(8)), torch.get_rng_state()
    for base in ({"_target_": HERE + "Language", "width": 8}, tmp_path, f"{tmp_path}/plan.json"):
        assert planned(model, base) == expected
    assert torch.equal(torch.get_rng_state(), before)


class Conv1D(nn.Module):
    """Named and laid out as transformers' is."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(inputs, outputs))


class OwnLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.kernel = nn.Parameter(torch.ones(inputs, outputs))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda i, o: nn.Conv2d(i, o, 3, bias=False), [1 / 2]),
        (lambda i, o: nn.Conv2d(i, i, 3, groups=i, bias=False), [1]),
        (lambda i, o: nn.ConvTranspose2d(i, o, 3, bias=False), [1 / 2]),
        (lambda i, o: nn.ConvTranspose2d(i, i, 3, groups=i, bias=False), [1]),
        (lambda i, o: Conv1D(o, i), [1 / 2]),
        (OwnLinear, [1 / 2]),
        (nn.LSTM, [1 / 2, 1 / 8, 1, 1]),
        (lambda i, o: nn.Bilinear(i, o, 3), [1 / 16, 1]),
        (lambda i, o: nn.LayerNorm((i, o)), [1, 1]),
        (lambda i, o: nn.utils.parametrizations.weight_norm(nn.Linear(i, o)), [1, 1, 1 / 2]),
    ],
)
def test_the_layers_class_tells_the_axis(layer, expected):
    """The inputs grow twofold, and the outputs eightfold."""
    plan = planned(nn.Sequential(layer(8, 48)), nn.Sequential(layer(4, 6)))
    assert [entry.lr for entry in plan.values()] == expected


def test_group_muon_goes_with_the_root_and_the_rest_with_the_fan_in():
    cfg = compose("group=muon", "optimizer.lr=1")
    plan = planned(Language(32, depth=1), Language(8), cfg.optimizer, cfg.group)
    hidden = {"blocks.0.0.weight": 1 / 2, "blocks.0.2.weight": 1 / 2}
    assert scaled(plan) == hidden | {"head.weight": 1 / 4}
    assert [group.name for group in plan.groups][-2:] == ["fan_in_x4", "muon+fan_in_x4"]


@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw", "rms_to_rms"])
@pytest.mark.parametrize("layer", [nn.Linear, lambda inputs, outputs: Conv1D(outputs, inputs)])
def test_a_real_muon_step_has_the_spectral_norm_of_root_out_over_in(adjust, layer):
    def norm_of_a_step(inputs, outputs):
        node = {"_target_": "timm.optim.Muon", "lr": 1, "adjust_lr_fn": adjust, "weight_decay": 0}
        cfg = {"optimizer": node, "lr_transfer": {"base_model": layer(8, 16)}}
        model = layer(inputs, outputs)
        optimizer, before = build_optimizer(model, cfg), model.weight.detach().clone()
        model.weight.grad = torch.zeros_like(before)
        model.weight.grad[0, 0] = 1  # of rank one, so that the iteration treats each size alike
        optimizer.step()
        return torch.linalg.matrix_norm(model.weight - before, 2).item()

    base = norm_of_a_step(8, 16)
    assert norm_of_a_step(32, 64) == approx(base, rel=0.01)
    assert norm_of_a_step(32, 16) == approx(base / 2, rel=0.01)
    assert norm_of_a_step(8, 64) == approx(base * 2, rel=0.01)


def test_a_vit_needs_no_rule():
    def vit(width):
        return timm.create_model("test_vit", embed_dim=width, depth=1, num_heads=2)

    matrices = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    names = [*(f"blocks.0.{name}.weight" for name in matrices), "head.weight"]
    assert scaled(planned(vit(64), vit(16))) == dict.fromkeys(names, 1 / 4)


def test_a_bare_parameter_needs_a_rule_only_if_its_axis_matters():
    def bare(width):
        square, stacked = [width, 2 * width], [width // 4, width, width]
        return model_of({"w": square, "experts.up": stacked, "blocks.0.out": [width, 5]})

    with pytest.raises(ConfigError, match=r"of blocks.0.out, .*'blocks.\*.out'}, fan_in_axis: 0"):
        planned(bare(32), bare(8))
    for axis, lr in ((0, 1 / 4), (-1, 1), ([0, 1], 1 / 4)):
        rule = {"axis": {"select": {"name": "blocks.*.out"}, "fan_in_axis": axis}}
        plan = planned(bare(32), bare(8), group=rule)
        assert [entry.lr for entry in plan.values()] == [1 / 4, 1 / 4, lr]
    with pytest.raises(ConfigError, match=r"group.axis.fan_in_axis=\[2\]: w has the shape"):
        planned(bare(32), bare(8), group={"axis": {"select": "all", "fan_in_axis": 2}})
    with pytest.raises(ConfigError, match="which axis"):  # inputs, heads, and the size of each
        planned(model_of({"q": [32, 4, 8]}), model_of({"q": [8, 2, 4]}))


@pytest.mark.parametrize(
    ("optimizer", "lr", "decay"), [(UNIT, 2, 0.2), (SGD | {"lr": 1, "weight_decay": 0.1}, 4, 0.1)]
)
def test_a_fourfold_batch(optimizer, lr, decay):
    plan = planned(Net(), None, optimizer, base_batch_size=8, batch_size=32)
    assert {(entry.lr, entry.weight_decay) for entry in plan.values()} == {(lr, decay)}


def test_width_and_batch_go_together_also_with_an_independent_decay():
    rule = {"all": {"select": "all", "weight_decay": 1e-3, "independent_decay": True}}
    entry = planned(Language(32), Language(8), group=rule, base_batch_size=2, batch_size=18)
    entry = entry["head.weight"]
    assert (entry.lr, entry.lr * entry.weight_decay) == approx((3 / 4, 9e-3))


@pytest.mark.parametrize("decay", [0.5, {"points": [[0, 0.5]]}])
def test_the_averages_decay_is_raised_to_the_batch_ratio(decay):
    model = model_of({"a": [1]})
    cfg = {"optimizer": SGD | {"lr": 0.5}, "weight_average": {"decay": decay}}
    cfg = resolve(model, cfg | {"lr_transfer": {"base_batch_size": 1, "batch_size": 2}})._config
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg)
    unit_step(model, optimizer)
    scheduler.step()
    with hydra_optim.eval_weights(optimizer):
        assert model.a.item() == 0.25


@pytest.mark.parametrize("name", presets("optimizer"))
def test_a_class_has_a_known_rule_or_is_refused(name):
    node = compose(f"optimizer={name}").optimizer
    if ("adam" in name or "rmsprop" in name or name == "lion") and name != "adamw8bit":
        assert planned(Language(16), Language(8), node)["head.weight"].lr == node.lr / 2
    elif name != "adamw8bit":
        with pytest.raises(ConfigError, match=r"no rule is known .* follows the width"):
            planned(Language(16), Language(8), node)


@pytest.mark.parametrize(
    ("transfer", "message"),
    [
        ({"base_model": Net()}, r"does not fit: it has no blocks.0.0.weight"),
        ({"base_model": {"net": Language(8)}}, r"nearest names are net.blocks.0.0.weight"),
        ({"base_model": model_of({"norm.weight": [2, 2]})}, r"norm.weight has the shape \[16\]"),
        ({"base_model": "no/plan.json"}, r"base_model='no/plan.json': cannot be read"),
        ({"base_model": __file__}, r"is not a plan.json"),
        ({"base_model": 64}, r"expected a node with _target_"),
        ({"base_model": {"_target_": HERE + "Language"}}, r"on the meta device .*'width'"),
        ({"base_batch_size": 8}, r"Set lr_transfer.batch_size"),
        ({"batch_size": 8}, r"Set lr_transfer.base_batch_size"),
        ({"base_batch_size": 0, "batch_size": 8}, r"must be above 0"),
    ],
)
def test_a_base_that_does_not_fit_is_refused_with_the_fix(transfer, message):
    with pytest.raises(ConfigError, match=message):
        resolve(Language(16), {"optimizer": UNIT, "lr_transfer": transfer})


def test_it_resumes_replans_and_freezes_quietly():
    model, cfg = Language(16), {"optimizer": UNIT, "lr_transfer": {"base_model": Language(8)}}
    optimizer = build_optimizer(model, cfg)
    unit_step(model, optimizer)
    again = build_optimizer(twin := copy.deepcopy(model), cfg)
    again.load_state_dict(through_a_file(optimizer.state_dict()))
    hydra_optim.replan(again, twin, cfg)
    unit_step(twin, again)
    assert [group["lr"] for group in again.param_groups] == [1, 0.5]
    hydra_optim.freeze(model, {"optimizer": UNIT, "lr_transfer": {"base_batch_size": 4}})


def test_the_trainer_knows_its_batch_size(tmp_path, capsys):
    sizes = ["trainer.batch_size=8", "trainer.accumulate=2", "lr_transfer.base_batch_size=4"]
    main([*sizes, "explain=logit_scale", f"hydra.run.dir={tmp_path}"])
    assert "× 2          lr_transfer: the square root of batch 16 / 4" in capsys.readouterr().out


@pytest.mark.parametrize(("width", "shown"), [(32, "×4"), (8, "×1"), (4, "×0.5")])
def test_the_plans_heading_shows_the_width_even_if_the_base_is_no_narrower(width, shown):
    assert f"width {shown}:" in str(planned(Language(width), Language(8)))


def test_the_selector_that_the_warning_of_a_tie_offers_is_quiet_and_loses_nothing():
    model = Language(8, tied=True)
    model.positions = nn.Embedding(5, 8)
    rule = {"select": {"role": "embedding"}, "lr_mult": 2}
    with pytest.warns(hydra_optim.OptimWarning, match="tied") as caught:
        planned(model, None, group={"tables": rule})
    offered = yaml.safe_load(str(caught[0].message).partition("selector as ")[2].rstrip("."))
    plan = planned(model, None, group={"tables": rule | {"select": offered}})
    assert scaled(plan) == {"embed.weight": 2, "positions.weight": 2}
