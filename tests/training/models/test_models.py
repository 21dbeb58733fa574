import pytest
import timm
import torch
from PIL import Image
from transformers import AutoModel, AutoTokenizer

from hydra_optim import compose, resolve
from hydra_optim.training.models.text import ByteTransformer, SmallText
from hydra_optim.training.tasks.build import outline_model
from tests.training.tasks import batch_of, config, load, require_hub, task_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def shapes(model):
    return {name: tensor.shape for name, tensor in model.named_parameters()}


def assert_every_parameter_trains(task):
    task.loss(task.model, batch_of(task, task.train_set, 4)).backward()
    assert [name for name, p in task.model.named_parameters() if p.grad is None] == []


def assert_the_towers_are_found(model):
    plan = resolve(model, compose("group=[vision_lowlr,text_lowlr]", "group.text.lr_mult=0.5"))
    assert {(name.split(".")[0], round(plan[name].lr, 9)) for name in shapes(model)} == {
        ("vision", 1e-4),
        ("text", 5e-4),
        ("connector", 1e-3),
        ("logit_scale", 1e-3),
    }


def test_the_default_model():
    task = task_of()
    assert_every_parameter_trains(task)
    assert_the_towers_are_found(task.model)
    outline = outline_model(config())
    assert shapes(outline) == shapes(task.model)
    assert all(tensor.is_meta for tensor in outline.parameters())


@pytest.mark.parametrize(
    ("name", "size", "side"),
    [("test_resnet", None, 32), ("test_vit", None, 32), ("test_vit", 48, 48)],
)
def test_timm_models_fit_the_digits(name, size, side):
    keys = {"model__name": name, "data__image_size": size}
    task = task_of("timm", **keys)
    images = batch_of(task, task.val_set, 2)["images"]
    assert (images.shape, task.model(images).shape) == ((2, 3, side, side), (2, 10))
    assert shapes(outline_model(config("timm", **keys))) == shapes(task.model)


def test_a_model_that_cannot_take_32_pixels_gets_its_own_size():
    task = task_of("timm", model__name="test_vit", model__args={"patch_size": 40})
    assert task.val_set[0][0].shape == (3, 160, 160)


@pytest.mark.parametrize("data", ["fashion_mnist", "cifar10", "image_folder", "captions"])
def test_an_outline_needs_no_data_and_no_weights(data):
    missing = {"pretrained_cfg_overlay": {"file": "missing.safetensors"}}
    cfg = config("timm", data, model__pretrained=True, model__args=missing)
    assert outline_model(cfg).fc.weight.is_meta


def test_a_pretrained_vit_runs_at_another_size(tmp_path):
    saved = timm.create_model("test_vit")
    torch.save(saved.state_dict(), tmp_path / "weights.pth")
    args = {"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.pth")}}
    keys = {"model__name": "test_vit", "model__pretrained": True, "model__args": args}
    model = task_of("timm", **keys, data__image_size=64).model
    assert model.pos_embed.shape[1] == 1 + (64 // 16) ** 2
    assert torch.equal(model.patch_embed.proj.weight, saved.patch_embed.proj.weight)


def test_padding_does_not_change_a_texts_vector():
    tower = ByteTransformer(SmallText(max_length=8))
    alone = tower(**tower.tokenize(["né"]))
    together = tower(**tower.tokenize(["né", "", "longer than the limit"]))
    torch.testing.assert_close(together[:1], alone)
    assert together.isfinite().all()


@pytest.mark.hub
def test_a_pretrained_timm_model_has_its_weights_and_its_preprocessing():
    require_hub("timm/resnet18.a1_in1k")
    task = task_of("timm", model__name="timm/resnet18.a1_in1k", model__pretrained=True)
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    digit = Image.fromarray(load("digits").val.pixels[0]).convert("RGB")
    torch.testing.assert_close(batch_of(task, task.val_set, 1)["images"][0], transform(digit))
    assert torch.equal(task.model.conv1.weight, theirs.conv1.weight)
    assert task.model.fc.out_features == 10


@pytest.mark.hub
def test_pretrained_towers():
    require_hub("timm/resnet18.a1_in1k", MINILM)
    task = task_of("pretrained_towers", data__image_size=32)
    assert all(module.training for module in task.model.modules())
    assert_every_parameter_trains(task)
    assert_the_towers_are_found(task.model)
    assert shapes(outline_model(config("pretrained_towers"))) == shapes(task.model)

    tokens = AutoTokenizer.from_pretrained(MINILM)("a cat", return_tensors="pt")
    expected = AutoModel.from_pretrained(MINILM)(**tokens).last_hidden_state[0].mean(0)
    padded = task.model.tokenize(["a cat", "a much longer caption"])
    torch.testing.assert_close(task.model.text.eval()(**padded)[0], expected)
