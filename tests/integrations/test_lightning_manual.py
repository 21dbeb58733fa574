"""Manual optimization: each schedule counts the steps of its own optimizer."""

import copy
import csv
import math
import pickle
import re

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from torch import nn

from hydra_optim import ConfigError, OptimWarning
from tests.helpers import ROOT
from tests.integrations.lightning_toys import (
    LR,
    Gan,
    Manual,
    SaveAfter,
    Scalar,
    Single,
    averaged,
    config,
    fit,
    linear,
)
from tests.integrations.toy_trainers import lightning_trainer
from tests.schedules.helpers import one_warning

pytestmark = pytest.mark.filterwarnings("ignore", "error::hydra_optim.OptimWarning")


@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 40}])
@pytest.mark.parametrize("critic_cfg", [None, config(lr=0.04)])
def test_a_gans_schedules_span_its_batches(critic_cfg, limit):
    fit(gan := Gan(config(), critic_cfg), **limit)
    assert gan.lrs["generator"][5] == approx(0.0075)
    assert gan.lrs["generator"] == approx(linear(20))
    assert gan.lrs["critic"] == approx(linear(20, lr=0.04) if critic_cfg else [LR] * 20)
    assert gan.generator.value == approx(-sum(linear(20)))


def test_a_critic_has_a_new_lr_at_each_of_its_five_turns():
    fit(gan := Gan(config(), config(), turns=5, rows=4, total_steps=40), max_epochs=2)
    assert gan.lrs == {"generator": approx(linear(8)), "critic": approx(linear(40))}


