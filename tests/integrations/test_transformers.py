import functools
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.transformers import OptimMixin, Trainer
from tests.integrations import toy
from tests.integrations.toy import (
    LR,
    STEPS,
    Net,
    Recipe,
    assert_close,
    by_hand,
    compose,
    examples,
    loss_of,
)
from tests.integrations.toy_trainers import arguments
from tests.training.tasks import require_hub

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

ALL = Recipe(clip=True, lookahead=True, average=True)
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}


def make(cfg, model=None, data=None, cls=Trainer, metrics=None, **options):
    given = {"train_dataset": data or examples(), "eval_dataset": examples()}
    return cls(
        model or Net(), arguments(**options), **given, compute_metrics=metrics, optim_cfg=cfg
    )


def trained(*args, resume=None, **options):
    trainer = make(*args, **options)
    trainer.train(resume)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_steps": -1, "num_train_epochs": 2},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"data": toy.Stream()},
    ],
)
def test_training_equals_a_hand_written_loop(options):
    assert_close(trained(ALL.cfg(), **options).model.state_dict(), by_hand(ALL).weights)


def test_epochs_are_counted_in_optimizer_steps():
    cfg = compose("schedule=linear", "schedule.warmup='1 epochs'", f"optimizer.lr={LR}")
    trainer = trained(cfg, max_steps=4, gradient_accumulation_steps=3, logging_steps=1)
    assert logged(trainer, "learning_rate") == pytest.approx([0, LR / 2, LR, LR / 2])
    with pytest.raises(ConfigError, match=r"1 epoch.*has no length"):
        trained(cfg, data=toy.Stream())


def test_gradients_are_clipped_once(monkeypatch):
    monkeypatch.setattr(toy, "CLIP", 2.0)  # above the Trainer's default, and below some norms
    expected, cfg = by_hand(Recipe(clip=True)).weights, Recipe(clip=True).cfg()
    assert_close(trained(Recipe().cfg(), max_grad_norm=2).model.state_dict(), expected)
    args = arguments(max_grad_norm=1.0)
    Trainer(model := Net(), args, train_dataset=examples(), optim_cfg=cfg).train()
    assert_close(model.state_dict(), expected)
    assert args.max_grad_norm == 1.0
    with pytest.warns(OptimWarning, match="max_grad_norm=0.1 is not used"):
        assert_close(trained(cfg, max_grad_norm=0.1).model.state_dict(), expected)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_follows_the_metric_through_a_resume(mode):
    cfg = compose(*toy.PLATEAU, f"schedule.mode={mode}")
    options = {"metric_for_best_model": "score", "greater_is_better": mode == "max", **EVALUATED}
    for resume in (None, "run/checkpoint-4"):
        trainer = make(cfg, eval_on_start=True, save_strategy="epoch", **options)
        sign, state = (1 if mode == "min" else -1), lambda trainer=trainer: trainer.state
        trainer.compute_metrics = lambda _, s=sign, state=state: {"score": s * state().global_step}
        trainer.train(resume)
        trainer.evaluate()
        assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(LR / 8)


def test_plateau_follows_eval_loss_by_default():
    trainer = trained(compose(*toy.PLATEAU, "+optimizer.maximize=true"), **EVALUATED)
    assert logged(trainer, "eval_loss") == sorted(logged(trainer, "eval_loss"))
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(LR / 8)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (toy.PLATEAU, {}, "Set eval_strategy"),
        ((*toy.PLATEAU, "schedule.mode=max"), EVALUATED, "eval_loss to be best at its min"),
        ((), {"learning_rate": 0.5}, "learning_rate=0.5 .* optimizer.lr"),
        ((), {"lr_scheduler_type": "cosine"}, "lr_scheduler_type=cosine .* schedule"),
    ],
)
def test_arguments_at_odds_with_the_config_are_pointed_out(overrides, options, message):
    with pytest.raises(OptimWarning, match=message):
        trained(compose(*overrides), **options)


def test_a_second_optimizer_is_refused():
    model = Net()
    with pytest.raises(ConfigError, match="takes the place of optimizers="):
        optimizers = (torch.optim.SGD(model.parameters()), None)
        Trainer(model, arguments(), optimizers=optimizers, optim_cfg=compose())


@pytest.mark.parametrize("recipe", [ALL, Recipe(lookahead=True)])
def test_scores_and_saved_models_are_of_the_evaluation_weights(recipe):
    first, last = by_hand(recipe, 4), by_hand(recipe)
    trainer = trained(recipe.cfg(), eval_strategy="epoch", save_strategy="epoch")
    losses = [loss_of(first.evaluated), loss_of(last.evaluated)]
    assert logged(trainer, "eval_loss") == pytest.approx(losses)
    assert_close(load_file("run/checkpoint-4/model.safetensors"), first.evaluated)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[1])
    assert trainer.predict(examples()).metrics["test_loss"] == pytest.approx(losses[1])
    trainer.save_model("final")
    assert_close(load_file("final/model.safetensors"), last.evaluated)
    assert_close(trainer.model.state_dict(), last.weights)
    trainer.model.load_state_dict(first.evaluated)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[0])


def test_the_best_model_is_the_one_that_was_scored():
    best = {"load_best_model_at_end": True, "greater_is_better": True}  # so not the last
    trainer = trained(ALL.cfg(), eval_strategy="epoch", save_strategy="epoch", **best)
    assert_close(trainer.model.state_dict(), by_hand(ALL, 4).evaluated)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


