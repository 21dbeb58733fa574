"""sentence-transformers' trainer under the adapter. The oracle is that trainer by itself."""

from pathlib import Path

import pytest
import torch

from hydra_optim import OptimWarning
from hydra_optim.integrations.transformers import OptimMixin
from tests.integrations import tiny_language
from tests.integrations.tiny_language import sentences
from tests.integrations.toy import assert_close, compose
from tests.integrations.toy_trainers import arguments

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")]

OURS = ("optimizer.lr=0.01", "+optimizer.eps=0.001", "schedule=linear", "schedule.warmup=2")
OURS += ("optimizer.weight_decay=0",)  # we spare position embeddings, and the Trainer does not
THEIRS = {"learning_rate": 0.01, "adam_epsilon": 0.001, "warmup_steps": 2}
AVERAGED = (*OURS, "lookahead.k=3", "weight_average.decay=0.8")
MAPPING = {"learning_rate_mapping": {r"classifier\.": 0.1}}


@pytest.fixture
def make(tmp_path, offline):
    import datasets  # here, so that the fast tests do not wait for these
    import sentence_transformers as st

    losses = getattr(st, "sentence_transformer", st).losses  # version 5 has them at the top
    folder = tiny_language.save_bert(tmp_path / "bert")
    pairs = {"first": sentences(0), "second": sentences(1)}

    def make(cfg=None, tasks=False, **options):
        card = st.SentenceTransformerModelCardData(local_files_only=True)
        model = st.SentenceTransformer(folder, device="cpu", model_card_data=card)
        torch.manual_seed(0)
        loss = losses.SoftmaxLoss(model, 8, 2)
        data = datasets.Dataset.from_dict(pairs | {"label": [0, 1] * 8})
        if tasks:
            loss = {"labelled": loss, "pairs": losses.MultipleNegativesRankingLoss(model)}
            data = {"labelled": data, "pairs": datasets.Dataset.from_dict(pairs)}
        cls = st.SentenceTransformerTrainer
        given = {"train_dataset": data, "eval_dataset": data, "loss": loss}
        if cfg is not None:
            cls, given["optim_cfg"] = type("Ours", (OptimMixin, cls), {}), cfg
        args = arguments(cls=st.SentenceTransformerTrainingArguments, report_to="none", **options)
        return cls(model, args, **given)

    return make


def trained(trainer, resume=None):
    """The loss holds the model too."""
    trainer.train(resume)
    loss = trainer.loss
    return (loss["labelled"] if isinstance(loss, dict) else loss).state_dict()


def theirs(trainer):
    """Before version 6, the trainer never cleared the gradients of a loss's weights."""
    import transformers

    class Clear(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            optimizer.zero_grad()

    trainer.add_callback(Clear())
    return trained(trainer)


@pytest.mark.parametrize(
    "options", [{}, {"tasks": True}, {"gradient_accumulation_steps": 2, "prompts": "rules "}]
)
def test_a_loss_with_weights_trains_as_without_the_adapter(make, options):
    expected = theirs(make(**THEIRS, **options))
    start = make().loss.classifier.weight
    assert (expected["classifier.weight"] - start).abs().max() > 1e-3
    assert_close(trained(make(compose(*OURS), **options)), expected)


def test_a_mapping_of_lrs_gets_a_warning_and_a_rule_does_its_work(make):
    advice = r"learning_rate_mapping=.* is not used.*lr=0.1 to loss.classifier.weight.*rule"
    with pytest.warns(OptimWarning, match=advice):
        make(compose(*OURS), max_steps=3, **MAPPING).train()
    cfg = compose(*OURS, "+group.own={select:{name:'loss.*'},lr:0.1}")
    assert_close(trained(make(cfg, **MAPPING)), theirs(make(**THEIRS, **MAPPING)))


def test_a_resume_equals_the_unbroken_run(make):
    unbroken = make(compose(*AVERAGED), save_strategy="steps", save_steps=5)
    expected, resumed = trained(unbroken), make(compose(*AVERAGED))
    assert_close(trained(resumed, "run/checkpoint-5"), expected, tolerance=0)
    assert resumed.evaluate()["eval_loss"] == unbroken.evaluate()["eval_loss"]


def test_the_best_model_is_the_one_that_was_scored(make):
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = make(
        compose(*AVERAGED), load_best_model_at_end=True, greater_is_better=True, **each_epoch
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-4")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-6)


def test_the_model_card_says_what_ran(make):
    cfg = compose("optimizer=momentum", "optimizer.lr=0.03", "schedule=cosine")
    trainer = make(cfg)
    trainer.train()
    trainer.save_model("final")
    card = Path("final/README.md").read_text(encoding="utf-8")
    for line in ("`learning_rate`: 0.03", "`optim`: SGD", "`lr_scheduler_type`: cosine"):
        assert card.count(line) == 2  # among those that are not the default, and among all
    assert "momentum: 0.9" in card
    assert "adam" not in card.lower() and "5e-05" not in card