def test_total_steps_sets_the_length_and_the_epoch():
    cfg = config({"kind": "cosine", "warmup": "1 epochs"})
    fit(module := Manual(cfg, every=5, rows=10, total_steps=6), max_epochs=3)
    decay = [LR * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert module.lrs == approx([0, LR / 2, *decay])


@pytest.mark.parametrize(
    ("make", "limit", "message"),
    [
        (lambda: Manual(config("cosine"), every=5), {"max_epochs": 2}, "for 40 steps.*take 8\\."),
        (lambda: Gan(config(), config(), turns=5), {"max_epochs": 1}, "of critic.*take 100\\."),
        (lambda: Gan(config(), turns=5), {"max_steps": 60}, "for 30 steps.*take 10\\."),
    ],
)
def test_another_pace_without_total_steps_gets_one_warning(make, limit, message):
    with one_warning(f"{message} Give use_optim total_steps"):
        fit(make(), **limit)


@pytest.mark.parametrize(
    ("schedule", "limit", "lrs"),
    [
        ("constant", {"max_epochs": 1}, [LR] * 4),
        ({"kind": "constant", "warmup": 2}, {"max_epochs": 1}, [0, LR / 2, LR, LR]),
        ("linear", {"max_steps": 4}, linear(4)),
    ],
)
def test_the_pace_is_no_doubt_where_the_length_does_not_follow_from_it(schedule, limit, lrs):
    fit(module := Manual(config(schedule), every=5), **limit)
    assert module.lrs == approx(lrs)


def test_milestones_in_epochs_follow_the_pace_that_is_found():
    cfg = config({"kind": "multistep", "milestones": ["2 epochs"], "gamma": 0.5})
    fit(module := Manual(cfg, every=5, rows=10), max_epochs=3)
    assert module.lrs == approx([LR] * 4 + [LR / 2] * 2)


def test_an_optimizer_step_that_leaves_out_steps_is_counted_with_total_steps():
    class EverySecond(Single):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(optimizer_closure) if batch_idx % 2 else optimizer_closure()

    fit(module := EverySecond(config(), rows=8, total_steps=4), max_epochs=1)
    assert module.lrs == approx(linear(4))
    with one_warning("optimizer_step has left out.*total_steps"):
        fit(EverySecond(config(), rows=60), max_epochs=1)


class StepsSchedulers(Gan):
    def turn(self, name, optimizer):
        super().turn(name, optimizer)
        self.lr_schedulers()[name == "critic"].step()


class StepsPastLightning(Gan):
    def turn(self, name, optimizer):
        super().turn(name, optimizer.optimizer)


@pytest.mark.parametrize("kind", [StepsSchedulers, StepsPastLightning])
def test_other_ways_to_step_count_once(kind):
    fit(gan := kind(config(), config(), turns=2, rows=4, total_steps=8), max_epochs=1)
    assert gan.lrs == {"generator": approx(linear(4)), "critic": approx(linear(8))}


def test_a_step_that_loss_scaling_skips_still_counts():
    module = Manual(config(), rows=6)
    module.net.weight.register_hook(lambda grad: grad * (math.inf if len(module.lrs) == 2 else 1))
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fit(module, max_epochs=1, plugins=scaling)
    assert module.lrs == approx(linear(6))
    assert module.net.value == approx(linear(6)[2] - sum(linear(6)))


@pytest.mark.parametrize("kind", [Single, Manual])
def test_a_schedule_on_its_own_clock_is_left_to_the_module(kind):
    cfg = config({"kind": "linear", "own_clock": True})
    module = kind(cfg, rows=2, total_steps=4)
    module.on_train_epoch_end = lambda: module.lr_schedulers().step()
    fit(module, max_epochs=4)
    assert module.lrs == approx([lr for lr in linear(4) for _ in range(2)])
    with pytest.raises(ConfigError, match="Give use_optim total_steps"):
        fit(kind(cfg), max_steps=4)


class LeavesItFrozen(Gan):
    """As pix2pix does: each turn switches the other model off, and nothing switches it on."""

    def toggle_optimizer(self, optimizer):
        self.requires_grad_(False)
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.requires_grad_(True)


@pytest.mark.parametrize("kind", [Gan, LeavesItFrozen])
def test_each_model_has_its_own_average_in_scores_checkpoints_and_resumes(kind):
    def make():
        cfgs = (config(weight_average={"decay": decay}) for decay in (0.9, 0.5))
        return kind(*cfgs, turns=2, rows=4, total_steps=16)

    half = [averaged(linear(4, 8), 0.9), averaged(linear(8, 16), 0.5)]
    end = [averaged(linear(8), 0.9), averaged(linear(16), 0.5)]
    trainer = fit(gan := make(), SaveAfter(4), max_epochs=2)
    trainer.test(gan, verbose=False)
    assert gan.scored == [approx(half), approx(end), approx(end)]
    assert [w.item() for w in torch.load("saved.ckpt")["state_dict"].values()] == approx(half)
    fit(resumed := make(), max_epochs=2, resume=True)
    assert resumed.scored[-1] == gan.scored[-1]
    assert resumed.critic.value == gan.critic.value == approx(-sum(linear(16)))
    assert resumed.generator.value == gan.generator.value


def test_a_norm_layer_that_is_only_switched_off_between_batches_takes_statistics():
    class Normed(LeavesItFrozen):
        def turn(self, name, optimizer):
            self.critic.norm(torch.eye(2))
            super().turn(name, optimizer)

    gan = Normed(config(), config(), rows=3)
    gan.critic.norm = nn.BatchNorm1d(2)
    fit(gan, max_epochs=1, limit_val_batches=0)
    assert gan.critic.norm.num_batches_tracked == 6


def test_averaged_statistics_are_scored_and_saved_and_the_live_ones_resume():
    def make():
        gan = LeavesItFrozen(config(weight_average={"decay": 0.5}), config(), rows=2)
        norm = gan.generator.norm = nn.BatchNorm1d(1, momentum=1)
        gan.on_train_batch_start = lambda *_: norm(
            torch.full((2, 1), gan.global_step / 2 + 1)
        ).tolist()
        gan.on_validation_epoch_start = lambda: gan.means.append(norm.running_mean.item())
        gan.means = []
        return gan

    fit(gan := make(), SaveAfter(2), max_epochs=2)
    assert gan.means == [1.5, 3.125]  # of the means 1, 2, 3 and 4
    assert torch.load("saved.ckpt")["state_dict"]["generator.norm.running_mean"] == 1.5
    fit(resumed := make(), max_epochs=2, resume=True)
    assert resumed.means == [3.125]
    assert resumed.generator.norm.running_mean == 4


def test_a_checkpoint_whose_schedule_counted_both_optimizers_goes_on_from_its_own_steps():
    fit(Gan(config(), rows=5), SaveAfter(5), max_epochs=4)
    saved = torch.load("saved.ckpt")
    saved["callbacks"]["OptimCallback"] = {"fed_at": None}
    saved["lr_schedulers"][0]["last_epoch"] = 10
    saved["optimizer_states"][0]["param_groups"][0].update(lr=0.005, scheduled_step=10)
    torch.save(saved, "saved.ckpt")
    with one_warning("from step 10 to step 5"):
        fit(gan := Gan(config(), rows=5), max_epochs=4, resume=True)
    assert gan.lrs["generator"] == approx(linear(20, start=5))


def test_a_checkpoint_from_before_the_adapter_goes_on_from_each_optimizers_share():
    class ByHand(Gan):
        def use_optim(self, *_, **__):
            pass

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), LR) for each in self.children()]

    fit(ByHand(None, rows=4), SaveAfter(4), max_epochs=1)
    cfg = config({"kind": "multistep", "milestones": [6], "gamma": 0.5})
    fit(gan := Gan(cfg, cfg, rows=4), max_epochs=2, resume=True)
    assert gan.lrs["generator"] == gan.lrs["critic"] == [LR, LR, LR / 2, LR / 2]


def test_a_pickled_callback_of_the_last_release_keeps_its_call():
    module = Single(config())
    state = {"cfg": config(lr=0.5), "model": module.net, "monitor": "val_loss", "run": None}
    module._optim.__setstate__(state | {"log_updates": True, "clips": False, "_fed_at": None})
    fit(module, max_steps=2)
    assert module.lrs == [0.5, 0.25]


