"""What the Hugging Face adapter checks when training starts, and what it reports."""

import dataclasses
import json
import math
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.transformers import OptimMixin, Trainer
from tests.integrations.toy import (
    CLIP,
    LR,
    STEPS,
    Net,
    Recipe,
    assert_close,
    by_hand,
    compose,
    examples,
)
from tests.integrations.toy_trainers import Scaled, ScaledArguments, arguments

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

SGD = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.03}}
LINEAR = SGD | {"schedule": {"kind": "linear"}}


def make(cfg, base=None, args=None, callbacks=None, **options):
    cls = type("Ours", (OptimMixin, base), {}) if base else Trainer
    args = args or arguments(logging_steps=1, **options)
    data = {"train_dataset": examples(), "eval_dataset": examples()}
    return cls(Net(), args, **data, callbacks=callbacks, optim_cfg=cfg)


def logged(trainer, key="learning_rate"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def warnings_of(action):
    with warnings.catch_warnings(record=True, action="always") as seen:
        action()
    return [str(each.message) for each in seen if each.category is OptimWarning]


def on(event, action):
    def method(self, args, state, control, **objects):
        action(args=args, state=state, **objects)

    return type("Callback", (transformers.TrainerCallback,), {event: method})()


# The arguments


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("learning_rate", 0.5, "optimizer.lr instead. The run uses 0.03"),
        ("adam_beta2", 0.5, "optimizer.betas"),
        ("warmup_steps", 2, "schedule.warmup"),
        ("lr_scheduler_kwargs", {"num_cycles": 2}, "schedule"),
        ("optim_args", "rank=4", "optimizer"),
        ("optim_target_modules", ["head"], "a rule's optimizer"),
    ],
)
def test_an_argument_that_is_set_late_gets_one_warning(name, value, key):
    trainer = make(SGD, max_steps=1)
    setattr(trainer.args, name, value)
    [message] = warnings_of(lambda: (trainer.train(), trainer.train()))
    assert message.startswith(f"{name}={value} ") and f"Set {key}" in message


def test_arguments_that_agree_with_the_config_are_quiet():
    cfg = compose("optimizer.lr=0.01", "schedule=cosine", "schedule.warmup=2")
    same = {"learning_rate": 0.01, "weight_decay": 0.05, "optim": "adamw_torch"}
    make(cfg, **same, lr_scheduler_type="cosine", warmup_steps=2).train()


@dataclasses.dataclass
class Gentle(transformers.TrainingArguments):
    learning_rate: float = 1e-6
    warmup_steps: float = 2


def test_a_subclasss_defaults_get_a_warning_until_the_config_has_its_own():
    def seen(cfg):
        return warnings_of(lambda: make(cfg, args=arguments(cls=Gentle)))

    lr, warmup = seen(compose("optimizer=lion"))
    assert "learning_rate=1e-06" in lr and "uses 0.0001" in lr
    assert "warmup_steps=2" in warmup
    assert seen(compose("optimizer.lr=3e-6", "schedule=cosine")) == []
    assert seen(LINEAR | {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-3}}) == []


def test_the_users_arguments_stay_the_trainers_when_the_config_clips():
    recipe, args = Recipe(clip=True), arguments(max_steps=2, max_grad_norm=1.0)
    trainer = make(recipe.cfg(), args=args)
    args.max_steps, args.max_grad_norm = STEPS, 0.01
    [message] = warnings_of(trainer.train)
    assert "max_grad_norm=0.01 is not used" in message
    assert_close(trainer.model.state_dict(), by_hand(recipe).weights)


# Searches


def searcher(cfg, **options):
    data = {"train_dataset": examples(), "eval_dataset": examples()}
    args = arguments(max_steps=2, logging_steps=1, **options)
    return Trainer(args=args, model_init=lambda: Net(), **data, optim_cfg=cfg)


def search(trainer, **grid):
    import optuna  # which is slow to import

    return trainer.hyperparameter_search(
        lambda trial: {k: trial.suggest_categorical(k, v) for k, v in grid.items()},
        lambda metrics: metrics["eval_loss"],
        n_trials=math.prod(map(len, grid.values())),
        backend="optuna",
        sampler=optuna.samplers.GridSampler(grid),
    )


