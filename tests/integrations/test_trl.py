"""TRL's trainers under the adapter. The oracle is the same trainer with its own optimizer."""

import pytest
import torch

from hydra_optim import OptimWarning
from hydra_optim.integrations.transformers import OptimMixin
from tests.integrations import tiny_language
from tests.integrations.tiny_language import sentences
from tests.integrations.toy import assert_close, compose
from tests.integrations.toy_trainers import arguments

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")]

OURS = ("optimizer.lr=0.01", "+optimizer.eps=0.001", "schedule=cosine", "schedule.warmup=2")
THEIRS = {"learning_rate": 0.01, "adam_epsilon": 0.001, "weight_decay": 0.05}
THEIRS |= {"lr_scheduler_type": "cosine", "warmup_steps": 2}
COLUMNS = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"]}
each_trainer = pytest.mark.parametrize("kind", COLUMNS)


@pytest.fixture
def make(tmp_path, offline):
    import datasets  # here, so that the fast tests do not wait for these
    import peft
    import trl

    folder = tiny_language.save_llama(tmp_path / "llama")

    def make(kind, cfg=None, lora=False, callbacks=None, **options):
        columns = {name: sentences(seed) for seed, name in enumerate(COLUMNS[kind])}
        data, cls = datasets.Dataset.from_dict(columns), getattr(trl, f"{kind}Trainer")
        given = {"train_dataset": data, "eval_dataset": data, "callbacks": callbacks}
        given["peft_config"] = peft.LoraConfig("CAUSAL_LM", r=2) if lora else None
        if cfg is not None:
            cls, given["optim_cfg"] = type("Ours", (OptimMixin, cls), {}), cfg
        options = {"bf16": False, "report_to": "none", "max_grad_norm": 1.0, **options}
        torch.manual_seed(0)
        return cls(folder, args=arguments(cls=getattr(trl, f"{kind}Config"), **options), **given)

    return make


def trained(trainer, resume=None):
    trainer.train(resume)
    return trainer.model.state_dict()


@each_trainer
@pytest.mark.parametrize("lora", [False, True])
def test_training_equals_trls_own(make, kind, lora):
    start = make(kind, lora=lora).model.state_dict()
    expected = trained(make(kind, lora=lora, **THEIRS))
    assert max((expected[name] - start[name]).abs().max() for name in start) > 1e-3
    assert_close(trained(make(kind, compose(*OURS), lora)), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {"gradient_accumulation_steps": 2, "neftune_noise_alpha": 5}),
        ("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 4}),
        ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("DPO", {"precompute_ref_log_probs": True, "loss_type": "ipo"}),
    ],
)
def test_its_own_options_change_nothing_about_that(make, kind, options):
    expected = trained(make(kind, **THEIRS, **options))
    assert_close(trained(make(kind, compose(*OURS), **options)), expected)


@each_trainer
@pytest.mark.parametrize("lora", [False, True])
def test_a_resume_equals_the_unbroken_run(make, kind, lora):
    cfg = compose(*OURS, "lookahead.k=3", "weight_average.decay=0.8", "grad_clip.norm=0.1")
    unbroken = make(kind, cfg, lora, save_strategy="steps", save_steps=5)
    expected, resumed = trained(unbroken), make(kind, cfg, lora)
    assert_close(trained(resumed, "run/checkpoint-5"), expected, tolerance=0)
    assert resumed.evaluate()["eval_loss"] == unbroken.evaluate()["eval_loss"]


@pytest.mark.parametrize(("kind", "lr"), [("SFT", "2e-05"), ("DPO", "1e-06")])
def test_its_default_lr_beside_a_presets_gets_a_warning_with_both(make, kind, lr):
    with pytest.warns(OptimWarning, match=rf"{kind}Config has learning_rate={lr}.*0\.001") as seen:
        make(kind, compose(), max_steps=1).train()
    assert sum(each.category is OptimWarning for each in seen) == 1
    make(kind, compose(), learning_rate=1e-3)
    make(kind, compose("optimizer.lr=5e-7"))


def test_what_trl_logs_comes_with_the_lr_that_ran(make):
    trainer = make("DPO", compose("optimizer.lr=0.01"), logging_steps=1, max_steps=1)
    trainer.train()
    first = trainer.state.log_history[0]
    assert (first["learning_rate"], first["lr/default"]) == (0.01, 0.01)
    assert "rewards/margins" in first