def test_each_plateau_follows_its_own_monitor():
    plateau = config({"kind": "plateau", "patience": 0, "gamma": 0.5})
    gan = StepsPastLightning(plateau, plateau, rows=1, monitor="rising")
    gan.use_optim(plateau, gan.generator, monitor="falling")
    fit(gan, max_epochs=4)
    assert gan.lrs == {"generator": [LR] * 4, "critic": [LR, LR, LR / 2, LR / 4]}


def test_logs_name_the_model_and_are_of_the_logged_batch(tmp_path):
    gan = Gan(config(), config(grad_clip={"norm": 9.0}), turns=2, rows=6, total_steps=12)
    fit(gan, max_epochs=1, limit_val_batches=0, log_every_n_steps=3, logger=CSVLogger(".", "", ""))
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["lr/generator/default"]) for row in rows] == approx(linear(6)[2::3])
    assert [float(row["lr/critic/default"]) for row in rows] == approx(linear(12)[4::6])
    assert [float(row["grad_norm/critic/default"]) for row in rows] == [1, 1]
    assert [float(row["skipped_steps/critic"]) for row in rows] == [0, 0]


def test_only_the_optimizer_whose_config_clips_is_spared_the_modules_clipping():
    class Clips(Gan):
        def on_before_optimizer_step(self, optimizer):
            self.clip_gradients(optimizer, 0.25)

    with one_warning("gradient_clip_val=0.25 is not used"):
        fit(gan := Clips(config("constant", grad_clip={"norm": 0.5}), rows=2), max_epochs=1)
    assert [gan.generator.value, gan.critic.value] == approx([-LR, -LR / 2], rel=1e-4)


def test_a_call_for_the_same_parameters_replaces_the_earlier_in_its_place():
    gan = Gan(config(), config(), rows=2)
    gan.use_optim(config("constant", lr=0.5), {"generator": gan.generator})
    for twin in (gan, copy.deepcopy(gan), pickle.loads(pickle.dumps(gan))):
        fit(twin, max_epochs=1)
        assert twin.lrs == {"generator": [0.5] * 2, "critic": approx(linear(2))}
        copy.deepcopy(twin.trainer.optimizers[0]).step()
        assert twin.lr_schedulers()[0].last_epoch == 2


def test_layers_that_setup_makes_again_replace_the_old_ones():
    class Late(Gan):
        def setup(self, stage):
            self.generator = Scalar()
            self.use_optim(config(lr=0.5), self.generator)
            self.use_optim(config(), self.critic)

    gan = Late(config(), config(), rows=2)
    for _ in range(2):
        assert len(fit(gan, max_epochs=1).optimizers) == 2
        assert gan.generator.value == -0.75


def test_automatic_optimization_takes_the_last_call_and_says_so_unless_they_are_phases():
    def add_head(module):
        module.head = Scalar()
        module.training_step = lambda batch: module.net().detach() + module.head()
        module.use_optim(config(), module.head)

    add_head(module := Single(config(), rows=2))
    with one_warning("use_optim for net is not used"):
        fit(module, max_epochs=1)
    fit(module := Single(config(), rows=2), max_epochs=1)
    add_head(module)
    fit(module, max_epochs=1)
    assert module.head.value == module.net.value == approx(-1.5 * LR)


def test_an_optimizer_or_scheduler_that_is_not_returned_is_noticed():
    gan = Gan(config(), config(), rows=8)
    gan.configure_optimizers = lambda: Gan.configure_optimizers(gan)[0]
    with pytest.warns(OptimWarning) as caught:
        fit(gan, max_epochs=1)
    ours = [str(each.message) for each in caught if each.category is OptimWarning]
    assert ["does not return the scheduler" in message for message in ours] == [True, True]
    gan.configure_optimizers = lambda: Gan.configure_optimizers(gan)[0][:1]
    with pytest.raises(ConfigError, match="does not have the optimizer"):
        fit(gan, max_epochs=1)


def test_a_second_fit_goes_on_from_each_optimizers_steps():
    gan = Gan(config(), config(), turns=3, rows=2, total_steps=12)
    gan.use_optim(config(), gan.generator, total_steps=4)
    trainer = fit(gan, max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(gan)
    assert gan.lrs == {"generator": approx(linear(4)), "critic": approx(linear(12))}
    lightning_trainer(max_epochs=2).fit(gan)
    assert gan.lrs["critic"][12:] == approx(linear(12))


@pytest.mark.parametrize("options", [{"total_steps": 0}, {"total_steps": 2.5}, {"monitor": 100}])
def test_a_bad_length_is_refused_at_the_call(options):
    with pytest.raises(ConfigError, match="total_steps"):
        Single(config(), **options)


@pytest.mark.slow
def test_the_manuals_gan_learns_where_the_points_are():
    page = (ROOT / "docs/lightning.md").read_text(encoding="utf-8")
    torch.manual_seed(0)
    names = {"__name__": "example"}
    for block in re.findall(r"^```python\n(.*?)^```", page, flags=re.M | re.S):
        exec(block, names)
    assert names["samples"].mean(0).tolist() == approx([3, 3], abs=0.5)
    assert "lr/generator/default" in names["trainer"].logged_metrics