@pytest.mark.slow
def test_each_trial_and_the_run_after_them_train_at_their_lr():
    def loss_by_hand(lr):
        model, batch = Net(), torch.utils.data.default_collate
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for start in (0, 4):
            optimizer.zero_grad()
            model(**batch(examples()[start : start + 4]))["loss"].backward()
            optimizer.step()
        return model(**batch(examples()))["loss"].item()

    losses, trainer = {lr: loss_by_hand(lr) for lr in (0.001, 0.05, 5.0)}, searcher(SGD)
    best = search(trainer, learning_rate=list(losses))
    assert best.hyperparameters == {"learning_rate": min(losses, key=losses.get)}
    assert best.objective == pytest.approx(min(losses.values()), rel=1e-5)
    trainer.args.learning_rate = 0.07  # as the Trainer's users go on
    trainer.train()
    assert logged(trainer) == [0.07] * 2


@pytest.mark.slow
def test_a_new_config_after_a_search_replaces_the_last_trials_values():
    search(trainer := searcher(SGD), learning_rate=[0.5])
    trainer.optim_cfg = {"optimizer": SGD["optimizer"] | {"lr": 0.07}}
    trainer.train()
    assert logged(trainer) == [0.07] * 2


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.slow
def test_a_trial_sets_the_other_options_too(as_dict):
    cfg = compose("grad_clip.norm=1")
    trainer = searcher(OmegaConf.to_container(cfg, resolve=True) if as_dict else cfg)
    seen = []
    trainer.add_callback(
        on(
            "on_pre_optimizer_step",
            lambda optimizer, **_: seen.append({**optimizer.param_groups[0]}),
        )
    )
    values = {"weight_decay": 0.3, "adam_beta2": 0.5, "adam_epsilon": 0.1, "warmup_steps": 0.5}
    search(trainer, max_grad_norm=[1e-3], **{name: [value] for name, value in values.items()})
    assert [(g["lr"], g["weight_decay"], g["betas"], g["eps"]) for g in seen] == [
        (lr, 0.3, (0.9, 0.5), 0.1) for lr in (0, 1e-3)
    ]
    moments = [state["exp_avg"].flatten() for state in trainer.optimizer.state.values()]
    assert torch.cat(moments).norm() <= 0.19e-3 * 1.001  # two clipped gradients, at beta1 = 0.9
    assert cfg == compose.__wrapped__("grad_clip.norm=1")


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
@pytest.mark.slow
def test_a_trial_may_name_keys_of_the_config(wrap):
    trainer = searcher(wrap(SGD | {"group": {"top": {"select": {"name": "head"}, "lr_mult": 2}}}))
    search(trainer, **{"optimizer.lr": [0.01], "group.top.lr_mult": [5]})
    assert logged(trainer, "lr/top") == [0.05] * 2
    with pytest.raises(ConfigError, match="tpo"):
        search(trainer, **{"group.tpo.lr_mult": [5]})


@pytest.mark.slow
def test_a_rule_that_interpolates_the_lr_follows_the_trial():
    trainer = searcher(compose("group=muon", "+roles.hidden_matrix.name=hidden.weight"))
    search(trainer, learning_rate=[0.04])
    assert {group["lr"] for group in trainer.optimizer.param_groups} == {0.04}


@pytest.mark.parametrize(
    ("cfg", "grid"),
    [
        (SGD, {"adam_beta1": [0.5]}),
        (SGD, {"lr_scheduler_type": ["cosine"]}),
        (SGD | {"group": {"every": {"select": "all", "lr": 0.1}}}, {"learning_rate": [0.5]}),
    ],
)
@pytest.mark.slow
def test_a_search_that_could_change_nothing_is_refused(cfg, grid):
    with pytest.raises(ConfigError, match=f"{next(iter(grid))}, which would not change"):
        search(searcher(cfg), **grid)


# Subclasses


def scaled(cfg, callbacks=None, **options):
    return make(cfg, Scaled, arguments(cls=ScaledArguments, **options), callbacks)


def weights(trainer):
    return trainer.model.state_dict() | {"scale": trainer.scale.detach()}


