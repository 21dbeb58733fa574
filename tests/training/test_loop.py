import itertools
import math

import pytest
import schedulefree
import torch
from torch.nn.functional import cross_entropy

from hydra_optim import ConfigError
from hydra_optim.training.reports.metrics import by_rule, read_metrics
from hydra_optim.training.runs.results import read_result
from hydra_optim.training.tasks.batches import shuffled
from tests.training.helpers import refusal
from tests.training.toys import (
    BODY,
    NOISY,
    TOY,
    Blobs,
    Net,
    after_step,
    assert_same_run,
    blobs,
    final_weights,
    last_checkpoint,
    train_toy,
)

pytestmark = pytest.mark.usefixtures("no_curves")

# Each step sees the whole training set, so the order of examples plays no part.
PLAIN_SGD = (
    "optimizer=sgd",
    "optimizer.momentum=0",
    "optimizer.nesterov=false",
    "optimizer.weight_decay=0",
    "optimizer.lr=0.5",
    "group=none",
    "schedule=constant",
    "trainer.batch_size=50",
)


def validation_loss(weights):
    model, data = Net(3), blobs()[1]
    model.load_state_dict(weights)
    return cross_entropy(model(data.points), data.labels).item()


def test_a_run_equals_gradient_descent_written_by_hand(tmp_path):
    result = train_toy(tmp_path, *PLAIN_SGD, *BODY, "trainer.max_steps=3")

    torch.manual_seed(0)
    model, data, losses = Net(3), blobs()[0], []
    for _ in range(3):
        model.zero_grad()
        loss = cross_entropy(model(data.points), data.labels)
        loss.backward()
        losses.append(loss.item())
        body = torch.cat([p.detach().flatten() for p in model.body.parameters()]).norm()
        body_grad = torch.cat([p.grad.flatten() for p in model.body.parameters()]).norm()
        grad = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for name, parameter in model.named_parameters():
            parameter.data -= (0.25 if name.startswith("body") else 0.5) * parameter.grad

    torch.testing.assert_close(final_weights(tmp_path), model.state_dict())
    assert result["val_loss"] == pytest.approx(validation_loss(model.state_dict()), rel=1e-5)
    _, row = read_metrics(tmp_path)
    expected = {
        "train_loss": sum(losses) / 3,
        "grad_norm": grad.item(),
        "lr/body": 0.25,
        "grad_norm/body": body_grad.item(),
        "update_ratio/body": (0.25 * body_grad / body).item(),
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_rule_keeps_its_series_when_its_group_merges(tmp_path):
    train_toy(tmp_path, "group=none", "+group.slow={select:{name:body},lr_mult:1}")
    row = read_metrics(tmp_path)[-1]
    [whole] = (row[key] for key in row if key.startswith("grad_norm/") and "rule:" not in key)
    parts = row["grad_norm/rule:slow"], row["grad_norm/rule:default"]
    assert min(parts) > 0
    assert math.hypot(*parts) == pytest.approx(whole)
    drawn = by_rule([row])[0]
    assert {key for key in drawn if key.startswith("grad_norm/")} == {
        "grad_norm/slow",
        "grad_norm/default",
    }
    assert drawn["grad_norm/default"] == parts[1]


def test_the_seed_decides_the_result(tmp_path):
    first = train_toy(tmp_path / "first", *NOISY)
    train_toy(tmp_path / "again", *NOISY)
    assert_same_run(tmp_path / "again", tmp_path / "first")
    assert train_toy(tmp_path / "other", *NOISY, "seed=1")["val_loss"] != first["val_loss"]


def test_looking_at_a_run_does_not_change_it(tmp_path):
    train_toy(tmp_path / "often", *NOISY, "lookahead.k=5", "trainer.eval_every=1")
    never = (f"trainer.{key}_every=null" for key in ("log", "eval", "checkpoint"))
    train_toy(tmp_path / "never", *NOISY, "lookahead.k=5", *never)
    often, never = final_weights(tmp_path / "often"), final_weights(tmp_path / "never")
    torch.testing.assert_close(often, never, rtol=0, atol=0)


def test_every_epoch_holds_every_example_in_a_new_order():
    order = list(itertools.islice(shuffled(10, seed=0, start=0), 30))
    epochs = [order[:10], order[10:20], order[20:]]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert list(itertools.islice(shuffled(10, seed=0, start=13), 17)) == order[13:]


def test_accumulation_equals_a_larger_batch(tmp_path):
    train_toy(tmp_path / "whole", "trainer.batch_size=24", "grad_clip.norm=0.5")
    train_toy(
        tmp_path / "parts", "trainer.batch_size=8", "trainer.accumulate=3", "grad_clip.norm=0.5"
    )
    assert_same_run(tmp_path / "parts", tmp_path / "whole", tolerance=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32(tmp_path, precision):
    exact = train_toy(tmp_path / "fp32")
    rough = train_toy(tmp_path / precision, f"trainer.precision={precision}")
    assert rough["val_loss"] != exact["val_loss"]
    assert rough["val_loss"] == pytest.approx(exact["val_loss"], rel=0.05)
    norms = [read_metrics(tmp_path / run)[1]["grad_norm"] for run in (precision, "fp32")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)  # with the loss scale taken out


def test_a_compiled_model_trains_and_saves_under_its_bare_names(tmp_path, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):  # in place of inductor, which takes half a minute on a CPU
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend=backend))
    train_toy(tmp_path / "compiled", "trainer.compile=true")
    train_toy(tmp_path / "eager")
    assert graphs
    assert_same_run(tmp_path / "compiled", tmp_path / "eager")