@pytest.mark.parametrize(
    "cfg", [ALL.cfg(), {"optimizer": {"_target_": "schedulefree.AdamWScheduleFree", "lr": LR}}]
)
def test_a_resume_in_mid_epoch_equals_the_unbroken_run(cfg):
    unbroken = trained(cfg, save_strategy="steps", save_steps=5, **EVALUATED)
    resumed = trained(cfg, resume="run/checkpoint-5")
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), tolerance=0)
    assert resumed.evaluate()["eval_loss"] == logged(unbroken, "eval_loss")[-1]


def test_averaged_statistics_are_saved_and_the_live_ones_resume():
    cfg = compose("weight_average.decay=0.5", "schedule=cosine", "schedule.warmup=2")
    unbroken = trained(cfg, toy.NormedNet(), save_strategy="steps", save_steps=5)
    resumed = trained(cfg, toy.NormedNet(), resume="run/checkpoint-5")
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), tolerance=0)
    live, average = torch.zeros(3), 0.1 * toy.batch_of(0)["x"].mean(0)  # from the first step's
    for step in range(STEPS):
        average.lerp_(live.lerp_(toy.batch_of(step)["x"].mean(0), 0.1), 0.5)
    resumed.save_model("final")
    torch.testing.assert_close(load_file("final/model.safetensors")["frozen.running_mean"], average)
    torch.testing.assert_close(resumed.model.frozen.running_mean, live)


def test_frozen_norm_layers_keep_their_statistics_whatever_computes_the_loss():
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    trainer = trained(compose(*toy.FROZEN_NORMS), toy.NormedNet(), cls=Custom, **EVALUATED)
    assert trainer.model.counts() == [0, STEPS - 3, STEPS]


def test_the_plan_is_printed_once_and_each_lr_is_logged(capsys):
    trainer = trained(Recipe().cfg(), logging_steps=1)
    assert capsys.readouterr().out.count("still") == 1
    assert logged(trainer, "lr/top") == pytest.approx([3 * lr for lr in by_hand(Recipe()).lrs])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"logging_steps": 3, "logging_first_step": True}, (1, 3, 6)),
        ({"logging_steps": 0.25}, (2, 4, 6, 8)),
        ({"logging_strategy": "epoch"}, (4, 8)),
    ],
)
def test_each_rules_updates_are_logged_at_their_step(options, steps):
    ratios = logged(trained(ALL.cfg(), **options), "update_ratio/top")
    assert ratios == pytest.approx(toy.head_update_ratios(ALL, steps), rel=1e-4)


def test_measuring_can_be_turned_off():
    trainer = trained(ALL.cfg(), cls=functools.partial(Trainer, log_updates=False), logging_steps=1)
    assert (len(logged(trainer, "lr/top")), logged(trainer, "update_ratio/top")) == (STEPS, [])


def test_model_init_starts_each_run_afresh():
    options = {"train_dataset": examples(), "optim_cfg": ALL.cfg()}
    trainer = Trainer(args=arguments(), model_init=lambda: Net(), **options)
    for _ in range(2):
        trainer.train()
        assert_close(trainer.model.state_dict(), by_hand(ALL).weights)


def test_seq2seq_generates_with_the_evaluation_weights():
    class Seq2SeqTrainer(OptimMixin, transformers.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    data = [{"input_ids": row, "labels": row} for row in torch.arange(2, 14).view(4, 3)]
    args = arguments(cls=transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    cfg = compose("optimizer.lr=0.1", "weight_average.decay=0.9")
    model = transformers.T5ForConditionalGeneration(config)
    trainer = Seq2SeqTrainer(model, args, train_dataset=data, optim_cfg=cfg)
    trainer.train()
    trainer.save_model("final")
    saved = transformers.T5ForConditionalGeneration.from_pretrained("final")
    batch = torch.utils.data.default_collate(data)
    loss = trainer.predict(data, max_new_tokens=3).metrics["test_loss"]
    assert loss == pytest.approx(saved(**batch).loss.item(), rel=1e-5)
    assert loss != pytest.approx(model.eval()(**batch).loss.item(), rel=1e-2)


@pytest.mark.hub
@pytest.mark.slow
def test_a_lora_fine_tune_of_distilgpt2_equals_pefts_lora_plus():
    import peft
    from peft.optimizers import create_loraplus_optimizer

    require_hub(name := "distilbert/distilgpt2")
    text = "Rules stack, and the plan tells why. " * 4
    rows = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:32])
    data = [{"input_ids": row, "labels": row} for row in rows.view(4, 8)]

    def lora():
        torch.manual_seed(0)
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
        return peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True))

    def adapter(model):
        return peft.get_peft_model_state_dict(model)

    options = {"max_steps": 3, "per_device_train_batch_size": 2}
    twin = lora()
    optimizer = create_loraplus_optimizer(
        twin, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=16, weight_decay=0.0
    )
    args = arguments(lr_scheduler_type="constant", **options)
    transformers.Trainer(twin, args, train_dataset=data, optimizers=(optimizer, None)).train()

    cfg = compose("group=lora_plus", "optimizer.weight_decay=0", "weight_average.decay=0.5")
    args = arguments(save_strategy="steps", save_steps=2, **options)
    for resume in (None, "run/checkpoint-2"):
        trainer = Trainer(lora(), args, train_dataset=data, eval_dataset=data, optim_cfg=cfg)
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume)
        assert_close(adapter(trainer.model), adapter(twin), tolerance=1e-4)
        assert trainer.evaluate()["eval_loss"] < before - 0.05
    assert Path("run/checkpoint-2/training_weights.pt").stat().st_size < 1e6  # not the frozen ones