def test_a_subclasss_own_parameter_trains_and_resumes():
    args = arguments(cls=ScaledArguments, learning_rate=0.03)
    clear = on("on_step_end", lambda optimizer, **_: optimizer.zero_grad())
    theirs = Scaled(Net(), args, train_dataset=examples(), callbacks=[clear])
    theirs.train()
    assert abs(theirs.scale - 1) > 1e-3
    for resume in (None, "run/checkpoint-5"):
        ours = scaled(LINEAR, save_strategy="steps", save_steps=5)
        ours.train(resume)
        assert_close(weights(ours), weights(theirs))


@pytest.mark.slow
def test_a_rule_can_freeze_it():
    trainer = scaled(SGD | {"group": {"still": {"select": {"name": "scale"}, "freeze": True}}})
    trainer.train()
    assert trainer.scale == 1


@pytest.mark.slow
def test_a_replan_that_drops_it_gets_a_warning():
    drop = on(
        "on_epoch_end", lambda optimizer, model, **_: hydra_optim.replan(optimizer, model, SGD)
    )
    assert any("Nothing trains scale" in each for each in warnings_of(scaled(SGD, [drop]).train))


def test_under_an_engine_that_shards_it_gets_a_warning(monkeypatch):
    monkeypatch.setattr(OptimMixin, "_engine_saves_weights", True)
    [message] = warnings_of(scaled(SGD, max_steps=1).train)
    assert "Nothing trains scale" in message


def test_a_subclasss_own_lr_gets_a_warning_whose_rule_ends_it():
    [message] = warnings_of(scaled(SGD, head_lr=0.5, max_steps=1).train)
    assert "head_lr=0.5 in the training arguments is not used" in message
    rule = {"select": {"name": "head"}, "lr": 0.5}
    scaled(SGD | {"group": {"own": rule}}, head_lr=0.5, max_steps=1).train()


@pytest.mark.slow
def test_a_search_over_that_lr_is_refused():
    trainer = scaled(SGD)
    trainer.model_init = lambda: Net()
    with pytest.raises(ConfigError, match="head_lr, which would not change"):
        search(trainer, head_lr=[0.5])


@pytest.mark.slow
def test_an_option_that_a_field_of_its_own_sets_gets_a_warning():
    [message] = warnings_of(scaled(SGD, momentum=0.8, max_steps=1).train)
    assert "Set optimizer.momentum=0.8" in message
    scaled({"optimizer": SGD["optimizer"] | {"momentum": 0.8}}, momentum=0.8, max_steps=1).train()