def test_lookahead_is_scored_on_its_slow_weights(tmp_path):
    at_sync = train_toy(tmp_path / "4", *PLAIN_SGD, "lookahead.k=4", "trainer.max_steps=4")
    later = train_toy(tmp_path / "6", *PLAIN_SGD, "lookahead.k=4", "trainer.max_steps=6")
    assert later["val_loss"] == at_sync["val_loss"]
    assert validation_loss(final_weights(tmp_path / "6")) == pytest.approx(later["val_loss"])
    assert validation_loss(last_checkpoint(tmp_path / "6")["model"]) < later["val_loss"] - 0.01


def test_a_schedule_free_optimizer_is_scored_on_its_average(tmp_path):
    target = ("optimizer._target_=schedulefree.SGDScheduleFree", "~optimizer.nesterov")
    result = train_toy(tmp_path, *PLAIN_SGD, *target, "optimizer.momentum=0.9")

    torch.manual_seed(0)
    model, data = Net(3), blobs()[0]
    optimizer = schedulefree.SGDScheduleFree(model.parameters(), lr=0.5, momentum=0.9)
    optimizer.train()
    for _ in range(12):
        optimizer.zero_grad()
        cross_entropy(model(data.points), data.labels).backward()
        optimizer.step()
    optimizer.eval()
    assert result["val_loss"] == pytest.approx(validation_loss(model.state_dict()), rel=1e-4)


def test_an_optimizer_that_needs_a_closure_gets_one(tmp_path):
    lbfgs = ("optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=3", "optimizer.lr=0.1")
    bare = ("~optimizer.betas", "~optimizer.weight_decay", "group=none", "schedule=constant")
    train_toy(tmp_path, *lbfgs, *bare, "trainer.batch_size=50")
    rows = read_metrics(tmp_path)
    assert rows[-1]["train_loss"] < rows[1]["train_loss"] / 2


@pytest.mark.parametrize(("mode", "metric"), [("min", "val_loss"), ("max", "val_accuracy")])
def test_validation_feeds_plateau(tmp_path, mode, metric):
    plateau = ("schedule=plateau", f"schedule.mode={mode}", "schedule.patience=0")
    often = ("trainer.eval_every=1", "trainer.log_every=1")
    train_toy(tmp_path, "group=none", "optimizer.lr=0.3", "schedule.warmup=0", *plateau, *often)

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, patience=0)
    for row in read_metrics(tmp_path)[1:]:
        lr = row["lr/default"]
        assert lr == pytest.approx(optimizer.param_groups[0]["lr"], abs=1e-8)
        reference.step(row[metric])
    assert lr < 0.3


@pytest.mark.parametrize(
    ("rule", "batches_counted"),
    [
        (["select.name=body", "freeze=true"], 0),
        (["select.name=body", "freeze_until=5"], 7),
        (["select.name=body", "freeze_from=5"], 5),
        (["select.name=body.1.weight", "freeze=true"], 12),
    ],
)
def test_a_wholly_frozen_norm_layer_keeps_its_statistics(tmp_path, rule, batches_counted):
    train_toy(tmp_path, "+model.batch_norm=true", *(f"+group.x.{key}" for key in rule))
    weights = final_weights(tmp_path)
    assert weights["body.1.num_batches_tracked"] == batches_counted
    assert weights["body.1.running_mean"].any() == bool(batches_counted)


@pytest.mark.parametrize("step", [5, 6, 8, 12])  # nothing due; a save; an evaluation; the end
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(
    tmp_path, monkeypatch, capsys, step
):
    after_step(monkeypatch, step, lambda trainer: trainer.model.head.bias.data.fill_(math.nan))
    with pytest.raises(SystemExit, match="1"):
        train_toy(tmp_path, "trainer.checkpoint_every=3")
    result = read_result(tmp_path)
    assert (result["status"], result["steps"], result["val_accuracy"]) == ("diverged", step, None)
    assert last_checkpoint(tmp_path)["model"]["head.bias"].isfinite().all()
    assert "lower optimizer.lr" in capsys.readouterr().err


def test_an_unreadable_example_is_one_line_from_a_worker_too(tmp_path, monkeypatch, capsys):
    def unreadable(self, index):
        raise ConfigError("data: cat.jpg is not an image.")

    after_step(monkeypatch, 1, lambda _: monkeypatch.setattr(Blobs, "__getitem__", unreadable))
    message = refusal(capsys, *TOY, "trainer.workers=1", f"hydra.run.dir={tmp_path}")
    assert message == "Error: data: cat.jpg is not an image."
