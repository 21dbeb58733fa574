import dataclasses
import math
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

from hydra_optim import ConfigError
from hydra_optim.training import data, models
from hydra_optim.training.models.text import HubText, SmallText
from tests.training.helpers import train
from tests.training.tasks import (
    COLOURS,
    CONF,
    batch_of,
    evaluate,
    load,
    save_colour_classes,
    task_of,
)

PAGE = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")


def test_the_default_loss_is_a_mean_over_examples():
    task = task_of()
    items = [task.train_set[index] for index in range(6)]
    alone = torch.stack([task.loss(task.model, task.collate([item])) for item in items])
    torch.testing.assert_close(task.loss(task.model, task.collate(items)), alone.mean())


class AlwaysThree(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.eye(num_classes)[3] * math.log(11))

    def forward(self, images):
        return self.logits.expand(len(images), -1)


def test_metrics_weigh_every_example_alike():
    share = (load("digits").val.labels == 3).mean()
    scores = evaluate(task_of("custom", model__target=f"{__name__}.AlwaysThree"), batch_size=100)
    loss = -share * math.log(11 / 20) - (1 - share) * math.log(1 / 20)
    assert scores == pytest.approx({"val_accuracy": share, "val_loss": loss})


def test_retrieval_learns_from_a_caption_table(tmp_path):
    save_colour_classes(tmp_path, count=10)
    rows = [f"{name}/{index}.png,{name}" for name in COLOURS for index in range(10)]
    (table := tmp_path / "table.csv").write_text("\n".join(["image,caption", *rows]))
    task = task_of("two_tower", "captions", data__path=table, data__image_size=32)
    task = pickle.loads(pickle.dumps(task))  # as a spawned loader process gets it
    before = evaluate(task)
    optimizer = torch.optim.AdamW(task.model.train().parameters())
    batch = batch_of(task, task.train_set)
    for _ in range(10):
        optimizer.zero_grad()
        task.loss(task.model, batch).backward()
        optimizer.step()
    after = evaluate(task)
    assert before["val_accuracy"] < after["val_accuracy"] == 1
    assert evaluate(task, batch_size=2) == pytest.approx(after, abs=1e-5)
    with pytest.raises(ConfigError, match="is a classifier, but the data has captions"):
        task_of("timm", "captions", data__path=table)


@pytest.mark.usefixtures("no_curves")
def test_the_docs_own_model_and_data_train(tmp_path, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", PAGE, flags=re.S)
    [command] = re.findall(r"python train.py (model=custom .*?)```", PAGE, flags=re.S)
    (tmp_path / "mine.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    result = train(tmp_path / "run", *command.replace("\\", "").split(), "trainer.max_steps=60")
    del sys.modules["mine"]
    assert result["val_accuracy"] > 0.8


def test_every_key_and_preset_is_documented():
    classes = [*data.KINDS.values(), *models.KINDS.values(), SmallText, HubText]
    keys = {field.name for cls in classes for field in dataclasses.fields(cls)}
    presets = {path.stem for group in ("model", "data") for path in (CONF / group).iterdir()}
    assert [name for name in keys | presets if not re.search(rf"[`.]{name}[`.]", PAGE)] == []


def labelled(label):
    examples = type("Examples", (list,), {"classes": ["a", "b"]})
    return examples([(torch.zeros(3, 32, 32), label)] * 5)


@pytest.mark.parametrize(
    ("presets", "keys", "message"),
    [
        ((), {"model__kind": "tim"}, "model.kind='tim': Did you mean 'timm'"),
        ((), {"model__text__widht": 8}, "model.text.widht=8: unknown key. Did you mean 'width'"),
        (
            (),
            {"model__text__width": 30},
            "model.text.width=30 is not a multiple of model.text.heads",
        ),
        ((), {"model__text__max_length": 15}, "'a handwritten two' and 'a handwritten three'"),
        ((), {"model__target": "a.B"}, "Write model=custom model._target_=a.B"),
        ((), {"data__image_size": 0}, "data.image_size=0: must be at least 1"),
        ((), {"data__image_size": 8}, r"fails on inputs of shape \(2, 3, 8, 8\).*data.image_size"),
        ((), {"data__prompt": "a digit"}, "data.prompt='a digit' has no place"),
        (("timm",), {"model__name": "resnet_18"}, "Did you mean 'resnet18'"),
        (("timm",), {"model__name": "qqq"}, r"timm.list_models\(\) gives the names"),
        (("timm",), {"model__name": "resnet18.nope"}, "Invalid pretrained tag"),
        (("timm",), {"model__pretrained": "maybe"}, "expected true or false"),
        (("timm",), {"model__args": {"dropp": 1}}, "could not create it with dropp=1"),
        (("timm",), {"model__args": {"img_size": 8}}, "set by data.image_size"),
        (("custom",), {}, r"model._target_='\?\?\?': this value is missing"),
        (("custom",), {"model__target": "torch.nn.Linar"}, "'torch.nn.Linar'.*dotted path"),
        (("custom",), {"model__target": "torch.nn.Linear"}, "raised TypeError.*in_features"),
        (("custom",), {"model__target": "collections.OrderedDict"}, "Return a torch.nn.Module"),
        (("custom",), {"model__target": "torch.nn.Identity"}, r"needs logits of shape \(2, 10\)"),
        (("timm", "cifar10"), {}, "data.root is not set"),
        (("timm", "cifar10"), {"data__root": "nowhere"}, "add data.download=true"),
        (("timm", "torchvision"), {"data__name": "CIFAR-100"}, "Did you mean 'CIFAR100'"),
        (("timm", "image_folder"), {"data__root": "nowhere"}, "there is no folder"),
        (("two_tower", "captions"), {"data__path": "no.csv"}, "data.path='no.csv': cannot read"),
        (
            ("two_tower", "custom"),
            {"data__target": f"{__name__}.labelled", "data__label": 2},
            "the label 2",
        ),
    ],
)
def test_a_mistake_is_explained_in_one_line(presets, keys, message):
    with pytest.raises(ConfigError, match=message) as caught:
        task_of(*presets, **keys)
    assert "\n" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"hydra-optim\[transformers\]"):
        task_of("pretrained_towers", model__vision__pretrained=False)