class HeadOnly(transformers.Trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.AdamW(
            self.model.head.parameters(), self.args.learning_rate, weight_decay=0
        )


class OnRMSprop(transformers.Trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.RMSprop(self.model.parameters(), self.args.learning_rate)


class NeedsAPackage(transformers.Trainer):
    def create_optimizer(self):
        raise ImportError("No module named 'rare'")


class DecaysAll(transformers.Trainer):
    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters() if "head" not in name]


class OwnSchedule(transformers.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        return self.lr_scheduler


@pytest.mark.parametrize(
    ("base", "words"),
    [
        (HeadOnly, "HeadOnly.create_optimizer is not used. It would leave stem.weight"),
        (OnRMSprop, "It would make RMSprop"),
        (NeedsAPackage, "could not see what it would train: No module named 'rare'"),
        (DecaysAll, "It would give weight_decay=0.05 to stem.bias"),
        (OwnSchedule, "OwnSchedule.create_scheduler is not used"),
    ],
)
@pytest.mark.slow
def test_what_a_hidden_method_would_have_done_gets_a_warning(base, words):
    [message] = warnings_of(lambda: make(compose(), base, max_steps=1).train())
    assert words in message


def test_a_scheduler_of_someone_elses_runs_only_if_the_config_has_no_schedule():
    class Mine(Trainer):
        create_scheduler = OwnSchedule.create_scheduler

    def run(cfg):
        args = arguments(max_steps=2, logging_steps=1)
        (trainer := Mine(Net(), args, train_dataset=examples(), optim_cfg=cfg)).train()
        return logged(trainer)

    assert run(SGD) == [0.03, 0.015]
    with pytest.raises(ConfigError, match="would step ExponentialLR in place of the schedule"):
        run(LINEAR)


def test_an_optimizer_that_a_callback_puts_in_our_place_is_refused():
    def swap(model, **_):
        trainer.optimizer = torch.optim.Adam(model.parameters())

    trainer = make(SGD, callbacks=[on("on_train_begin", swap)])
    with pytest.raises(ConfigError, match="would step Adam in place"):
        trainer.train()


def test_a_loop_of_its_own_that_never_asks_for_our_optimizer_gets_a_warning():
    class OwnLoop(transformers.Trainer):
        def train(self):
            torch.optim.Adam(self.model.parameters()).step()

    with pytest.warns(OptimWarning, match="optim_cfg was not used"):
        make(SGD, OwnLoop).train()


# Starting again


def test_a_second_train_follows_a_new_config_and_newly_unfrozen_layers():
    trainer = make(LINEAR, max_steps=2)
    trainer.model.stem.requires_grad_(False)
    trainer.train()
    trainer.model.stem.requires_grad_(True)
    trainer.train()
    assert not torch.equal(trainer.model.stem.weight, Net().stem.weight)
    trainer.optim_cfg = LINEAR | {"optimizer": SGD["optimizer"] | {"lr": 0.1}}
    trainer.train()
    assert logged(trainer) == pytest.approx([0.1, 0.05])


@pytest.mark.slow
def test_a_second_train_with_no_change_keeps_the_state_as_the_trainer_does():
    trainer = make(compose("schedule=linear", "schedule.warmup=0"), max_steps=2)
    trainer.train()
    trainer.train()
    assert logged(trainer) == pytest.approx([1e-3, 5e-4])
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}


@pytest.mark.slow
def test_the_schedule_spans_the_run_that_auto_find_batch_size_ends_up_with():
    def fit_only_three(_, args, kwargs):
        if len(kwargs["x"]) > 3:
            raise RuntimeError("CUDA out of memory.")

    trainer = make(LINEAR, auto_find_batch_size=True, max_steps=-1, num_train_epochs=1)
    trainer.model.register_forward_pre_hook(fit_only_three, with_kwargs=True)
    trainer.train()
    steps = trainer.state.max_steps
    assert steps > 4
    assert logged(trainer) == pytest.approx([0.03 * (1 - t / steps) for t in range(steps)])


def test_the_schedule_goes_on_from_a_checkpoint_of_the_model_alone():
    make(LINEAR, save_strategy="steps", save_steps=4, save_only_model=True).train()
    trainer = make(LINEAR)
    [message] = warnings_of(lambda: trainer.train("run/checkpoint-4"))
    assert "no optimizer state" in message
    assert logged(trainer) == pytest.approx([0.03 * (1 - t / 8) for t in range(8)])


@pytest.mark.parametrize("change", [{"num_train_epochs": 4}, {"per_device_train_batch_size": 2}])
@pytest.mark.slow
def test_a_resume_spans_the_run_as_it_now_is_and_says_that_the_lr_jumps(change):
    in_epochs = {"max_steps": -1, "num_train_epochs": 2}
    make(LINEAR, save_strategy="steps", save_steps=4, **in_epochs).train()
    trainer = make(LINEAR, **in_epochs | change)
    [message] = warnings_of(lambda: trainer.train("run/checkpoint-4"))
    assert "from 0.015 to 0.0225" in message
    assert logged(trainer)[4:] == pytest.approx([0.03 * (1 - t / 16) for t in range(4, 16)])


@pytest.mark.slow
def test_a_longer_run_that_leaves_the_lr_unbroken_is_quiet():
    cfg = SGD | {"schedule": {"kind": "wsd", "cooldown": 2}}
    make(cfg, save_strategy="steps", save_steps=4).train()
    (trainer := make(cfg, max_steps=12)).train("run/checkpoint-4")
    assert logged(trainer) == pytest.approx([0.03] * 11 + [0.015])


@pytest.mark.slow
def test_a_run_of_the_plain_trainer_goes_on_under_the_adapter():
    args = arguments(learning_rate=1e-3, save_strategy="steps", save_steps=4)
    (plain := transformers.Trainer(Net(), args, train_dataset=examples())).train()
    trainer = make(compose("optimizer.weight_decay=0", "schedule=linear", "schedule.warmup=0"))
    trainer.train("run/checkpoint-4")
    assert_close(trainer.model.state_dict(), plain.model.state_dict())
    regrouped = make(Recipe(average=True).cfg())
    seen = " ".join(warnings_of(lambda: regrouped.train("run/checkpoint-4")))
    assert "Changed lr from 0.001 to 0.02" in seen and "adopt" not in seen
    assert regrouped.optimizer.state[regrouped.model.head.weight]["step"] == STEPS


def test_a_schedule_with_its_own_clock_is_refused():
    with pytest.raises(ConfigError, match=r"own_clock.*Remove the key"):
        make(SGD | {"schedule": {"kind": "linear", "own_clock": True}}).train()


def test_a_limit_of_inf_leaves_clipping_to_the_trainer():
    trainer = make(Recipe().cfg("grad_clip.norm=inf"), max_grad_norm=CLIP)
    trainer.train()
    assert_close(trainer.model.state_dict(), by_hand(Recipe(clip=True)).weights)


# Reports


def test_the_logged_lr_is_the_configs_and_not_that_of_the_first_rule():
    slow = {"group": {"slow": {"select": {"name": "stem"}, "lr_mult": 0.1}}}
    (trainer := make(SGD | slow, max_steps=1)).train()
    assert (logged(trainer), logged(trainer, "lr/slow")) == ([0.03], [0.003])


def card_of(trainer):
    trainer.model.config = transformers.PretrainedConfig()
    trainer.create_model_card()
    return Path("run/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("options", [{}, {"optim": "sgd"}])
def test_the_model_card_says_what_ran(options, offline):
    recipe = Recipe(sgd=True, clip=True)
    (trainer := make(recipe.cfg(), **options)).train()
    trainer.optim_cfg = compose()
    card = card_of(trainer)
    assert (
        f"- learning_rate: {LR}\n- optimizer: SGD with {{weight_decay: 0.1, momentum: 0.9}}\n"
        in card
    )
    assert "- lr_scheduler_type: cosine\n" in card and "- grad_clip: {norm: 0.3}\n" in card
    assert "- group.top: {select: {name: [head.*]}, lr_mult: 3.0}\n" in card
    assert "- train_batch_size: 4\n" in card
    for false in ("adam", "5e-05", "linear", "optimizer arguments", "mid-run"):
        assert false not in card.lower()


def test_a_scheduled_option_runs_and_is_not_reported_as_a_constant(offline):
    def note(optimizer, **_):
        betas.append(optimizer.param_groups[0]["betas"][0])

    betas, told = [], {}
    cfg = compose("+option_schedules.momentum.points=[[0,0.5],['100%',0.7]]")
    callbacks = [on("on_step_begin", note)]
    callbacks += [on("on_train_begin", lambda args, **_: told.update(args.to_dict()))]
    (trainer := make(cfg, max_steps=2, callbacks=callbacks)).train()
    assert betas == pytest.approx([0.5, 0.6])
    assert "adam_beta1" not in told and told["adam_beta2"] == 0.999
    card = card_of(trainer)
    assert "betas: [scheduled, 0.999]" in card
    assert "- option_schedules: {momentum: {points: [[0, 0.5], [100%, 0.7]]}}" in card


def test_the_model_card_owns_up_to_a_replan(offline):
    (trainer := make(SGD, max_steps=1)).train()
    hydra_optim.replan(
        trainer.optimizer, trainer.model, {"optimizer": SGD["optimizer"] | {"lr": 1}}
    )
    assert "changed in mid-run" in card_of(trainer)


@pytest.mark.slow
def test_trackers_are_told_what_runs():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = make(Recipe(sgd=True, clip=True).cfg(), max_steps=1, report_to="tensorboard")
    given = trainer.args.to_dict()
    trainer.train()
    events = EventAccumulator(str(next(Path("run").rglob("events.*")))).Reload()
    told = json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
    true = {"learning_rate": LR, "optim": "SGD", "lr_scheduler_type": "cosine"}
    true |= {"weight_decay": 0.1, "max_grad_norm": 0.3}
    assert {name: told[name] for name in true} == true
    assert "adam_beta1" not in told and "momentum: 0.9" in told["optim_args"]
    assert trainer.args.to_dict() == given
